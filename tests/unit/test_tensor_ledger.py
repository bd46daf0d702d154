"""The running total when addresses are reused, and when events come with and without them."""

import random
import time

import pytest
import torch

from nbmem.tensors import profiler
from nbmem.tensors.blocks import Tally
from nbmem.tensors.ledger import Ledger
from nbmem.tensors.native import native
from nbmem.tensors.profiler import Event, Totals
from nbmem.tensors.recorder import Recorder
from nbmem.tensors.trail import Trail
from tests.support.cells import fresh_cells

cells = pytest.fixture(fresh_cells)
STAMPS = [(0, None)]
OLD, SECOND = 4_000, 10**9


def after_a_death():
    """A ledger whose one older block has just ended, and that block's address."""
    tensor = torch.ones(OLD, dtype=torch.uint8)
    block = Tally(native()).add_tensor(tensor, Trail.start("old", "variable"), "other")
    ledger = Ledger([block], {"other": OLD})
    ledger.watch()
    del tensor
    return ledger, block.address


def totals(before, after):
    """Sizes around the present, a second apart."""
    start = time.perf_counter_ns() - len(before) * SECOND + SECOND // 2
    return Totals([0, *before, *after, 0], lambda index: start + (index - 1) * SECOND)


@pytest.mark.parametrize(
    ("before", "after", "peak", "level"),
    [
        pytest.param([], [9_000], 9_000, 9_000, id="no report"),
        pytest.param([], [-OLD, 9_000], 9_000, 9_000, id="a true report"),
        pytest.param([], [-700, 9_000, 700, -700], 9_700, 9_000, id="a stale size"),
        pytest.param([700], [-700, 9_000], 9_000, 9_000, id="no report, then a new block's end"),
        pytest.param([700], [-700, 9_000, 8, -700], 9_708, 9_008, id="a stale size that a new block has"),
    ],
)
def test_an_older_blocks_end_counts_once_whatever_the_allocator_reports(before, after, peak, level):
    ledger, _ = after_a_death()

    ledger.take_totals(totals(before, after), STAMPS)

    assert (ledger.peak, ledger.level) == (peak, level)


def test_a_block_made_without_an_address_may_end_at_an_older_blocks():
    ledger, address = after_a_death()

    ledger.take([], STAMPS)
    ledger.take_totals(totals([], [700]), STAMPS)
    ledger.take([Event(time.perf_counter_ns(), address, -700, False)], STAMPS)

    assert ledger.level == 0


def test_a_block_made_without_an_address_may_end_at_a_former_parameters():
    ledger = Ledger([], {})
    ledger.take([Event(1, 64, 500, False)], STAMPS)
    ledger.tag(64, "parameters")

    ledger.take_totals(totals([], [-500, 700]), STAMPS)
    ledger.take([Event(2, 64, -700, False)], STAMPS)

    assert ledger.level == 0


class Churn:
    """Makes and drops tensors at random, and keeps the true figures."""

    def __init__(self, seed):
        self.random, self.pool, self.level, self.peak = random.Random(seed), [], 0, 0
        # No size recurs, here or in another test: sizes alone could not tell such blocks apart.
        self.sizes = iter(self.random.sample(range(70_001 + 2 * seed, 120_000, 8), 2_000))
        self.addresses = False

    def run(self):
        self.peak = self.level
        for _ in range(60):
            if self.random.random() < len(self.pool) / 20:
                self.level -= self.pool.pop(self.random.randrange(len(self.pool))).nbytes
            else:
                self.pool.append(torch.empty(next(self.sizes), dtype=torch.uint8))
                self.level += self.pool[-1].nbytes
            self.peak = max(self.peak, self.level)
            if self.random.random() < 0.1 and Recorder.active:
                self.addresses = not self.addresses
                Recorder.active._drain(detail=True)


@pytest.mark.parametrize("seed", range(3))
def test_the_peak_is_exact_when_tracked_and_untracked_cells_share_a_heap(cells, monkeypatch, seed):
    churn = Churn(seed)
    monkeypatch.setattr(profiler.Profiler, "has_addresses", lambda self: churn.addresses)
    cells.names.update(pool=churn.pool, run=churn.run)

    for _ in range(6):
        churn.run()
        start = churn.level
        result = cells.track("run()", detail=True)

        cpu = result.devices["cpu"]
        assert (cpu.peak - cpu.before, cpu.peak_exact) == (churn.peak - start, True), result.remarks

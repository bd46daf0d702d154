"""The running total when addresses are reused, storages change, and only some events have addresses."""

import contextlib
import itertools
import random
import sys

import numpy
import pytest
import torch

import nbmem
from nbmem.tensors.allocations import follower, loops, tracer
from nbmem.tensors.allocations.alive import Allocation
from nbmem.tensors.allocations.cpu import CpuSource
from nbmem.tensors.allocations.recorder import Recorder
from nbmem.torch_private import profiler
from tests.support.cells import fresh_cells

cells = pytest.fixture(fresh_cells)


class Churn:
    """Makes, resizes and drops tensors at random, and keeps the true figures."""

    def __init__(self, seed, sizes):
        self.random, self.pool, self.level, self.peak = random.Random(seed), [], 0, 0
        self.sizes, self.addresses = sizes, False

    def size(self):
        return self.random.choice(self.sizes)

    def move(self, made, freed):
        """New memory is taken before the old is let go."""
        self.peak = max(self.peak, self.level + made)
        self.level += made - freed

    def make(self):
        self.pool.append(torch.empty(self.size(), dtype=torch.uint8))
        self.move(self.pool[-1].nbytes, 0)

    def make_in_numpy(self):
        self.pool.append(torch.from_numpy(numpy.empty(self.size(), "uint8")))
        self.move(self.pool[-1].nbytes, 0)

    def drop(self):
        self.move(0, self.pool.pop(self.random.randrange(len(self.pool))).untyped_storage().nbytes())

    def resize(self):
        storage = self.random.choice(self.pool).untyped_storage()
        if storage.resizable() and not storage.is_shared():
            old, new = storage.nbytes(), self.random.choice([0, self.size()])
            storage.resize_(new)
            self.move(new, old)

    def write_into(self):
        tensor, new = self.random.choice(self.pool), self.size()
        storage = tensor.untyped_storage()
        if storage.resizable() and not storage.is_shared() and (old := storage.nbytes()) < new:
            torch.zeros(new, dtype=torch.uint8, out=tensor.set_(storage, 0, (0,)))
            self.move(new, old)

    def run(self):
        self.peak, recorder = self.level, Recorder.active
        for _ in range(60):
            changes = [self.drop, self.drop, self.resize, self.write_into]
            self.random.choice(changes if self.random.random() < len(self.pool) / 15 else [self.make])()
            if recorder is None and self.random.random() < 0.1:
                self.make_in_numpy()
            if recorder is not None and self.random.random() < 0.1:
                self.addresses = not self.addresses
                recorder._read_cpu()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("sizes", [range(70_001, 120_000), (70_001, 80_003, 90_005)], ids=["any", "few"])
@pytest.mark.slow
def test_the_peak_is_exact_when_tracked_and_untracked_cells_share_a_heap(cells, monkeypatch, seed, sizes):
    churn = Churn(seed, sizes)
    monkeypatch.setattr(profiler.Profiler, "has_addresses", lambda self: churn.addresses)
    cells.names.update(pool=churn.pool, run=churn.run)

    exact = 0
    for _ in range(6):
        churn.run()
        start = churn.level
        result = cells.track("run()", detail=True)

        cpu = result.devices["cpu"]
        assert cpu.after - cpu.before == churn.level - start
        assert cpu.peak - cpu.before <= churn.peak - start
        assert cpu.peak - cpu.before == churn.peak - start or not cpu.peak_exact
        exact += cpu.peak_exact
    # With few sizes, numpy's memory can end just beside a block of its size, and sizes cannot tell which did.
    assert exact == 6 or (len(sizes) == 3 and exact >= 3)


def test_a_read_that_an_interrupt_cuts_short_leaves_a_lower_bound(monkeypatch):
    made = itertools.count()

    def interrupted(*arguments):
        if next(made) == 5:
            raise KeyboardInterrupt
        return Allocation(*arguments)

    def run():
        kept = []
        with contextlib.suppress(KeyboardInterrupt):
            kept.extend(map(torch.ones, [2**18] * 9))
            Recorder.active._read_cpu()
        return kept

    monkeypatch.setattr(follower, "Allocation", interrupted)
    monkeypatch.setattr(profiler.Profiler, "has_addresses", lambda self: False)
    with nbmem.track(show=False) as tracked:
        kept = run()

    use = tracked.report.devices["cpu"]
    assert (use.after - use.before, use.peak >= use.after, use.peak_exact) == (len(kept) * 2**20, True, False)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="steps are not traced")
def test_a_few_traced_steps_do_not_have_the_hundreds_around_them_followed(cells, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    made = []

    def train(steps):
        for _ in range(steps):
            model.zero_grad()
            model(torch.ones(256, 8)).sum().backward()

    def blocks_followed(steps):
        made.clear()
        train(steps)  # the tracer wakes when this returns
        train(steps)
        Recorder.active._read_cpu()
        return len(made)

    monkeypatch.setattr(follower, "Allocation", lambda *given: made.append(None) or Allocation(*given))
    monkeypatch.setattr(profiler.Profiler, "has_addresses", lambda self: False)
    monkeypatch.setattr(CpuSource, "due", lambda self: False)
    monkeypatch.setattr(tracer, "_FOR_LINES", 0)
    monkeypatch.setattr(loops.Loops, "step_at", lambda *_: None)  # so that each loop is traced
    with nbmem.track(show=False) as tracked:
        *_, few, many = map(blocks_followed, (300, 300, 5, 500))
    with nbmem.track(show=False) as short:
        train(3)

    assert 0 < many < 10 * few
    use, expected = tracked.report.devices["cpu"], short.report.devices["cpu"]
    assert (use.peak, use.peak_parts, use.peak_exact) == (expected.peak, expected.peak_parts, True)

"""An accelerator's peak, line and parts: from stand-in events here, and from a real GPU under `-m gpu`."""

import collections
import types

import pytest
import torch

from nbmem.records.accelerators import Accelerator
from nbmem.tensors import peaks
from nbmem.tensors.blocks import Block
from nbmem.tensors.census import Census
from nbmem.tensors.growth import Gauges
from nbmem.tensors.ledger import Ledger
from nbmem.tensors.profiler import Event
from nbmem.tensors.trail import Trail
from tests.support.cells import MIB, fresh_cells

cells = pytest.fixture(fresh_cells)
GPU = "cuda:0"
WORKSPACE = 1024  # what a library has taken from the allocator, and no tensor holds


def block(address, size, role):
    return Block(None, GPU, "float32", (size // 4,), size, size, address, Trail.start("t", "variable"), role)


def gauges(allocated, peak):
    return Gauges(0, None, {GPU: Accelerator(GPU, allocated=allocated, lifetime_peak=peak)})


def step():
    """A forward and a backward pass, as the caching allocator reports them: rounded, with its total."""
    weight, gradient = block(0x100, 2048, "parameters"), block(0x300, 2000, "gradients")
    moves = [(15, 0x200, 8192, False), (25, 0x300, 2048, True), (26, 0x200, -8192, True)]
    level, events = 2048 + WORKSPACE, []
    for move in moves:
        level += move[2]
        events.append(Event(*move, level))
    ledger = Ledger([weight], {"parameters": 2048})
    ledger.take(events, [(0, None), (10, 2), (20, 3)])
    lines = ledger.settle([weight, gradient])
    recorder = types.SimpleNamespace(ledgers={GPU: ledger}, gap=None, other_threads=False, seconds=float)
    return Census({1: weight}), Census({1: weight, 2: gradient}), recorder, lines


@pytest.mark.parametrize(
    "lifetime", [(3072, 13312), (99999, 99999)], ids=["a new peak", "below an older one"]
)
def test_events_give_the_peak_its_line_and_its_parts(lifetime):
    before, after, recorder, lines = step()

    uses, _ = peaks.device_uses(before, after, gauges(3072, lifetime[0]), gauges(5120, lifetime[1]), recorder)

    use = uses[GPU]
    assert (use.before, use.after, use.peak, use.peak_exact, use.peak_line) == (2048, 4048, 13312, True, 3)
    assert +collections.Counter(use.peak_parts) == {
        "parameters": 2048,
        "gradients": 2048,
        "activations": 8192,
        "other": WORKSPACE,
    }
    assert lines[0x300] == 3


@pytest.mark.parametrize(
    ("was", "now", "peak", "exact"),
    [(3072, 13312, 13312, True), (99999, 99999, 5120, False), (99999, 7000, 7000, False)],
    ids=["rose", "stood still", "was reset"],
)
def test_without_events_only_a_risen_lifetime_peak_is_exact(was, now, peak, exact):
    before, after, _, _ = step()

    use = peaks.device_uses(before, after, gauges(3072, was), gauges(5120, now), None)[0][GPU]

    assert (use.peak, use.peak_exact, use.peak_line) == (peak, exact, None)
    assert sum(use.peak_parts.values()) == peak


def test_events_that_disagree_with_the_allocator_give_a_lower_bound():
    before, after, recorder, _ = step()

    uses, remarks = peaks.device_uses(before, after, gauges(3072, 99999), gauges(9000, 99999), recorder)

    assert not uses[GPU].peak_exact
    assert any(GPU in remark for remark in remarks)


@pytest.mark.gpu
def test_on_a_real_gpu_the_peak_is_the_allocators_and_the_users_peak_is_kept(cells):
    cells.run("torch.ones(64 * MIB, device='cuda')")
    lifetime, allocated = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()

    result = cells.track(
        "kept = torch.ones(MIB, device='cuda')\nt = torch.ones(8 * MIB, device='cuda')\ndel t", detail=True
    )

    use = result.devices[GPU]
    assert (use.peak - allocated, use.peak_exact, use.peak_line) == (36 * MIB, True, 2)
    assert [(row.holder, row.device, row.line) for row in result.rows] == [("kept", GPU, 1)]
    assert torch.cuda.max_memory_allocated() == lifetime


@pytest.mark.gpu
def test_on_a_real_gpu_a_training_step_has_its_parts(cells):
    cells.run("net = nn.Linear(2048, 2048, bias=False).cuda()\nadam = torch.optim.Adam(net.parameters())")

    use = cells.track(
        """
        for _ in range(3):
            adam.zero_grad()
            net(torch.ones(8, 2048, device='cuda')).sum().backward()
            adam.step()
        """,
        detail=True,
    ).devices[GPU]

    parts = [round(use.peak_parts[name] / MIB) for name in ("parameters", "gradients", "optimizer")]
    assert parts == [16, 16, 32]

"""A loop whose steps repeat is read more cheaply, and loses nothing that matters by it."""

import random
import sys

import pytest

from nbmem.tensors.allocations import cpu as cpu_source
from nbmem.tensors.allocations.follower import Follower
from nbmem.tensors.allocations.recorder import Recorder
from nbmem.torch_private import profiler
from tests.support.cells import MIB, fresh_cells

cells = pytest.fixture(fresh_cells)
pytestmark = pytest.mark.skipif(
    sys.version_info < (3, 11) or sys.gettrace() is not None, reason="only the tracer tells that steps repeat"
)
LOOP = """
    net = nn.Linear(8, 8)
    sgd = torch.optim.SGD(net.parameters(), lr=0)
    def fit(until, each=lambda: None):
        while not until():
            sgd.zero_grad()
            net(torch.ones(8)).sum().backward()
            sgd.step()
            each()
"""


@pytest.fixture
def reads(cells, monkeypatch):
    """Whether each read had addresses, and its number of events."""
    found, stop = [], profiler.Profiler.stop

    def noted(self):
        recording = stop(self)
        found.append((self.with_addresses, len(recording.sizes)))
        return recording

    monkeypatch.setattr(profiler.Profiler, "stop", noted)
    cells.run(LOOP)
    cells.names["sizes_read"] = lambda: sum(not addresses for addresses, _ in found)
    return found


def test_a_late_peak_in_the_optimizers_step_is_exact_and_has_its_phase(cells, reads):
    cells.run("""
        def spike(*arguments):
            if sizes_read() >= 3:
                done.append(torch.empty(MIB).numel())
        done = []
        sgd.register_step_post_hook(spike)
    """)

    cpu = cells.track("fit(lambda: done)", detail=True).devices["cpu"]

    assert (round((cpu.peak - cpu.before) / MIB, 2), cpu.peak_exact) == (4, True)
    assert cpu.phases["optimizer"].peak == cpu.peak


def test_the_phases_of_steps_that_have_been_read_are_dropped(cells, reads):
    """If they piled up, they would set off a full garbage collection now and then."""
    cells.run("""
        lengths = {}
        def note():
            lengths.setdefault(sizes_read(), len(recorder()._phases))
    """)
    cells.names["recorder"] = lambda: Recorder.active

    cells.track("fit(lambda: len(lengths) > 5, note)", detail=True)

    assert min(list(cells.names["lengths"].values())[-3:]) < 20


def test_steps_are_traced_again_after_a_steady_loop(cells, reads):
    cells.run("""
        def bigger():
            wide = nn.Sequential(nn.Linear(8, 2**16))
            steady.append(recorder()._calls.steady)
            wide(torch.ones(64, 8)).sum().backward()
        def both():
            fit(lambda: sizes_read() >= 4, lambda: steady.append(recorder()._calls.steady))
            bigger()
        steady = []
    """)
    cells.names["recorder"] = lambda: Recorder.active

    result = cells.track("both()", detail=True)

    steady = cells.names["steady"]
    assert (steady[0], any(steady), steady[-1]) == (False, True, False)
    assert [use.name for use in result.modules if use.parameters > 2**20] == ["wide", "wide[0]"]


def test_a_loop_that_grows_keeps_its_addresses_for_longer(cells, reads, monkeypatch):
    monkeypatch.setattr(cpu_source, "_CREDIT_PER_SECOND", 0)

    cells.track("kept = []\nfit(sizes_read, lambda: kept.append(torch.empty(1000)))", detail=True)

    if not reads[0][0]:
        pytest.skip("there are no addresses beside a GPU's driver")
    assert sum(count for addresses, count in reads if addresses) >= cpu_source._OVERDRAFT


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_loop_with_many_events_is_not_read_less_often(cells, reads, monkeypatch, device):
    """The CPU's recording holds a card's events too, so it would grow large."""
    monkeypatch.setattr(cpu_source, "_SIZES_PER_READ", 2)
    cells.names |= {"recorder": lambda: Recorder.active, "device": device}
    cells.run("""
        net, x, pauses = net.to(device), torch.ones(8, device=device), []
        def train():
            while sizes_read() < 6:
                net(x).sum().backward()
                if (source := recorder()._cpu).repeating:
                    pauses.append(source._pause_for_sizes)
    """)

    cells.track("train()", detail=True)

    assert set(cells.names["pauses"]) == {cpu_source._PAUSE_FOR_SIZES}


@pytest.mark.parametrize(
    ("sizes", "level"),
    [([], True), ([8, -8] * 5, True), ([9, -9, 8, -8], True), ([8, -8, 9, -9], False), ([8, -7] * 5, False)],
)
def test_whether_events_level_off(sizes, level):
    assert cpu_source._levels_off(sizes) is level


def test_a_slow_loop_of_few_events_is_not_followed_for_ever_and_what_comes_next_has_its_line(
    cells, monkeypatch
):
    followed, follow = [], Follower.follow
    monkeypatch.setattr(Follower, "follow", lambda *given: followed.append(None) or follow(*given))
    monkeypatch.setattr(profiler.Profiler, "has_addresses", lambda self: False)
    monkeypatch.setattr(cpu_source.CpuSource, "due", lambda self: False)
    cells.names["read"] = lambda: Recorder.active._read_cpu()
    cells.run("""
        held = [torch.ones(MIB)]
        def batches():
            for _ in range(40):
                for _ in range(9):
                    held[0] = torch.empty(MIB)
                read()
    """)

    result = cells.track("batches()\nbatches()\nheld.append(torch.ones(MIB // 2))", detail=True)

    assert len(followed) < 40
    assert {row.bytes: row.line for row in result.rows}[2 * 2**20] == 3


def test_two_threads_events_are_put_in_order():
    dice = random.Random(0)
    for _ in range(200):
        times = dice.sample(range(1000), dice.randint(2, 60))
        cut = dice.randrange(1, len(times))

        assert profiler._merged([sorted(times[:cut]), sorted(times[cut:])], float) == sorted(times)
        # The clock may be set back, and even then no event is lost.
        assert sorted(profiler._merged([times[:cut], times[cut:]], float)) == sorted(times)


def test_a_look_for_growth_is_not_traced(kernel):
    """Traced, it would take several times as long, and the next look would be put off by seconds."""
    kernel.run("""
from nbmem.tensors.allocations.recorder import Recorder
from nbmem.tensors.running.watch import RunningWatch
looks, RunningWatch._look = [], lambda *_, **__: looks.append(Recorder.active._tracer._awake)
def step():
    looks.clear()
    looks.append(Recorder.active._tracer._awake)
    RunningWatch._active._stepped()
    return looks[:2]""")

    kernel.run("%%memtrack\ntraced = step()")

    assert kernel.value("traced") == [True, False]

"""Time that nbmem adds, beside the tools that people use today."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import statistics
import textwrap
from collections.abc import Callable, Iterator
from typing import TypeVar

from benchmarks import even_speed, workloads
from benchmarks.even_speed import Timing
from benchmarks.harness import LOAD, Figure, interleaved, kernel, ratios, seconds
from tests.support.kernel import Kernel

T = TypeVar("T")
EXPERIMENT = "from ipyexperiments import IPyExperimentsCPU\nexperiment = IPyExperimentsCPU()"
_MEMRAY = "`%%memray_flamegraph`"
# Loops are sized by time, or a report's fixed cost would weigh more on a faster machine.
LOOP_SECONDS, _SHORT_SECONDS, _LONG_SECONDS = 4, 1, 15


def load() -> Iterator[Figure]:
    ours, torch = [], []
    for _ in range(7):
        with kernel("pass") as running:
            ours.append(seconds(running, LOAD))
            torch.append(seconds(running, "import torch"))
    yield Figure("`%load_ext nbmem`", [1000 * value for value in ours], " ms")
    yield Figure("`%load_ext nbmem`, against `import torch`", ratios(ours, torch), "x", 0.15)


def _race(setup: str, contenders: dict[str, tuple[list[str], str]], rounds: int) -> dict[str, list[float]]:
    """Each contender has its own kernel: its preparing cells, then the cell to time."""
    with contextlib.ExitStack() as stack:
        timers = {
            name: functools.partial(seconds, stack.enter_context(kernel(setup, *prepare)), cell)
            for name, (prepare, cell) in contenders.items()
        }
        return interleaved(timers, rounds)


def wait() -> Iterator[Figure]:
    setup = "import pandas, torch\nlive = [torch.ones(256) for _ in range(1000)]\nmade = []"
    cells = {"an idle cell": "n = 1", "a cell that keeps 4 MiB": "made.append(torch.ones(2**20))"}
    for what, cell in cells.items():
        contenders = {
            "plain": ([], cell),
            "`%memtrack on`": ([LOAD, "%memtrack on"], cell),
            "ipyexperiments": ([EXPERIMENT], cell),
            "`%memit`": (["%load_ext memory_profiler"], f"%memit {cell}"),
        }
        times = _race(setup, contenders, 31)
        plain = statistics.median(times.pop("plain"))
        added = {name: [1000 * (value - plain) for value in values] for name, values in times.items()}
        for name, values in added.items():
            budget = statistics.median(added["ipyexperiments"]) / 10 if "memtrack" in name else None
            yield Figure(f"Wait added to {what}: {name}", values, " ms", budget)


def fixed() -> Iterator[Figure]:
    with kernel(workloads.TRANSFORMER, "step()", LOAD) as running:
        for what, cell in (("an idle cell", "n = 1"), ("a cell that gets a chart", "torch.ones(2**20);")):
            cells = {"plain": cell, "tracked": f"%%memtrack\n{cell}"}
            times = interleaved(
                {name: functools.partial(seconds, running, cell) for name, cell in cells.items()}, 31
            )
            added = [ours - plain for ours, plain in zip(times["tracked"], times["plain"], strict=True)]
            yield Figure(f"`%%memtrack`'s fixed cost, beside a model: {what}", added, " s", 0.1)


def tracked(timer: Callable[[Kernel, str], T], running: Kernel, cell: str) -> T:
    running.run("%memtrack on")
    running.run("pass")  # takes the first census, which later cells inherit
    took = timer(running, cell)
    running.run("%memtrack off")
    return took


def slowdowns(what: str, times: dict[str, list[float]]) -> dict[str, Figure]:
    return {
        name: Figure(f"{what}: {name}", ratios(values, times["plain"]), "x")
        for name, values in times.items()
        if name != "plain"
    }


def loop_lasting(running: Kernel, lasting: float) -> tuple[str, str]:
    """A cell that takes about so many seconds, and its description."""
    running.run("step()\neach = __import__('timeit').Timer(step).autorange()")
    count, took = running.value("each")
    steps = int(lasting * count / took)
    return workloads.loop(steps), f"{steps:,} steps of {1000 * took / count:.3g} ms"


def _loops(
    what: str, setup: str, timer: Callable[[Kernel, str], Timing], lasting: float, rounds: int
) -> tuple[dict[str, Figure], dict[str, Figure]]:
    """By the clock, and at even speed. They share a kernel, as two differ by more than the budgets allow."""
    recording = "with memray.Tracker(destination=memray.FileDestination('out.bin', overwrite=True)):\n"
    with kernel(setup, LOAD, "import memray\n%load_ext memray") as shared:
        loop, size = loop_lasting(shared, lasting)
        cells = {
            "plain": loop,
            "`%%memtrack`": f"%%memtrack\n{loop}",
            _MEMRAY: f"%%memray_flamegraph\n{loop}",
            "memray, with no report": recording + textwrap.indent(loop, "    "),
        }
        timers = {name: functools.partial(timer, shared, cell) for name, cell in cells.items()}
        runs = interleaved({"`%memtrack on`": lambda: tracked(timer, shared, loop), **timers}, rounds)
    clocked = {name: [timing.clocked for timing in timings] for name, timings in runs.items()}
    evened = {name: [timing.evened for timing in timings] for name, timings in runs.items()}
    what = f"{what}, {size}"
    return slowdowns(f"{what}, by the clock", clocked), slowdowns(f"{what}, at even speed", evened)


def _budgeted(figures: dict[str, Figure], always_on: float, detailed: float) -> Iterator[Figure]:
    budgets = {
        "`%memtrack on`": always_on,
        "`%%memtrack`": min(detailed, statistics.median(figures[_MEMRAY].values)),
    }
    for name, figure in figures.items():
        yield dataclasses.replace(figure, budget=budgets.get(name))


def _real(lasting: float, rounds: int) -> tuple[dict[str, Figure], dict[str, Figure]]:
    return _loops("Real loop", workloads.TRANSFORMER + even_speed.GAUGE, even_speed.gauged, lasting, rounds)


def real() -> Iterator[Figure]:
    clocked, evened = _real(LOOP_SECONDS, 11)
    yield from clocked.values()
    yield from _budgeted(evened, 1.02, 1.10)


def short() -> Iterator[Figure]:
    for figures in _real(_SHORT_SECONDS, 21):
        yield from figures.values()


def long() -> Iterator[Figure]:
    for figures in _real(_LONG_SECONDS, 5):
        yield from figures.values()


def tiny() -> Iterator[Figure]:
    timer = even_speed.PausingTimer(workloads.TINY)
    clocked, evened = _loops("Tiny loop", workloads.TINY, timer, LOOP_SECONDS, 9)
    yield from clocked.values()
    yield from _budgeted(evened, 1.05, 1.4)


def peers() -> Iterator[Figure]:
    """These leave a thread or a large heap behind, so each has its own kernel."""
    for what, setup in (("Real loop", workloads.TRANSFORMER), ("Tiny loop", workloads.TINY)):
        with kernel(setup) as plain, kernel(setup, EXPERIMENT) as first, kernel(setup) as second:
            loop, size = loop_lasting(plain, LOOP_SECONDS)
            profiled = "with torch.profiler.profile(profile_memory=True):\n" + textwrap.indent(loop, "    ")
            timers: dict[str, Callable[[], float]] = {
                "plain": functools.partial(seconds, plain, loop),
                "ipyexperiments": functools.partial(seconds, first, loop),
                "torch.profiler": functools.partial(seconds, second, profiled),
            }
            yield from slowdowns(f"{what}, {size}", interleaved(timers, 5)).values()

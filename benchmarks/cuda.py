"""What nbmem costs on CUDA. On the double a step costs only its Python, which is a tracker's worst case."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.harness import LOAD, Figure, interleaved, kernel, seconds
from benchmarks.overhead import LOOP_SECONDS, loop_lasting, slowdowns, tracked
from nbmem.units import MIB
from tests.support.kernel import Kernel

_HISTORY = "torch's memory history, with its default stacks"
_TRACKED = "`%%memtrack`"
_BELOW = "`%%memtrack`, below an earlier peak"


def _at_a_new_peak(running: Kernel, loop: str) -> float:
    running.run("torch.cuda.reset_peak_memory_stats()")
    return seconds(running, f"%%memtrack\n{loop}")


def _below_an_earlier_peak(running: Kernel, loop: str) -> float:
    """Then the allocator's own peak says nothing about any step."""
    running.run("torch.empty(2**30, device='cuda');")
    took = seconds(running, f"%%memtrack\n{loop}")
    running.run("torch.cuda.empty_cache()")
    return took


def _timed(what: str, running: Kernel, loop: str) -> Iterator[Figure]:
    record = "torch.cuda.memory._record_memory_history"
    timers = {
        "`%memtrack on`": lambda: tracked(seconds, running, loop),
        "plain": lambda: seconds(running, loop),
        _TRACKED: lambda: _at_a_new_peak(running, loop),
        _BELOW: lambda: _below_an_earlier_peak(running, loop),
        _HISTORY: lambda: seconds(running, f"{record}()\n{loop}\n{record}(None)"),
    }
    figures = slowdowns(what, interleaved(timers, 7))
    most = min(1.5, statistics.median(figures[_HISTORY].values))
    budgets = {"`%memtrack on`": 1.05, _TRACKED: most, _BELOW: most}
    for name, figure in figures.items():
        yield dataclasses.replace(figure, budget=budgets.get(name))


def resnet() -> Iterator[Figure]:
    with kernel(workloads.CUDA_RESNET, LOAD) as running:
        loop, size = loop_lasting(running, LOOP_SECONDS)
        yield from _timed(f"ResNet-18, {size}", running, loop)


def _in_a_file(what: str, loop: str) -> Iterator[Figure]:
    with kernel(workloads.CUDA_RESNET, LOAD, workloads.ENGINE, "import engine") as running:
        yield from _timed(f"ResNet-18, {what}", running, loop)


def epochs() -> Iterator[Figure]:
    loop = "engine.fit(model, optimizer, engine.loader(30), engine.loader(8), 26)"
    return _in_a_file("26 epochs with validation", loop)


def keeping() -> Iterator[Figure]:
    """No step leaves the blocks as they were, so the whole history is read."""
    return _in_a_file("keeping each loss", "engine.train(model, optimizer, engine.loader(800), [])")


def size() -> Iterator[Figure]:
    """From a kernel that has trained without nbmem, so its imports count too."""
    for count in (300, 3_000):
        with kernel(workloads.CUDA_RESNET, workloads.loop(20)) as running:
            before = running.process.memory_info().rss
            running.run(LOAD)
            running.run("%config NbMem.display = 'text'")
            running.run(f"%%memtrack\n{workloads.loop(count)}", patience=3600)
            grown = running.report()["process"]["peak"] - before
        yield Figure(f"nbmem's own memory over {count:,} ResNet-18 steps", [grown / MIB], " MiB", 50)


def late() -> Iterator[Figure]:
    """One step in 100,000 is larger, and all of it stays below the lifetime peak."""
    larger = "for i in range({0}):\n    step(2**16 if i == {0} - 9 else 1)"
    with kernel(LOAD, workloads.CUDA_LEAST, "step(1)", larger.format(10)) as running:
        theirs = running.value("torch.cuda.max_memory_allocated()")
        running.run("torch.empty(2**30, device='cuda');")
        running.run(f"%%memtrack\n{larger.format(100_000)}", patience=3600)
        use = running.report()["devices"]["cuda:0"]
    off = 100 * abs(use["peak"] - theirs) / theirs if use["peak_exact"] else 100
    yield Figure("The exact peak late in 100,000 fast steps, off torch's by", [off], "%", 0.5)

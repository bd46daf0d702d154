"""How near the truth the peak and the timeline are."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.harness import LOAD, Figure, kernel
from nbmem.units import MIB

_PROFILED = """
optimizer.zero_grad()
with torch.profiler.profile(profile_memory=True) as profile:
    step()
events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
rise = max(__import__("itertools").accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
optimizer.zero_grad()
"""


def peak() -> Iterator[Figure]:
    for name, setup in (("transformer", workloads.TRANSFORMER), ("ResNet", workloads.RESNET)):
        with kernel(LOAD, setup, "step()", _PROFILED, "%%memtrack\nstep()") as running:
            cpu, theirs = running.report()["devices"]["cpu"], running.value("rise")
        off = 100 * abs(cpu["peak"] - cpu["before"] - theirs) / theirs
        yield Figure(
            f"Peak of a {name} step ({theirs / MIB:.0f} MiB), off torch.profiler's by", [off], "%", 0.5
        )
    spike = "torch.ones(200 * 2**18).sum()"
    ours, memit = [], []
    with kernel(LOAD, "import torch", "%load_ext memory_profiler") as running:
        for _ in range(5):
            running.run(f"%%memtrack\n{spike};")
            cpu = running.report()["devices"]["cpu"]
            ours.append((cpu["peak"] - cpu["before"]) / MIB)
            memit += map(float, re.findall(r"increment: (\S+)", running.run(f"%memit {spike}").stdout))
    yield Figure("A 200 MiB spike, as `%%memtrack` sees it", ours, " MiB")
    yield Figure("A 200 MiB spike, as `%memit` sees it", memit, " MiB")


def gap() -> Iterator[Figure]:
    gaps = []
    with kernel(LOAD, "%memtrack on") as running:
        for _ in range(7):
            # One call that never lets go of the GIL, and short enough that no sample is thinned out.
            running.run("%%memtrack\nsum(range(2 * 10**7));")
            (times,) = (s["times"] for s in running.report()["timeline"]["series"] if s["name"] == "process")
            gaps.append(1000 * max(later - earlier for earlier, later in itertools.pairwise(times)))
    yield Figure("Longest gap in the timeline while the GIL is held", gaps, " ms", 25)

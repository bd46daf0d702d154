"""Times a cell so that a shared core's changes of speed, which exceed the budgets, cancel out."""

from __future__ import annotations

import concurrent.futures
import os
import threading
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from benchmarks.harness import seconds
from tests.support.kernel import Kernel

# Add it to a workload whose time goes on large operators, for `gauged`. The product allocates nothing and
# the quickest of three counts, which keeps a tracker's pauses out of it.
GAUGE = """
import statistics, timeit
square, product, readings, bare_step = torch.randn(256, 256), torch.empty(256, 256), [], step
def step():
    bare_step()
    readings.append(min(timeit.repeat(lambda: torch.mm(square, square, out=product), number=1, repeat=3)))
def slowness():
    mean = statistics.mean(readings)
    readings.clear()
    return mean
"""

_BETWEEN_PAUSES = 0.04  # seconds
_WARMING_UP, _TIMED = 4, 4  # steps in each pause


class Timing(NamedTuple):
    clocked: float  # seconds
    evened: float  # in units of the work that it was compared with


def gauged(running: Kernel, cell: str) -> Timing:
    took = seconds(running, cell)
    return Timing(took, took / running.value("slowness()"))


class PausingTimer:
    """Pauses the kernel now and then, and times the `step()` that `setup` defines on the kernel's core.

    A busy host slows Python and small operators by more than a matrix product, so only the very same step
    can stand for a tiny loop. In the kernel a tracker would slow that step too, so it runs in this process.
    """

    def __init__(self, setup: str) -> None:
        variables: dict[str, Any] = {}
        exec(setup, variables)
        self._step: Callable[[], None] = variables["step"]

    def __call__(self, running: Kernel, cell: str) -> Timing:
        """The pauses are left out of both times."""
        ended = threading.Event()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            timing = pool.submit(self._follow, running.process, ended)
            try:
                running.run(cell, patience=3600)
            finally:
                ended.set()
            return timing.result()

    def _follow(self, kernel: psutil.Process, ended: threading.Event) -> Timing:
        clocked = evened = 0.0
        is_over = False
        while not is_over:
            start = time.perf_counter()
            is_over = ended.wait(_BETWEEN_PAUSES)
            kernel.suspend()
            try:
                ran = time.perf_counter() - start
                os.sched_setaffinity(0, {kernel.cpu_num()})  # of this thread alone
                timeit.timeit(self._step, number=_WARMING_UP)
                clocked += ran
                evened += ran * _TIMED / timeit.timeit(self._step, number=_TIMED)
            finally:
                kernel.resume()
        return Timing(clocked, evened)

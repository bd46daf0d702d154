"""Kernels, interleaved timing and figures."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tests.support.kernel import Kernel

T = TypeVar("T")
LOAD = "%load_ext nbmem"


@dataclass(frozen=True)
class Figure:
    what: str
    values: Sequence[float]
    unit: str
    budget: float | None = None  # the most that the median may be

    @property
    def missed(self) -> bool:
        return self.budget is not None and statistics.median(self.values) > self.budget

    def __str__(self) -> str:
        spread = (
            f" ({_short(min(self.values))} to {_short(max(self.values))})" if len(self.values) > 1 else ""
        )
        budget = "" if self.budget is None else f"{_short(self.budget)}{self.unit}" + " MISSED" * self.missed
        return f"| {self.what} | {_short(statistics.median(self.values))}{self.unit}{spread} | {budget} |"


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 20 else f"{value:.2f}".rstrip("0").rstrip(".")


@contextlib.contextmanager
def kernel(*cells: str) -> Iterator[Kernel]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Kernel(Path(folder), env={"NBMEM_STRICT": "1"})) as started,
    ):
        for cell in cells:
            started.run(cell)
        yield started


def seconds(running: Kernel, cell: str) -> float:
    """What the user waits, from sending the cell until the kernel is idle."""
    start = time.perf_counter()
    running.run(cell, patience=3600)
    return time.perf_counter() - start


def interleaved(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each contender once a round, in rotating order, after a round of warming up."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds + 1):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def ratios(values: Sequence[float], base: Sequence[float]) -> list[float]:
    return [value / other for value, other in zip(values, base, strict=True)]

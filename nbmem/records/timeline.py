"""Memory over time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Series:
    """Bytes over time, named `process`, `tensors`, `workers`, `shared`, or after a device: `cuda:0`."""

    name: str
    times: tuple[float, ...]
    values: tuple[int, ...]
    limit: int | None = None  # the level at which it runs out


@dataclass(frozen=True)
class Mark:
    time: float
    kind: Literal["peak", "finding", "epoch"]
    label: str


@dataclass(frozen=True)
class Timeline:
    """Every time in it is seconds after `started`, which is seconds since the epoch."""

    started: float
    series: tuple[Series, ...] = ()
    lines: tuple[tuple[float, int], ...] = field(default=(), repr=False)  # from this time on, this line ran
    marks: tuple[Mark, ...] = ()


def thinned(
    name: str, times: Sequence[float], values: Sequence[int], points: int, limit: int | None = None
) -> Series:
    """At most `points` samples: both ends, and the lowest and highest of each stretch, so no peak is lost."""
    keep: Sequence[int] = range(len(times))
    if len(times) > points:
        stretches = max(1, (points - 2) // 2)
        width = (times[-1] - times[0]) / stretches or 1.0
        groups: dict[int, list[int]] = {}
        for index, time in enumerate(times):
            groups.setdefault(min(stretches - 1, int((time - times[0]) / width)), []).append(index)
        extremes = {pick(group, key=values.__getitem__) for group in groups.values() for pick in (min, max)}
        keep = sorted({0, len(times) - 1, *extremes})
    return Series(name, tuple(round(times[i], 4) for i in keep), tuple(values[i] for i in keep), limit)

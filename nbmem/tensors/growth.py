"""Accounts for the process's growth, and for what allocators keep."""

from __future__ import annotations

import collections
from typing import NamedTuple

from nbmem.devices import registry
from nbmem.host import heap, process
from nbmem.records.accelerators import Accelerator
from nbmem.records.memory import Slack
from nbmem.records.tensors import Growth
from nbmem.tensors.blocks import total
from nbmem.tensors.census import Census
from nbmem.tensors.rows import changes
from nbmem.units import MIB

_MOST_VARIABLES = 12


class Gauges(NamedTuple):
    resident: int
    free_heap: int | None
    accelerators: dict[str, Accelerator]


def read_gauges() -> Gauges:
    return Gauges(process.resident(), heap.free_heap(), {use.device: use for use in registry.usage()})


def growth(before: Census, after: Census, start: Gauges, end: Gauges) -> Growth:
    tensors = after.by_device()["cpu"] - before.by_device()["cpu"]
    sums: collections.Counter[str] = collections.Counter()
    for sign, blocks in zip((1, -1), changes(before.arrays, after.arrays), strict=True):
        for block in blocks:
            sums[block.trail.root] += sign * block.bytes
    largest = sorted(sums.items(), key=lambda item: -abs(item[1]))[:_MOST_VARIABLES]
    variables = {name: size for name, size in largest if abs(size) >= MIB}
    free = None if start.free_heap is None or end.free_heap is None else end.free_heap - start.free_heap
    rest = end.resident - start.resident - tensors - sum(variables.values()) - (free or 0)
    return Growth(tensors, variables, free, rest)


def slack(before: Census, after: Census, start: Gauges, end: Gauges) -> tuple[Slack, ...]:
    released = collections.Counter(before.by_device())
    released.subtract(after.by_device())
    released["cpu"] += total(before.arrays.values()) - total(after.arrays.values())
    found = []
    if end.free_heap is not None:
        grown = end.free_heap - (start.free_heap or 0)
        found.append(Slack("cpu", end.free_heap, grown, end.resident, released["cpu"]))
    for device, use in end.accelerators.items():
        grown = cached(use) - cached(start.accelerators.get(device))
        found.append(Slack(device, cached(use), grown, use.reserved or 0, released[device]))
    return tuple(found)


def cached(use: Accelerator | None) -> int:
    """What emptying the device's cache would return."""
    if use is None or use.reserved is None or use.allocated is None:
        return 0
    return max(0, use.reserved - use.allocated - (use.fragmented or 0))

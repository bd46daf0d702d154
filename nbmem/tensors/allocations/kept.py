"""Labels the blocks that earlier steps left in a container, from the few that were seen there."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping

from nbmem.tensors.allocations.alive import Allocation
from nbmem.tensors.allocations.step import Step


def label_kept(step: Step, events: int, seen: Iterable[Allocation]) -> None:
    """At that moment of the step. `seen` are blocks that were found in a container, the latest last.

    Equal steps make what they keep at equal intervals, counted in events. So two neighbours in a container
    give the places of the others, for as long as a block of their size is alive at each.
    """
    groups: dict[tuple[str | None, int], dict[int, Allocation]] = collections.defaultdict(dict)
    for block in seen:
        groups[block.keeper, block.asked][block.first] = block
    alive = {block.first: block for block in step.alive_after(events) if block.part is None} if groups else {}
    for (keeper, _), members in groups.items():
        traced = [block for block in members.values() if _is_traced(block)]
        original = traced[0] if len({block.place for block in traced}) == 1 else None
        done: set[int] = set()
        for earlier, later in itertools.pairwise(sorted(members)):
            interval = later - earlier
            for block in _in_line(members[later], interval, alive, done):
                if block.first > step.first + events - interval:
                    continue  # its own step is not over
                if block.keeper == keeper or (block.keeper is None and not _is_traced(block)):
                    block.holder = keeper
                    if original is not None and not _is_traced(block):
                        block.place = original.place
                        block.copy_saving(original)


def _in_line(
    start: Allocation, interval: int, alive: Mapping[int, Allocation], done: set[int]
) -> Iterator[Allocation]:
    """It and the blocks of its size at that interval on either side, up to any that were reached before."""
    for first, stride in ((start.first, interval), (start.first - interval, -interval)):
        for number in itertools.count(first, stride):
            block = alive.get(number)
            if block is None or block.asked != start.asked or (number in done and number != start.first):
                break
            done.add(number)
            yield block


def _is_traced(block: Allocation) -> bool:
    return block.place is not None and block.place.traced

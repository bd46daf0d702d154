"""Labels the blocks that earlier steps left in a container, from those that traced steps left there."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from nbmem.tensors.allocations.alive import Allocation
from nbmem.tensors.allocations.places import INDEX
from nbmem.tensors.allocations.step import Step


def label_kept(step: Step, events: int, seen: Iterable[Allocation], step_length: int) -> None:
    """At that moment of the step. `seen` are blocks that were found in a container.

    An untraced block is taken for one more of those, if it lasts as they do and has their size. Where
    two containers have blocks of that size, it gets no label.
    """

    def lasts(block: Allocation) -> bool:
        return block.last - block.first > 2 * step_length  # a variable keeps its tensor for one step

    originals: dict[tuple[int, bool], dict[str, Allocation]] = collections.defaultdict(dict)
    for block in filter(lasts, seen):
        if block.keeper and block.part is None and block.place and block.place.traced:
            originals[block.asked, block.backward][INDEX.sub("*", block.keeper)] = block
    for block in filter(lasts, step.alive_after(events)) if originals and step_length else ():
        alike = originals.get((block.asked, block.backward), {})
        is_traced = block.place is not None and block.place.traced
        if block.part is not None or (is_traced and step.first + events - block.first < step_length):
            continue  # it may not be in the container yet
        keeper = INDEX.sub("*", block.keeper) if block.keeper else None
        if keeper is None and len(alike) == 1:
            ((name, original),) = alike.items()
            keeper = name if not is_traced or block.place == original.place else None
        if keeper is not None:
            block.holder = keeper
            if keeper in alike and not is_traced:
                original = alike[keeper]
                block.place, block.saved, block.released = original.place, original.saved, original.released

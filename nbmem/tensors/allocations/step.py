"""One training step's allocations and frees on one device."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbmem.tensors.allocations.alive import Allocation, Part
from nbmem.tensors.allocations.places import Layer, Line


class Stretch(NamedTuple):
    """A step's events from `start` up to `stop`."""

    phase: str | None
    start: int
    stop: int


@dataclass(slots=True, eq=False)
class Step:
    first: int  # the ledger's number for its first event
    sizes: list[int]  # negative for a free
    subjects: list[Allocation | None]
    levels: list[int]  # after no event, after one, and so on
    stretches: list[Stretch]
    guessed: bool = False  # its frees had no addresses, so each may have been matched with a twin
    backward_line: Line | None = None  # of the user's call
    others: list[Allocation] = field(default_factory=list)  # with at least all that outlived it

    def __len__(self) -> int:
        return len(self.sizes)

    def stretch(self, phase: str) -> Stretch | None:
        return next((stretch for stretch in self.stretches if stretch.phase == phase), None)

    def made(self, start: int, stop: int) -> Iterator[tuple[int, Allocation]]:
        """The blocks that these events made, each with its event."""
        for at in range(start, stop):
            if self.sizes[at] > 0 and (block := self.subjects[at]) is not None:
                yield at, block

    def alive_after(self, events: int) -> list[Allocation]:
        """Without those from before the measurement."""
        moment = self.first + events
        blocks = dict.fromkeys(itertools.chain(self.others, filter(None, self.subjects)))
        return [block for block in blocks if block.older is None and block.first < moment <= block.last]

    def part_of(self, block: Allocation, events: int) -> Part:
        """At that moment. A batch or an output is an activation only until its backward pass is over."""
        if block.part is not None or not block.saved:
            return block.known_part() or "other"
        backward = self.stretch("backward")
        is_left_over = block.released is not None and block.released <= self.first and not block.reused
        is_over = is_left_over or (backward is not None and events >= backward.stop)
        return block.known_part(after_backward=is_over) or "other"

    def released_by_backward(self) -> list[Allocation]:
        """The blocks that it made before its backward pass, and freed in that."""
        backward = self.stretch("backward")
        return [
            block for _, block in self.made(0, backward.start if backward else 0) if block.ended_in_backward
        ]

    def swap_makings(self, one: Allocation, other: Allocation) -> None:
        """Of two blocks of one size that it made."""
        self.subjects[one.first - self.first], self.subjects[other.first - self.first] = other, one
        one.first, other.first = other.first, one.first
        one.backward, other.backward = other.backward, one.backward

    def is_traced(self) -> bool:
        """Whether the tracer saw its forward pass begin."""
        return self.stretch("forward") is not None

    def is_labelled(self, stretch: Stretch | None = None) -> bool:
        """Whether blocks were made from its forward pass on, or in that stretch, and all under the tracer."""
        _, start, stop = stretch or (None, (self.stretch("forward") or self.stretches[0]).start, len(self))
        places = [block.place for _, block in self.made(start, stop)]
        return bool(places) and all(place and place.traced for place in places)

    def guess_forward(self) -> None:
        """Take it to have begun with the first block that the backward pass went on to release."""
        for index, (lead, following) in enumerate(itertools.pairwise(self.stretches)):
            if following.phase == "backward":
                released = (at for at, block in self.made(lead.start, lead.stop) if block.ended_in_backward)
                if (start := next(released, None)) is not None:
                    halves = Stretch(None, lead.start, start), Stretch("forward", start, lead.stop)
                    self.stretches[index : index + 1] = halves
                return

    def saved_by_layer(self, sizes: Sequence[int], shift: int = 0) -> collections.Counter[Layer | None]:
        """Activations when forward held most of them, if event `n` had the size `sizes[n + shift]`."""
        forward = self.stretch("forward")
        if forward is None:
            return collections.Counter()
        alive: dict[Allocation, int] = {}
        most: dict[Allocation, int] = {}
        level = highest = 0
        for at in range(forward.start, forward.stop):
            if (block := self.subjects[at]) is None or block.known_part() != "activations":
                continue
            if self.sizes[at] > 0:
                alive[block] = size = block.asked if sizes[at + shift] == block.size else sizes[at + shift]
                level += size
            elif block in alive:
                if level > highest:
                    highest, most = level, dict(alive)
                level -= alive.pop(block)
        sums: collections.Counter[Layer | None] = collections.Counter()
        for block, size in (alive if level > highest else most).items():
            sums[block.place.layer if block.place else None] += size
        return sums

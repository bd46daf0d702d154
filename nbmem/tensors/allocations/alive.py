"""The allocations that are alive on one device, by address, or by size where addresses were not recorded."""

from __future__ import annotations

import bisect
import collections
import itertools
import operator
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from nbmem.tensors.allocations.places import Label, Layer, Place
from nbmem.tensors.census.storages import Role, Storage

Part = Role | Literal["workspace"]
_ADDRESS = operator.attrgetter("address")
_LASTING = ("parameters", "optimizer")
_MOST_GUESSES = 64
_MOST_KEPT = 5_000  # blocks seen in containers


# By whether a block was made, and whether it was freed, during a backward pass.
_PARTS: dict[tuple[bool, bool], Part] = {
    (False, True): "activations",
    (True, False): "gradients",
    (True, True): "temporaries",
    (False, False): "temporaries",
}


@dataclass(slots=True, eq=False)
class Allocation:
    size: int
    asked: int  # of `size`; the rest is the allocator's rounding
    first: int = -1  # the ledger's number for the event that made it
    backward: bool = False  # made during a backward pass
    place: Place | None = None
    last: int = sys.maxsize  # and for the one that freed it
    ended_in_backward: bool | None = None  # None unless its free was followed
    made: int | None = None  # perf_counter_ns, if it outlived the batch of events that made it
    line: int | None = None  # the cell's; likewise
    part: Part | None = None
    saved: bool = False  # an autograd graph was seen to hold it
    released: int | None = None  # the first event after that graph's backward pass, if it outlived the pass
    reused: bool = False  # and a later graph saved it too
    holder: str | None = None
    keeper: str | None = None  # its place in a container, after its step
    owner: Layer | None = None
    older: Storage | None = None  # what it was, if it is from before the start
    survivor: Storage | None = None  # and what it is at the end

    def copy_saving(self, original: Allocation) -> None:
        """From the block that was made at the same point of another step."""
        self.saved = original.saved
        self.released = original.released and original.released - original.first + self.first

    def known_part(self, *, after_backward: bool = False) -> Part | None:
        """The one that it was given, or else the one that its life suggests."""
        if self.part is not None:
            return self.part
        if self.saved and (self.released is None or not after_backward):
            return "activations"
        if self.ended_in_backward is None:
            return None
        part = _PARTS[self.backward, self.ended_in_backward]
        return "other" if self.first < 0 and part == "temporaries" else part


class Alive:
    """A block from before the start gets an allocation only when touched, since there may be very many.

    A free without an address could be of any block of its size. So from then on all of that size are
    known by size alone, and a free is taken to end the latest.
    """

    def __init__(self, blocks: Sequence[Storage], parts: Mapping[Role, int]) -> None:
        """`parts` sums the `blocks`."""
        self._untouched = dict(zip(map(_ADDRESS, blocks), blocks, strict=True))
        self.untouched_parts: collections.Counter[Part] = collections.Counter(dict(parts.items()))
        self.touched: list[Allocation] = []  # those taken from there, even if they have ended
        self.kept: collections.deque[Allocation] = collections.deque(maxlen=_MOST_KEPT)  # those with a keeper
        self.by_address: dict[int, Allocation] = {}
        self.by_size: dict[int, list[Allocation]] = collections.defaultdict(list)
        self._untouched_sizes: dict[int, list[int]] | None = None

    def __iter__(self) -> Iterator[Allocation]:
        return itertools.chain(self.by_address.values(), *self.by_size.values())

    def untouched(self) -> Collection[Storage]:
        return self._untouched.values()

    def addresses(self) -> list[int]:
        return [*self._untouched, *self.by_address]

    def among(self, addresses: Iterable[int]) -> set[int]:
        """Those of these addresses at which a block is alive."""
        return {address for address in addresses if address in self.by_address or address in self._untouched}

    def at(self, address: int) -> Allocation | None:
        if (block := self._untouched.pop(address, None)) is not None:
            self.untouched_parts[block.role] -= block.bytes
            self.touched.append(Allocation(block.bytes, block.bytes, part=block.role, older=block))
            self.by_address.setdefault(address, self.touched[-1])
        return self.by_address.get(address)

    def remove(self, address: int, size: int) -> Allocation | None:
        found = self.at(address)
        if found is not None and found.size == size:
            return self.by_address.pop(address)
        return self.by_size[size].pop() if self.by_size.get(size) else None

    def forget_addresses(self, sizes: set[int]) -> None:
        if self._untouched_sizes is None:
            self._untouched_sizes = collections.defaultdict(list)
            for address, block in self._untouched.items():
                self._untouched_sizes[block.bytes].append(address)
        for size in sizes & self._untouched_sizes.keys():
            for address in self._untouched_sizes.pop(size):
                self.at(address)
        moved = [address for address, allocation in self.by_address.items() if allocation.size in sizes]
        for size in {self._forget(address) for address in moved}:
            self.by_size[size].sort(key=_likelihood_of_ending)

    def _forget(self, address: int) -> int:
        allocation = self.by_address.pop(address)
        self.by_size[allocation.size].append(allocation)
        return allocation.size

    def tag(self, places: Iterable[tuple[int, int]], part: Part) -> None:
        """Give a part to the blocks at these addresses, of these sizes."""
        unplaced: collections.Counter[int] = collections.Counter()
        for address, size in set(places):
            if (allocation := self.at(address)) is not None:
                allocation.part = part
            elif self.by_size.get(size):
                unplaced[size] += 1
        for size, count in unplaced.items():
            alike = self.by_size[size]
            free = [one for one in alike if one.part is None and not one.backward]
            lacking = max(0, count - sum(one.part == part for one in alike))
            # Parameters are made before the other blocks of their size, and an optimizer's state after.
            for allocation in (free if part == "parameters" else free[::-1])[:lacking]:
                allocation.part = part
            alike.sort(key=_likelihood_of_ending)

    def label(self, label: Label, event: int) -> None:
        """`event` is the ledger's number for the next one."""
        block = self.at(label.address)
        if block is None or block.asked != label.bytes:
            block = _likeliest(self.by_size.get(label.bytes, ()), label)
        if block is None:
            return
        if label.released:
            block.released = event
        elif label.kept:
            if block.part is None and block.keeper != label.holder:
                self.kept.append(block)
            block.keeper = label.holder
        elif label.role == "activations":
            block.released, block.reused = None, block.reused or block.released is not None
            # A batch that is a slice of the data does not make all the data an activation.
            block.saved |= label.whole or bool(block.place and block.place.layer)
        elif label.role is not None:
            block.part, block.owner, block.holder = label.role, label.owner, label.holder
        else:
            block.holder = block.holder or label.holder

    def match(self, blocks: Sequence[Storage]) -> tuple[dict[int, int | None], list[Storage]]:
        """Give survivors their parts from a census. Returns lines by address, and the unmatched blocks."""
        starts = sorted(self.addresses()) if any(block.borrowed for block in blocks) else []
        lines: dict[int, int | None] = {}
        by_size: dict[int, list[Storage]] = collections.defaultdict(list)
        unmatched: list[Storage] = []
        for block in blocks:
            if (allocation := self._under(block, starts)) is not None:
                lines[block.address] = allocation.line
                if allocation.part in (None, "other"):
                    allocation.part = block.role
                allocation.survivor = block
            else:
                (by_size[block.bytes] if self.by_size.get(block.bytes) else unmatched).append(block)
        for size, alike in by_size.items():
            lines |= dict.fromkeys(map(_ADDRESS, alike), _match_by_size(self.by_size[size], alike))
            unmatched += alike[len(self.by_size[size]) :]
        return lines, unmatched

    def _under(self, block: Storage, starts: list[int]) -> Allocation | None:
        """The allocation that a block is, or is a part of, as each weight is of its mapped file."""
        inside = block.borrowed and (at := bisect.bisect(starts, block.address))
        address = starts[at - 1] if inside else block.address
        allocation = self.at(address)
        if allocation is None or block.address + block.bytes > address + allocation.size:
            return None
        return allocation if inside or allocation.asked == block.bytes else None


def _likeliest(alike: Sequence[Allocation], label: Label) -> Allocation | None:
    """Which of the blocks that are known only by their size is meant. Only the latest few are looked at."""
    latest = alike[: -_MOST_GUESSES - 1 : -1]
    if label.role == "activations":
        return next((one for one in latest if one.part is None and not (one.saved or one.backward)), None)
    if label.released:
        return next((one for one in latest if one.saved and one.released is None), None)
    if label.kept:
        return None
    if label.role is None:
        return next((one for one in latest[:1] if one.part is None), None)
    if any(
        one.holder == label.holder and one.owner is label.owner and one.part == label.role for one in latest
    ):
        return None
    made_then = (one for one in latest if one.part is None and one.backward and label.role == "gradients")
    known = (one for one in latest if one.part == label.role and one.owner is None)
    return next(itertools.chain(known, made_then), None)


def _likelihood_of_ending(allocation: Allocation) -> tuple[bool, int]:
    return allocation.part not in _LASTING, allocation.made or 0


def _match_by_size(allocations: list[Allocation], blocks: list[Storage]) -> int | None:
    """Share out the blocks' roles. Returns their line, if all that were made since the start have one."""
    roles: collections.Counter[Part | None] = collections.Counter(block.role for block in blocks)
    roles.subtract(allocation.part for allocation in allocations)
    unknown = [allocation for allocation in allocations if allocation.part is None]
    unknown.sort(key=lambda allocation: not allocation.backward)
    spare = sorted(roles.elements(), key=lambda role: role != "gradients")
    for allocation, role in zip(unknown, spare, strict=False):
        allocation.part = role
    lines = {allocation.line for allocation in allocations if allocation.made is not None}
    return lines.pop() if len(lines) == 1 else None

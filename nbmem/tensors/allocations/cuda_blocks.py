"""Replays a card's trace through the caching allocator's rules, to learn the size of each block.

A trace gives the bytes that were asked for. `max_memory_allocated` counts blocks, which are larger.
"""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nbmem.faults import tolerate
from nbmem.tensors.allocations.events import Held
from nbmem.units import MIB

Entry = Mapping[str, Any]
_UNIT = 512  # every block is a multiple of this
_SMALL = MIB  # the largest block that comes from a small segment, and the most that is never split off
FACTS = operator.itemgetter("addr", "size", "action")
_ADDRESS = operator.itemgetter("addr")
_MOST_TRIES = 200  # places at which the first entry comes again, in the search for a period


def blocks_in_use(segments: Iterable[Entry]) -> dict[int, Held]:
    return {
        block["address"]: Held(block["size"], block["requested_size"])
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }


def _period(entries: Sequence[Entry]) -> int | None:
    """After how many entries they repeat, from the first to the last."""
    with tolerate(KeyError, ValueError, IndexError):  # an entry of a failure has no address
        addresses, period = list(map(_ADDRESS, entries)), 0  # they are quick to read, and rule most out
        for _ in range(_MOST_TRIES):
            period = addresses.index(addresses[0], period + 1, len(addresses) // 2)
            if all(map(operator.eq, itertools.islice(addresses, period, None), addresses)):
                facts = list(map(FACTS, entries))
                return period if facts[period:] == facts[:-period] else None
    return None


class Replay:
    """Starts from a snapshot's `segments`. The events of the entries replayed collect in its lists."""

    def __init__(self, segments: Sequence[Entry]) -> None:
        self._blocks = {address: held.size for address, held in blocks_in_use(segments).items()}
        self.level = sum(self._blocks.values())
        # Where a free stretch of a large segment can end: at a block that is taken, or with the segment.
        large = [segment for segment in segments if segment["segment_type"] == "large"]
        taken = [b["address"] for segment in large for b in segment["blocks"] if b["state"] != "inactive"]
        self._bounds = sorted([*taken, *(segment["address"] + segment["total_size"] for segment in large)])
        self.entries: list[Entry] = []
        self.addresses: list[int] = []
        self.asked: list[int] = []
        self.sizes: list[int] = []
        # The entries and the events of one round, if the latest entries were nothing but rounds.
        self.round: tuple[int, int] | None = None
        self.delays = 0  # frees that did not complete at once, because another stream used the block

    def state(self) -> int:
        """A digest of the blocks, and of the free stretches between them."""
        return hash((frozenset(self._blocks.items()), *self._bounds))

    def run(self, entries: Sequence[Entry], settings: Entry, *, completions: bool) -> None:
        """Without `completions`, the trace lacks those entries, and a free is taken to complete at once.

        A training loop soon repeats itself to the address. If a round of it leaves the blocks as they
        were, then each later round gives the same events, and need not be replayed.
        """
        self.round = None
        if period := _period(entries):
            before, known = (self._blocks.copy(), self._bounds.copy()), len(self.sizes)
            self._run(entries[:period], settings, completions)
            entries = entries[period:]
            if before == (self._blocks, self._bounds):
                rounds = len(entries) // period
                self._repeat(known, entries[: rounds * period], period)
                entries = entries[rounds * period :]
        self._run(entries, settings, completions)

    def _repeat(self, first: int, entries: Sequence[Entry], period: int) -> None:
        """The events from `first` on, once for each `period` of these entries."""
        self.round = period, len(self.sizes) - first
        for column in (self.addresses, self.sizes, self.asked):
            column += column[first:] * (len(entries) // period)
        are_events = [entry["action"] in ("alloc", "free_requested") for entry in entries[:period]]
        self.entries += itertools.compress(entries, itertools.cycle(are_events))

    def _run(self, entries: Iterable[Entry], settings: Entry, completions: bool) -> None:
        blocks, bounds, known = self._blocks, self._bounds, len(self.sizes)
        events, addresses, sizes, requests = self.entries, self.addresses, self.sizes, self.asked
        freed = None
        for entry in entries:
            action = entry["action"]
            if action == "alloc":
                address, asked = entry["addr"], entry["size"]
                if (size := -(-asked // _UNIT) * _UNIT) > _SMALL:
                    size = self._take_large(address, size, settings)
                blocks[address], freed = size, None
            elif action == "free_requested":
                address = freed = entry["addr"]
                size, asked = -blocks.pop(address, 0), 0
                if not completions and size < -_SMALL:
                    at = bisect.bisect_left(bounds, address)
                    del bounds[at : at + (bounds[at : at + 1] == [address])]
            else:
                self.delays += action == "free_completed" and entry["addr"] != freed
                if entry["size"] > _SMALL:
                    self._move_bound(action, entry)
                continue
            events.append(entry)
            addresses.append(address)
            sizes.append(size)
            requests.append(asked)
        self.level += sum(self.sizes[known:])

    def _take_large(self, address: int, size: int, settings: Entry) -> int:
        """A block takes the whole free stretch, unless enough is left over to be worth splitting off."""
        at = bisect.bisect(self._bounds, address)
        self._bounds.insert(at, address)
        if settings.get("expandable_segments") or at + 1 == len(self._bounds):
            return size
        room = self._bounds[at + 1] - address
        may_split = not 0 < settings.get("max_split_size", -1) <= size
        return size if may_split and room - size > _SMALL else max(size, room)

    def _move_bound(self, action: str, entry: Entry) -> None:
        if action == "segment_alloc":
            bisect.insort(self._bounds, entry["addr"] + entry["size"])
        elif action in ("free_completed", "segment_free"):
            bound = entry["addr"] + (entry["size"] if action == "segment_free" else 0)
            at = bisect.bisect_left(self._bounds, bound)
            if self._bounds[at : at + 1] == [bound]:
                del self._bounds[at]

"""Replays a card's trace through the caching allocator's rules, to learn the size of each block.

A trace gives the bytes that were asked for. `max_memory_allocated` counts blocks, which are larger.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbmem.tensors.allocations.events import Held
from nbmem.units import MIB

Entry = Mapping[str, Any]
_UNIT = 512  # every block is a multiple of this
_SMALL = MIB  # the largest block that comes from a small segment, and the most that is never split off


class Events(NamedTuple):
    """A trace's allocations and frees, as columns."""

    entries: Sequence[Entry]
    sizes: Sequence[int]  # of the blocks; negative for a free
    addresses: Sequence[int]
    asked: Sequence[int]


def blocks_in_use(segments: Iterable[Entry]) -> dict[int, Held]:
    return {block["address"]: Held(block["size"], block["requested_size"]) for block in _in_use(segments)}


def _in_use(segments: Iterable[Entry]) -> list[Entry]:
    return [
        block for segment in segments for block in segment["blocks"] if block["state"] == "active_allocated"
    ]


class Replay:
    """Starts from a snapshot's `segments`."""

    def __init__(self, segments: Sequence[Entry]) -> None:
        self._blocks = {block["address"]: block["size"] for block in _in_use(segments)}
        self.level = sum(self._blocks.values())
        # Where a free stretch of a large segment can end: at a block that is taken, or with the segment.
        large = [segment for segment in segments if segment["segment_type"] == "large"]
        taken = [b["address"] for segment in large for b in segment["blocks"] if b["state"] != "inactive"]
        self._bounds = sorted([*taken, *(segment["address"] + segment["total_size"] for segment in large)])
        self.delays = 0  # frees that did not complete at once, because another stream used the block

    def state(self) -> int:
        """A digest of the blocks, and of the free stretches between them."""
        return hash((frozenset(self._blocks.items()), *self._bounds))

    def run(self, entries: Iterable[Entry], settings: Entry, *, completions: bool) -> Events:
        """Without `completions`, the trace lacks those entries, and a free is taken to complete at once."""
        blocks, bounds = self._blocks, self._bounds
        events, addresses, sizes, requests = [], [], [], []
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
        self.level += sum(sizes)
        return Events(events, sizes, addresses, requests)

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

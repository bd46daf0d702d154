"""Pairs a card's trace with the block sizes that the CPU's profiler recorded, which spares a replay.

That profiler has no addresses and misses other threads, so it serves only if it has every event.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import overload

from nbmem.tensors.allocations.cuda_blocks import Entry, Events

_ACTION, _ADDRESS, _ASKED = map(operator.itemgetter, ("action", "addr", "size"))
_IS_EVENT = frozenset({"alloc", "free_requested"}).__contains__
_CHECKED = 61  # one event in so many. A prime, so that it does not keep to one point of a step


def paired(trace: list[Entry], sizes: list[int], *, only_events: bool) -> Events | None:
    """`only_events` says that the trace has every event, and usually nothing else.

    The sizes of two threads are put in order by the wall clock, which may have been set meanwhile.
    """
    if not (only_events and len(trace) == len(sizes)):
        trace = list(itertools.compress(trace, map(_IS_EVENT, map(_ACTION, trace))))
    if len(trace) != len(sizes) or not all(map(_agree, trace[::_CHECKED], sizes[::_CHECKED])):
        return None
    return Events(trace, sizes, list(map(_ADDRESS, trace)), _Asked(trace))


def _agree(entry: Entry, size: int) -> bool:
    return bool((entry["action"] == "alloc") == (size > 0) and entry["size"] <= abs(size))


class _Asked(Sequence[int]):
    """Looked up on demand, since most steps are never followed."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        if isinstance(index, slice):
            return list(map(_ASKED, self._entries[index]))
        return int(_ASKED(self._entries[index]))

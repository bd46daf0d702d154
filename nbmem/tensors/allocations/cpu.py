"""The CPU's events: torch's profiler on the cell's thread, and weak references for what it misses."""

from __future__ import annotations

import bisect
import collections
import itertools
import operator
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from nbmem.cleanup import Cleanup
from nbmem.devices import registry
from nbmem.tensors.allocations.events import Batch, Gap
from nbmem.tensors.census.storages import Storage
from nbmem.torch_private.profiler import Profiler, Recording
from nbmem.torch_private.symbols import SizeTable

OWN_PROFILER = "torch's profiler was in use for some of the time"
SWAPPED = "a storage changed its memory, and torch did not report the old memory's end"
# Unread, a recording grows without bound. Each read costs milliseconds, so they come as seldom as
# the rate of events allows.
_FIRST_PAUSE, _PAUSE_FOR_SIZES, _LONGEST_PAUSE = 0.02, 0.1, 0.25  # seconds
_EVENTS_PER_READ, _SIZES_PER_READ = 2_000, 5_000  # with addresses, and without
# Events with addresses are slow to read, so they are paid for from a credit that grows with time.
# While the peak still rises, it may be overdrawn.
_CREDIT, _CREDIT_PER_SECOND, _MOST_CREDIT, _OVERDRAFT = 3_000, 2_000, 10_000, 12_000
_MOST_LISTED = 5_000  # older blocks to enter in the allocator's table, which is slow; the largest go first
_ADDRESS, _BYTES = operator.attrgetter("address"), operator.attrgetter("bytes")
_NOTHING = Recording([], int, [])


class CpuSource:
    """`older` are the blocks from before the start, `peak` gives the ledger's peak so far, and `read_now`
    has the recorder call `read`."""

    def __init__(
        self,
        torch: Any,
        older: Sequence[Storage],
        undo: Cleanup,
        peak: Callable[[], int],
        read_now: Callable[[], None],
    ) -> None:
        self._thread, self._peak, self._read_now = threading.get_ident(), peak, read_now
        self._profiler, self._table = Profiler(torch, undo, self._give_way, read_now), SizeTable()
        self._giving_way, self._gap = False, None if self._profiler.may_start() else Gap(OWN_PROFILER)
        self._credit, self._pause, self._peak_before = float(_CREDIT), _FIRST_PAUSE, 0
        self._read_at = self._due = time.perf_counter()
        self._pause_for_sizes, self._addresses_wanted = _PAUSE_FOR_SIZES, True
        self.repeating = False  # the recorder sets it while steps repeat those that were traced
        self._card_sizes: list[int] | None = None  # since they were last taken, if none is missing
        older = sorted(older, key=_BYTES, reverse=True)
        count = _MOST_LISTED if self._table.found and self._profiler.may_start() else 0
        listed, unlisted = older[:count], older[count:]
        self._listed = list(map(_ADDRESS, listed))
        if listed:
            with self._profiler.unread():
                self._table.add(self._listed, map(_BYTES, listed))
        # Pinned memory is not the allocator's either, and telling it apart is slower than watching all.
        may_be_pinned = any(backend.active() for backend in registry.BACKENDS.values())
        self._unreported = _Unreported(
            listed if may_be_pinned else [block for block in listed if block.borrowed], unlisted
        )
        undo.add(self._unreported.close)
        self._restart()

    def poll(self) -> bool:
        return False

    def due(self) -> bool:
        return time.perf_counter() >= self._due

    def can_wait(self) -> bool:
        """Whether a late read costs no more than a timely one."""
        return self.repeating and not self._profiler.with_addresses

    def due_at_statement(self) -> bool:
        """For one in no loop, where a stretch with addresses is worth starting whatever the credit."""
        self._addresses_wanted = self._profiler.has_addresses() and not self._profiler.with_addresses
        return self._addresses_wanted or not self._profiler.recording()

    def read(self) -> dict[str, Batch] | None:
        if threading.get_ident() != self._thread or not (self._giving_way or self._profiler.may_start()):
            return None
        try:
            return self._stop()
        finally:
            if not self._giving_way:
                self._restart()

    def finish(self) -> dict[str, Batch]:
        if self._unreported.swapped():
            self._gap = Gap(SWAPPED)
        return self._stop() if threading.get_ident() == self._thread else {}

    def is_recording_cards(self) -> bool:
        return self._profiler.recording() and not self._profiler.with_addresses

    def take_card_sizes(self, *, just_read: bool) -> list[int] | None:
        """Of the GPUs' events since the last call. Both calls must have come straight after a read."""
        sizes, self._card_sizes = self._card_sizes, [] if just_read else None
        if not just_read:
            return None
        self._due += _PAUSE_FOR_SIZES  # the next call usually comes by then, and saves a read
        return sizes

    def forget(self, addresses: Sequence[int]) -> None:
        """Take blocks off the allocator's table, so that the user's profiler sees what it would have."""
        if self._table.found and threading.get_ident() == self._thread and self._profiler.may_start():
            with self._profiler.unread():
                self._table.remove({*self._listed, *addresses[:_MOST_LISTED]})

    def close_in_child(self) -> None:
        self._profiler.close_in_child()

    def _give_way(self) -> None:
        try:
            self._giving_way, self._gap = True, Gap(OWN_PROFILER)
            self._read_now()
        finally:
            self._giving_way = False

    def _stop(self) -> dict[str, Batch]:
        earlier, self._card_sizes = self._card_sizes, None
        self._profiler.with_cards = earlier is not None
        recording = self._profiler.stop()
        if earlier is not None and recording is not None and recording.card_sizes is not None:
            self._card_sizes = earlier + recording.card_sizes
        gap, self._gap = self._gap or (Gap(OWN_PROFILER) if recording is None else None), None
        self._pace(recording or _NOTHING)
        sizes, time_of, addresses, *_ = self._unreported.merged(recording or _NOTHING)
        return {"cpu": Batch(sizes, time_of, addresses, gap=gap)}

    def _pace(self, recording: Recording) -> None:
        """Choose how long the next stretch is, and whether it has addresses."""
        now, peak = time.perf_counter(), self._peak()
        elapsed, self._read_at = now - self._read_at, now
        self._credit = min(_MOST_CREDIT, self._credit + elapsed * _CREDIT_PER_SECOND)
        rising, self._peak_before = peak > 1.01 * self._peak_before, peak
        per_event = elapsed / max(1, len(recording.sizes) + recording.left_out)
        if recording.addresses is None:
            longest = min(2 * self._pause_for_sizes, _LONGEST_PAUSE) if self.repeating else 0
            self._pause_for_sizes = max(_PAUSE_FOR_SIZES, min(per_event * _SIZES_PER_READ, longest))
            self._addresses_wanted |= rising and self._credit >= _CREDIT
            return
        self._credit -= len(recording.sizes)
        # `rising` is about the stretch before this one, so it is still true just after a loop has settled.
        may_overdraw = rising and not (self.repeating and _levels_off(recording.sizes))
        affordable = self._credit + _OVERDRAFT * may_overdraw
        events = min(_EVENTS_PER_READ, affordable) if self.repeating else _EVENTS_PER_READ
        self._pause = max(_FIRST_PAUSE, min(per_event * events, 2 * self._pause, _LONGEST_PAUSE))
        self._addresses_wanted |= affordable > 0

    def _restart(self) -> None:
        wanted, self._addresses_wanted = self._addresses_wanted, False
        if not self._profiler.running and self._profiler.may_start():
            self._profiler.start(addresses=wanted)
        self._due = time.perf_counter() + (
            self._pause if self._profiler.with_addresses else self._pause_for_sizes
        )


def _levels_off(sizes: Sequence[int]) -> bool:
    """Whether the last half of these events reaches no higher than the first."""
    levels, half = list(itertools.accumulate(sizes, initial=0)), len(sizes) // 2 + 1
    return max(levels[half:], default=0) <= max(levels[:half])


class _Watcher(weakref.ref[Any]):
    """Hashed by identity, so that it can still be a key once its storage has ended."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


class _Unreported:
    """The ends of older storages whose memory the allocator may not report, such as numpy's."""

    def __init__(self, listed: Sequence[Storage], unlisted: Sequence[Storage]) -> None:
        blocks = [*listed, *unlisted]
        self._may_swap = [*(block for block in listed if block.borrowed), *unlisted]
        # Looking up a watcher notes the time. That callback is all in C: in Python, it would swallow an
        # interrupt or a signal handler's exception that happened to land in it.
        self._ended: dict[_Watcher, int] = collections.defaultdict(time.perf_counter_ns)
        storages = [block.ref and block.ref() for block in blocks]
        alive = list(map(operator.is_not, storages, itertools.repeat(None)))
        note = itertools.repeat(self._ended.__getitem__)
        watchers = map(_Watcher, itertools.compress(storages, alive), note)
        self._watched = dict(zip(watchers, itertools.compress(blocks, alive), strict=True))

    def close(self) -> None:
        self._watched.clear()
        self._may_swap.clear()

    def swapped(self) -> bool:
        """Whether a storage that still lives has let go of memory without a report."""
        pairs = ((block.ref(), block) for block in self._may_swap if block.ref is not None)
        return any(
            storage is not None
            and not 0 <= block.address - storage.data_ptr() <= storage.nbytes() - block.bytes
            for storage, block in pairs
        )

    def merged(self, recording: Recording) -> Recording:
        """With a free for each end that the allocator has not itself reported, just afterwards."""
        ends = sorted(
            ((self._ended.pop(key), self._watched.pop(key)) for key in list(self._ended)), key=_TIME
        )
        if not ends:
            return recording
        sizes, time_of, addresses, *_ = recording
        times = list(map(time_of, range(len(sizes))))
        events = list(zip(times, sizes, addresses or itertools.repeat(0)))  # noqa: B905
        reports: set[int] = set()
        for moment, block in ends:
            free, at = (-block.bytes, block.address if addresses else 0), bisect.bisect(times, moment)
            near = [index for index in (at, at + 1, at - 1) if 0 <= index < len(times)]
            report = next(
                (index for index in near if events[index][1:] == free and index not in reports), None
            )
            if report is None:
                events.append((moment, -block.bytes, block.address))
            else:
                reports.add(report)
        times, sizes, places = map(list, zip(*sorted(events, key=_TIME), strict=True))
        return Recording(sizes, times.__getitem__, None if addresses is None else places)


_TIME = operator.itemgetter(0)

"""How far one card's trace has been read, and whether it agrees with the allocator."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import operator
import time
from collections.abc import Sequence

from nbmem.tensors.allocations.cuda_blocks import Entry, Events, Replay, blocks_in_use
from nbmem.tensors.allocations.cuda_pairing import paired
from nbmem.tensors.allocations.cuda_rounds import Round, Rounds
from nbmem.tensors.allocations.events import Batch, Gap, is_clearly_higher
from nbmem.tensors.allocations.threads import may_share_a_card
from nbmem.torch_private.clocks import wall_offset
from nbmem.torch_private.history import CAPACITY, Counters, History

_OVERFLOWED = "allocations came faster than torch's memory history could be read"
_USERS = "your own memory history is on, and it does not keep enough for nbmem to read"
_MISMATCH = "the record of allocations does not match the allocator's own figures"
_TIME = operator.itemgetter("time_us")
_CLOCK_ERROR = 200  # microseconds


@dataclasses.dataclass(frozen=True)
class Snapshot:
    traces: list[list[Entry]]
    segments: dict[int, list[Entry]]
    settings: Entry
    counters: list[Counters]  # read first, so that what another thread does meanwhile counts as unread
    taken: tuple[int, int]  # between these times, by the trace's clock
    offset: int  # of that clock, in nanoseconds
    alone: bool  # nothing was allocated meanwhile

    @classmethod
    def take(cls, history: History, cards: int, alone: bool) -> Snapshot:
        counters = list(map(history.counters, range(cards)))
        offset, began = wall_offset(), time.perf_counter_ns()
        taken = history.snapshot()
        window = (
            (began + offset) // 1000 - _CLOCK_ERROR,
            (time.perf_counter_ns() + offset) // 1000 + _CLOCK_ERROR,
        )
        segments = collections.defaultdict(list)
        for segment in taken["segments"]:
            segments[segment["device"]].append(segment)
        settings = taken.get("allocator_settings", {})
        return cls(taken["device_traces"], segments, settings, counters, window, offset, alone)


class Card:
    """Turns each snapshot's news for one card into a batch."""

    def __init__(self, index: int, history: History) -> None:
        self.device, self._index, self._history = f"cuda:{index}", index, history
        self.cleared = False
        self.irregular = False  # whether a free has been delayed, or a replay has gone wrong
        self._replay, self._rounds = Replay([]), Rounds()
        self._state = self._replay.state()  # at the last read
        self._counters, self._highest = Counters(), 0  # likewise; the peak is kept over a reset
        self._taken = (0, 0)
        self._last: tuple[object, ...] | None = None  # the last entry read; None to go on from the snapshot
        self._expected = 0  # the level at that snapshot

    def unread(self) -> int:
        """Entries. A block has three: its allocation, its free and that free's completion."""
        before, now = self._counters, self._history.counters(self._index)
        return abs(now.made - before.made) + 2 * abs(now.freed - before.freed)

    def has_risen(self) -> bool:
        """Whether the allocator's lifetime peak has become clearly higher since the last read."""
        return is_clearly_higher(self._history.counters(self._index).peak, self._highest)

    def final_mismatch(self) -> Gap | None:
        """After the last read. Another thread may have gone on while the snapshot was taken."""
        error = self._replay.level - self._expected
        return _mismatch(error) if error and not may_share_a_card() else None

    def count_afresh(self) -> None:
        self._counters = self._history.counters(self._index)

    def skip(self, gap: Gap) -> Batch:
        self.count_afresh()
        return Batch(gap=gap)

    def has_no_events_beyond(self, sizes: Sequence[int]) -> bool:
        """Given the sizes of some unread events: whether no other event is unread."""
        before, now = self._counters, self._history.counters(self._index)
        count = now.made - before.made + now.freed - before.freed
        return len(sizes) == count and self._expected + sum(sizes) == now.level

    def may_have_only_rounds(self) -> bool:
        """Whether the allocator's counters allow that only whole rounds are unread."""
        before, now = self._counters, self._history.counters(self._index)
        blocks, size = now.made - before.made, now.bytes - before.bytes
        is_level = now.level == self._expected and blocks == now.freed - before.freed
        return is_level and self._rounds.could_make(self._state, blocks, size)

    def rounds_in(self, sizes: Sequence[int]) -> list[Round]:
        """Given the sizes of all unread events. Empty unless they are nothing but known rounds."""
        return self._rounds.making_up(self._state, sizes)

    def pass_over(self, snapshot: Snapshot, rounds: Sequence[Round]) -> Batch:
        """The rounds' times are unknown, so they are evenly spaced."""
        began = self._taken[1] * 1000 - snapshot.offset
        state, levels = self.restart(snapshot).state, _levels(rounds, self._expected)
        apart = max(0, time.perf_counter_ns() - began) // len(levels)
        passed = Batch(levels, lambda index: began + (index + 1) * apart, levels_only=True)
        return Batch(state=state, passed=passed)

    def restart(self, snapshot: Snapshot) -> Batch:
        self._begin_at(snapshot)
        return Batch(state=blocks_in_use(snapshot.segments[self._index]))

    def _begin_at(self, snapshot: Snapshot) -> None:
        self._replay, self._last = Replay(snapshot.segments[self._index]), None
        self._mark(snapshot)

    def _mark(self, snapshot: Snapshot) -> None:
        self._counters = snapshot.counters[self._index]
        self._highest = self._counters.peak
        self._expected = sum(segment["allocated_size"] for segment in snapshot.segments[self._index])
        self._taken, self.cleared, self._state = snapshot.taken, False, self._replay.state()

    def read(self, snapshot: Snapshot, sizes: list[int] | None, step_ends: Sequence[int]) -> Batch:
        """`sizes` are those of all unread events. With `step_ends`, their rounds are remembered."""
        level, state, bytes_before = self._expected, self._state, self._counters.bytes
        if (place := self._place(snapshot.traces[self._index])) is None:
            blocks, allocated = self.restart(snapshot).state, self._counters.bytes - bytes_before
            ceiling = level + allocated if allocated >= 0 and snapshot.alone else None
            return Batch(state=blocks, gap=Gap(_OVERFLOWED if self._history.ours else _USERS, ceiling))
        learn = self.cleared and step_ends
        batch = self._pair(snapshot, place[0], sizes) or self._replayed(snapshot, *place)
        if learn and batch.gap is None:
            self._rounds.learn(state, level, batch, step_ends)
        return batch

    def _pair(self, snapshot: Snapshot, start: int, sizes: list[int] | None) -> Batch | None:
        """None also if another thread went on while the snapshot was taken."""
        if sizes is None or self._history.counters(self._index) != snapshot.counters[self._index]:
            return None
        only_events = self.cleared and not self._history.has_completions
        if (events := paired(snapshot.traces[self._index][start:], sizes, only_events=only_events)) is None:
            return None
        self._begin_at(snapshot)
        return _batch(events, snapshot.offset)

    def _replayed(self, snapshot: Snapshot, start: int, mark: int) -> Batch:
        trace, replay, bytes_before = snapshot.traces[self._index], self._replay, self._counters.bytes
        was_cleared, completions = self.cleared, self._history.has_completions
        late = replay.run(trace[start:mark], snapshot.settings, completions=completions)
        errors = [replay.level - self._expected]
        events = replay.run(trace[mark:], snapshot.settings, completions=completions)
        if late.sizes:  # another thread made these while the last snapshot was taken
            events = Events(*map(operator.add, late, events))
        self._last = _identity(trace[-1]) if trace else None
        self.irregular |= replay.delays > 0
        self._mark(snapshot)
        if snapshot.alone:
            errors.append(replay.level - self._expected)
            if was_cleared and self._counters.bytes >= bytes_before:
                errors.append(_allocated(events.sizes) - (self._counters.bytes - bytes_before))
        batch = _batch(events, snapshot.offset)
        if not (any(errors) or any(snapshot.settings.get("roundup_power2_divisions", {}).values())):
            return batch
        self.irregular, self._rounds = True, Rounds()
        return dataclasses.replace(batch, state=self.restart(snapshot).state, gap=_mismatch(max(errors)))

    def _place(self, trace: Sequence[Entry]) -> tuple[int, int] | None:
        """The first unread entry, and the last snapshot's own. None if the ring has gone past them."""
        if self.cleared:
            return (0, 0) if len(trace) < CAPACITY else None
        first, last = self._taken
        end = bisect.bisect(trace, last + 10 * _CLOCK_ERROR, key=_TIME)
        marks = (at for at in reversed(range(end)) if trace[at]["action"] == "snapshot")
        mark = next((at for at in marks if trace[at]["time_us"] <= last), None)
        if mark is None or trace[mark]["time_us"] < first:
            return None
        if self._last is None:
            return mark, mark
        read = next((at for at in reversed(range(mark)) if _identity(trace[at]) == self._last), None)
        return None if read is None else (read + 1, mark)


def _batch(events: Events, offset: int) -> Batch:
    """A time is cut to whole microseconds, so the middle of one is the best guess."""
    entries, sizes, addresses, asked = events
    return Batch(
        sizes, lambda index: _TIME(entries[index]) * 1000 + 500 - offset, addresses, asked, complete=True
    )


def _levels(rounds: Sequence[Round], last: int) -> list[int]:
    """What the timeline gets for rounds that are passed over."""
    return [*(level for one in rounds for level in (one.highest, one.lowest)), last]


def _allocated(sizes: Sequence[int]) -> int:
    """The sum of the positive ones, with no loop in Python."""
    return (sum(sizes) + sum(map(abs, sizes))) // 2


def _mismatch(error: int) -> Gap:
    """`error` is the replayed level less the true one."""
    return Gap(_MISMATCH, overstated=error > 0)


def _identity(entry: Entry) -> tuple[object, ...]:
    """Without its time, which torch converts anew at each snapshot."""
    return entry["action"], entry.get("addr"), entry["size"]

"""How far one card's trace has been read, and whether replaying it agrees with the allocator."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
import operator
import time
from collections.abc import Callable, Sequence

from nbmem.tensors.allocations.cuda_blocks import Entry, Replay, blocks_in_use
from nbmem.tensors.allocations.cuda_rounds import Round, Rounds, rounds_in
from nbmem.tensors.allocations.events import Batch, Gap, is_clearly_higher
from nbmem.tensors.allocations.threads import may_share_a_card
from nbmem.torch_private.clocks import wall_offset
from nbmem.torch_private.history import CAPACITY, History

_OVERFLOWED = "allocations came faster than torch's memory history could be read"
_USERS = "your own memory history is on, and it does not keep enough for nbmem to read"
_MISMATCH = "the record of allocations does not match the allocator's own figures"
_TIME = operator.itemgetter("time_us")
_CLOCK_ERROR = 200  # microseconds
_MOST_DRAWN = 8  # rounds, of those that are passed over at once


@dataclasses.dataclass(frozen=True)
class Snapshot:
    traces: list[list[Entry]]
    segments: dict[int, list[Entry]]
    settings: Entry
    totals: list[tuple[int, int]]  # read first, so that what another thread does meanwhile counts as unread
    taken: tuple[int, int]  # between these times, by the trace's clock
    offset: int  # of that clock, in nanoseconds
    alone: bool  # nothing was allocated meanwhile

    @classmethod
    def take(cls, history: History, cards: int, alone: bool) -> Snapshot:
        totals = list(map(history.totals, range(cards)))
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
        return cls(taken["device_traces"], segments, settings, totals, window, offset, alone)


class Card:
    """Turns each snapshot's news for one card into a batch."""

    def __init__(self, index: int, history: History) -> None:
        self.device, self._index, self._history = f"cuda:{index}", index, history
        self.cleared = False
        self.irregular = False  # whether a free has been delayed, or a replay has gone wrong
        self._replay, self._rounds = Replay([]), Rounds()
        self._state = self._replay.state()  # at the last read
        self._entries = self._bytes = self._highest = 0  # the allocator's totals and peak at the last read
        self._taken = (0, 0)
        self._last: tuple[object, ...] | None = None  # the last entry read; None to go on from the snapshot
        self._expected = 0  # the level at that snapshot

    def unread(self) -> int:
        return abs(self._history.totals(self._index)[0] - self._entries)

    def has_risen(self) -> bool:
        """Whether the allocator's lifetime peak has become clearly higher since the last read."""
        return is_clearly_higher(self._history.levels(self._index)[1], self._highest)

    def final_mismatch(self) -> Gap | None:
        """After the last read. Another thread may have gone on while the snapshot was taken."""
        error = self._replay.level - self._expected
        return _mismatch(error) if error and not may_share_a_card() else None

    def count_afresh(self) -> None:
        self._entries, self._bytes = self._history.totals(self._index)

    def skip(self, gap: Gap) -> Batch:
        self.count_afresh()
        return Batch(gap=gap)

    def only_repeats(self, peak: int) -> bool:
        """Whether the allocator's counters show only whole rounds as unread, and no level above `peak`."""
        level, highest = self._history.levels(self._index)
        if level != self._expected or highest > peak:
            return False
        return bool(self._counted_rounds(*self._history.totals(self._index)))

    def _counted_rounds(self, entries: int, allocated: int) -> list[Round]:
        """Some of the known rounds that would bring the allocator's totals to these."""
        # The totals count three entries for a block: its allocation, its free and that free's completion.
        blocks, rest = divmod(entries - self._entries, 3)
        counts = [] if rest else self._rounds.making(self._state, blocks, allocated - self._bytes)
        return [one for one, count in counts for _ in range(min(count, _MOST_DRAWN))]

    def pass_over(self, snapshot: Snapshot) -> Batch:
        """After `only_repeats`. The rounds' times are unknown, so they are evenly spaced."""
        rounds = self._counted_rounds(*snapshot.totals[self._index])
        began = self._taken[1] * 1000 - snapshot.offset
        state, levels = self.restart(snapshot).state, _levels(rounds, self._expected)
        apart = max(0, time.perf_counter_ns() - began) // len(levels)
        passed = Batch(levels, lambda index: began + (index + 1) * apart, levels_only=True)
        return Batch(state=state, passed=passed if rounds else None)

    def restart(self, snapshot: Snapshot) -> Batch:
        segments = snapshot.segments[self._index]
        self._replay, self._last = Replay(segments), None
        self._mark(snapshot)
        return Batch(state=blocks_in_use(segments))

    def _mark(self, snapshot: Snapshot) -> None:
        self._entries, self._bytes = snapshot.totals[self._index]
        self._highest = self._history.levels(self._index)[1]
        self._expected = sum(segment["allocated_size"] for segment in snapshot.segments[self._index])
        self._taken, self.cleared, self._state = snapshot.taken, False, self._replay.state()

    def read_past_known_rounds(self, snapshot: Snapshot) -> Batch:
        """Like `read`, but the known rounds that a cleared trace begins with are only compared."""
        trace = snapshot.traces[self._index]
        is_whole = self.cleared and len(trace) < CAPACITY
        if not (rounds := list(self._rounds.leading(self._state, trace)) if is_whole else []):
            return self.read(snapshot)
        ends = list(itertools.accumulate(one.entries for one in rounds))
        # Each round's highest level is drawn at its middle, and its lowest at its end.
        drawn = [
            trace[end - 1 - back]
            for one, end in zip(rounds, ends, strict=True)
            for back in (one.entries // 2, 0)
        ]
        time_of = _times([*drawn, drawn[-1]], snapshot.offset)
        passed = Batch(_levels(rounds, self._replay.level), time_of, levels_only=True)
        self._bytes += sum(one.bytes for one in rounds)
        del trace[: ends[-1]]
        return dataclasses.replace(self.read(snapshot), passed=passed)

    def read(self, snapshot: Snapshot) -> Batch:
        trace, replay, bytes_before = snapshot.traces[self._index], self._replay, self._bytes
        level_before, was_cleared, place = self._expected, self.cleared, self._place(trace)
        if place is None:
            state, allocated = self.restart(snapshot).state, self._bytes - bytes_before
            ceiling = level_before + allocated if allocated >= 0 and snapshot.alone else None
            return Batch(state=state, gap=Gap(_OVERFLOWED if self._history.ours else _USERS, ceiling))
        (start, mark), completions, state_before = place, self._history.has_completions, self._state
        replay.run(trace[start:mark], snapshot.settings, completions=completions)
        errors = [replay.level - level_before]
        replay.run(trace[mark:], snapshot.settings, completions=completions)
        self._last = _identity(trace[-1]) if trace else None
        self.irregular |= replay.delays > 0
        self._mark(snapshot)
        if snapshot.alone:
            errors.append(replay.level - self._expected)
            if was_cleared and self._bytes >= bytes_before:
                errors.append(_allocated(replay.sizes) - (self._bytes - bytes_before))
        other_rounding = any(snapshot.settings.get("roundup_power2_divisions", {}).values())
        batch = self._events(snapshot.offset)
        if not (any(errors) or other_rounding):
            if was_cleared:
                self._learn(state_before, level_before, trace, batch)
            return batch
        self.irregular, self._rounds = True, Rounds()
        return dataclasses.replace(batch, state=self.restart(snapshot).state, gap=_mismatch(max(errors)))

    def _learn(self, state: int, level: int, trace: Sequence[Entry], batch: Batch) -> None:
        """The rounds in a trace that began in `state`, at `level`."""
        if self._replay.round is not None:
            entries, events = self._replay.round
            self._rounds.learn(state, level, trace[:entries], batch.sizes[:events])
        elif len(trace) == len(batch.sizes):  # it has no other entries, such as a new segment's
            for these in rounds_in(batch.addresses or (), batch.sizes):
                self._rounds.learn(state, level, trace[these], batch.sizes[these])

    def _events(self, offset: int) -> Batch:
        replay = self._replay
        entries, sizes, addresses, asked = replay.entries, replay.sizes, replay.addresses, replay.asked
        replay.entries, replay.sizes, replay.addresses, replay.asked = [], [], [], []
        return Batch(sizes, _times(entries, offset), addresses, asked, complete=True)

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


def _times(entries: Sequence[Entry], offset: int) -> Callable[[int], int]:
    """A time is cut to whole microseconds, so the middle of one is the best guess."""
    return lambda index: _TIME(entries[index]) * 1000 + 500 - offset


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

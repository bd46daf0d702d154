"""Applies a batch of events to the blocks that are alive, and logs them by step."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence

from nbmem.tensors.allocations.alive import Alive, Allocation
from nbmem.tensors.allocations.equal_steps import EqualSteps
from nbmem.tensors.allocations.events import Batch
from nbmem.tensors.allocations.levels import STRETCHES, Outline, outline_at
from nbmem.tensors.allocations.moments import Moments
from nbmem.tensors.allocations.phases import Span
from nbmem.tensors.allocations.places import Label, Place
from nbmem.tensors.allocations.steps import Steps

UNKNOWN_LINE = -1
_MOST_SPANS_WHEN_IDLE = 8
_MOST_PASSED = 64  # saved blocks, in the search for the one of a size that was freed
_STRETCHES_WITH_ADDRESSES = 64  # for the timeline. A card's batch may hold all of a cell
_SEARCHED_AT_ONCE = 1_000  # events
_TIME = operator.itemgetter(0)
_Mark = tuple[int, Span | list[Label]]  # with the number of the batch's events before it


class Follower:
    def __init__(self, device: str, alive: Alive, steps: Steps, moments: Moments) -> None:
        self._device, self._alive, self._steps, self._moments = device, alive, steps, moments
        self.known_until = 0  # the moment up to which spans and labels have been taken in
        self.missed_free = False  # whether an address was given out while it was still in use here
        self._equal = EqualSteps()

    def follow(self, batch: Batch, until: int) -> Outline:
        """`until` is a moment at or after the last event."""
        traced = self._moments.places[-1][0] > self.known_until
        marks, outline, count = self._marks(batch, until), Outline(), len(batch.sizes)
        starts = [] if traced else self._step_starts(batch, marks)
        firsts = [marks[at][0] if at >= 0 else 0 for at in starts]

        def add(events: Sequence[int], levels: Sequence[int], length: int) -> None:
            stretches = _STRETCHES_WITH_ADDRESSES if batch.addresses else STRETCHES
            outline.update(outline_at(events, levels, max(1, stretches * length // max(1, count))))

        done = marks_done = 0
        for run in self._equal.runs(batch.sizes, firsts, self._steps.levels[-1]) if starts else ():
            before, passed = range(done, firsts[run.first]), range(firsts[run.first], firsts[run.stop])
            add(before, self._take(batch, before, marks[marks_done : max(0, starts[run.first])]), len(before))
            span = marks[starts[run.stop]][1]
            assert isinstance(span, Span)
            self._pass_over(batch, passed, run.outline[passed[-1]], span)
            add(list(run.outline), list(run.outline.values()), len(passed))
            done, marks_done = passed.stop, starts[run.stop] + 1
        add(range(done, count), self._take(batch, range(done, count), marks[marks_done:]), count - done)
        self._steps.take_finished()
        return outline

    def _marks(self, batch: Batch, until: int) -> list[_Mark]:
        events, after = range(len(batch.sizes)), self.known_until
        self.known_until = max(after, until)
        spans = self._moments.phases.between(after, until)
        timed: list[_Mark] = [
            *((span.time, span) for span in (spans if events else spans[-_MOST_SPANS_WHEN_IDLE:])),
            *self._moments.labels_between(after, until),
        ]
        marks, before = [], 0
        for moment, mark in sorted(timed, key=_TIME):
            before = bisect.bisect(events, moment, lo=before, key=batch.time_of)
            marks.append((before, mark))
        return marks

    def _step_starts(self, batch: Batch, marks: Sequence[_Mark]) -> list[int]:
        """Each step's first mark, or -1 if the batch itself begins one. Empty if all must be followed."""
        if not batch.complete or any(not isinstance(mark, Span) for _, mark in marks):
            return []
        numbers = [self._steps.span.step, *(mark.step for _, mark in marks if isinstance(mark, Span))]
        starts = [at for at, (before, number) in enumerate(itertools.pairwise(numbers)) if before != number]
        return [-1, *starts] if self._steps.is_between_steps() else starts

    def _pass_over(self, batch: Batch, events: range, level: int, following: Span) -> None:
        """Only the first and the last event at each address are looked at. `level` is after them all."""
        steps, alive, phases = self._steps, self._alive, self._moments.phases
        steps.take_all()
        these, number = slice(events.start, events.stop), steps.clock - events.start
        addresses = (batch.addresses or ())[these]
        lasts = dict(zip(addresses, events, strict=True))
        # The first event at the address of a block that is alive can only be its free.
        for address, first in _first_events(alive.among(lasts), addresses, events):
            if old := alive.remove(address, -batch.sizes[first]):
                old.last = number + first
                old.ended_in_backward = phases.at(batch.time_of(first)).phase == "backward"
        for address, last in lasts.items():
            if (size := batch.sizes[last]) > 0:
                span, asked = phases.at(moment := batch.time_of(last)), (batch.asked or batch.sizes)[last]
                new = Allocation(size, asked, number + last, span.phase == "backward", span.place)
                alive.by_address[address] = new
                self._date(new, moment)
        steps.resume(level, following, len(events))

    def _take(self, batch: Batch, events: range, marks: Sequence[_Mark]) -> list[int]:
        """One by one, with each span and label at its place among them."""
        steps, start = self._steps, events.start
        first, logged = steps.clock - start, len(steps.sizes)
        for stop, mark in marks:
            self._match(batch, range(start, stop), first)
            start = stop
            if isinstance(mark, Span):
                steps.begin(mark)
            else:
                for label in mark:
                    if label.device == self._device:
                        self._alive.label(label, steps.clock)
        self._match(batch, range(start, events.stop), first)
        # Most blocks come and go within a batch, and reading an event's time is slow.
        for block in steps.subjects[logged:]:
            if block is not None and block.ended_in_backward is None:
                self._date(block, batch.time_of(block.first - first))
        return steps.levels[logged + 1 :]

    def _match(self, batch: Batch, events: range, first: int) -> None:
        """Match each free with its allocation. One that has none was never counted, and is left out.

        The events are all in one span, and `first` is the ledger's number for the batch's first.
        """
        if not events:
            return
        steps, alive, these = self._steps, self._alive, slice(events.start, events.stop)
        by_address, by_size, subjects, levels = alive.by_address, alive.by_size, steps.subjects, steps.levels
        backward, level, sizes = steps.span.phase == "backward", levels[-1], batch.sizes[these]
        addresses = batch.addresses[these] if batch.addresses else itertools.repeat(None)
        places = self._moments.places_of(events, batch.time_of, steps.span.place)
        rows = zip(sizes, addresses, (batch.asked or batch.sizes)[these], places)  # noqa: B905
        block: Allocation | None
        for number, (size, address, asked, place) in enumerate(rows, first + events.start):
            if size > 0:
                block = Allocation(size, asked, number, backward, place)
                if address is None:
                    by_size[size].append(block)
                else:
                    if address in by_address:
                        self.missed_free, by_address[address].last = True, number
                    by_address[address] = block
                level += size
            else:
                if address is None:
                    block = self._remove_by_size(-size, batch, first, number - first)
                elif (block := by_address.get(address)) is not None and block.size == -size:
                    del by_address[address]
                else:
                    block = alive.remove(address, -size)
                if block is not None:
                    block.last, block.ended_in_backward = number, backward
                    level += size
            subjects.append(block)
            levels.append(level)
        steps.sizes += sizes
        if not batch.addresses:
            steps.guessed_until = steps.clock

    def _remove_by_size(self, size: int, batch: Batch, first: int, index: int) -> Allocation | None:
        alike = self._alive.by_size.get(size)
        if not alike:
            return None
        if alike[-1].saved and self._steps.span.phase != "backward":  # its graph still holds it
            unsaved = (at for at in range(-2, -min(len(alike), _MOST_PASSED) - 1, -1) if not alike[at].saved)
            at = next(unsaved, -1)
            return alike.pop(at if alike[at].part is None else -1)
        latest = alike.pop()
        if alike and (previous := alike[-1]).part is None and not previous.saved:
            # If a later line frees it, then it may as well be the one before, whose line is so in doubt.
            line_at, time_of = self._moments.line_at, batch.time_of
            one, other = (
                line_at(time_of(it.first - first)) if it.first >= first else it.line
                for it in (previous, latest)
            )
            if one != other != line_at(time_of(index)):
                previous.line = UNKNOWN_LINE
            if previous.place and latest.place and not previous.backward:
                self._doubt_place(previous, latest, time_of(index))
        return latest

    def _doubt_place(self, kept: Allocation, freed: Allocation, moment: int) -> None:
        """Likewise for its place and variable. Only what the two have in common is sure."""
        now = next(iter(self._moments.places_of(range(1), lambda _: moment, None)))
        if kept.place and freed.place and kept.place != freed.place != now:
            line, layer, traced = kept.place
            kept.place = Place(
                line if line == freed.place.line else None,
                layer if layer is freed.place.layer else None,
                traced,
            )
            kept.holder = kept.holder if kept.holder == freed.holder else None

    def _date(self, allocation: Allocation, moment: int) -> None:
        allocation.made = moment
        allocation.line = allocation.line or self._moments.line_at(moment)

    def apply_net(self, batch: Batch, net: Mapping[int, int], level: int, until: int) -> None:
        """Keep the number of blocks of each size right. The latest that were made are taken to survive."""
        self._steps.take_all(cut_short=True)
        backwards, last, number = list(reversed(batch.sizes)), len(batch.sizes) - 1, self._steps.clock
        for size, count in net.items():
            alike = self._alive.by_size[size]
            if count < 0:
                for block in alike[count:]:
                    block.last = number
                del alike[count:]
            at, survivors = -1, []
            for _ in range(count):
                at = backwards.index(size, at + 1)
                moment = batch.time_of(last - at)
                survivors.append(
                    Allocation(size, size, number, self._moments.phases.at(moment).phase == "backward")
                )
                self._date(survivors[-1], moment)
            alike += reversed(survivors)
        self.known_until = until
        self._steps.resume(level, self._moments.phases.at(until))


def _first_events(wanted: set[int], addresses: Sequence[int], events: range) -> Iterator[tuple[int, int]]:
    """Each of the wanted addresses, with its first event. Most come in the first step, so it stops early."""
    for start in range(0, len(events), _SEARCHED_AT_ONCE):
        if not wanted:
            return
        these = slice(start, start + _SEARCHED_AT_ONCE)
        firsts = dict(zip(reversed(addresses[these]), reversed(events[these]), strict=True))
        found = wanted.intersection(firsts)
        wanted -= found
        yield from ((address, firsts[address]) for address in found)

"""Cuts one device's events into training steps, and keeps the steps in which something was highest."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nbmem.tensors.allocations.alive import Alive, Allocation
from nbmem.tensors.allocations.kept import label_kept
from nbmem.tensors.allocations.phases import Span
from nbmem.tensors.allocations.places import Layer
from nbmem.tensors.allocations.repeats import Repeats
from nbmem.tensors.allocations.step import Step, Stretch

_MOST_EVENTS = 60_000  # in a step; code that never trains is cut into pieces of about this length
_CLEARLY_HIGHER = 1.02
OVERALL = "overall"


class High(NamedTuple):
    """The highest level of a phase, reached after so many of a step's events."""

    level: int
    step: Step
    events: int


@dataclass(slots=True)
class _Start:
    span: Span
    events: int  # before it, in the log


class Steps:
    """The ledger appends each event that it follows to `sizes`, `subjects` and `levels`."""

    def __init__(self, alive: Alive, level: int, span: Span) -> None:
        self._alive, self._first = alive, 0
        self.sizes: list[int] = []
        self.subjects: list[Allocation | None] = []  # the block that was made or freed
        self.levels = [level]  # one more, since it begins with the level before them
        self._starts = [_Start(span, 0)]
        self._repeats = Repeats()
        self.guessed_until = 0  # the number of the first event after the last that had no address
        self.highs: dict[str, High] = {}  # by phase, and OVERALL
        self.saved: collections.Counter[Layer | None] = collections.Counter()  # in the step that saved most

    @property
    def clock(self) -> int:
        """The number of the next event."""
        return self._first + len(self.sizes)

    @property
    def span(self) -> Span:
        return self._starts[-1].span

    def is_between_steps(self) -> bool:
        """Whether the latest span begins a step, and has no events yet."""
        *earlier, last = self._starts[-2:]
        return last.events == len(self.sizes) and any(it.span.step != last.span.step for it in earlier)

    def begin(self, span: Span) -> None:
        self._starts.append(_Start(span, len(self.sizes)))

    def take_finished(self) -> None:
        self._take(all_of_it=len(self.sizes) > _MOST_EVENTS or len(self._starts) > _MOST_EVENTS // 10)

    def take_all(self, *, cut_short: bool = False) -> None:
        """At the end, or before events that will not be followed."""
        self._take(all_of_it=True, cut_short=cut_short)

    def resume(self, level: int, span: Span, events: int = 1) -> None:
        """After `take_all` and such events. If their number is unknown, they count as one."""
        self._first, self.levels, self._starts = self._first + events, [level], [_Start(span, 0)]

    def drop_if_torn(self) -> None:
        """An interrupt can land between an event's entries in the log. The steps in it are then given up."""
        if not len(self.sizes) == len(self.subjects) == len(self.levels) - 1:
            self._first += len(self.subjects) + 1  # the event that was cut short may have a number too
            self.sizes, self.subjects = [], []
            self.resume(self.levels[-1], self.span)

    def finish(self) -> None:
        self.take_all()
        for high in self.highs.values():  # a step like it may have been traced only later
            self._repeats.copy_labels(high.step, high.events)
        if (top := self.highs.get(OVERALL)) is not None:
            label_kept(top.step, top.events, self._alive.kept)

    def stretches_around(self, high: High) -> list[Stretch]:
        """The phases of its step. Of many forward passes in one stretch, only the one that matters."""
        stretches = [stretch for stretch in high.step.stretches if stretch.phase]
        if (forward := high.step.stretch("forward")) is not None and high.step.is_labelled(forward):
            return stretches
        if (forward := self._repeats.forward_around(high.step, high.events)) is None:
            return stretches
        following = [stretch for stretch in stretches if stretch.phase != "forward"]
        return [forward, *following] if following and following[0].start == forward.stop else [forward]

    def _take(self, *, all_of_it: bool, cut_short: bool = False) -> None:
        starts = self._starts
        groups = [list(group) for _, group in itertools.groupby(starts, lambda start: start.span.step)]
        self._starts = [_Start(self.span, len(self.sizes))] if all_of_it else groups.pop()
        ends = [group[0].events for group in [*groups, self._starts][1:]]
        steps = [self._step(group, end) for group, end in zip(groups, ends, strict=True)]
        for step in steps:
            self._weigh(step, doubtful=cut_short and step is steps[-1])
        for step in {high.step for high in self.highs.values()}.intersection(steps):
            step.others = [*self._alive, *filter(None, self.subjects[step.first - self._first + len(step) :])]
            self._count_saved(step)
        taken = self._starts[0].events
        del self.sizes[:taken], self.subjects[:taken], self.levels[:taken]
        self._first += taken
        for start in self._starts:
            start.events -= taken

    def _step(self, starts: list[_Start], end: int) -> Step:
        first = starts[0].events
        stops = [*(start.events for start in starts[1:]), end]
        stretches = [
            Stretch(start.span.phase, start.events - first, stop - first)
            for start, stop in zip(starts, stops, strict=True)
        ]
        call = next((start.span.place for start in starts if start.span.phase == "backward"), None)
        return Step(
            self._first + first,
            self.sizes[first:end],
            self.subjects[first:end],
            self.levels[first : end + 1],
            stretches,
            guessed=self._first + first < self.guessed_until,
            backward_line=call.line if call else None,
        )

    def _weigh(self, step: Step, *, doubtful: bool) -> None:
        """In a `doubtful` step, the blocks will not be seen to end, so their roles will be unsure."""
        if step.is_traced():
            self._repeats.learn(step)
            self._count_saved(step)
        else:
            step.guess_forward()
        for name, level, stretch in self._candidates(step):
            known = self.highs.get(name)
            margin = _CLEARLY_HIGHER if doubtful and name != OVERALL else 1
            if known is None or level > margin * known.level:
                self.highs[name] = High(level, step, step.levels.index(level, stretch.start))

    def _candidates(self, step: Step) -> Iterator[tuple[str, int, Stretch]]:
        for stretch in step.stretches:
            level = max(step.levels[stretch.start : stretch.stop + 1])
            yield OVERALL, level, stretch
            if stretch.phase or self._is_forward(step, stretch, level):
                yield stretch.phase or "forward", level, stretch

    def _is_forward(self, step: Step, stretch: Stretch, level: int) -> bool:
        """Of a stretch that no backward pass follows, such as validation, when the tracer was off."""
        known = self.highs.get("forward")
        if known is None or level <= known.level:
            return False
        return self._repeats.covers(step, step.levels.index(level, stretch.start))

    def _count_saved(self, step: Step) -> None:
        saved = self._repeats.saved_by_layer(step)
        if saved.total() > self.saved.total():
            self.saved = saved

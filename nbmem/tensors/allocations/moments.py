"""What the tracked code was doing at each moment: the cell's line, the innermost place, and the phase."""

from __future__ import annotations

import bisect
import itertools
import operator
import time
from collections.abc import Callable, Iterable

from nbmem.tensors.allocations.lines import Stamp
from nbmem.tensors.allocations.phases import PhaseLog
from nbmem.tensors.allocations.places import Label, Place

_TIME, _LINE = operator.itemgetter(0), operator.itemgetter(1)


class Moments:
    """Times are `perf_counter_ns`. It remembers only as far back as some events are still unread."""

    def __init__(self, line: int | None = None) -> None:
        self._times: list[int] = [0]
        self._lines: list[int | None] = [line]
        self.phases = PhaseLog()
        self.places: list[tuple[int, Place | None]] = [(0, None)]  # the tracer appends to it
        self._labels: list[tuple[int, list[Label]]] = []

    def __len__(self) -> int:
        return len(self._times) + len(self.phases) + len(self.places)

    def add_lines(self, stamps: list[Stamp]) -> None:
        """They are in order, and may begin before the last of the earlier ones."""
        times, latest = list(map(_TIME, stamps)), self._times[-1]
        early = bisect.bisect(times, latest)
        self._lines += map(_LINE, stamps)
        self._times += [latest] * early + times[early:]

    def add_labels(self, labels: list[Label]) -> None:
        """They hold now."""
        if labels:
            self._labels.append((time.perf_counter_ns(), labels))

    def line_at(self, moment: int) -> int | None:
        return self._lines[max(0, bisect.bisect(self._times, moment) - 1)]

    def labels_between(self, after: int, until: int) -> list[tuple[int, list[Label]]]:
        labels = self._labels
        return labels[bisect.bisect(labels, after, key=_TIME) : bisect.bisect(labels, until, key=_TIME)]

    def borders_of_labelled_steps(self, after: int, until: int) -> list[int]:
        """When each run of steps with labels began and ended, with one more step on either side."""
        labelled = {self.phases.at(moment).step for moment, _ in self.labels_between(after, until)}
        near = {step + away for step in labelled for away in (-1, 0, 1)}
        spans = itertools.pairwise(self.phases.between(after, until) if near else ())
        return [span.time for earlier, span in spans if (earlier.step in near) != (span.step in near)]

    def places_of(
        self, events: range, time_of: Callable[[int], int], otherwise: Place | None
    ) -> Iterable[Place | None]:
        """One for each event, of which there must be some."""
        first, last = (bisect.bisect(self.places, time_of(events[end]), key=_TIME) for end in (0, -1))
        stamps = self.places[max(0, first - 1) : max(1, first, last)]
        places = [place if place and place.traced else otherwise or place for _, place in stamps]
        if len(places) == 1:
            return itertools.repeat(places[0])
        changes = [moment for moment, _ in stamps[1:]]
        return [places[bisect.bisect(changes, time_of(index))] for index in events]

    def forget_before(self, moment: int) -> None:
        count = max(0, bisect.bisect(self._times, moment) - 1)
        del self._times[:count], self._lines[:count]
        del self.places[: max(0, bisect.bisect(self.places, moment, key=_TIME) - 1)]
        del self._labels[: bisect.bisect(self._labels, moment, key=_TIME)]
        self.phases.forget_before(moment)

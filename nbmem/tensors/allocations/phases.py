"""When forward, backward and the optimizer's step began and ended, and which training step each is of."""

from __future__ import annotations

import bisect
import operator
from time import perf_counter_ns
from typing import Any

from nbmem.tensors.allocations.places import Place

# A row is a span's time, phase, step and place. It is a bare list, which is the quickest thing to make.
# Its step is in a list too, shared by all the spans that would move to the next step together.
_Row = list[Any]
_TIME = operator.itemgetter(0)


class Span:
    """Lasts until the next one. `phase` and `step` can change until the next backward pass has begun."""

    __slots__ = ("_row", "time")

    def __init__(self, row: _Row) -> None:
        self._row = row
        self.time: int = row[0]  # perf_counter_ns

    @property
    def phase(self) -> str | None:
        phase: str | None = self._row[1]
        return phase

    @property
    def step(self) -> int:
        step: int = self._row[2][0]
        return step

    @property
    def place(self) -> Place | None:
        """The user's call of `backward()` or `step()`."""
        place: Place | None = self._row[3]
        return place


class PhaseLog:
    """A step is one backward pass, all that leads up to it, and the optimizers' steps that follow it.

    Backward passes and optimizers are always announced, from any thread. Forward is announced only while
    the tracer is on. Each announcement runs with the processor's caches cold, so every bytecode in it
    slows a fast loop.
    """

    def __init__(self) -> None:
        self.step = 0
        self._latest = [0]  # the step of the latest spans, which move to the next step if there is one
        self._rows: list[_Row] = [[0, None, self._latest, None]]
        self._done = False  # whether this step has had its backward pass or its optimizer
        self._optimizer: Place | None = None  # the call that is running; it may run a closure
        self._passes: list[Place] = []  # the backward passes that are running, on any thread

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def in_backward(self) -> bool:
        return bool(self._passes)

    @property
    def last_change(self) -> int:
        moment: int = self._rows[-1][0]
        return moment

    def forward_began(self, *, anew: bool = False) -> None:
        """An outermost module was called. `anew` says that the last forward pass will have no backward."""
        if self._passes or (self._rows[-1][1] == "forward" and not anew):
            return
        if anew:
            self._latest = [self.step]
        if anew or self._done:
            self.step = self._latest[0] = self.step + 1
            self._done = False
        self._rows.append([perf_counter_ns(), "forward", self._latest, None])

    def backward_began(self, place: Place) -> None:
        if not self._passes:
            if self._done:
                self.step = self._latest[0] = self.step + 1
                self._done = False
            if self._optimizer and (last := self._rows[-1])[1] == "optimizer":
                last[1] = last[3] = None  # that was its closure's forward pass
            self._rows.append([perf_counter_ns(), "backward", self._latest, place])
        self._passes.append(place)

    def backward_ended(self) -> None:
        del self._passes[-1:]  # an interrupt may have kept its beginning from being announced
        if not self._passes and self._rows[-1][1] == "backward":
            self._latest, self._done, optimizer = [self.step], True, self._optimizer
            self._rows.append([perf_counter_ns(), optimizer and "optimizer", self._latest, optimizer])

    def optimizer_began(self, place: Place) -> None:
        if not self._passes:  # one that steps in a gradient's hook is a part of backward
            self._optimizer = place
            self._rows.append([perf_counter_ns(), "optimizer", self._latest, place])

    def optimizer_ended(self) -> None:
        if not self._passes:
            self._rows[-1][1] = "optimizer"  # also what an outer one did after the one that it wraps
            self._latest, self._done, self._optimizer = [self.step], True, None
            self._rows.append([perf_counter_ns(), None, self._latest, None])

    def at(self, moment: int) -> Span:
        return Span(self._rows[max(0, self._count(moment) - 1)])

    def between(self, after: int, until: int) -> list[Span]:
        """Those that began then."""
        return list(map(Span, self._rows[self._count(after) : self._count(until)]))

    def forget_before(self, moment: int) -> None:
        del self._rows[: max(0, self._count(moment) - 1)]

    def _count(self, until: int) -> int:
        return bisect.bisect(self._rows, until, key=_TIME)

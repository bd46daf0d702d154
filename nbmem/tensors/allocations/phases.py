"""When forward, backward and the optimizer's step began and ended, and which training step each is of."""

from __future__ import annotations

import bisect
import operator
import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from nbmem.tensors.allocations.places import Place

# A row is a span's time, phase, step and place. It is a bare list, which is the quickest thing to make.
# Its step is in a list too, shared by all the spans that would move to the next step together.
_Row = list[Any]
# Takes a method of `Rows`, with its moment and its other argument.
Announce = Callable[[tuple[Callable[..., None], int, object]], None]
_TIME = operator.itemgetter(0)


class Span:
    """Lasts until the next one. `phase` and `step` can change until the log has the next backward pass."""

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
    the tracer is on. An announcement runs with the processor's caches cold, so it is only queued. The next
    question, from any thread, works through the queue, which in a fast loop takes a fraction of the time.
    """

    def __init__(self) -> None:
        self._rows, self._lock, self._catching_up = Rows(), threading.RLock(), False
        # Three items for each announcement, and no tuple: thousands of those would set off full collections.
        self._queue: list[Any] = []
        self._applied = 0  # items
        self.announce: Announce = self._queue.extend

    def forward_began(self, *, anew: bool = False) -> None:
        """An outermost module was called. `anew` says that the last forward pass will have no backward."""
        self.announce((Rows.forward_began, perf_counter_ns(), anew))

    def __len__(self) -> int:
        return len(self._rows.rows) + len(self._queue) // 3

    @property
    def is_catching_up(self) -> bool:
        """Code that runs between two bytecodes of that work would get old answers."""
        return self._catching_up

    @property
    def step(self) -> int:
        return self._current().step

    @property
    def in_backward(self) -> bool:
        return self._current().passes > 0

    @property
    def last_change(self) -> int:
        """It leaves the queue as it is, since it is asked often."""
        moment: int = (self._queue[-2:] or self._rows.rows[-1])[0]
        return moment

    def at(self, moment: int) -> Span:
        rows = self._current().rows
        return Span(rows[max(0, _count(rows, moment) - 1)])

    def between(self, after: int, until: int) -> list[Span]:
        """Those that began then."""
        rows = self._current().rows
        return list(map(Span, rows[_count(rows, after) : _count(rows, until)]))

    def forget_before(self, moment: int) -> None:
        rows = self._current().rows
        del rows[: max(0, _count(rows, moment) - 1)]

    def unlock_in_child(self) -> None:
        """After a fork, where the thread that had the lock is gone."""
        self._lock, self._catching_up = threading.RLock(), False

    def _current(self) -> Rows:
        rows, queue = self._rows, self._queue
        with self._lock:
            if queue and not self._catching_up:
                try:
                    self._catching_up = True
                    for at in range(self._applied, len(queue), 3):  # an interrupt may have left some
                        self._applied = at + 3
                        queue[at](rows, queue[at + 1], queue[at + 2])
                    applied, self._applied = self._applied, 0
                    del queue[:applied]
                finally:
                    self._catching_up = False
        return rows


class Rows:
    """Turns the announcements into a row for each span."""

    def __init__(self) -> None:
        self.step = 0
        self.passes = 0  # the backward passes that are running, on any thread
        self._latest = [0]  # the step of the latest spans, which move to the next step if there is one
        self.rows: list[_Row] = [[0, None, self._latest, None]]
        self._done = False  # whether this step has had its backward pass or its optimizer
        self._optimizer: Place | None = None  # the call that is running; it may run a closure

    def forward_began(self, moment: int, anew: bool) -> None:
        if self.passes or (self.rows[-1][1] == "forward" and not anew):
            return
        if anew:
            self._latest = [self.step]
        if anew or self._done:
            self.step = self._latest[0] = self.step + 1
            self._done = False
        self.rows.append([moment, "forward", self._latest, None])

    def backward_began(self, moment: int, place: Place) -> None:
        if not self.passes:
            if self._done:
                self.step = self._latest[0] = self.step + 1
                self._done = False
            if self._optimizer and (last := self.rows[-1])[1] == "optimizer":
                last[1] = last[3] = None  # that was its closure's forward pass
            self.rows.append([moment, "backward", self._latest, place])
        self.passes += 1

    def backward_ended(self, moment: int, _: None) -> None:
        if self.passes:  # an interrupt may have kept its beginning from being announced
            self.passes -= 1
        if not self.passes and self.rows[-1][1] == "backward":
            self._latest, self._done, optimizer = [self.step], True, self._optimizer
            self.rows.append([moment, optimizer and "optimizer", self._latest, optimizer])

    def optimizer_began(self, moment: int, place: Place) -> None:
        if not self.passes:  # one that steps in a gradient's hook is a part of backward
            self._optimizer = place
            self.rows.append([moment, "optimizer", self._latest, place])

    def optimizer_ended(self, moment: int, _: None) -> None:
        if not self.passes:
            self.rows[-1][1] = "optimizer"  # also what an outer one did after the one that it wraps
            self._latest, self._done, self._optimizer = [self.step], True, None
            self.rows.append([moment, None, self._latest, None])


def _count(rows: list[_Row], until: int) -> int:
    return bisect.bisect(rows, until, key=_TIME)

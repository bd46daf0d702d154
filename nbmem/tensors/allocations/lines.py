"""Which line of the tracked code was running at each moment."""

from __future__ import annotations

import operator
from collections.abc import Callable
from time import perf_counter_ns

Stamp = tuple[int, int | None]  # perf_counter_ns, line
_STAMPS = 5_000  # between two drains; code that runs more lines than that is sampled instead


class LineLog:
    """Takes a stamp for each line while `on`, which ends when they come too fast to be cheap."""

    __slots__ = ("_left", "_stamps", "entered", "line", "on", "stopped")

    def __init__(self) -> None:
        self.entered: Callable[[], None] | None = None
        self.on = False
        self.line: int | None = None  # of the latest stamp, which a marker need not repeat
        self.stopped = 0  # when stamps last ended
        self._stamps: list[Stamp] = []
        self._left = 0

    def mark(self, line: int | None) -> None:
        self._stamps.append((perf_counter_ns(), line))
        self.line = line
        self._left -= 1
        if self._left <= 0:
            self.on, self.stopped = False, perf_counter_ns()

    def enter(self, line: int) -> None:
        """Mark a statement that is in no loop."""
        __tracebackhide__ = True
        if (entered := self.entered) is not None:
            entered()
            self.mark(line)

    def resume(self) -> None:
        self.on = self._left > 0

    def guess(self, since: int, line: int | None) -> None:
        if not self._stamps or self._stamps[-1][1] != line:
            self._stamps.append((since, line))
            self.line = None  # it is dated back, so it may not be the latest

    def take(self, *, go_on: bool) -> list[Stamp]:
        stamps, self._stamps = self._stamps, []
        self.on, self._left = go_on, _STAMPS
        return sorted(stamps, key=operator.itemgetter(0))

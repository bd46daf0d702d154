"""Times a loader's steady state."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Bounds:
    enough: float  # seconds of steady state that make a figure
    longest: float  # seconds after every worker's first batch at which it stops regardless
    batches: int | None = None
    repeat: bool = False  # go on to further passes, when those start no new workers


class Stopwatch:
    """Leaves out the batches that were asked for at the start, and counts only whole rounds.

    Workers deliver one batch each at much the same moment, so a part of a round would look too fast.
    """

    def __init__(
        self, workers: int, prefetch: int, bounds: Bounds, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._round, self._warm_up = max(workers, 1), max(workers * prefetch, 1)
        self._bounds, self._clock = bounds, clock
        self._ready = 0.0
        self._timed, self._seconds = 0, 0.0
        self.batches = 0
        self.elapsed = 0.0  # in the first pass, start-up included
        self.startup: float | None = None

    @property
    def batches_per_second(self) -> float | None:
        """None if the steady state was never reached."""
        return self._timed / self._seconds if self._seconds > 0 else None

    def run(self, loader: Iterable[object], tick: Callable[[float], None]) -> None:
        """`tick` is told the fraction that is done."""
        skip = self._warm_up
        while self._one_pass(loader, skip, tick) and self._bounds.repeat:
            skip = 0

    def _one_pass(self, loader: Iterable[object], skip: int, tick: Callable[[float], None]) -> bool:
        """Whether there is reason to start another."""
        began = mark = now = self._clock()
        count = marked = 0
        for batch in loader:
            del batch  # or it would add to the shared memory in use
            now = self._clock()
            count, self.batches = count + 1, self.batches + 1
            if self.startup is None:
                self.startup = now - began
            if self.batches <= self._round:
                self._ready = now  # spawned workers come up one by one, seconds apart
            if skip:
                self.elapsed = now - began
            if count % self._round == 0:
                if count > skip:
                    self._add(count - marked, now - mark)
                mark, marked = now, count
            if self._is_done(now - self._ready):
                return False
            tick(self._seconds / self._bounds.enough)
        if not skip:
            self._add(count - marked, now - mark)
        return count > 0 and not self._is_done(now - self._ready)

    def _add(self, batches: int, seconds: float) -> None:
        self._timed, self._seconds = self._timed + batches, self._seconds + seconds

    def _is_done(self, elapsed: float) -> bool:
        bounds = self._bounds
        if elapsed >= bounds.longest or (bounds.batches is not None and self.batches >= bounds.batches):
            return True
        return self._seconds >= bounds.enough and self._timed >= 2 * self._round

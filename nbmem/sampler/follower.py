"""A thread that calls `look` at intervals while a cell runs, and costs nothing between cells."""

from __future__ import annotations

import threading
from collections.abc import Callable

from nbmem.faults import shield


class Follower:
    def __init__(self, look: Callable[[], None]) -> None:
        self._look = look
        self._interval: float | None = None
        self._ended = False
        # A bare lock as a doorbell: unlike an Event, an interrupt cannot leave it half used.
        self._bell = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="nbmem-sampler", daemon=True)
        self._thread.start()

    def follow(self, interval: float) -> None:
        self._interval = interval
        self._ring()

    def rest(self) -> None:
        self._interval = None

    def end(self) -> None:
        self._ended = True
        self._ring()
        self._thread.join(1)

    def _ring(self) -> None:
        if self._bell.locked():
            self._bell.release()

    def _run(self) -> None:
        while not self._ended:
            if not self._bell.acquire(timeout=self._interval or -1) and self._interval:
                with shield("following the running line"):
                    self._look()

"""Runs a function on the main thread now and then, whatever code that thread is in."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable

from nbmem.faults import shield

_IDLE_SECONDS = 0.02
_SAMPLE_SECONDS = 0.002


class _Errand:
    """Python calls `PyObject_IsTrue` on this between two bytecodes.

    Unlike a ctypes callback, that lets a KeyboardInterrupt through, and unlike a timer signal, it
    takes nothing from the user and works on Windows. There is one, since a call may outlive its sender.
    """

    action: Callable[[], None] | None = None
    waiting = False

    def __bool__(self) -> bool:
        __tracebackhide__ = True
        try:
            if self.action is not None:
                self.action()
        finally:
            # Only now: under a tracer, Python 3.11 spins for ever if a call is queued during another.
            self.waiting = False
        return False

    def send(self) -> None:
        if not self.waiting:
            self.waiting = True
            if _ADD_PENDING_CALL(ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p), id(self)):
                self.waiting = False


_ADD_PENDING_CALL = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_ERRAND = _Errand()


class Heartbeat:
    """From `due` on, has `action` run. `sample` runs on our own thread, and often while it returns True."""

    def __init__(self, action: Callable[[], None], sample: Callable[[], bool]) -> None:
        self.due = 0.0  # perf_counter
        self._stopped = threading.Event()
        self._on_main = threading.current_thread() is threading.main_thread()
        self._thread = threading.Thread(target=self._run, args=(sample,), name="nbmem-heartbeat", daemon=True)
        if self._on_main:
            _ERRAND.action, _ERRAND.waiting = action, False
        self._thread.start()

    def _run(self, sample: Callable[[], bool]) -> None:
        with shield("following the cell's allocations"):
            while not self._stopped.wait(_SAMPLE_SECONDS if sample() else _IDLE_SECONDS):
                if self._on_main and time.perf_counter() >= self.due:
                    _ERRAND.send()

    def stop(self) -> None:
        if self._on_main:
            _ERRAND.action = None
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

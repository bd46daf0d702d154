"""Runs a function on the main thread now and then, whatever code that thread is in."""

from __future__ import annotations

import _thread
import ctypes
import functools
import os
import threading
from collections.abc import Callable

from nbmem.cleanup import Cleanup
from nbmem.faults import shield

# Given a function that requests the action. Returns how soon to be called again.
Beat = Callable[[Callable[[], None]], float]


class _PendingCall:
    """Python calls `PyObject_IsTrue` on this between two bytecodes.

    Unlike a ctypes callback, that lets a KeyboardInterrupt through, and unlike a timer signal, it
    takes nothing from the user and works on Windows. There is one, since a call may outlive its sender.
    """

    def __init__(self) -> None:
        self.actions: dict[Callable[[], None], bool] = {}  # each heartbeat's, and whether it is requested
        self.waiting = False

    def __bool__(self) -> bool:
        __tracebackhide__ = True
        try:
            for action in list(self.actions):
                if self.actions.get(action):
                    self.actions[action] = False
                    action()
        finally:
            # Only now: under a tracer, Python 3.11 spins for ever if a call is queued during another.
            self.waiting = False
        return False

    def send(self, action: Callable[[], None]) -> None:
        self.actions[action] = True
        if not self.waiting:
            self.waiting = True
            if ask_truth_later(id(self)):
                self.waiting = False


_ADD_PENDING_CALL = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
# Given the id of an object that never ends. It is all in C, and returns true if Python's queue is full.
ask_truth_later = functools.partial(
    _ADD_PENDING_CALL, ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)
)
_PENDING_CALL = _PendingCall()
PENDING_CODE = _PendingCall.__bool__.__code__  # every action runs under this


class Heartbeat:
    """Calls `beat` on a thread of its own, from `first_pause` seconds on, until `undo` closes.

    Each tracked cell has one, so nothing waits for the thread to start or to end, as `threading` would.
    That module does not know it, and `beat` must not ask for `threading.current_thread()`.
    """

    def __init__(
        self,
        beat: Beat,
        action: Callable[[], None],
        undo: Cleanup,
        *,
        first_pause: float,
        on_cells_thread: bool,
    ) -> None:
        self._on_main = on_cells_thread and threading.current_thread() is threading.main_thread()
        # A bare lock, held until the end: unlike an Event, an interrupt cannot leave it half used.
        self._running = threading.Lock()
        self._running.acquire()
        self._action, self._stopped = action, False
        self._beating, self._pid = threading.RLock(), os.getpid()
        undo.add(self._stop)
        if self._on_main:
            _PENDING_CALL.waiting = False
        _thread.start_new_thread(self._run, (beat, first_pause))

    def _request_action(self) -> None:
        """Have `action` run on the cell's thread, if that is the main one."""
        if self._on_main and not self._stopped:
            _PENDING_CALL.send(self._action)

    def _run(self, beat: Beat, pause: float) -> None:
        with shield("following the cell's allocations"):
            while not self._running.acquire(timeout=pause):
                with self._beating:
                    if self._stopped:
                        return
                    pause = beat(self._request_action)

    def _stop(self) -> None:
        self._stopped = True
        _PENDING_CALL.actions.pop(self._action, None)
        if self._running.locked():
            self._running.release()
        if os.getpid() == self._pid:  # in a forked child, a beat that had begun never ends
            with self._beating:
                _PENDING_CALL.actions.pop(self._action, None)  # its last beat may have asked once more

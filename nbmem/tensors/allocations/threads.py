"""Whether other threads may have made or freed CPU tensors. torch's profiler sees only the cell's thread."""

from __future__ import annotations

import concurrent.futures
import functools
import gc
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

from nbmem.cleanup import Cleanup
from nbmem.faults import tolerate
from nbmem.introspect.frames import running_frames
from nbmem.patching import Patch, skipped_by_warnings
from nbmem.tensors.allocations.torch_reach import HARMLESS, TorchReach
from nbmem.torch_private.names import PIN_MODULE

_FEEDER = "multiprocessing.queues"  # its thread makes no tensors, but may drop the last reference to one
# Lightning redraws its bar, which shows only floats, on a subclass of rich's thread.
_PROGRESS_BARS = ("lightning.pytorch.callbacks.progress", "pytorch_lightning.callbacks.progress")
_OWN_THREADS = (*HARMLESS, *_PROGRESS_BARS, _FEEDER)
_POOL = "concurrent.futures.thread"


def other_threads() -> list[threading.Thread]:
    """The live threads, other than this one, that are not known to leave torch alone."""
    current = threading.current_thread()
    return [
        thread
        for thread in threading.enumerate()
        if thread is not current and not _module_of_work(thread).startswith(_OWN_THREADS)
        if type(thread).__name__ != "_DummyThread"  # autograd's, which the profiler follows
    ]


def may_share_a_card() -> bool:
    """Whether another thread may allocate on a GPU. A DataLoader's takes only the host's pinned memory."""
    return any(_module_of_work(thread) != PIN_MODULE for thread in other_threads())


def _module_of_work(thread: threading.Thread) -> str:
    facts = vars(thread)
    work = next(it for it in (facts.get("_target"), facts.get("function"), thread) if it is not None)
    work = work.__func__ if type(work) is types.MethodType else work
    return str((work if type(work) is types.FunctionType else type(work)).__module__)


class _Collectors(threading.local):
    """Notes each thread that first sets an attribute on it. After that, setting one runs no Python."""

    def __init__(self, threads: set[int]) -> None:
        threads.add(threading.get_ident())


class ThreadWatch:
    """A thread is a suspect if it ran, and its code can reach torch. A pool's is judged by its tasks.

    It is made and asked on the cell's thread. Its patches run on whichever thread hands out work.
    """

    def __init__(self, undo: Cleanup) -> None:
        self._suspected, self._reach = False, TorchReach()
        others = self._others()
        self._cpu_times = {thread.ident: _cpu_time(thread) for thread in others}
        waiting = {key for key, frame in running_frames().items() if frame.f_code.co_name == "_worker"}
        self._idle = {it.ident for it in others if _module_of_work(it) == _POOL and it.ident in waiting}
        self._started: list[weakref.ref[Any]] = []
        self._feeding = any(_module_of_work(thread) == _FEEDER for thread in threading.enumerate())
        self._collectors: set[int] = set()
        # Written in C throughout, since a signal handler's exception inside a callback would be lost.
        note = functools.partial(setattr, _Collectors(self._collectors))
        undo.add(lambda: gc.callbacks.remove(note) if note in gc.callbacks else None)
        gc.callbacks.append(note)
        self._watch(threading.Thread, "start", self._starting, undo)
        self._watch(concurrent.futures.ThreadPoolExecutor, "submit", self._submitting, undo)
        self._watch(concurrent.futures.Future, "add_done_callback", self._adding_callback, undo)

    def _watch(self, owner: type, name: str, note: Callable[..., None], undo: Cleanup) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        @skipped_by_warnings
        def watched(receiver: object, /, *arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            if patch.active:
                note(receiver, [*arguments, *options.values()])
            return original(receiver, *arguments, **options)

        patch = Patch(owner, name, watched, undo)

    def _starting(self, thread: threading.Thread, arguments: list[object]) -> None:
        module = _module_of_work(thread)
        self._feeding |= module == _FEEDER
        if not module.startswith((*_OWN_THREADS, _POOL)):
            self._judge([thread])
            if type(target := vars(thread).get("_target")) is types.FunctionType and not self._suspected:
                self._started.append(weakref.ref(target))

    def _submitting(self, pool: object, task: list[object]) -> None:
        self._judge([*task, vars(pool).get("_initializer")])

    def _adding_callback(self, future: object, callback: list[object]) -> None:
        # asyncio's own only hands the result to the event loop.
        if not any(type(it) is types.FunctionType and it.__module__ == "asyncio.futures" for it in callback):
            self._judge(callback)

    def _others(self) -> list[threading.Thread]:
        """The main thread is left out too: beside a subshell, it only waits for the next cell."""
        return [thread for thread in other_threads() if thread is not threading.main_thread()]

    def suspected(self) -> bool:
        """Whether another thread may have made tensors. Asked at the end."""
        alive = {thread.ident: thread for thread in self._others()}
        # One that has ended can no longer be judged.
        self._suspected |= not self._cpu_times.keys() - self._idle <= alive.keys()
        for key, thread in alive.items():
            if (now := _cpu_time(thread)) is not None and now == self._cpu_times.get(key):
                continue
            if _module_of_work(thread) == _POOL:
                self._suspected |= key in self._cpu_times and key not in self._idle
            else:
                self._judge([thread])
        self._judge([target() for target in self._started])  # its globals may have changed since it began
        return self._suspected

    def may_have_freed(self) -> bool:
        """Whether another thread collected garbage, or fed a queue between processes."""
        return self._feeding or len(self._collectors) > 1

    def _judge(self, roots: list[object]) -> None:
        self._suspected = self._suspected or self._reach.from_any(roots)


def _cpu_time(thread: threading.Thread) -> int | None:
    """Other systems count in ticks, which a short task does not move."""
    if sys.platform != "linux" or thread.native_id is None:
        return None
    with tolerate(OSError):
        # The number of a thread's clock. `pthread_getcpuclockid` crashes on a thread that has just ended.
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return None

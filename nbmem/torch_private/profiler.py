"""The CPU's allocations, from torch's profilers set to record memory and no operators.

The legacy profiler gives only sizes, and all its state belongs to one thread. Kineto gives addresses
too, at five times the cost, and also has a session that belongs to the whole process. Two overlapping
sessions crash the process, so ours is ended before any call of the user's profiler, on whichever thread.
"""

from __future__ import annotations

import bisect
import contextlib
import gc
import itertools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from nbmem.cleanup import Cleanup, uninterrupted
from nbmem.torch_private import calls, symbols
from nbmem.torch_private.clocks import legacy_offset, wall_offset

_USERS_CALLS = (
    "_prepare_profiler", "_enable_profiler", "_disable_profiler",
    "_enable_profiler_legacy", "_disable_profiler_legacy",
)  # fmt: skip
_THEIR_HOMES = (
    "torch._C._autograd", "torch.autograd", "torch.autograd.profiler", "torch.autograd.profiler_legacy",
)  # fmt: skip


class Recording(NamedTuple):
    sizes: list[int]  # negative for a free
    time_of: Callable[[int], int]  # perf_counter_ns, by index. Reading a time is slow, so it is on demand
    addresses: list[int] | None
    left_out: int = 0  # events that were not the CPU's, though they took as much memory to record
    card_sizes: list[int] | None = None  # of the blocks in those events, on whichever GPU


class Profiler:
    """Records the thread that made it, from `start` until `stop`; only that thread may call them.

    The user's own profiler may start at any moment and on any thread. `giving_way` is called first if that
    is this thread, and must `stop`. From another thread a Kineto recording is discarded, and `stop` gives
    None. `resumed` is called when the user's profiler has left this thread.

    Raises AttributeError or TypeError on a torch that lacks the calls.
    """

    def __init__(self, torch: Any, undo: Cleanup, giving_way: calls.Notice, resumed: calls.Notice) -> None:
        self._torch, self._thread = torch, threading.get_ident()
        self._giving_way, self._resumed = giving_way, resumed
        native, names = torch._C._autograd, torch._C._profiler
        kineto, legacy = (
            names.ProfilerConfig(state, False, True, False, False, False, names._ExperimentalConfig())
            for state in (names.ProfilerState.KINETO, names.ProfilerState.CPU)
        )
        cpu, unused_scope = {names.ProfilerActivity.CPU}, {names.RecordScope.LITE_INTERPRETER}
        self._allocation, self._enabled = names._ExtraFields_Allocation, native._profiler_enabled
        self._prepare_kineto = partial(native._prepare_profiler, kineto, cpu)
        self._enable_kineto = partial(native._enable_profiler, kineto, cpu, unused_scope)
        self._enable_legacy = partial(native._enable_profiler_legacy, legacy)
        self._disable_kineto, self._disable_legacy = native._disable_profiler, native._disable_profiler_legacy
        # This takes either profiler's state off the thread, unread, and leaves Kineto's session alone.
        self._discard = partial(self._disable_legacy, native._ProfilerDisableOptions(True, False))
        self._lock = threading.RLock()
        self.running = self.with_addresses = self._session_open = False
        self.with_cards = False  # whether `card_sizes` are wanted. Kineto has none
        # Threads with the user's profiler, each with the backward pass that it was started in.
        self._their_threads = {self._thread: calls.backward_pass(torch)} if self._enabled() else {}
        self._kineto_allowed = not (self._their_threads or _has_driver(torch) or _user_has_session(torch))
        symbols.hide_warnings(undo)
        undo.add(self.close)
        for home, name in itertools.product(filter(None, map(sys.modules.get, _THEIR_HOMES)), _USERS_CALLS):
            if hasattr(home, name):
                calls.around(torch, home, name, undo, self._before_theirs, self._after_theirs)

    def may_start(self) -> bool:
        """A backward pass restores the profiler that it began with, so none is started inside one."""
        return self._thread not in self._their_threads and not calls.in_backward(self._torch)

    def recording(self) -> bool:
        return self.running and (self._session_open or not self.with_addresses)

    def has_addresses(self) -> bool:
        return self._kineto_allowed

    def start(self, *, addresses: bool) -> None:
        with self._lock:
            self._discard_ours()
            self.with_addresses = addresses and self.has_addresses()
            with symbols.without_operator_callbacks():
                if self.with_addresses:
                    with _quiet_kineto():
                        uninterrupted(self._prepare_kineto, self._enable_kineto, self._set(True, True))
                else:
                    uninterrupted(self._enable_legacy, self._set(True, False))

    def _set(self, running: bool, session_open: bool) -> Callable[[], None]:
        return partial(vars(self).update, running=running, _session_open=session_open)

    def stop(self) -> Recording | None:
        with self._lock:
            if not (self.recording() and self._enabled()):
                self.close()
                return None
            disable = self._disable_kineto if self.with_addresses else self._disable_legacy
            result, _ = uninterrupted(disable, self._set(False, False))
        return self._read_kineto(result) if self.with_addresses else _read_legacy(result, self.with_cards)

    @contextlib.contextmanager
    def unread(self) -> Iterator[None]:
        """Record, and throw the recording away."""
        try:
            self.start(addresses=False)
            yield
        finally:
            self.close()

    def close(self) -> None:
        """Discard whatever is being recorded."""
        with self._lock:
            if threading.get_ident() == self._thread:
                self._discard_ours()
                self.running = False
                self._end_session()

    def close_in_child(self) -> None:
        """After a fork, where nobody would ever read the recording."""
        self._lock = threading.RLock()
        self._discard_ours()
        self._end_session()

    def _discard_ours(self) -> None:
        """A backward pass copies our state to its threads, and puts it back after we have stopped."""
        thread = threading.get_ident()
        may_be_ours = thread == self._thread or calls.in_backward(self._torch)
        if may_be_ours and self._enabled() and self._their_threads.keys().isdisjoint({thread, self._thread}):
            self._discard()

    def _end_session(self) -> None:
        """Only a thread with Kineto's state can end the session, and any thread can get that state."""
        if self._session_open and not self._enabled():
            closed = partial(setattr, self, "_session_open", False)
            uninterrupted(self._enable_kineto, self._disable_kineto, closed)

    def _before_theirs(self) -> None:
        self._kineto_allowed = False
        if threading.get_ident() == self._thread:
            self._giving_way()
        with self._lock:
            self._discard_ours()
            self._end_session()

    def _after_theirs(self) -> None:
        thread, backward = threading.get_ident(), calls.backward_pass(self._torch)
        if self._enabled():
            self._their_threads.setdefault(thread, backward)
            return
        if backward is not None and self._their_threads.get(thread, backward) != backward:
            return  # the pass will put their ended profiler back on this thread, and touching that crashes
        self._their_threads.pop(thread, None)
        if thread == self._thread:
            self._resumed()

    def _read_kineto(self, result: Any) -> Recording:
        events, found, offset = result.experimental_event_tree(), [], wall_offset()
        for event in events:  # it grows: any other event may enclose some
            if type(fields := event.extra_fields) is not self._allocation:
                events += event.children
            elif _ONLY_CPU or fields.device.type == "cpu":
                found.append((event.start_time_ns - offset, fields.alloc_size, fields.ptr))
        found.sort(key=operator.itemgetter(0))
        times, sizes, addresses = ([event[column] for event in found] for column in range(3))
        return Recording(sizes, times.__getitem__, addresses)


# Reading an event's device is slow. Elsewhere, Kineto is not started beside a GPU at all.
_ONLY_CPU = sys.platform != "darwin"


def _read_legacy(threads: list[list[Any]], with_cards: bool) -> Recording:
    """It also holds a GPU's allocations, and marks of its own, as events of no size on the CPU."""
    threads = list(filter(None, threads))
    if not threads:
        return Recording([], int, None)
    kind, count, card_sizes = type(threads[0][0]), sum(map(len, threads)), None
    size_of, start_of = kind.cpu_memory_usage, kind.start_us
    events = _merged(threads, start_of) if len(threads) == 2 else list(itertools.chain(*threads))
    if with_cards and len(threads) <= 2:  # the cell's thread, and autograd's for one card
        on_cards = list(map(kind.cuda_memory_usage, events))
        events = list(itertools.compress(events, map(operator.not_, on_cards)))
        card_sizes = list(filter(None, on_cards))
    sizes = list(map(size_of, events))
    events, sizes = list(itertools.compress(events, sizes)), list(filter(None, sizes))
    if len(threads) > 2:
        events.sort(key=start_of)
        sizes = list(map(size_of, events))
    offset, left_out = legacy_offset(), count - len(events)
    return Recording(
        sizes, lambda index: int(start_of(events[index]) * 1000) - offset, None, left_out, card_sizes
    )


def _merged(threads: list[list[Any]], time_of: Callable[[Any], float]) -> list[Any]:
    """Two threads' events, in order. The threads take long turns, so few times need be read."""
    one, other = sorted(threads, key=lambda events: time_of(events[0]))
    merged, start, others_start = [], 0, 0
    while others_start < len(other):
        stop = bisect.bisect(one, time_of(other[others_start]), start + 1, key=time_of)
        merged += one[start:stop]
        one, other, start, others_start = other, one, others_start, stop
    return merged + one[start:]


@contextlib.contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Kineto reads its log level once, at first use, and by default logs every start and stop."""
    chosen = "KINETO_LOG_LEVEL" in os.environ
    try:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        yield
    finally:
        if not chosen:
            os.environ.pop("KINETO_LOG_LEVEL", None)


def _has_driver(torch: Any) -> bool:
    """Kineto starts a GPU's driver, which spoils a later fork, and its first session decides for good
    whether the user's own profiler records the GPU."""
    if not any(getattr(torch.version, kind, None) for kind in ("cuda", "hip", "xpu")):
        return False
    files = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/dri", "/dev/nvhost-ctrl", "/dev/nvgpu")
    return sys.platform != "linux" or any(map(os.path.exists, files))


class _Profiles:
    """The user's `profile` objects. The heap is searched again only when their number has changed."""

    def __init__(self) -> None:
        self._references = 0
        self._found: list[weakref.ref[Any]] = []

    def alive(self, kind: type) -> list[Any]:
        if sys.getrefcount(kind) != self._references or any(ref() is None for ref in self._found):
            kinds = (kind, *kind.__subclasses__())
            self._found = [weakref.ref(it) for it in gc.get_referrers(*kinds) if type(it) in kinds]
            del kinds
            self._references = sys.getrefcount(kind)
        return [profile for ref in self._found if (profile := ref()) is not None]


_PROFILES = _Profiles()


def _user_has_session(torch: Any) -> bool:
    """torch cannot be asked about a profiler that is warming up, or on another thread."""
    states = map(vars, _PROFILES.alive(torch.autograd.profiler.profile))
    # One that accumulates events is used again for each cycle, with the last cycle's results still on it.
    return any(
        state.get("entered") and (state.get("kineto_results") is None or state.get("acc_events"))
        for state in states
    )

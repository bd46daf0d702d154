"""Allocation events from torch's profilers, through private calls that record memory and no operators.

Kineto's events have addresses, and show backward passes. The legacy profiler's have only sizes,
and cost a fifth as much.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbmem.devices import allocator, registry
from nbmem.patching import Patch

_ERRORS_ONLY = 2


class Event(NamedTuple):
    time: int  # perf_counter_ns
    address: int
    size: int  # negative for a free
    backward: bool
    total: int | None = None  # an accelerator's allocator gives its own running total


class Totals(NamedTuple):
    """The CPU's events, as sizes. Reading a time is dear, so each is read on demand."""

    sizes: list[int]
    time_of: Callable[[int], int]


class Profiler:
    """Raises AttributeError, ImportError or TypeError on a torch that lacks the calls."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._calls, names = torch, torch._C._autograd, torch._C._profiler
        self._allocation = names._ExtraFields_Allocation
        self._activities, self._scopes = {names.ProfilerActivity.CPU}, {names.RecordScope.BACKWARD_FUNCTION}
        self._kineto, self._legacy = (
            names.ProfilerConfig(state, False, True, False, False, False, names._ExperimentalConfig())
            for state in (names.ProfilerState.KINETO, names.ProfilerState.CPU)
        )
        self.running: bool = False
        self.detailed = False
        self._log_level: int | None = None

    def taken(self) -> bool:
        """Whether the user's own profiler is on."""
        return not self.running and bool(self._calls._profiler_enabled())

    def may_restart(self) -> bool:
        """A backward pass restores the profiler that it began with, so none may be swapped inside one."""
        return bool(self._torch._C._current_graph_task_id() == -1)

    def has_addresses(self) -> bool:
        """Kineto asks the driver for its devices, which could break a later fork's use of CUDA."""
        return not _has_driver(self._torch) or allocator.started("cuda") is not None

    def start(self, *, detailed: bool) -> None:
        self.detailed = detailed
        if (level := _log_level(self._torch)) is not None:
            # Otherwise each free of an older tensor prints a warning from C++.
            self._log_level, level.value = level.value, max(level.value, _ERRORS_ONLY)
        self.running = True
        if detailed:
            with _quiet_kineto():
                self._calls._prepare_profiler(self._kineto, self._activities)
            self._calls._enable_profiler(self._kineto, self._activities, self._scopes)
        else:
            self._calls._enable_profiler_legacy(self._legacy)
            self._calls._enable_record_function(False)

    def stop(self) -> dict[str, list[Event]] | Totals:
        """What happened since `start`: events by device, or the CPU's totals."""
        try:
            if not self._calls._profiler_enabled():
                return {}
            if self.detailed:
                return self._events(self._calls._disable_profiler().experimental_event_tree())
            return _totals(self._calls._disable_profiler_legacy())
        finally:
            self.running = bool(self._calls._profiler_enabled())  # an interrupt may have come first
            if not self.running:
                self._restore()

    def _restore(self) -> None:
        if not self.detailed:
            self._calls._enable_record_function(True)
        if (level := _log_level(self._torch)) is not None and self._log_level is not None:
            level.value, self._log_level = self._log_level, None

    def _events(self, tree: list[Any]) -> dict[str, list[Event]]:
        found: dict[str, list[Event]] = {}
        offset = _clock_offset(_wall_ns)
        host_only = not registry.usage() and not self._torch.backends.mps.is_built()
        for event, fields, backward in self._allocations(tree):
            name = "cpu" if host_only or (device := fields.device).type == "cpu" else str(device)
            total = None if name == "cpu" else fields.total_allocated
            moment = event.start_time_ns - offset
            found.setdefault(name, []).append(Event(moment, fields.ptr, fields.alloc_size, backward, total))
        return found

    def _allocations(self, tree: list[Any]) -> Iterator[tuple[Any, Any, bool]]:
        """Each with whether it is part of a backward pass, in which sequence numbers only fall."""
        between: list[tuple[Any, Any]] = []
        latest = -1
        for event in tree:
            fields = event.extra_fields
            if type(fields) is self._allocation:
                between.append((event, fields))
                continue
            number = getattr(fields, "sequence_number", -1)  # -1 for a node that accumulates a gradient
            same_pass = number < latest
            yield from ((*pair, same_pass) for pair in between)
            between.clear()
            latest = number if number >= 0 else latest
            inner = event.children[::-1]
            while inner:
                event = inner.pop()
                if type(fields := event.extra_fields) is self._allocation:
                    yield event, fields, True
                else:
                    inner += event.children[::-1]
        yield from ((*pair, False) for pair in between)

    def give_way(self, before: Callable[[], None], after: Callable[[], None]) -> list[Patch]:
        """Have `before` called ahead of the user's own profiler, and `after` when that has ended."""
        current, legacy = self._torch.autograd.profiler, sys.modules.get("torch.autograd.profiler_legacy")
        patches = [_wrap(current, name, before, None) for name in ("_prepare_profiler", "_enable_profiler")]
        patches.append(_wrap(current, "_disable_profiler", None, after))
        if legacy is not None:
            patches.append(_wrap(legacy, "_enable_profiler_legacy", before, None))
            patches.append(_wrap(legacy, "_disable_profiler_legacy", None, after))
        return patches

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Keeps torch.compile from taking our frames for the user's."""
        switch = self._torch._C._dynamo.eval_frame.set_eval_frame
        prior = switch(None)
        try:
            yield
        finally:
            switch(prior)


def _wrap(
    owner: Any, name: str, before: Callable[[], None] | None, after: Callable[[], None] | None
) -> Patch:
    original = getattr(owner, name)

    def wrapper(*arguments: object, **options: object) -> object:
        __tracebackhide__ = True
        if before and patch.active:
            before()
        result = original(*arguments, **options)
        if after and patch.active:
            after()
        return result

    patch = Patch(owner, name, wrapper)
    return patch


def _totals(threads: list[list[Any]]) -> Totals:
    events = threads[0] if len(threads) == 1 else sorted((e for t in threads for e in t), key=_start_us)
    sizes = list(map(type(events[0]).cpu_memory_usage, events)) if events else []
    offset = _clock_offset(_legacy_ns)
    return Totals(sizes, lambda index: int(_start_us(events[index]) * 1000) - offset)


def _start_us(event: Any) -> float:
    return float(event.start_us())


def _clock_offset(clock: Callable[[], int]) -> int:
    """The events' clock minus `perf_counter_ns`. The tightest of three readings."""
    readings = [(time.perf_counter_ns(), clock(), time.perf_counter_ns()) for _ in range(3)]
    first, wall, last = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - (first + last) // 2


def _legacy_ns() -> int:
    """The legacy profiler reads C++'s steady clock on Windows and macOS, and the wall clock elsewhere."""
    if sys.platform == "win32":
        return time.perf_counter_ns()
    if sys.platform == "darwin":
        return time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
    return time.time_ns()


def _wall_ns() -> int:
    if sys.platform == "win32":  # there, time_ns ticks only every 16 ms before Python 3.13
        ticks = ctypes.c_uint64()
        ctypes.windll.kernel32.GetSystemTimePreciseAsFileTime(ctypes.byref(ticks))
        return (ticks.value - 116_444_736_000_000_000) * 100
    return time.time_ns()


@contextlib.contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Kineto reads its log level once, at first use, and by default logs every start and stop."""
    chosen = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if not chosen:
            del os.environ["KINETO_LOG_LEVEL"]


@functools.cache
def _log_level(torch: Any) -> ctypes.c_int | None:
    for file in ("libc10.so", "libc10.dylib", "c10.dll"):
        for symbol in ("FLAGS_caffe2_log_level", "?FLAGS_caffe2_log_level@@3HA"):
            with contextlib.suppress(OSError, ValueError):
                return ctypes.c_int.in_dll(
                    ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / file)), symbol
                )
    return None


@functools.cache
def _has_driver(torch: Any) -> bool:
    built = torch.version.cuda or torch.version.hip
    return bool(built) and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")))

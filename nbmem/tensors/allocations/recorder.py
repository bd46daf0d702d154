"""Keeps each device's events flowing into its ledger while the user's code runs."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbmem.cleanup import Cleanup
from nbmem.faults import shield, tolerate
from nbmem.introspect.frames import callers, running_frames
from nbmem.patching import OnImport
from nbmem.records.public.timeline import Series
from nbmem.scope import Scope
from nbmem.tensors.allocations.alive import Allocation
from nbmem.tensors.allocations.cpu import CpuSource
from nbmem.tensors.allocations.cuda import CudaSource
from nbmem.tensors.allocations.curve import Curve
from nbmem.tensors.allocations.events import Batch, Gap, Source, is_clearly_higher
from nbmem.tensors.allocations.heartbeat import Heartbeat
from nbmem.tensors.allocations.ledger import Ledger
from nbmem.tensors.allocations.lines import LineLog
from nbmem.tensors.allocations.model_watch import ModelWatch
from nbmem.tensors.allocations.moments import Moments
from nbmem.tensors.allocations.optimizers import Optimizers
from nbmem.tensors.allocations.places import UsersCode
from nbmem.tensors.allocations.sampled import SampledSource
from nbmem.tensors.allocations.step_calls import Listeners, StepCalls
from nbmem.tensors.allocations.threads import ThreadWatch
from nbmem.tensors.allocations.trace_switch import TraceSwitch
from nbmem.tensors.allocations.tracer import Tracer
from nbmem.tensors.census.counting import Census
from nbmem.tensors.census.storages import Storage
from nbmem.torch_private import calls
from nbmem.torch_private.compiler import uncompiled
from nbmem.torch_private.history import History
from nbmem.torch_private.tensors import native, undisturbed

NO_PROFILER = "this torch lacks the calls that report allocations"
OTHER_IMPORTER = "another thread imported torch"
INTERRUPTED = "some allocations could not be read"
_BEAT, _BEAT_FOR_LINES, _LONGEST_BEAT = 0.02, 0.002, 0.1  # seconds
_MANY_MOMENTS = 20_000


class Recorder:
    """Made, started and stopped on the cell's thread. It begins to record once torch is imported.

    Sources are read under one lock, mostly on the cell's thread: between two bytecodes when the heartbeat
    asks, at a statement, or after an optimizer's step. The heartbeat's own thread reads one that cannot wait.
    """

    active: Recorder | None = None

    def __init__(self, scope: Scope, before: Census, lines: LineLog | None = None) -> None:
        """`lines` is given for code that was compiled with markers."""
        self._scope, self._thread = scope, threading.get_ident()
        self._on_main = self._thread == threading.main_thread().ident
        self._older: dict[str, list[Storage]] = collections.defaultdict(list)
        for block in before.singles.values():
            if block.bytes:
                self._older[block.device].append(block)
        for run in before.bulk.values():
            self._older[run.examples[0].device] += run.storages.values()
        self._older_parts = before.sums
        self._lines, self._moments = lines or LineLog(), Moments()
        self._has_markers, self.code = lines is not None, UsersCode(scope)
        self._phases = self._moments.phases
        self._tracer: Tracer | None = None
        self._calls: StepCalls | None = None
        self.model: ModelWatch | None = None
        self.traced = False  # whether lines and modules could be followed
        self.ledgers: dict[str, Ledger] = {}
        self._peaks: dict[str, int] = {}
        self._curves: dict[str, Curve] = {}
        self._epoch = time.time_ns() - time.perf_counter_ns()
        self.other_threads = False  # whether they may have made CPU tensors
        self.freed_elsewhere = False  # whether they may have freed some
        self.first_step: int | None = None  # when an optimizer first stepped
        self._undo, self._lock = Cleanup(), threading.RLock()
        self._torch: Any = None
        self._read_at: dict[Source, int] = {}  # each source, with when its last read began
        self._devices_of: dict[Source, list[str]] = {}
        self._cpu: CpuSource | None = None
        self._cuda: CudaSource | None = None
        self._sampled: SampledSource | None = None
        self._threads: ThreadWatch | None = None
        self._busy = False
        self._before_release: list[Allocation] = []
        self._polled = self._line_sampled = time.perf_counter_ns()
        self._ledger("cpu")

    def start(self) -> None:
        self._undo.add(self._detach)
        Recorder.active = self
        self._threads = ThreadWatch(self._undo)
        OnImport("torch", self._attach, self._undo)

    def _attach(self, torch: Any) -> None:
        undo, here = self._undo, threading.get_ident() == self._thread
        self._torch, now = torch, time.perf_counter_ns()
        self._moments.add_lines([(0, self._scope.line(next(callers())))])
        with undisturbed():
            self._read_at = dict.fromkeys(self._open_sources(torch, here), now)
        self._optimizers = Optimizers(torch)
        listeners = Listeners(self._backward_began, self._backward_ended, self._stepped, self._first_step)
        self._calls = StepCalls(torch, self._phases, self.code, listeners, undo)
        self._read([source for source in self._read_at if source is not self._cpu])
        self._lines.entered = self._entered
        Heartbeat(self._beat, self._read_due, undo, first_pause=_BEAT_FOR_LINES, on_cells_thread=here)
        if here and (reader := native()) is not None:
            self.model = ModelWatch(reader, self.code, self._moments)
            self.traced = TraceSwitch.is_possible()
        if self.model is not None and self.traced:
            self._tracer = Tracer(torch, self._scope, self.code, self._moments, self.model, undo)
            self._tracer.on_change = self._note_pace
            self._tracer.log = None if self._has_markers else self._lines
            self._tracer.rouse()
            # A validation may be over before the lull in the steps is noticed.
            calls.around(torch, torch.utils.data.DataLoader, "__iter__", undo, None, self._tracer.rouse)
        self._take_lines()

    def _open_sources(self, torch: Any, here: bool) -> list[Source]:
        cpu = self.ledgers["cpu"]
        with tolerate(AttributeError, TypeError):
            if here:
                older = self._older.pop("cpu", ())
                self._cpu = CpuSource(torch, older, self._undo, lambda: cpu.peak, self._read_cpu)
        if self._cpu is None:
            cpu.take(Batch(gap=Gap(NO_PROFILER if here else OTHER_IMPORTER)))
        history = History.exists(torch)
        self._sampled = SampledSource(("mps", "xpu") if history else ("mps", "xpu", "cuda"))
        sources: list[Source] = [self._sampled, self._cpu] if self._cpu else [self._sampled]
        if history:
            cuda = self._cuda = CudaSource(torch, self._undo, lambda: self._read([cuda]), self._card_sizes)
            sources.append(cuda)
            calls.on_workspace_release(torch, self._undo, self._releasing, self._released)
        return sources

    def stop(self) -> None:
        try:
            if self._tracer is not None:
                self._tracer.close()
            if self.model is not None:
                self.model.finish(self._scope.variables().items())
            self._read(list(reversed(self._read_at)), last=True)  # the cards' read still needs the CPU's
            with undisturbed():
                if self._threads is not None:
                    self.other_threads = self._threads.suspected()
                    self.freed_elsewhere = self._threads.may_have_freed()
                if self._cpu is not None:
                    self._cpu.forget(self.ledgers["cpu"].addresses())
        finally:
            self.close()

    def close(self) -> None:
        """Undo everything, with no last read. It may be called again."""
        self._read_at = {}
        self._undo.close()

    def _detach(self) -> None:
        self._lines.entered, self._lines.on = None, False
        self._cpu = self._cuda = self._sampled = self._threads = self._tracer = self._calls = None
        if Recorder.active is self:
            Recorder.active = None

    def series(self, device: str = "cpu", end: int | None = None) -> Series:
        """A device's bytes so far, up to the level `end`. Safe from any thread."""
        return self._curves[device].series("tensors" if device == "cpu" else device, self.seconds, end)

    def seconds(self, moment: int) -> float:
        """Since the epoch."""
        return (moment + self._epoch) / 1e9

    def _ledger(self, device: str) -> Ledger:
        if device not in self.ledgers:
            parts = {role: size for (place, role), size in self._older_parts.items() if place == device}
            self.ledgers[device] = Ledger(device, self._older.get(device, ()), parts, self._moments)
            self._curves[device] = Curve(self.ledgers[device].level if device == "cpu" else None)
        return self.ledgers[device]

    def _beat(self, request_read: Callable[[], None]) -> float:
        """On the heartbeat's thread."""
        lines, since, now = self._lines, self._line_sampled, time.perf_counter_ns()
        self._line_sampled = now
        if not lines.on:  # a line is taken to have run since the sample before
            lines.guess(max(since, lines.stopped), self._scope.line(running_frames().get(self._thread)))
        if now - self._polled >= _BEAT * 1e9:
            self._polled = now
            if urgent := [source for source in self._read_at if source.poll()]:
                self._read(urgent)
        tracer = self._tracer
        if any(source.due() for source in self._read_at) or (tracer is not None and tracer.is_missed(now)):
            request_read()
        return self._pause() if lines.on else _BEAT_FOR_LINES

    def _pause(self) -> float:
        """Each beat takes the GIL from the cell, and a steady loop on the CPU needs one only for a read."""
        cpu = self._cpu
        return _LONGEST_BEAT if cpu is not None and cpu.can_wait() and self._is_cpu_alone() else _BEAT

    def _is_cpu_alone(self) -> bool:
        sampled = self._sampled
        return sampled is not None and not sampled.in_use and len(self.ledgers) == 1

    def _note_pace(self) -> None:
        """Tell those that do less while steps repeat."""
        repeating = self._tracer is not None and self._tracer.repeating
        if self._cpu is not None:
            self._cpu.repeating = repeating
        if self._calls is not None and self.model is not None:
            only_logged = self._on_main and self._is_cpu_alone() and not self.model.gradients_wanted
            self._calls.steady = repeating and only_logged

    def _read_due(self) -> None:
        if self._phases.is_catching_up:  # the heartbeat asks again
            return
        self._note_pace()
        crowded = len(self._moments) > _MANY_MOMENTS
        if due := [source for source in self._read_at if crowded or source.due()]:
            # Moments are kept until every source has read them, even one with no device in use.
            self._read([source for source in self._read_at if source in due or self._is_unused(source)])
        if (tracer := self._tracer) is not None:
            tracer.check()
            if self._has_risen(tracer.untraced_since):
                tracer.trace_again()
            elif tracer.is_missed(time.perf_counter_ns()):
                tracer.rouse()

    def _is_unused(self, source: Source) -> bool:
        return source is not self._cpu and not self._devices_of.get(source)

    def _has_risen(self, since: int | None) -> bool:
        """Whether a peak has become clearly higher since then, and since this was last asked."""
        risen = False
        for device, ledger in self.ledgers.items():
            if is_clearly_higher(ledger.peak, self._peaks.get(device, 0)):
                self._peaks[device] = ledger.peak
                risen |= since is not None and (ledger.peak_time or 0) > since
        return risen

    def _read_cpu(self) -> None:
        if self._cpu is not None:
            self._read([self._cpu])

    def _card_sizes(self) -> list[int] | None:
        """Inside a read of the cards."""
        if (cpu := self._cpu) is None:
            return None
        return cpu.take_card_sizes(just_read=cpu.is_recording_cards() and self._take(cpu, last=False))

    def _entered(self) -> None:
        if self._sampled is not None:
            self._sampled.poll()
        if self._cpu is not None and self._cpu.due_at_statement():
            self._read_cpu()
        if self._tracer is not None:
            self._tracer.rouse()

    def _releasing(self) -> None:
        def note() -> None:
            on_cards = (ledger.alive for device, ledger in self.ledgers.items() if device != "cpu")
            self._before_release = [block for alive in on_cards for block in alive if block.part is None]

        self._read([self._cuda] if self._cuda else [], then=note)

    def _released(self) -> None:
        """What has ended meanwhile was a workspace, which by its life would pass for a gradient."""
        self._read([self._cuda] if self._cuda else [])
        blocks, self._before_release = self._before_release, []
        for block in blocks:
            if block.ended_in_backward is not None:
                block.part = "workspace"

    def _backward_began(self) -> None:
        if self._sampled is not None and self._sampled.in_use:
            self._sampled.poll()  # most training peaks are near here
        if self._tracer is not None:
            self._tracer.training()

    def _backward_ended(self, roots: Iterable[object]) -> None:
        model, traced = self.model, self._tracer is not None and self._tracer.active
        if model is not None and (traced or model.gradients_wanted) and self._is_outside_backward():
            if traced:
                model.backward_ended(roots)
            if model.gradients_wanted:
                model.measure_gradients()

    def _is_outside_backward(self) -> bool:
        """And on the cell's thread."""
        return threading.get_ident() == self._thread and not self._phases.in_backward

    def _first_step(self, optimizer: Any) -> None:
        self.first_step = self.first_step or time.perf_counter_ns()
        self._read(list(self._read_at), then=lambda: self._optimizers.tag(optimizer, self.ledgers))
        if self.model is not None and self._is_outside_backward():
            self.model.first_step(optimizer, next(callers()))
            if self._tracer is not None:
                self._tracer.trace_again()

    def _stepped(self) -> None:
        if not self._on_main:
            self._read_due()
        elif (cuda := self._cuda) is not None and cuda.stepped():
            self._read_after_step(cuda)

    def _read_after_step(self, cuda: CudaSource) -> None:
        tracer = self._tracer
        since = 0 if tracer is None else tracer.untraced_since
        with self._lock, uncompiled(self._torch), shield("reading allocations"):
            try:
                cuda.may_pass_over = since is not None and since < self._read_at.get(cuda, 0)
                if cuda.is_worth_reading_at_step():
                    self._read([cuda])
            finally:
                cuda.may_pass_over = False
            self._read_due()

    def _read(
        self, sources: Sequence[Source], *, last: bool = False, then: Callable[[], None] | None = None
    ) -> None:
        if not sources:
            return
        with self._lock, uncompiled(self._torch), shield("reading allocations"), undisturbed():
            if self._busy or not self._read_at:
                return
            try:
                self._busy, whole = True, False
                for source in sources:
                    self._take(source, last=last)
                self._moments.forget_before(min(self._read_at.values()))
                whole = True
                if then is not None:
                    then()
            finally:
                self._busy = False
                if not whole:
                    self._break()
                if last:
                    self._read_at = {}

    def _take_lines(self) -> None:
        self._moments.add_lines(
            self._lines.take(go_on=self._has_markers or bool(self._tracer and self._tracer.active))
        )

    def _take(self, source: Source, *, last: bool) -> bool:
        """Returns whether it could be read. A device with no events still has phases and labels to take in.

        The events end with this call, before collecting resumes, so that they set off no collection.
        """
        began = time.perf_counter_ns()
        if (batches := source.finish() if last else source.read()) is None:
            return False
        self._take_lines()
        devices = self._devices_of[source] = list({*self._devices_of.get(source, ()), *batches})
        for device in sorted(devices):
            points = self._ledger(device).take(batches.get(device, Batch()), began)
            self._curves[device].extend(points)
        self._read_at[source] = began
        return True

    def _break(self) -> None:
        """After a read that was cut short. The CPU's level is checked against the census in the end."""
        if self._cuda is not None:
            self._cuda.start_over()
        for ledger in self.ledgers.values():
            ledger.take(Batch(gap=Gap(INTERRUPTED)))

    def _close_in_child(self) -> None:
        """A forked worker has no use for any of it, and nobody would read its recording."""
        self._read_at, self._lock = {}, threading.RLock()
        self._phases.unlock_in_child()
        if self._cpu is not None:
            self._cpu.close_in_child()
        if self._tracer is not None:
            self._tracer.close()
        self._detach()


def _in_child() -> None:
    if Recorder.active is not None:
        Recorder.active._close_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)

"""Notes the user's innermost line and the module that is running, each time that they change.

It uses Python's trace function, since a module hook would make `torch.compile` compile again. Tracing
slows every call, so it rests once steps repeat; `repeats` labels the steps that it misses.
"""

from __future__ import annotations

import enum
import inspect
import itertools
import threading
import time
from types import CodeType, FrameType
from typing import Any

from nbmem.cleanup import Cleanup
from nbmem.faults import shield
from nbmem.introspect.files import is_ours
from nbmem.introspect.frames import callers, local_variables, stack
from nbmem.scope import Scope
from nbmem.tensors.allocations.blocks_seen import Target, targets_by_line
from nbmem.tensors.allocations.lines import LineLog
from nbmem.tensors.allocations.loops import Loops, Site
from nbmem.tensors.allocations.model_watch import ModelWatch
from nbmem.tensors.allocations.moments import Moments
from nbmem.tensors.allocations.places import Layer, Line, Place, UsersCode
from nbmem.tensors.allocations.trace_credit import Credit
from nbmem.tensors.allocations.trace_switch import WAKER_CODE, TraceSwitch
from nbmem.torch_private.calls import Notice, module_call
from nbmem.torch_private.compiler import never_compile, runs_compiler

_STEPS = 3  # to trace in a row. The first lacks the optimizer's state, and may have been joined late
_STEPS_OF_EACH, _MOST_STEPS = 2, 8  # where networks take turns, as a GAN's do
# In `Credit`'s units:
_LINE, _ASSIGNMENT, _MODULE, _OBJECT, _WAKING = 3, 15, 40, 6, 100
_REVIEW = 1_000  # between two looks at the credit
_IDLE = 20_000  # on code that calls no module, before a rest
_FOR_LINES = 100_000  # the least to spend on code without markers, whose lines are only sampled afterwards
_LEAST_LULL = 200_000_000  # nanoseconds
_MOST_IDLE_RESTS = 4  # in a row
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OUR_SLOW_FUNCTIONS = ("_read", "__bool__", "first_step", "_backward_ended", "_glance", "stop")


class _Kind(enum.Enum):
    """Of code."""

    LIBRARY = enum.auto()
    USERS = enum.auto()
    MODULE = enum.auto()  # the call of one
    PASSED_OVER = enum.auto()  # an import, compiled code or our own; the place stays that of its caller
    RESIZING = enum.auto()  # tracing adds a reference during a method's call, so `ndarray.resize` refuses


class Tracer:
    """It is tracing, or passing over one call, or resting, and in the end closed. After a pause of either
    kind, the first event to arrive wakes it. All calls come from the cell's thread, but for `is_missed`.
    """

    def __init__(
        self, torch: Any, scope: Scope, code: UsersCode, moments: Moments, model: ModelWatch, undo: Cleanup
    ) -> None:
        self._scope, self._code, self._model = scope, code, model
        self._phases, self._stamps = moments.phases, moments.places
        self.log: LineLog | None = None  # set it for code that has no markers
        self.on_change: Notice = lambda: None  # of `repeating`
        self._thread, self._module_call = threading.get_ident(), module_call(torch)
        self._credit, self._work = Credit(), 0
        self._left = _REVIEW
        self._awake = self._closed = False
        self.resting_since: int | None = time.perf_counter_ns()
        self._learnt_at = self.resting_since  # the last rest, but for those on coming to a known loop
        self._loops, self._has_grad = Loops(), torch.is_grad_enabled
        self._repeating: int | None = None  # how long a step takes, if that is why it rests
        self._patience = 0.5  # it doubles with each such rest, since a lull may be only a slow batch
        self._kinds: dict[int, _Kind] = {}  # by the code's id, which is quicker to hash
        self._codes: list[CodeType] = []  # so that no id is used again
        self._targets: dict[int, dict[int, list[Target]]] = {}
        self._line: Line | None = None
        self._layers: list[Layer] = []
        self._assigning: dict[int, list[Target]] = {}  # by the frame's id: what its current line sets
        self._entered: dict[int, int] = {}  # the step in which each of the user's frames began
        self._lasting: set[int] = set()  # the frames that were running at the last step's start
        self._first_step = self._began = self._busy_at = self._idle_rests = 0
        self._wanted = _STEPS  # to trace before a rest
        self._local, self._module_local = self._in_users_code, self._in_module_call
        for function in (self._called, self._local, self._module_local):
            never_compile(torch, function.__code__, nor_its_calls=True)
        never_compile(torch, WAKER_CODE, nor_its_calls=True)
        undo.add(self.close)
        self._switch = TraceSwitch(self._called, [self._local, self._module_local], undo)

    @property
    def active(self) -> bool:
        return self.resting_since is None

    @property
    def untraced_since(self) -> int | None:
        """Since when it has traced no step, though it may have woken between two loops."""
        return None if self.active else self._learnt_at

    @property
    def repeating(self) -> bool:
        """Whether it rests because the steps repeat."""
        return self._repeating is not None

    def close(self) -> None:
        if not self._closed and hasattr(self, "_switch"):
            self._closed = True
            self._rest(None)
            self._switch.close()

    def rouse(self) -> None:
        """Something new may be happening."""
        if self._closed or threading.get_ident() != self._thread:
            return
        self.check()
        if self.active or not (self._credit.allows_a_start() and self._switch.is_possible()):
            return
        if not any(self._kind(frame.f_code) is _Kind.RESIZING for frame in callers()):
            self._idle_rests = 0
            self._switch.on()

    def trace_again(self) -> None:
        """The steps have changed, so a known loop's too are worth seeing."""
        self._loops.forget()
        self.rouse()

    def check(self) -> None:
        """Python drops a trace function that an interrupt lands in, and a debugger replaces it."""
        if self._awake and threading.get_ident() == self._thread and not self._switch.is_on():
            self._rest(None)

    def training(self) -> None:
        """A backward pass begins."""
        if self.resting_since is None:
            if threading.get_ident() == self._thread and not self._layers:
                self._rest_if_repeating(next(callers()))
        elif self._repeating is None:
            self.rouse()

    def is_missed(self, now: int) -> bool:
        """Whether the steps that it was resting from have stopped, as they do for validation."""
        step, since, changed = self._repeating, self.resting_since, self._phases.last_change
        if step is None or since is None or changed <= since:
            return False
        is_lull = now - changed > max(3 * step, _LEAST_LULL) * self._patience
        return is_lull and not self._phases.in_backward and self._credit.allows_a_start()

    def _called(self, frame: FrameType, event: str, argument: object) -> Any:
        self._left -= 1
        kind = self._kinds.get(id(frame.f_code))
        if kind is _Kind.LIBRARY and self._awake and self._left > 0:
            return None
        __tracebackhide__ = True
        try:
            if not self._is_ready(frame.f_back):
                return None
            kind = kind or self._kind(frame.f_code)
            if kind is _Kind.USERS:
                self._entered[id(frame)] = self._phases.step
                return self._local
            if kind is _Kind.MODULE:
                return self._enter_module(frame)
            if kind is not _Kind.LIBRARY:
                self._pass_over(frame)
        except Exception:  # noqa: BLE001  (it is shielded there)
            self._give_up()
        return None

    def _in_users_code(self, frame: FrameType, event: str, argument: object) -> None:
        __tracebackhide__ = True
        try:
            self._left -= _LINE
            if event == "exception" or not self._is_ready(frame):
                return
            if targets := self._assigning.pop(id(frame), None):
                self._left -= _ASSIGNMENT
                self._model.assigned(frame, targets)
            if event == "return":
                self._entered.pop(id(frame), None)
                self._stamp(frame.f_back)
                return
            code = frame.f_code
            if (by_line := self._targets.get(id(code))) is None:
                self._left -= len(code.co_code)
                by_line = self._targets[id(code)] = targets_by_line(code)
            if targets := by_line.get(frame.f_lineno):
                self._assigning[id(frame)] = targets
            self._stamp(frame)
        except Exception:  # noqa: BLE001  (it is shielded there)
            self._give_up()

    def _enter_module(self, frame: FrameType) -> Any:
        self._left -= _MODULE
        outer = self._layers[-1] if self._layers else None
        layer = self._model.called(local_variables(frame).get("self"), outer, frame)
        self._busy_at, self._idle_rests = self._credit.spent, 0
        if outer is None and not self._phases.in_backward:
            users, step = self._users(frame), self._phases.step
            site = Site.of(users, layer, self._has_grad())
            if self._rest_if_known(frame, users, site):
                return None
            self._model.forward_began(layer, users)
            if self._phases.step != step or not self._lasting:
                self._lasting = set(map(id, stack(frame)))
            if self._phases.step != step and self._loops.latest[site] <= _STEPS_OF_EACH:
                self._wanted = min(max(_STEPS, self._phases.step - self._first_step + 1), _MOST_STEPS)
            if self._rest_if_repeating(frame):
                return None
        self._layers.append(layer)
        self._stamps.append((time.perf_counter_ns(), Place(self._line, layer, True)))
        frame.f_trace_lines = False
        return self._module_local

    def _in_module_call(self, frame: FrameType, event: str, result: object) -> None:
        __tracebackhide__ = True
        try:
            if event == "return" and self._is_ready(frame):
                self._model.returned(result)
                del self._layers[-1:]
                layer = self._layers[-1] if self._layers else None
                self._stamps.append((time.perf_counter_ns(), Place(self._line, layer, True)))
        except Exception:  # noqa: BLE001  (it is shielded there)
            self._give_up()

    def _give_up(self) -> None:
        """Called while an exception is being handled."""
        __tracebackhide__ = True
        self._rest(None)
        with shield("following the lines and modules"):
            raise
        self.close()

    def _stamp(self, frame: FrameType | None) -> None:
        self._line = self._code.innermost(frame)
        if self.log is not None and self.log.on:
            self.log.mark(self._scope.line(frame))
        layer = self._layers[-1] if self._layers else None
        self._stamps.append((time.perf_counter_ns(), Place(self._line, layer, True)))

    def _kind(self, code: CodeType) -> _Kind:
        if (kind := self._kinds.get(id(code))) is None:
            file = code.co_filename
            if code is self._module_call:
                kind = _Kind.MODULE
            elif "resize" in code.co_names:
                kind = _Kind.RESIZING
            elif self._code.includes(file):
                kind = _Kind.USERS
            elif (
                runs_compiler(code)
                or (code.co_name == "_find_and_load" and file.startswith("<frozen "))
                or (code.co_name in _OUR_SLOW_FUNCTIONS and is_ours(file))
            ) and not code.co_flags & _RESUMABLE:
                kind = _Kind.PASSED_OVER
            else:
                kind = _Kind.LIBRARY
            self._codes.append(code)
            self._kinds[id(code)] = kind
        return kind

    def _is_ready(self, frame: FrameType | None) -> bool:
        """`frame` is the innermost that was running before this event."""
        if not self._awake:
            self._wake(frame)
        if self._awake and self._left <= 0:
            self._review(frame)
        return self._awake

    def _wake(self, frame: FrameType | None) -> None:
        if self._closed or threading.get_ident() != self._thread or not self._switch.is_on():
            self._switch.off()
            return
        self._switch.on()
        self._left -= _WAKING
        if not self.active:
            self.resting_since = self._repeating = None
            self.on_change()
            self._first_step, self._began = self._phases.step, time.perf_counter_ns()
            self._busy_at, self._wanted = self._credit.spent, _STEPS
            self._assigning.clear()
            self._entered.clear()
            self._loops.latest.clear()
            if not self._idle_rests:
                self._lasting = set(map(id, stack(frame)))
            if self.log is not None:
                self.log.resume()
        self._awake, self._layers = True, []
        frames = list(stack(frame))
        for each in reversed(frames):
            kind = self._kind(each.f_code)
            if kind is _Kind.USERS:
                self._switch.attach(each, self._local)
            elif kind is _Kind.MODULE:
                outer = self._layers[-1] if self._layers else None
                self._layers.append(self._model.called(local_variables(each).get("self"), outer, each))
                self._switch.attach(each, self._module_local)
            elif kind is not _Kind.LIBRARY:
                self._stamp(each.f_back)
                self._pass_over(each)
                return
        self._stamp(frame)

    def _pass_over(self, frame: FrameType) -> None:
        code = frame.f_code
        if self._code.includes(code.co_filename) or code.co_flags & _RESUMABLE:
            self._idle_rests = max(1, self._idle_rests)
            self._rest(frame)
        else:
            self._awake = False
            self._switch.off(frame)

    def _review(self, frame: FrameType | None) -> None:
        work = self._model.work
        self._credit.spend(_REVIEW - self._left + _OBJECT * (work - self._work))
        self._left, self._work = _REVIEW, work
        busy = bool(self._layers) or self._phases.in_backward
        if self._credit.is_used_up(in_a_step=busy):
            self._rest(None)
        elif not busy and self._credit.spent - self._busy_at > (_IDLE if self.log is None else _FOR_LINES):
            self._idle_rests += 1
            self._rest(self._slow_call(frame) if self._idle_rests <= _MOST_IDLE_RESTS else None)

    def _slow_call(self, frame: FrameType | None) -> FrameType | None:
        """The outermost call of a library that has begun since the last step, such as the loading of a
        batch. Otherwise one of the user's functions, further out with each rest."""
        users = self._users(frame)
        inside = itertools.takewhile(lambda each: not users or each is not users[-1], stack(frame))
        new = [
            each for each in inside if id(each) not in self._lasting and not each.f_code.co_flags & _RESUMABLE
        ]
        libraries = [each for each in new if self._kind(each.f_code) is _Kind.LIBRARY]
        if libraries and self._idle_rests <= _MOST_IDLE_RESTS // 2:
            return libraries[-1]
        return users[min(self._idle_rests // _MOST_IDLE_RESTS, len(users) - 1)] if users else None

    def _rest_if_repeating(self, frame: FrameType) -> bool:
        """Until the function that has the loop returns."""
        step = self._phases.step
        steps = step - self._first_step
        if steps < self._wanted or (self.log is not None and self._credit.spent < _FOR_LINES):
            return False
        loop = next((each for each in self._users(frame) if self._entered.get(id(each), -2) < step - 1), None)
        self._review(frame)
        self._rest(loop if self._credit.allows_a_start() else None)
        self._repeating = (time.perf_counter_ns() - self._began) // steps
        self._loops.repeated(self._repeating, loop)
        self._patience *= 2
        self.on_change()
        return True

    def _rest_if_known(self, frame: FrameType, users: list[FrameType], site: Site) -> bool:
        """At the call of an outermost module."""
        learnt_at = self._learnt_at
        self._left -= _LINE * len(users)
        if (step := self._loops.step_at(site, self._model.input_bytes(frame))) is None:
            return False
        if self._model.keeps:
            self._model.look_in_containers(users)
        self._review(frame)
        self._rest(self._loops.running(users) if self._credit.allows_a_start() else None)
        self._repeating, self._learnt_at = step, learnt_at
        self.on_change()
        return True

    def _users(self, frame: FrameType | None) -> list[FrameType]:
        """From the innermost."""
        return [each for each in stack(frame) if self._kind(each.f_code) is _Kind.USERS]

    def _rest(self, until_the_end_of: FrameType | None) -> None:
        self._switch.off(until_the_end_of)
        now, self._awake = time.perf_counter_ns(), False
        if self.active:
            self.resting_since = self._learnt_at = now
            self._stamps.append((now, None))
            if self.log is not None:
                self.log.on, self.log.stopped = False, now

"""Announces backward passes and optimizers' steps, which come in every training step.

The hooks run with the processor's caches cold, where each further call slows a fast loop by a few parts in
a thousand. So they do their work themselves, and call on only when something may need it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple

from nbmem.cleanup import Cleanup
from nbmem.patching import Patch, skipped_by_warnings
from nbmem.tensors.allocations.phases import Announce, PhaseLog, Rows
from nbmem.tensors.allocations.places import CallSite, Place, UsersCode
from nbmem.torch_private import calls
from nbmem.torch_private.compiler import never_compile, uncompiled

_MOST_OPTIMIZERS = 1_000


class Listeners(NamedTuple):
    backward_began: calls.Notice
    backward_ended: Callable[[Any], None]  # given the tensors that it began from
    stepped: calls.Notice  # after any step but an optimizer's first
    first_step: Callable[[Any], None]  # given the optimizer


class StepCalls:
    """`phases` hears of every call. While `steady` is set, the listeners hear only of first steps."""

    def __init__(
        self, torch: Any, phases: PhaseLog, code: UsersCode, listeners: Listeners, undo: Cleanup
    ) -> None:
        self.steady = False
        self._watch_backward(torch, phases.announce, CallSite(code).now, listeners, undo)
        self._watch_optimizers(torch, phases.announce, CallSite(code).now, listeners, undo)

    def _watch_backward(
        self, torch: Any, announce: Announce, place: Callable[[], Place], listeners: Listeners, undo: Cleanup
    ) -> None:
        original = getattr(torch.autograd, calls.RUN_BACKWARD)
        began, ended = Rows.backward_began, Rows.backward_ended

        @skipped_by_warnings
        def announced(*arguments: object, **options: object) -> object:
            __tracebackhide__ = True
            if not patch.active:
                return original(*arguments, **options)
            try:
                announce((began, perf_counter_ns(), place()))
                if not self.steady:
                    listeners.backward_began()
                return original(*arguments, **options)
            finally:
                announce((ended, perf_counter_ns(), None))
                if not self.steady:
                    listeners.backward_ended(arguments[0] if arguments else ())

        never_compile(torch, announced.__code__)
        patch = Patch(torch.autograd, calls.RUN_BACKWARD, functools.update_wrapper(announced, original), undo)

    def _watch_optimizers(
        self, torch: Any, announce: Announce, place: Callable[[], Place], listeners: Listeners, undo: Cleanup
    ) -> None:
        is_compiling, began, ended = (
            torch.compiler.is_dynamo_compiling,
            Rows.optimizer_began,
            Rows.optimizer_ended,
        )
        seen: set[tuple[int, int]] = set()

        def early_hook(optimizer: object, arguments: object, options: object) -> None:
            __tracebackhide__ = True
            if not is_compiling():
                announce((began, perf_counter_ns(), place()))

        def hook(optimizer: Any, arguments: object, options: object) -> None:
            __tracebackhide__ = True
            if is_compiling():
                return
            announce((ended, perf_counter_ns(), None))
            # A later optimizer can reuse an earlier one's id, but hardly its state's too.
            key = id(optimizer), id(vars(optimizer).get("state"))
            if key not in seen and len(seen) < _MOST_OPTIMIZERS:
                seen.add(key)
                with uncompiled(torch):  # before torch 2.7, `never_compile` does not cover a function's calls
                    listeners.first_step(optimizer)
            elif not self.steady:
                listeners.stepped()

        for function in (hook, early_hook):
            never_compile(torch, function.__code__, nor_its_calls=True)
        calls.before_optimizer_step(early_hook, undo)
        calls.on_optimizer_step(hook, undo)

"""Tells nbmem when the user's code, or torch for it, makes certain private calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from nbmem.cleanup import Cleanup
from nbmem.patching import Patch, skipped_by_warnings
from nbmem.torch_private.compiler import never_compile

Notice = Callable[[], object]
RUN_BACKWARD = "_engine_run_backward"  # in torch.autograd
_RESETS = (
    "_cuda_resetPeakMemoryStats", "_cuda_resetAccumulatedMemoryStats",
    "_xpu_resetPeakMemoryStats", "_xpu_resetAccumulatedMemoryStats",
    "_accelerator_resetPeakStats", "_accelerator_resetAccumulatedStats",
)  # fmt: skip


def around(
    torch: Any, owner: Any, name: str, undo: Cleanup, before: Notice | None, after: Notice | None = None
) -> None:
    """Until `undo` closes, each call of `owner.name` is announced. `after` also follows one that fails."""
    original = getattr(owner, name)

    @skipped_by_warnings
    def announced(*arguments: object, **options: object) -> object:
        __tracebackhide__ = True
        active = patch.active
        try:
            if before and active:
                before()
            return original(*arguments, **options)
        finally:
            if after and active:
                after()

    never_compile(torch, announced.__code__)
    patch = Patch(owner, name, functools.update_wrapper(announced, original), undo)


def on_backward(torch: Any, undo: Cleanup, began: Notice, ended: Notice) -> None:
    """`backward()` and `autograd.grad()` both go through this one name."""
    around(torch, torch.autograd, RUN_BACKWARD, undo, began, ended)


def backward_pass(torch: Any) -> int | None:
    """The number of the backward pass whose hook or function this thread is running."""
    number: int = torch._C._current_graph_task_id()
    return None if number == -1 else number


def in_backward(torch: Any) -> bool:
    return backward_pass(torch) is not None


def on_counter_reset(torch: Any, undo: Cleanup, before: Notice, after: Notice) -> None:
    """`reset_peak_memory_stats()` and `reset_accumulated_memory_stats()`, for any accelerator."""
    for name in _RESETS:
        if hasattr(torch._C, name):
            around(torch, torch._C, name, undo, before, after)


def on_cuda_start(torch: Any, undo: Cleanup, after: Notice) -> None:
    """`after` comes before the first allocation, and also when the start has failed."""
    if hasattr(torch._C, "_cuda_init"):
        around(torch, torch._C, "_cuda_init", undo, None, after)


def on_workspace_release(torch: Any, undo: Cleanup, before: Notice, after: Notice) -> None:
    """Lightning, for one, has torch free cuBLAS's workspaces at the end of each `fit()`."""
    if hasattr(torch._C, "_cuda_clearCublasWorkspaces"):
        around(torch, torch._C, "_cuda_clearCublasWorkspaces", undo, before, after)


def on_optimizer_step(hook: Callable[[Any, object, object], None], undo: Cleanup) -> None:
    """Call `hook` after each step of any optimizer."""
    from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
    from torch.optim.optimizer import register_optimizer_step_post_hook

    # Not removed by its handle, which an interrupt could keep from arriving.
    undo.add(lambda: [hooks.pop(key) for key, one in list(hooks.items()) if one is hook])
    register_optimizer_step_post_hook(hook)


def before_optimizer_step(hook: Callable[[Any, object, object], None], undo: Cleanup) -> None:
    from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    undo.add(lambda: [hooks.pop(key) for key, one in list(hooks.items()) if one is hook])
    register_optimizer_step_pre_hook(hook)


def module_call(torch: Any) -> CodeType:
    """The code that every call of a module goes through. Its `self` is the module."""
    code: CodeType = torch.nn.Module._wrapped_call_impl.__code__
    return code


def module_inputs(variables: Mapping[str, Any]) -> list[object]:
    """From the variables of a frame of that code."""
    return [*variables.get("args", ()), *variables.get("kwargs", {}).values()]


def node_number(node: Any) -> int:
    """Tells an autograd node from the others of its thread, without keeping it alive."""
    return int(node._sequence_nr())

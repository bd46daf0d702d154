"""The memory history of torch's CUDA allocator. A process has one, so nbmem shares it with the user."""

from __future__ import annotations

import contextlib
import inspect
import threading
from typing import Any, NamedTuple

from nbmem.cleanup import Cleanup
from nbmem.patching import Patch
from nbmem.torch_private import calls, symbols

CAPACITY = 32_000  # entries for each card; read into Python, each takes about 500 bytes


class Counters(NamedTuple):
    """One card's. The user can reset all but `level`."""

    made: int = 0  # blocks
    freed: int = 0
    bytes: int = 0  # of those made
    level: int = 0
    peak: int = 0


class History:
    """While the user's history is on, it is read and never changed. Otherwise ours is on, and is hidden.

    `before_switch` and `after_switch` surround the user's own switching, on the user's thread.
    """

    def __init__(self, torch: Any, undo: Cleanup, before_switch: calls.Notice, after_switch: calls.Notice):
        self._torch, self._memory = torch, torch.cuda.memory
        self._is_on, self._take = torch._C._cuda_isHistoryEnabled, torch._C._cuda_memorySnapshot
        options = inspect.signature(self._memory._record_memory_history_impl).parameters
        self.can_clear = "clear_history" in options
        # Older torch adds its operator callback once for good, so the user's history would lack it.
        self._adds_callback_each_time = "global_record_annotations" in options
        self._can_skip = "skip_actions" in options
        self.ours, self.has_completions = False, True
        self._calling: int | None = None  # the thread that is in one of our own calls
        undo.add(self.switch_off)

        def before() -> None:
            if self._calling != threading.get_ident():
                before_switch()
                self.switch_off()

        def after() -> None:
            if self._calling != threading.get_ident():
                after_switch()

        for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
            calls.around(torch, torch._C, name, undo, before, after)
        Patch(torch._C, "_cuda_isHistoryEnabled", lambda: self._is_on() and not self.ours, undo)
        Patch(torch._C, "_cuda_memorySnapshot", self._users_snapshot, undo)

    @staticmethod
    def exists(torch: Any) -> bool:
        """The `cudaMallocAsync` back end, and a user's own allocator, keep none."""
        return hasattr(torch._C, "_cuda_isHistoryEnabled") and torch.cuda.get_allocator_backend() == "native"

    def switch_on(self) -> None:
        """Only once CUDA has started, or this would start it."""
        if not self._is_on():
            self.ours = True
            hidden = self._adds_callback_each_time
            with symbols.without_operator_callbacks() if hidden else contextlib.nullcontext():
                self._record("all")

    def switch_off(self) -> None:
        if self.ours:
            self._record(None)
            self.ours, self.has_completions = False, True

    def clear(self, *, completions: bool = True) -> None:
        """Without `completions`, it goes on without the entries that follow each free, where torch can."""
        self.has_completions = completions or not self._can_skip
        skipped = {} if self.has_completions else {"skip_actions": ["free_completed"]}
        self._record("all", clear_history=True, **skipped)

    def _record(self, enabled: str | None, **options: object) -> None:
        with self._own_call():
            self._memory._record_memory_history(
                enabled, context=None, stacks="python", max_entries=CAPACITY, **options
            )

    def snapshot(self) -> dict[str, Any]:
        """Each card's trace is copied first. Then its segments are, and a `snapshot` entry marks when."""
        with self._own_call():
            taken: dict[str, Any] = self._memory._snapshot()
        return taken

    def counters(self, card: int) -> Counters:
        table = self._torch._C._cuda_memoryStats(card)
        blocks, sizes = table["allocation"]["all"], table["allocated_bytes"]["all"]
        return Counters(
            blocks["allocated"], blocks["freed"], sizes["allocated"], sizes["current"], sizes["peak"]
        )

    @contextlib.contextmanager
    def _own_call(self) -> Any:
        try:
            self._calling = threading.get_ident()
            yield
        finally:
            self._calling = None

    def _users_snapshot(self, *arguments: object) -> Any:
        __tracebackhide__ = True
        taken = self._take(*arguments)
        if self.ours and self._calling != threading.get_ident():
            taken["device_traces"] = [[] for _ in taken["device_traces"]]
            taken.get("external_annotations", []).clear()
        return taken

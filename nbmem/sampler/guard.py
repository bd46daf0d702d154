"""Stops a cell before memory runs out. The sidecar decides when; this raises the error."""

from __future__ import annotations

import linecache
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from nbmem.faults import shield
from nbmem.host import limits, process
from nbmem.records.sheet import Sheet
from nbmem.records.tensors import TensorRow
from nbmem.sampler import holders
from nbmem.sampler.board import Board
from nbmem.scope import Scope
from nbmem.units import GIB, MIB, size

if sys.platform == "win32":
    _SIGNAL = signal.SIGINT  # the only one that ends a wait there
else:
    _SIGNAL = signal.SIGURG  # ignored by default, so one that comes late does no harm


class MemoryGuardError(BaseException):
    """%memguard stopped the cell. Like an interrupt, it is not caught by `except Exception`."""


class Levels(NamedTuple):
    ceiling: int | None  # on the kernel and its workers
    reserve: int  # what must stay free under the tightest limit
    mapped: int

    @classmethod
    def of(cls, limit: int | float | None) -> Levels:
        """From bytes, a fraction of the tightest limit, or None for the default."""
        total = limits.memory().limit
        # Room for what a cell allocates before it can be stopped, and then for cleaning up.
        reserve = min(max(total // 20, 128 * MIB), 2 * GIB, total // 4)
        if isinstance(limit, float):
            if not 0 < limit <= 1:
                raise ValueError(f"a share of memory must be above 0% and at most 100%, not {limit:.0%}")
            limit = max(1, int(limit * total))
        if limit is not None and limit <= 0:
            raise ValueError("the limit must be more than 0 bytes")
        if limit is not None and limit <= total:
            reserve = min(reserve, total - limit)
        return cls(limit, reserve, process.mapped_files() or 0)

    def sheet(self) -> Sheet:
        memory, use = limits.memory(), process.resident()
        low = f"less than {size(self.reserve)} is free of {_limit_text(memory)}"
        blocks = [f"The kernel now uses {size(use)}, and {size(memory.free)} is free."]
        if self.ceiling is None or self.ceiling > memory.limit:
            if self.ceiling is not None:
                blocks.append(f"{size(self.ceiling)} is more than there is, so the guard acts sooner.")
            return Sheet(f"A cell will be stopped when {low}.", tuple(blocks))
        if use > self.ceiling:
            blocks.append("That is already over the limit, so any cell that adds much will be stopped.")
        headline = f"A cell will be stopped when the kernel and its workers pass {size(self.ceiling)}."
        return Sheet(headline, tuple(blocks))


def _limit_text(memory: limits.Memory) -> str:
    return f"the {size(memory.limit)} " + ("of RAM" if memory.kind == "RAM" else f"{memory.kind} limit")


class Tripwire:
    """The guard over one cell."""

    def __init__(self, levels: Levels, board: Board, scope: Scope, began: int, free: int) -> None:
        self._levels, self._board, self._scope, self._began = levels, board, scope, began
        # A cell that starts at the limit may still grow a little, or nobody could clean up.
        self._step = max(4 * MIB, min(64 * MIB, free // 4))
        self._previous: Callable[[int, FrameType | None], Any] | int | None = None
        self._stopping = self._relayed = False

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Python runs signal handlers nowhere else
        self._previous = signal.getsignal(_SIGNAL) or signal.SIG_DFL
        signal.signal(_SIGNAL, self._handle)
        board, levels = self._board, self._levels
        board.reserve, board.slack, board.mapped_before = levels.reserve, self._step, levels.mapped
        board.ceiling = min(levels.ceiling or sys.maxsize, sys.maxsize)

    def remove(self) -> None:
        self._board.ceiling = 0
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and self._previous is not None and signal.getsignal(_SIGNAL) == self._handle:
            signal.signal(_SIGNAL, self._previous)

    def relay(self) -> None:
        """Windows has no signal that the sidecar could send, so a thread of the kernel passes it on."""
        quiet = not (self._stopping or self._relayed)
        if sys.platform == "win32" and quiet and self._due() and signal.getsignal(_SIGNAL) == self._handle:
            self._relayed = True
            signal.raise_signal(_SIGNAL)

    def _due(self) -> bool:
        board = self._board
        return bool(board.ceiling) and board.tripped == self._began and board.tripped_growth > board.slack

    def _handle(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        relayed, self._relayed = self._relayed, False
        # Outside the cell's own code the error could end the kernel. The sidecar will ask again.
        place = self._place(frame) if self._due() and not self._stopping else None
        if place is None:
            if callable(self._previous) and not relayed:
                self._previous(number, frame)
            return
        self._stopping = True
        try:
            text = self._text(*place)
        finally:
            # If the cell swallows the error and goes on growing, it is stopped again.
            self._board.slack = self._board.tripped_growth + self._step
            self._stopping = False
        raise MemoryGuardError(text)

    def _place(self, frame: FrameType | None) -> tuple[int, str] | None:
        line = self._scope.line(frame)
        while frame is not None and not self._scope.owns(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is None or line is None:
            return None
        return line, linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()

    def _text(self, line: int, source: str) -> str:
        use, workers, ceiling = self._board.tripped_use, self._board.tripped_workers, self._levels.ceiling
        who = f"The kernel and its workers ({size(workers)}) use" if workers >= MIB else "The kernel uses"
        if ceiling is not None and use > ceiling:
            why = f"{who} {size(use)}, and the guard's limit is {size(ceiling)}."
        else:
            memory = limits.memory()
            why = f"{who} {size(use)}, which leaves {size(memory.free)} of {_limit_text(memory)}."
        lines = [f"%memguard stopped the cell on line {line}" + (f": {source[:200]}" if source else "."), why]
        if rows := self._holders():
            lines += ["Largest holders:", *(f"    {size(row.bytes):>9}  {row.holder}" for row in rows)]
        lines.append(
            "Your variables are intact. Delete what you can spare, then run %memfree, which also releases "
            "what this traceback holds."
        )
        return "\n".join(lines)

    def _holders(self) -> list[TensorRow]:
        rows: tuple[TensorRow, ...] = ()
        with shield("finding the largest holders"):
            from nbmem.tensors.who import largest

            rows = largest(self._scope, holders.COUNT, 0.5)
        with shield("estimating the largest variables"):
            rows = holders.refreshed(rows, self._scope.variables())
        return [row for row in rows if row.device.startswith(("cpu", "mps")) and row.bytes >= MIB][:5]

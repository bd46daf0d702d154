"""Whether other threads ran the user's code. torch's profiler does not see what they allocate."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import psutil

from nbmem.patching import Patch

# These make no tensors.
_HARMLESS = (
    "nbmem", "IPython", "ipykernel", "debugpy", "_pydev", "pydevd", "zmq", "tqdm", "pytest_timeout",
    "multiprocessing.queues", "multiprocessing.resource_sharer", "concurrent.futures.process",
)  # fmt: skip


class OtherThreads:
    def __init__(self) -> None:
        self._started = False
        self._busy_seconds = _busy_seconds()
        original = threading.Thread.start

        def start(thread: threading.Thread) -> None:
            __tracebackhide__ = True
            self._started = self._started or _is_suspect(thread)
            original(thread)

        self._patch = Patch(threading.Thread, "start", start)

    def stop(self) -> bool:
        self._patch.undo()
        return self._started or _busy_seconds() != self._busy_seconds


def _is_suspect(thread: threading.Thread) -> bool:
    facts = vars(thread)
    work: Any = facts.get("_target") or facts.get("function") or type(thread)
    return not str(getattr(work, "__module__", "")).startswith(_HARMLESS)


def _busy_seconds() -> dict[int, float]:
    ours = (threading.current_thread(), threading.main_thread())
    suspects = {
        thread.native_id for thread in threading.enumerate() if thread not in ours and _is_suspect(thread)
    }
    if suspects:
        with contextlib.suppress(psutil.Error, OSError):
            return {t.id: t.user_time + t.system_time for t in psutil.Process().threads() if t.id in suspects}
    return {}

"""Memory that the system has promised, touched or not."""

from __future__ import annotations

import sys

from nbmem.host import procfs

if sys.platform == "win32":
    import ctypes

    class _MemoryStatus(ctypes.Structure):
        """MEMORYSTATUSEX, whose "page file" figures are the commit limit and what is left of it."""

        _fields_ = (
            ("length", ctypes.c_uint32),
            ("load", ctypes.c_uint32),
            ("physical", ctypes.c_uint64 * 2),
            ("limit", ctypes.c_uint64),
            ("available", ctypes.c_uint64),
            ("virtual", ctypes.c_uint64 * 3),
        )

    def commit(root: str = "") -> tuple[int, int] | None:
        """(limit, used)."""
        status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
            return None
        return status.limit, status.limit - status.available

else:

    def commit(root: str = "") -> tuple[int, int] | None:
        """(limit, used). Linux enforces the limit only under overcommit policy 2."""
        info = procfs.table(f"{root}/proc/meminfo", ["CommitLimit", "Committed_AS"])
        if not info.get("CommitLimit") or "Committed_AS" not in info:
            return None
        return info["CommitLimit"], info["Committed_AS"]


def overcommit(root: str = "") -> int | None:
    """Linux's policy: 0 guesses, 1 always agrees, 2 keeps to the commit limit."""
    return procfs.number(f"{root}/proc/sys/vm/overcommit_memory")

"""One process's memory and files. With no pid it is this process; one that has gone gives None."""

from __future__ import annotations

import errno
import mmap
import os
import sys
from typing import NamedTuple

from nbmem.host import procfs
from nbmem.introspect.signals import from_signal


class Sizes(NamedTuple):
    resident: int  # on macOS, the physical footprint
    virtual: int
    anonymous: int  # resident, without files and shared memory where the system tells them apart


def sizes(pid: int | None = None) -> Sizes | None:
    if sys.platform == "linux":
        pages = procfs.text(f"/proc/{pid or 'self'}/statm").split()
        if len(pages) < 3 or pages[0] == "0":  # all zeros once it has ended
            return None
        virtual, present, backed = (int(count) * mmap.PAGESIZE for count in pages[:3])
        return Sizes(present, virtual, present - backed)
    import psutil

    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return None
    present = info.rss
    if sys.platform == "darwin":
        from nbmem.host.footprint import footprint

        present = footprint(pid or os.getpid()) or present
    return Sizes(present, info.vms, present)


def resident() -> int:
    found = sizes()
    return found.resident if found else 0


def private(pid: int) -> int | None:
    """Memory that this process alone holds, mapped files apart. It costs about 10 ms a resident GiB."""
    rollup = procfs.table(f"/proc/{pid}/smaps_rollup", ["Private_Dirty", "Pss_Anon"])
    if "Private_Dirty" in rollup:
        # Each is an upper bound: the first has unshared /dev/shm pages, the second a share of the parent's.
        return min(rollup["Private_Dirty"], rollup.get("Pss_Anon", sys.maxsize))
    import psutil

    try:
        return int(psutil.Process(pid).memory_full_info().uss) or None
    except (psutil.Error, OSError) as error:
        if from_signal(error):
            raise
        # On Windows psutil leaves it in a cycle, which would hold every caller's frame, the user's too.
        error.__traceback__ = None
        # macOS refuses that figure to other processes. Spawned workers share little, so this is close.
        found = None if sys.platform == "linux" else sizes(pid)
        return found.resident if found else None


def mapped_files(pid: int | None = None) -> int | None:
    """The resident pages of files on disk, which the system can drop at any time."""
    return procfs.table(f"/proc/{pid or 'self'}/status", ["RssFile"]).get("RssFile")


def open_files(pid: int | None = None) -> int | None:
    """Descriptors in use; on Windows, handles."""
    if sys.platform == "linux":
        own = pid in (None, os.getpid())
        try:
            return len(os.listdir(f"/proc/{pid or 'self'}/fd")) - own  # the listing itself takes one
        except OSError as error:
            if from_signal(error):
                raise
            return os.sysconf("SC_OPEN_MAX") if own and error.errno == errno.EMFILE else None
    import psutil

    try:
        found = psutil.Process(pid)
        if sys.platform == "win32":
            return found.num_handles()
        return found.num_fds()
    except (psutil.Error, OSError) as error:
        if from_signal(error):
            raise
        return None

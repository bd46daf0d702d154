"""What a process here can run out of. In each function `root` stands for `/`."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, NamedTuple

from nbmem.host import cgroup, commit, process, procfs
from nbmem.introspect.signals import from_signal

if TYPE_CHECKING:
    from nbmem.records.public.host import Limits

_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


class Memory(NamedTuple):
    limit: int
    free: int
    kind: str  # "RAM", "cgroup", "address space" or "commit"


def limits() -> Limits:
    from nbmem.records.public.host import Limits  # dataclasses would slow the sidecar's start by half

    tightest = memory()
    shm_size, shm_used = shm() or (None, None)
    commit_limit, commit_used = commit.commit() or (None, None)
    return Limits(
        memory_limit=tightest.limit,
        memory_free=tightest.free,
        memory_kind=tightest.kind,
        shm_size=shm_size,
        shm_used=shm_used,
        open_files=process.open_files(),
        open_files_limit=rlimit("RLIMIT_NOFILE"),
        commit_limit=commit_limit,
        commit_used=commit_used,
        overcommit=commit.overcommit(),
        oom_kills=cgroup.oom_kills(),
        cores=cores(),
        platform=sys.platform,
        local_ranks=local_ranks(),
    )


def memory(pid: int | None = None, root: str = "") -> Memory:
    """The limit with the least room left. `pid` is a process in the same control group as this one."""
    return min(memories(pid, root), key=lambda found: found.free)


def memories(pid: int | None = None, root: str = "") -> list[Memory]:
    """Every limit on memory that applies, RAM first."""
    found = [_ram(root)]
    if room := cgroup.memory(found[0].limit, root):
        found.append(Memory(*room, "cgroup"))
    if (sys.platform == "win32" or commit.overcommit(root) == 2) and (promised := commit.commit(root)):
        found.append(Memory(promised[0], max(0, promised[0] - promised[1]), "commit"))
    # Only Linux enforces this one.
    if sys.platform == "linux" and (most := rlimit("RLIMIT_AS", pid)) and (use := process.sizes(pid)):
        found.append(Memory(most, max(0, most - use.virtual), "address space"))
    return found


def _ram(root: str) -> Memory:
    info = procfs.table(f"{root}/proc/meminfo", ["MemTotal", "MemAvailable"])
    if "MemTotal" in info and "MemAvailable" in info:
        return Memory(info["MemTotal"], info["MemAvailable"], "RAM")
    import psutil

    ram = psutil.virtual_memory()
    return Memory(ram.total, ram.available, "RAM")


def shm() -> tuple[int, int] | None:
    """(size, used) of /dev/shm. The filesystem is asked, because torch unlinks its files there."""
    if sys.platform != "linux":
        return None
    try:
        stat = os.statvfs("/dev/shm")
    except OSError as error:
        if from_signal(error):
            raise
        return None
    if not stat.f_blocks:  # mounted with no limit, it keeps no count
        return None
    return stat.f_blocks * stat.f_frsize, (stat.f_blocks - stat.f_bfree) * stat.f_frsize


def rlimit(name: str, pid: int | None = None, *, hard: bool = False) -> int | None:
    """A resource limit such as `RLIMIT_NOFILE`; None where there is none."""
    if sys.platform == "win32":
        return None
    import resource

    which = getattr(resource, name)
    try:
        pair = resource.prlimit(pid, which) if sys.platform == "linux" and pid else resource.getrlimit(which)
    except OSError as error:
        if from_signal(error):
            raise
        return None
    return None if pair[hard] == resource.RLIM_INFINITY else pair[hard]


def cores(root: str = "") -> float | None:
    """The cores that this process may use, under its affinity and its control group's quota."""
    visible = os.cpu_count()
    if sys.platform == "linux":
        visible = len(os.sched_getaffinity(0))
    return min(filter(None, (visible, cgroup.cores(root))), default=None)


def local_ranks() -> int:
    """How many training processes the launcher started on this host."""
    for name in _RANK_COUNTS:
        count = os.environ.get(name, "")
        if count.isdecimal() and int(count) > 0:
            return int(count)
    return 1

"""The limits of this process's control group: version 1, version 2, or both on one host."""

from __future__ import annotations

import functools
import posixpath
import re
from typing import NamedTuple

from nbmem.host import procfs

_UNLIMITED = 2**60  # version 1 writes "no limit" as a number near 2**63
# What is dropped before anything is killed: cached files, and the kernel's cache of their names, which a
# dataset of a million images makes large. `file` would also count tmpfs, which cannot be dropped.
# Version 1 does not tell the last figure.
_RECLAIMABLE = ["inactive_file", "active_file", "slab_reclaimable"]
_INHERITED = "hierarchical_memory_limit"


class Group(NamedTuple):
    version: int
    folders: tuple[str, ...]  # this process's group, then each ancestor that is visible


@functools.cache
def locate(controller: str, root: str = "") -> Group | None:
    """Where a controller's files are. `root` stands for `/`."""
    paths = {}
    for line in procfs.text(f"{root}/proc/self/cgroup").splitlines():
        names, _, path = line.partition(":")[2].partition(":")
        paths.update(dict.fromkeys(names.split(","), path))
    # A hybrid host lists version 2, under the empty name, even for controllers that are on version 1.
    version = 1 if controller in paths else 2
    own = paths.get(controller, paths.get(""))
    mounts = _mounts(version, controller, root)
    if own is None or not mounts:
        return None
    for top, point in reversed(mounts):
        if f"{own}/".startswith(top.rstrip("/") + "/") and ".." not in own.split("/"):
            steps = [step for step in own[len(top) :].split("/") if step]
            depths = range(len(steps), -1, -1)
            return Group(version, tuple(posixpath.join(root + point, *steps[:depth]) for depth in depths))
    # A container may be shown the host's path and have only its own group mounted.
    return Group(version, (root + mounts[-1][1],))


def _mounts(version: int, controller: str, root: str) -> list[tuple[str, str]]:
    """(the group that is mounted, the mount point)."""
    found = []
    for line in procfs.text(f"{root}/proc/self/mountinfo").splitlines():
        place, _, source = (part.split() for part in line.partition(" - "))
        if len(place) < 5 or len(source) < 2:
            continue
        on_version_1 = source[0] == "cgroup" and controller in source[-1].split(",")
        if on_version_1 if version == 1 else source[0] == "cgroup2":
            found.append((_unescaped(place[3]), _unescaped(place[4])))
    return found


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def memory(ram: int, root: str = "") -> tuple[int, int] | None:
    """(limit, free) of the ancestor with the least room, among those limited to less than `ram`."""
    group = locate("memory", root)
    if group is None:
        return None
    rooms = [_room(group, folder, min(ram, _UNLIMITED)) for folder in group.folders]
    return min(filter(None, rooms), key=lambda room: room[1], default=None)


def _room(group: Group, folder: str, ram: int) -> tuple[int, int] | None:
    stat = {}
    if group.version == 2:
        # Past memory.high a group is throttled to a standstill, so that is a limit too.
        levels = [procfs.number(f"{folder}/memory.max"), procfs.number(f"{folder}/memory.high")]
        usage, caches = "memory.current", _RECLAIMABLE
    else:
        levels = [procfs.number(f"{folder}/memory.limit_in_bytes")]
        usage, caches = "memory.usage_in_bytes", [f"total_{name}" for name in _RECLAIMABLE]
        if folder == group.folders[-1]:  # the only view of ancestors that are not mounted
            stat = procfs.table(f"{folder}/memory.stat", [_INHERITED, *caches])
            levels.append(stat.get(_INHERITED))
    limit = min((level for level in levels if level is not None), default=ram)
    used = procfs.number(f"{folder}/{usage}") if limit < ram else None
    if used is None:
        return None
    stat = stat or procfs.table(f"{folder}/memory.stat", caches)
    cache = sum(stat.get(name, 0) for name in caches)
    return limit, max(0, min(limit, limit - used + cache))


def oom_kills(root: str = "") -> int | None:
    """How many processes of the group any out-of-memory killer has ended."""
    group = locate("memory", root)
    name = "memory.events" if group and group.version == 2 else "memory.oom_control"
    for folder in group.folders if group else ():
        count = procfs.table(f"{folder}/{name}", ["oom_kill"]).get("oom_kill")
        if count is not None:
            return count
    return None


def cores(root: str = "") -> float | None:
    """The CPU quota, in cores."""
    group = locate("cpu", root)
    if group is None:
        return None
    quotas = []
    for folder in group.folders:
        names = ("cpu.max",) if group.version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = [word for name in names for word in procfs.text(f"{folder}/{name}").split()]
        if len(words) == 2 and all(map(str.isdecimal, words)) and all(map(int, words)):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)

"""The pages that a forked worker has copied from the kernel, and which containers they belong to."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Mapping

from nbmem.host import procfs
from nbmem.units import MIB

Pages = Mapping[int, int]  # a sample of a container's pages, by number, with the bytes of it on each


class Copies:
    """Counts pages that turned private with no rise in resident memory."""

    def __init__(self, containers: Mapping[str, Pages]) -> None:
        self._containers = containers
        self._first, self._first_faults = _unshared(), _faulted()
        self._faults, self._copied = self._first_faults, 0
        self.shares: tuple[tuple[str, float], ...] = ()  # as of the last `read`

    def read(self) -> int | None:
        faults = _faulted()
        if faults - self._faults >= 4 * MIB:  # the page tables are slow to read
            self._faults, now = faults, _unshared()
            if now is None or self._first is None:
                return None
            # A page also turns private when the kernel writes to its own copy, but with no fault here.
            self._copied = max(0, min(now - self._first, faults - self._first_faults))
            self.shares = tuple((path, _share(pages)) for path, pages in self._containers.items())
        return self._copied


def _share(pages: Pages) -> float:
    """The most of a container that can have been copied."""
    own = procfs.exclusive_pages(pages)
    if own is None or not pages:
        return 1.0
    # A sample of n pages can easily miss a share of up to 3/n.
    return min(1.0, sum(pages[page] for page in own) / sum(pages.values()) + 3 / len(pages))


def _unshared() -> int | None:
    table = procfs.table("/proc/self/smaps_rollup", ["Private_Dirty", "Pss_Anon", "Anonymous"])
    if "Private_Dirty" not in table:
        return None
    return min(table["Private_Dirty"], table.get("Pss_Anon", sys.maxsize)) - table.get("Anonymous", 0)


def _faulted() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE

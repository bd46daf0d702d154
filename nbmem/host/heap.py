"""Memory that glibc's allocator has been given back and has not returned to the system."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator

from nbmem.faults import tolerate
from nbmem.host import procfs
from nbmem.units import MIB

_THREAD_HEAP = 64 * MIB  # the size and alignment of each heap that serves other threads
_HEADER = struct.Struct("4N")  # its arena, the heap before it, its bytes in use, and those that are writable
_ANONYMOUS = re.compile(r"^(\w+)-(\w+) rw-p 0+ 00:00 0 *$", re.MULTILINE)
_COUNTS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _COUNTS.split())


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if sys.platform != "linux":
        return None
    library = ctypes.CDLL(None)
    return library if hasattr(library, "malloc_trim") else None


def trim() -> None:
    """Return the free heap to the system."""
    if library := _glibc():
        library.malloc_trim(ctypes.c_size_t(0))


def _mallinfo() -> _Mallinfo | None:
    library = _glibc()
    if library is None or not hasattr(library, "mallinfo2"):
        return None
    library.mallinfo2.restype = _Mallinfo
    info: _Mallinfo = library.mallinfo2()
    return info


def allocated() -> int | None:
    """Bytes that the allocator has handed out, resident or not. It needs glibc 2.33."""
    info = _mallinfo()
    return None if info is None else int(info.uordblks + info.hblkhd)


def free_heap() -> int | None:
    """Bytes that are resident, free, and returnable by `trim`. It needs glibc 2.33."""
    library, info = _glibc(), _mallinfo()
    if library is None or info is None:
        return None
    # glibc still counts as free what it has already returned, so leave out pages that are not resident.
    absent = sum(_absent(library, *span) for span in _heaps(library, info.arena))
    return max(0, int(info.fordblks) - absent)


def _heaps(library: ctypes.CDLL, total: int) -> list[tuple[int, int]]:
    library.sbrk.restype = ctypes.c_size_t
    end = library.sbrk(ctypes.c_ssize_t(0))
    start = _start_of_main_heap() or end
    spans = [(start - start % mmap.PAGESIZE, end)]
    if total - (end - start) > 16 * MIB:  # only then are the other heaps worth a search of the memory map
        pairs = _ANONYMOUS.findall(procfs.text("/proc/self/maps"))
        spans += [span for low, high in pairs for span in _thread_heaps(int(low, 16), int(high, 16))]
    return spans


def _thread_heaps(low: int, high: int) -> Iterator[tuple[int, int]]:
    """Those in a mapping. A large array may be aligned as they are, so each must have a heap's header."""
    for start in range(low, high, _THREAD_HEAP) if low % _THREAD_HEAP == 0 else ():
        arena, _, used, writable = _header(start)
        if (
            not (arena and 0 < used <= writable <= min(_THREAD_HEAP, high - start))
            or writable % mmap.PAGESIZE
        ):
            return
        yield start, start + used


def _header(address: int) -> tuple[int, ...]:
    """Read through a file, since another thread may unmap it at any moment."""
    with tolerate(OSError, struct.error), open("/proc/self/mem", "rb", buffering=0) as memory:
        return _HEADER.unpack(os.pread(memory.fileno(), _HEADER.size, address))
    return 0, 0, 0, 0


@functools.cache
def _start_of_main_heap() -> int:
    return int(procfs.stat("self").get(47, 0))  # start_brk


def _absent(library: ctypes.CDLL, start: int, end: int) -> int:
    pages = ctypes.create_string_buffer((end - start) // mmap.PAGESIZE)
    length = len(pages) * mmap.PAGESIZE
    if library.mincore(ctypes.c_void_p(start), ctypes.c_size_t(length), pages) != 0:
        return 0
    return pages.raw.count(0) * mmap.PAGESIZE

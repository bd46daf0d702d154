"""What forked workers take over from the kernel and then trip on: open files, maps and many objects."""

from __future__ import annotations

import collections
import io
import itertools
import os
import sys
import weakref
from typing import Any

from nbmem.loaders.contents.kinds import is_array, is_instance
from nbmem.paths import attributes, children, is_a
from nbmem.records.watch import Bulk

Held = list[tuple[str, object]]
_MANY, _SAMPLED = 10_000, 16
_FILES = (io.BufferedReader, io.BufferedRandom, io.TextIOWrapper, io.FileIO)


def open_files(held: Held) -> tuple[weakref.ref[Any], ...]:
    """Files open for reading, in which workers could get in each other's way."""
    # Under a lock that spans processes, an unbuffered seek and read is safe.
    locked = any(is_instance(value, "multiprocessing.synchronize", "SemLock") for _, value in held)
    files = [(path.rpartition("[")[0] or path, value) for path, value in held if _is_readable_file(value)]
    # With a file to each sample, such as lazily opened images, no two workers meet in one.
    alike = collections.Counter(container for container, _ in files)
    return tuple(
        weakref.ref(file)
        for container, file in files
        if alike[container] < 16 and not (locked and type(file) is io.FileIO)
    )


def _is_readable_file(value: Any) -> bool:
    try:
        return type(value) in _FILES and value.fileno() > 2 and value.readable() and value.seekable()
    except (OSError, ValueError):  # closed, or not backed by a descriptor
        return False


def shrunk_maps(held: Held) -> tuple[tuple[str, str], ...]:
    """Memory-mapped arrays whose file has become shorter than the map."""
    found = []
    for path, value in held:
        parts: dict[str, Any] = attributes(value) if is_instance(value, "numpy", "memmap") else {}
        mapped = parts.get("_mmap")
        if mapped is not None and not mapped.closed and mapped.size() < len(mapped):
            found.append((path, os.path.basename(str(parts.get("filename")))))
    return tuple(found)


def bulks(held: Held) -> tuple[Bulk, ...]:
    """Containers of many Python objects, largest first. Reading an object writes to its page."""
    found = []
    for path, value in held:
        items, some = _contents(value)
        if items >= _MANY and some:
            # A few objects that recur, such as small integers or class names, sit on a few pages.
            distinct = {id(item): item for item in some if not (type(item) is int and -6 < item < 257)}
            each = sum(_weight(item, 2) for item in distinct.values()) // len(some)
            found.append(Bulk(path, items, items * each))
    return tuple(sorted((bulk for bulk in found if bulk.bytes), key=lambda bulk: -bulk.bytes)[:3])


def _contents(value: Any) -> tuple[int, list[object]]:
    if is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series"):
        if len(value) < _MANY:
            return 0, []
        rows = value.iloc[:: len(value) // _SAMPLED]
        columns = [rows] if rows.ndim == 1 else [column for _, column in rows.items()]
        boxed = [c for c in columns if c.dtype == object or getattr(c.dtype, "storage", None) == "python"]
        return len(value) * len(boxed), [item for column in boxed for item in column.tolist()]
    if is_array(value) and value.dtype == object:
        return value.size, list(value.flat[:: max(1, value.size // _SAMPLED)])
    if is_a(value, dict):
        return dict.__len__(value), list(itertools.islice(dict.items(value), _SAMPLED))
    if type(value) in (list, tuple):
        return len(value), list(value[:: max(1, len(value) // _SAMPLED)])
    return 0, []


def _weight(value: Any, depth: int) -> int:
    plain = type(value) in (str, bytes, int, float, list, tuple, dict)
    own = min(sys.getsizeof(value), 4096) if plain else 150  # only the page with its header is written
    inner = [child for _, child in children(value, 64)] if depth else []
    return own + sum(_weight(child, depth - 1) for child in inner)

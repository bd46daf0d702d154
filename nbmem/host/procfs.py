"""Linux's files under /proc and /sys. A text file that cannot be read is empty."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable

from nbmem.introspect.signals import from_signal


def text(path: str) -> str:
    if sys.platform != "linux" and path.startswith("/proc/"):
        return ""  # under Wine it exists, and is about other pids
    # Without `open`, which costs three times as much for a file read a hundred times a second.
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        if from_signal(error):
            raise
        return ""
    chunks = []
    try:
        while chunk := os.read(descriptor, 16384):
            chunks.append(chunk)
    except OSError as error:
        if from_signal(error):
            raise
        return ""
    finally:
        os.close(descriptor)
    return os.fsdecode(b"".join(chunks))


def number(path: str) -> int | None:
    """The file's one integer; None for `max` or anything else."""
    try:
        return int(text(path))
    except ValueError as error:
        if from_signal(error):
            raise
        return None


def table(path: str, names: Iterable[str]) -> dict[str, int]:
    """From the lines `name 12` and `Name: 12 kB`, the latter in bytes. A name with no line is left out."""
    lines, found = f"\n{text(path)}", {}
    for name in names:
        if match := re.search(rf"\n{name}:?[ \t]+(\d+)( kB)?", lines):
            found[name] = int(match[1]) * (1024 if match[2] else 1)
    return found


def stat(pid: int | str) -> dict[int, str]:
    """The fields of /proc/PID/stat after the command's name, numbered as in proc(5)."""
    return dict(enumerate(text(f"/proc/{pid}/stat").rpartition(")")[2].split(), start=3))


def exclusive_pages(pages: Iterable[int]) -> set[int] | None:
    """Those of this process's pages, by number, that no other process maps. None if that is not told."""
    found = set()
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as entries:
            for page in pages:
                entries.seek(page * 8)
                if int.from_bytes(entries.read(8), sys.byteorder) >> 56 & 1:  # see proc_pid_pagemap(5)
                    found.add(page)
    except OSError as error:
        if from_signal(error):
            raise
        return None
    return found

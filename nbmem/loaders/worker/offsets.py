"""Notices when loading a batch moves the offset of a file that the worker inherited, and so shares."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any

from nbmem.loaders.contents.reach import reach

_BATCHES = 8


class OffsetWatch:
    def __init__(self, files: Sequence[weakref.ref[Any]]) -> None:
        self._files = list(files)
        self._before: list[int | None] = []
        self._left = _BATCHES if files else 0

    def mark(self) -> None:
        if self._left:
            self._before = [_offset(reference()) for reference in self._files]

    def moved(self, dataset: object, collate_fn: object) -> list[tuple[str, str]]:
        """(path, file name) of each that has moved since `mark`, once."""
        if not self._left or not self._before:
            return []
        self._left -= 1
        pairs = zip((reference() for reference in self._files), self._before, strict=True)
        files: list[Any] = [
            file for file, before in pairs if before is not None and _offset(file) not in (None, before)
        ]
        if not files:
            return []
        self._left = 0
        # One that the dataset has replaced with its own was moved by the kernel.
        held = reach(dataset, collate_fn)
        names = {id(file): str(file.name) for file in files}
        return [(path, names[id(value)]) for path, value in held if id(value) in names]


def _offset(file: Any) -> int | None:
    return None if file is None or file.closed else os.lseek(file.fileno(), 0, os.SEEK_CUR)

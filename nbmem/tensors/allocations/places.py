"""Where in the user's code and model an allocation was made."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import NamedTuple

from nbmem.introspect.files import is_users
from nbmem.introspect.frames import callers, frame_above
from nbmem.introspect.signals import from_signal
from nbmem.scope import Scope
from nbmem.tensors.census.storages import Role

Line = tuple[str, int]  # a file's name, and a number in it
_TIMED = "<timed "  # how IPython names the code under `%%time`


@dataclass(slots=True, eq=False)
class Layer:
    """Stands for a torch module, and outlives it."""

    name: str
    kind: str  # its class
    parent: Layer | None = None

    def and_above(self) -> Iterator[Layer]:
        layer: Layer | None = self
        while layer is not None:
            yield layer
            layer = layer.parent


class Place(NamedTuple):
    line: Line | None
    layer: Layer | None = None
    traced: bool = False  # otherwise `line` is only that of a call, and the layer is unknown


class Label(NamedTuple):
    """What the block at an address was seen to be."""

    device: str
    address: int
    bytes: int
    role: Role | None = None
    holder: str | None = None
    owner: Layer | None = None  # of a parameter, its gradient or its optimizer state
    whole: bool = True  # whether the tensor that was seen covers the block
    released: bool = False  # it was saved for a backward pass that is over, and it is still alive
    kept: bool = False  # `holder` is its place in a container, where it has outlived its step


class UsersCode:
    """The notebook's cells, and the files that are not an installed package's."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._files: dict[str, bool] = {}

    def includes(self, file: str) -> bool:
        if (known := self._files.get(file)) is None:
            scope = self._scope
            known = self._files[file] = (
                scope.owns(file)
                or file.startswith(_TIMED)
                or (scope.cell_of(file) is not None if file.startswith("<") else is_users(file))
            )
        return known

    def innermost(self, frame: FrameType | None) -> Line | None:
        """In the stack that ends at `frame`."""
        while frame is not None and not self.includes(frame.f_code.co_filename):
            frame = frame.f_back
        return frame and self.line_of(frame)

    def line_of(self, frame: FrameType) -> Line:
        file = frame.f_code.co_filename
        if file.startswith(_TIMED) and self._scope.filename and (line := self._scope.line(frame)):
            return self._scope.filename, line
        return file, frame.f_lineno or frame.f_code.co_firstlineno

    def text(self, line: Line | None) -> str | None:
        """`lib.py:9` or `In [3]:5`."""
        if line is None:
            return None
        file, number = line
        return f"{self._scope.cell_of(file) or os.path.basename(file)}:{number}"


class CallSite:
    """Where the user's code makes a call that comes in each training step, such as `backward()`.

    It is nearly always where it was last time, and looking at that one frame is quicker than a search.
    """

    def __init__(self, code: UsersCode) -> None:
        self._code = code
        self._last: tuple[int, CodeType | None, int, Place] = (1, None, 0, Place(None))

    def now(self) -> Place:
        depth, code, instruction, place = self._last
        try:
            frame = frame_above(depth)
        except ValueError as error:  # the stack is not that deep
            if from_signal(error):
                raise
        else:
            if frame.f_code is code and frame.f_lasti == instruction:
                return place
        for depth, frame in enumerate(callers(), 1):
            if self._code.includes(frame.f_code.co_filename):
                place = Place(self._code.line_of(frame))
                self._last = depth, frame.f_code, frame.f_lasti, place
                return place
        return Place(None)

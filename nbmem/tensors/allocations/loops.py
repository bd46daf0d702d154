"""The loops whose steps the tracer has seen, so that it need not see them again in each short epoch."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from nbmem.tensors.allocations.places import Layer

_CLEARLY_MORE = 1.05
_KNOWN_FOR = 10.0  # seconds. A model may change between epochs, and in long ones a look costs next to nothing


class Site(NamedTuple):
    """Of an outermost module's call. An evaluation's differs from training's, even on the same loader."""

    calls: tuple[tuple[int, int], ...]  # the user's frames, each by its code's id and its instruction
    layer: Layer
    with_grad: bool

    @classmethod
    def of(cls, frames: Sequence[FrameType], layer: Layer, with_grad: bool) -> Site:
        return cls(tuple((id(frame.f_code), frame.f_lasti) for frame in frames), layer, with_grad)


class Loops:
    """The tracer keeps each code object alive, so an id is never used twice."""

    def __init__(self) -> None:
        self.latest: collections.Counter[Site] = collections.Counter()  # calls since the tracer last woke
        self._inputs: dict[Site, int] = {}  # the most bytes that a traced call was given
        self._steps: dict[Site, tuple[int, float]] = {}  # a step's nanoseconds, and until when it is known
        self._functions: set[int] = set()  # the codes that have a loop

    def repeated(self, step: int, loop: FrameType | None) -> None:
        """The latest steps took this long, and `loop` is the frame that runs them."""
        self._steps |= dict.fromkeys(self.latest, (step, time.perf_counter() + _KNOWN_FOR))
        if loop is not None:
            self._functions.add(id(loop.f_code))

    def step_at(self, site: Site, inputs: int) -> int | None:
        """None if it is to be traced: it is new, has clearly more bytes of input, or follows such a one."""
        (step, until), most = self._steps.get(site, (0, 0.0)), self._inputs.get(site, 0)
        if not self.latest and time.perf_counter() < until and inputs <= _CLEARLY_MORE * most:
            return step
        self.latest[site] += 1
        self._inputs[site] = max(most, inputs)
        return None

    def running(self, frames: Sequence[FrameType]) -> FrameType | None:
        """The first of these frames that is known to have a loop."""
        return next((frame for frame in frames if id(frame.f_code) in self._functions), None)

    def forget(self) -> None:
        self._steps.clear()

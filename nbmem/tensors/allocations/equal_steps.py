"""Finds the steps that need not be followed block by block.

Of steps with the same sizes, only the one that begins highest can have the highest of anything.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from nbmem.tensors.allocations.levels import Outline, outline_at

_MOST_REMEMBERED = 1_000  # kinds of step


class Run(NamedTuple):
    """Neighbouring steps, from `first` up to `stop`."""

    first: int
    stop: int
    outline: Outline  # each step's lowest, highest and last level


class EqualSteps:
    """Steps are known by a hash of their sizes."""

    def __init__(self) -> None:
        self._followed: dict[int, int] = {}  # the highest level at which one that was followed began
        self._outlines: dict[int, Outline] = {}  # from a step's first event, and from its level before that

    def runs(self, sizes: Sequence[int], starts: Sequence[int], level: int) -> list[Run]:
        """`starts` has each step's first event, and `level` is from before `sizes`.

        The last step is in no run, since it may go on.
        """
        if len(self._followed) > _MOST_REMEMBERED:
            self._followed.clear()
            self._outlines.clear()
        level += sum(sizes[: starts[0]])
        steps, highest = {}, {}
        for number, (start, stop) in enumerate(itertools.pairwise([*starts, len(sizes)])):
            if start == stop:
                continue
            key = hash(these := tuple(sizes[start:stop]))
            if key not in self._outlines:
                rises = list(itertools.accumulate(these))
                self._outlines[key] = outline_at(range(len(rises)), rises, stretches=1)
            if level > self._followed.get(key, -1):
                self._followed[key], highest[key] = level, number
            steps[number] = {start + index: level + rise for index, rise in self._outlines[key].items()}
            level = steps[number][stop - 1]
        for number in (*highest.values(), len(starts) - 1):
            steps.pop(number, None)
        runs: list[Run] = []
        for number, outline in steps.items():
            if runs and runs[-1].stop == number:
                runs[-1].outline.update(outline)
                runs[-1] = runs[-1]._replace(stop=number + 1)
            else:
                runs.append(Run(number, number + 1, outline))
        return runs

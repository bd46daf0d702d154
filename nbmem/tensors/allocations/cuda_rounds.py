"""Remembers the runs of a card's trace that leave its blocks as they were, to know them when they come again.

Such a run is a round: usually one training step or two, or a validation with the steps around it.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbmem.tensors.allocations.levels import period_among

_MOST_STATES, _MOST_ROUNDS = 64, 8  # the second is for each state
_LEAST_EVENTS = 256  # shorter rounds that differ are joined, or they would crowd out the rest


class Round(NamedTuple):
    blocks: int  # made, and as many freed
    bytes: int  # of those blocks
    lowest: int  # level
    highest: int


class Rounds:
    """They are kept by `Replay.state`, since the same requests could get other blocks in another state."""

    def __init__(self) -> None:
        self._known: dict[int, list[Round]] = {}

    def making(self, state: int, blocks: int, size: int) -> list[tuple[Round, int]]:
        """One or two known rounds, with how often each must come to make so many blocks and bytes."""
        known = self._known.get(state, [])
        for one in known:
            count, rest = divmod(blocks, one.blocks)
            if not rest and size == count * one.bytes:
                return [(one, count)]
        for one, other in itertools.combinations(known, 2):
            if determinant := one.blocks * other.bytes - other.blocks * one.bytes:
                first, rest = divmod(blocks * other.bytes - other.blocks * size, determinant)
                second, more = divmod(one.blocks * size - blocks * one.bytes, determinant)
                if not (rest or more) and min(first, second) > 0:
                    return [(one, first), (other, second)]
        return []

    def learn(self, state: int, level: int, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        """The rounds in events that began in `state`, at `level`."""
        known = self._known.pop(state, [])
        for these in _rounds_in(addresses, sizes):
            made = [size for size in sizes[these] if size > 0]
            levels = list(itertools.accumulate(sizes[these], initial=level))
            if made and (one := Round(len(made), sum(made), min(levels), max(levels))) not in known:
                known.insert(0, one)
        self._known[state] = known[:_MOST_ROUNDS]
        if len(self._known) > _MOST_STATES:
            del self._known[next(iter(self._known))]


def _rounds_in(addresses: Sequence[int], sizes: Sequence[int]) -> Iterator[slice]:
    """Cuts events where the blocks are again as they were before the first."""
    if sum(sizes):  # most likely each step keeps something, and the search is slow
        return
    # A block's hash is cancelled by its free's.
    changes = itertools.accumulate(map(hash, zip(addresses, map(abs, sizes), strict=True)), operator.xor)
    start, stops = 0, list(itertools.compress(itertools.count(1), map(operator.not_, changes)))
    if period := period_among(stops, sizes):
        yield slice(period)
        return
    for stop in stops:
        if stop - start >= _LEAST_EVENTS:
            yield slice(start, stop)
            start = stop

"""Remembers the runs of a card's trace that leave its blocks as they were, to know them when they come again.

Such a run is a round: usually one training step or two, or a validation with the steps around it.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nbmem.tensors.allocations.events import Batch

_MOST_STATES, _MOST_ROUNDS = 64, 8  # the second is for each state


class Round(NamedTuple):
    digest: int  # of its events' sizes
    address_digest: int
    blocks: int  # made, and as many freed
    bytes: int  # of those blocks
    lowest: int  # level
    highest: int
    renewed: tuple[int, ...]  # the sizes of the blocks that it leaves in the place of older ones


class Rounds:
    """They are kept by `Replay.state`, since the same requests could get other blocks in another state."""

    def __init__(self) -> None:
        self._seen: dict[int, collections.Counter[Round]] = {}
        self._passable: dict[int, list[Round]] = {}  # the shortest first

    def could_make(self, state: int, blocks: int, size: int) -> bool:
        """Whether one or two kinds of round could add up to so many blocks and bytes."""
        known = self._passable.get(state, [])
        if any(not blocks % one.blocks and size * one.blocks == blocks * one.bytes for one in known):
            return True
        for one, other in itertools.combinations(known, 2):
            if determinant := one.blocks * other.bytes - other.blocks * one.bytes:
                first, rest = divmod(blocks * other.bytes - other.blocks * size, determinant)
                second, more = divmod(one.blocks * size - blocks * one.bytes, determinant)
                if not (rest or more) and min(first, second) > 0:
                    return True
        return False

    def making_up(self, state: int, sizes: Sequence[int]) -> list[Round]:
        """The rounds that these events consist of, in order. Empty if there is anything else among them."""
        known, rounds, start = self._passable.get(state, []), [], 0
        while start < len(sizes):
            found = (one for one in known if _digest(sizes[start : start + 2 * one.blocks]) == one.digest)
            if (one := next(found, None)) is None:
                return []
            rounds.append(one)
            start += 2 * one.blocks
        return rounds

    def learn(self, state: int, level: int, batch: Batch, step_ends: Iterable[int]) -> None:
        """The rounds in events that began in `state`, at `level`. `step_ends` are moments."""
        seen = self._seen.pop(state, collections.Counter())
        for these in _cut_into_rounds(batch, step_ends):
            seen[_round(level, (batch.addresses or ())[these], batch.sizes[these])] += 1
        # The latest are kept beside the usual one, or a new kind could never catch up with the old.
        usual = [one for one, _ in seen.most_common(1)]
        kept = dict.fromkeys([*usual, *list(seen)[1 - _MOST_ROUNDS :]])
        self._seen[state] = collections.Counter({one: seen[one] for one in kept})
        passable = (one for one in kept if _keeps_lines(one, usual[0], kept))
        self._passable[state] = sorted(passable, key=lambda one: one.blocks)
        if len(self._seen) > _MOST_STATES:
            oldest = next(iter(self._seen))
            del self._seen[oldest], self._passable[oldest]


def _round(level: int, addresses: Sequence[int], sizes: Sequence[int]) -> Round:
    levels = list(itertools.accumulate(sizes, initial=level))
    renewed = sorted(size for size in dict(zip(addresses, sizes, strict=True)).values() if size > 0)
    made = sum(map(abs, sizes)) // 2
    return Round(
        _digest(sizes), _digest(addresses), len(sizes) // 2, made, min(levels), max(levels), tuple(renewed)
    )


def _keeps_lines(one: Round, usual: Round, others: Iterable[Round]) -> bool:
    """Whether each address still has a block from the same line after the round.

    Not if it renews what most rounds leave alone, such as the best result so far, or if blocks swap.
    """
    if any(other.digest == one.digest and other.address_digest != one.address_digest for other in others):
        return False
    return collections.Counter(one.renewed) <= collections.Counter(usual.renewed)


def _digest(values: Sequence[int]) -> int:
    return hash(tuple(values))


def _cut_into_rounds(batch: Batch, step_ends: Iterable[int]) -> Iterator[slice]:
    """Cuts events at the ends of steps where the blocks are again as they were before the first."""
    sizes, start = batch.sizes, 0
    if sum(sizes):  # most likely each step keeps something, and the search is slow
        return
    # A block's hash is cancelled by its free's.
    hashes = map(hash, zip(batch.addresses or (), map(abs, sizes), strict=True))
    changes = list(itertools.accumulate(hashes, operator.xor))
    for moment in step_ends:
        stop = bisect.bisect(range(len(sizes)), moment, start, key=batch.time_of)
        if stop > start and not changes[stop - 1]:
            yield slice(start, stop)
            start = stop

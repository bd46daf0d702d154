"""Remembers the runs of a card's trace that leave its blocks as they were, to know them when they come again.

Such a run is a round: usually one training step or two, or a validation with the steps around it.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbmem.faults import tolerate
from nbmem.tensors.allocations.cuda_blocks import FACTS, Entry

_MOST_STATES, _MOST_ROUNDS = 64, 8  # the second is for each state
_LEAST_EVENTS = 256  # shorter rounds are joined, or they would crowd out the rest


class Round(NamedTuple):
    entries: int
    digest: int  # of the entries, which would take megabytes to keep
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

    def leading(self, state: int, entries: Sequence[Entry]) -> Iterator[Round]:
        """The known rounds that these entries begin with, one after another."""
        # With the shortest first, those that are tried in vain cost no more than the one that is found.
        known, start = sorted(self._known.get(state, ()), key=lambda one: one.entries), 0
        while found := next((one for one in known if _is_at(one, entries, start)), None):
            start += found.entries
            yield found

    def learn(self, state: int, level: int, entries: Sequence[Entry], sizes: Sequence[int]) -> None:
        """One round from `state`, at `level`, given its entries and the sizes of its events."""
        known, digest = self._known.pop(state, []), _digest(entries)
        is_new = all(one.digest != digest for one in known)
        if digest is not None and is_new and (made := [size for size in sizes if size > 0]):
            levels = list(itertools.accumulate(sizes, initial=level))
            known.insert(0, Round(len(entries), digest, len(made), sum(made), min(levels), max(levels)))
        self._known[state] = known[:_MOST_ROUNDS]
        if len(self._known) > _MOST_STATES:
            del self._known[next(iter(self._known))]


def rounds_in(addresses: Sequence[int], sizes: Sequence[int]) -> Iterator[slice]:
    """Cuts events where the blocks are again as they were before the first."""
    if 0 not in itertools.islice(itertools.accumulate(sizes), _LEAST_EVENTS - 1, None):
        return
    # A block's hash is cancelled by its free's.
    changes = itertools.accumulate(map(hash, zip(addresses, map(abs, sizes), strict=True)), operator.xor)
    start = 0
    for stop in itertools.compress(itertools.count(1), map(operator.not_, changes)):
        if stop - start >= _LEAST_EVENTS:
            yield slice(start, stop)
            start = stop


def _is_at(one: Round, entries: Sequence[Entry], start: int) -> bool:
    stop = start + one.entries
    return stop <= len(entries) and _digest(entries[start:stop]) == one.digest


def _digest(entries: Sequence[Entry]) -> int | None:
    with tolerate(KeyError):  # an entry of a failure has no address
        return hash(tuple(map(FACTS, entries)))
    return None

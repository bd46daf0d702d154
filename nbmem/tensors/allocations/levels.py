"""Sums up a batch's sizes without following its blocks."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

Outline = dict[int, int]  # the level after some events, by their index. It is in order, and has the last
STRETCHES = 8  # for the timeline. A batch without addresses is a moment long
_LEAST_ROUNDS, _MOST_TRIES = 3, 16


class Summary(NamedTuple):
    levels: list[int]  # after each event
    outline: Sequence[int]
    counts: collections.Counter[int]  # of each size; those of frees are negative
    period: int | None  # the number of events after which they repeat, from the first to the last


def summarise(sizes: Sequence[int], level: int) -> Summary:
    """A steady loop's events go round and round, and then only one round is added up."""
    period = _period(sizes)
    rounds, rest = divmod(len(sizes), period)
    one = list(itertools.accumulate(sizes[:period], initial=level))[1:]
    counts = collections.Counter(sizes[:period])
    for size in counts:
        counts[size] *= rounds
    counts.update(sizes[:rest])
    levels = one * rounds + one[:rest]
    return Summary(levels, outline_of(levels, period=period), counts, period if rounds > 1 else None)


def outline_of(levels: Sequence[int], stretches: int = STRETCHES, period: int | None = None) -> Sequence[int]:
    """The indices that keep the curve's shape: the lowest and highest of each stretch, and the end."""
    if len(levels) <= 4 * stretches:
        return range(len(levels))
    width, keep = -(-len(levels) // stretches), {len(levels) - 1}
    for start in range(0, len(levels), width):
        stretch = levels[start : start + min(width, period or width)]
        keep |= {start + stretch.index(min(stretch)), start + stretch.index(max(stretch))}
    return sorted(keep)


def outline_at(indices: Sequence[int], levels: Sequence[int], stretches: int = STRETCHES) -> Outline:
    """`levels` are those after the events at `indices`."""
    return {indices[at]: levels[at] for at in outline_of(levels, stretches)}


def _period(sizes: Sequence[int]) -> int:
    """A number of events after which the sizes and the level repeat, or else the number of all of them."""
    is_back = map(operator.not_, itertools.accumulate(sizes))
    returns = itertools.compress(range(1, len(sizes) // _LEAST_ROUNDS), is_back)
    for period in itertools.islice(returns, _MOST_TRIES):
        # The first two comparisons are short, and spare most of the long ones.
        ends_agree = sizes[-period:] == sizes[-2 * period : -period]
        if ends_agree and sizes[:period] == sizes[period : 2 * period] and sizes[period:] == sizes[:-period]:
            return period
    return len(sizes)

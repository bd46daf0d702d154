"""Which items of a large container to look at."""

from __future__ import annotations

import gc
import operator
from collections.abc import Sequence

_PLAIN = frozenset({list, tuple, dict})
# The most objects given a glance at C speed, at some 30 ns each.
GLANCE = 1_000_000
_DEPTH = 3


def spread(count: int, most: int) -> Sequence[int]:
    """Up to `most` positions among `count`, evenly apart, with the first and the last."""
    if count <= most:
        return range(count)
    return [index * (count - 1) // (most - 1) for index in range(most)]


def odd_ones(items: Sequence[object], sampled: Sequence[int]) -> list[int]:
    """A position for each type that occurs in or under the items, but not in the sampled ones."""
    if len(items) > GLANCE:
        return []
    missed = _kinds(items) - _kinds([items[index] for index in sampled])
    return sorted({_position(items, kind) for kind in list(missed)[:20]})


def _kinds(level: Sequence[object]) -> set[type]:
    found: set[type] = set()
    for _ in range(_DEPTH):
        # The collector does not track strings and numbers, nor tuples of those.
        level = list(filter(gc.is_tracked, level))
        kinds = set(map(type, level))
        found |= kinds - _PLAIN
        if not kinds <= _PLAIN:
            level = [item for item in level if type(item) in _PLAIN] if kinds & _PLAIN else []
        if sum(map(operator.length_hint, level)) > GLANCE:
            break
        level = gc.get_referents(*level)
    return found


def _position(items: Sequence[object], kind: type) -> int:
    low, high = 0, len(items)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if kind in _kinds(items[low:middle]) else (middle, high)
    return low

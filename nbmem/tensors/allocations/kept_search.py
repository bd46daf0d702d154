"""Searches a function's containers, between two steps, for the tensors that the latest steps have kept."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from nbmem.introspect import objects
from nbmem.introspect.paths import key_step
from nbmem.introspect.walker import breadth_first, held_by
from nbmem.torch_private.tensors import Native

_MOST_OBJECTS = 150
_LAST_ITEMS = 8  # of a container
_Named = tuple[str, object]


def tensors_kept(native: Native, variables: Iterable[_Named]) -> tuple[list[_Named], int]:
    """Those in the containers that these variables are, or have, and the number of objects looked at."""

    def inside(path: str, value: object) -> Iterable[_Named]:
        if objects.is_a(value, (native.tensor, native.optimizer)):
            return ()
        return (pair for pair in _latest_in(path, value) if _may_keep(*pair))

    roots = [pair for pair in variables if _may_keep(*pair) and not objects.is_a(pair[1], native.tensor)]
    found = list(breadth_first(roots, inside, _MOST_OBJECTS))
    return [(path, value) for path, value in found if objects.is_a(value, native.tensor)], len(found)


def _latest_in(path: str, value: Any) -> Iterator[_Named]:
    """Its attributes, and a container's last items."""
    if objects.is_a(value, dict):
        items = list(itertools.islice(reversed(dict.items(value)), _LAST_ITEMS))
        yield from ((path + ("[*]" if type(key) is int else key_step(key)), item) for key, item in items)
    for kind in (list, collections.deque):
        if objects.is_a(value, kind):
            last = list(itertools.islice(kind.__reversed__(value), _LAST_ITEMS))
            yield from ((f"{path}[*]", item) for item in last)
    yield from held_by(path, value, _LAST_ITEMS if objects.is_a(value, tuple) else 0)


def _may_keep(path: str, value: object) -> bool:
    """Private attributes are left out, and with them a module's parameters and children."""
    return type(value) not in objects.ATOMS and "._" not in path

"""Takes one variable apart into the pieces that have its memory: long containers, texts and buffers.

Two variables that lead to the same piece give it the same key, so that it is counted once.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbmem.introspect import objects
from nbmem.introspect.files import is_users
from nbmem.introspect.global_names import globals_used
from nbmem.introspect.paths import attribute_step, key_step
from nbmem.tensors.census.estimates import sizes
from nbmem.tensors.census.estimates.sampling import Sample, sample
from nbmem.tensors.census.estimates.sizes import FEW, Layout, Sizes
from nbmem.units import KIB

_LEAST = 16 * KIB  # a smaller piece is left out
_LEAST_OF_MANY = KIB  # but a variable may have thousands of buffers or short containers
_WIDEST, _MOST_OPENED = 400, 3_000  # short containers and instances; any more of them are sampled
_MOST_APART = 8  # long containers that get a sample each; the shorter ones share one
_LEAST_BUDGET = 128


class Piece(NamedTuple):
    holder: str
    type_name: str
    length: int | None
    own: int
    shared: int = 0  # its share of objects that something else refers to as well
    gross: int = 0  # see `Sample`
    sampled: bool = False

    @property
    def bytes(self) -> int:
        return self.own + self.shared


Pieces = dict[int, Piece]  # by the id of an object, or the negated address of a buffer


class Place(NamedTuple):
    """An object, and the piece that it is shown as."""

    value: Any
    layout: Layout
    holder: str
    closed: str = ""  # the type of the object that `holder` names, if steps below it would tell nothing


@dataclass
class Parts:
    """It holds the user's objects, and must not outlive the call that made it."""

    pieces: Pieces = field(default_factory=dict)
    samples: dict[int, Sample] = field(default_factory=dict)  # for the pieces that are sampled
    long: list[Place] = field(default_factory=list)
    unopened: list[Place] = field(default_factory=list)
    small: int = 0  # bytes of the short containers that are no pieces
    seen: set[int] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # the globals that the user's code in it uses


def take_apart(name: str, value: object, measure: Sizes, budget: int) -> Parts:
    measure = measure.under(name)
    parts = open_up(name, value, measure)
    parts.long.sort(key=lambda place: -sizes.length(place.value, place.layout))
    apart, rest = parts.long[:_MOST_APART], [*parts.long[_MOST_APART:], *parts.unopened]
    total = sum(sizes.length(place.value, place.layout) for place in apart)
    for place in apart:
        length = sizes.length(place.value, place.layout)
        share = max(_LEAST_BUDGET, budget // len(apart), budget * length // total)
        _add_sample(parts, id(place.value), _piece(place, length), [place], measure, share)
    if rest:
        whole = Piece(name, type(value).__name__, None, parts.small)
        _add_sample(parts, id(rest[0].value), whole, rest, measure, budget)
    return parts


def _add_sample(
    parts: Parts, key: int, piece: Piece, places: list[Place], measure: Sizes, budget: int
) -> None:
    found = sample([place.value for place in places], measure, parts.seen, budget)
    shells = piece.own + sum(sizes.shell_size(place.value, place.layout) for place in places)
    shared = sum(each.bytes for each in found.shared.values())
    piece = piece._replace(
        own=shells + round(found.own), shared=round(shared), gross=shells + round(found.gross), sampled=True
    )
    if piece.bytes >= _LEAST:
        parts.pieces[key], parts.samples[key] = piece, found


def _piece(place: Place, length: int | None, size: int = 0) -> Piece:
    if place.closed:
        return Piece(place.holder, place.closed, None, size, gross=size)
    return Piece(place.holder, type(place.value).__name__, length, size, gross=size)


def open_up(name: str, value: object, measure: Sizes) -> Parts:
    """Follows attributes and short containers, and samples nothing yet."""
    parts, opened = Parts(seen={id(value)}), 0
    level = [Place(value, measure.layout(value), name)]
    while level:
        holders = [place for place in level if _note(place, parts)]
        room = min(_WIDEST, _MOST_OPENED - opened)
        if len(holders) > room:  # models first, since their own tables are no data
            holders.sort(key=lambda place: place.layout.treatment != "module")
            parts.unopened += holders[room:]
        opened += len(holders[:room])
        level = [child for place in holders[:room] for child in _children(place, measure, parts)]
    return parts


def _note(place: Place, parts: Parts) -> bool:
    """Adds the memory that it has by itself. True if it is to be opened."""
    value, layout = place.value, place.layout
    if layout.treatment == "skip" or sizes.is_namespace(value, layout):
        return False
    for address, size in layout.buffers(value) if layout.buffers else ():
        if size >= _LEAST_OF_MANY:
            parts.pieces.setdefault(-address, _piece(place, None, size))
    if sizes.length(value, layout) > FEW:
        parts.long.append(place)
        return False
    if (size := sizes.shell_size(value, layout)) >= _LEAST:
        parts.pieces[id(value)] = _piece(place, None, size)
    return layout.treatment != "leaf"


def _children(place: Place, measure: Sizes, parts: Parts) -> list[Place]:
    closed = place.closed or (type(place.value).__name__ if _is_shown_whole(place) else "")
    found, small = [], {}
    for step, item in _steps(place, parts):
        layout = measure.layout(item)
        if (
            layout.treatment == "leaf"
            and not layout.buffers
            and (size := sizes.shell_size(item, layout)) < _LEAST
        ):
            small[id(item)] = size
        elif layout.treatment != "skip" and id(item) not in parts.seen:
            parts.seen.add(id(item))
            holder = (
                place.holder if closed else place.holder + (step if type(step) is str else key_step(step[0]))
            )
            found.append(Place(item, layout, holder, closed))
    if place.layout.treatment in ("container", "holder") and id(place.value) not in parts.pieces:
        size = sizes.shell_size(place.value, place.layout) + sum(small.values())
        if size >= _LEAST_OF_MANY:
            parts.pieces[id(place.value)] = _piece(place, None, size)
        else:
            parts.small += size
    return found


def _is_shown_whole(place: Place) -> bool:
    return place.layout.kind.form in ("table", "array", "opaque", "frame", "replay")


def _steps(place: Place, parts: Parts) -> Iterable[tuple[Any, object]]:
    """Each step is its text, or a dict's key in a tuple: writing a key is slow, and few need it."""
    value, layout = place.value, place.layout
    if layout.treatment == "code":
        return _in_code(value, parts)
    if layout.treatment == "module":
        return [("", type(value)), *sizes.module_members(value, layout)]
    kind = layout.kind
    steps: list[tuple[Any, object]] = [("", type(value))] if kind.slots else []
    steps += [(attribute_step(name), item) for name, item in objects.attributes(value, kind.slots).items()]
    if kind.base is dict:
        steps += [((key,), item) for key, item in list(dict.items(value))]
    elif kind.base is not None:
        steps += [((index,), item) for index, item in enumerate(list(kind.items(value)))]
    elif kind.form not in ("object", "table"):
        steps += [("", item) for item in sizes.referents(value, layout)]
    return steps


def _in_code(value: Any, parts: Parts) -> Iterable[tuple[str, object]]:
    """What a function has closed over, and the data of the user's own classes and modules."""
    if objects.is_a(value, types.ModuleType):
        return _data_among(objects.attributes(value)) if _is_users_module(value) else ()
    if objects.is_a(value, type):
        module = sys.modules.get(objects.package_of(value))
        if objects.package_of(value) != "__main__" and not _is_users_module(module):
            return ()
        bases = [("", base) for base in objects.ancestry(value)[1:2]]
        return [*_data_among(dict(objects.own_members(value))), *bases]
    if type(value) is types.FunctionType and value.__module__ == "__main__":
        parts.names |= globals_used(value.__code__)
    return objects.callable_parts(value)


def _is_users_module(module: object) -> bool:
    file = objects.file_of(module)
    return file is not None and is_users(file)


def _data_among(members: dict[str, object]) -> list[tuple[str, object]]:
    return [
        (attribute_step(name), item)
        for name, item in members.items()
        if type(item) is types.FunctionType or not name.startswith("__")
    ]

"""An estimate for each variable. It serves until code names that variable, or one that shares with it."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from nbmem.introspect.global_names import ANY_GLOBAL
from nbmem.records.evidence.memory import Origin
from nbmem.scope import Hidden
from nbmem.tensors.census.estimates import sizes
from nbmem.tensors.census.estimates.pieces import Piece, Pieces, take_apart
from nbmem.tensors.census.estimates.sizes import Sizes
from nbmem.units import MIB

_HURRIED = 8  # the budget is divided by this once the time is up


class Estimate(NamedTuple):
    outline: tuple[int, int, int]  # the id of the value and of its type, and its length
    origin: Origin
    pieces: Pieces
    names: frozenset[str]  # the globals that the user's code in it uses

    @property
    def shares(self) -> bool:
        """Whether its size would change much if other holders let go of the same items."""
        return sum(piece.shared for piece in self.pieces.values()) >= MIB // 2


@dataclass
class Estimates:
    """Like a census, it holds only numbers and names."""

    by_root: dict[str, Estimate] = field(default_factory=dict)

    @functools.cached_property
    def pieces(self) -> dict[int, tuple[str, Piece]]:
        """Each once, with its root. A variable that is the piece itself names it, or else the first."""
        found: dict[int, tuple[str, Piece]] = {}
        for root, estimate in self.by_root.items():
            if estimate.origin == "variable" and (key := estimate.outline[0]) in estimate.pieces:
                found.setdefault(key, (root, estimate.pieces[key]))
        for root, estimate in self.by_root.items():
            for key, piece in estimate.pieces.items():
                found.setdefault(key, (root, piece))
        return found

    def sizes(self) -> dict[str, int]:
        sums: dict[str, int] = {}
        for root, piece in self.pieces.values():
            sums[root] = sums.get(root, 0) + piece.bytes
        return sums


def roots_of(variables: dict[str, object], hidden: list[Hidden]) -> dict[str, tuple[object, Origin]]:
    """Variables first. A value that has several names comes under the first."""
    roots: dict[str, tuple[object, Origin]] = {n: (v, "variable") for n, v in variables.items()}
    named = {id(value) for value, _ in roots.values()}
    for held in hidden:
        if id(held.value) not in named:
            named.add(id(held.value))
            roots[held.name] = held.value, held.kind
    return roots


def estimate(
    roots: dict[str, tuple[object, Origin]],
    earlier: Estimates,
    mentioned: frozenset[str] | None,
    measure: Sizes,
    *,
    budget: int,
    seconds: float,
) -> Estimates:
    """`mentioned` has the names in the code that ran since `earlier`; None if that is not known."""
    deadline = time.thread_time() + seconds
    outlines = {
        name: (id(value), id(type(value)), sizes.length(value, layout))
        for name, (value, _) in roots.items()
        if (layout := measure.layout(value)).treatment != "skip"
    }
    kept = {
        name: was
        for name, was in earlier.by_root.items()
        if mentioned is not None and outlines.get(name) == was.outline
    }
    for name in _reachable(mentioned or (), earlier):
        kept.pop(name, None)
    fresh: dict[str, Estimate] = {}

    def renew(names: Iterable[str]) -> None:
        for name in names:
            value, origin = roots[name]
            parts = take_apart(
                name, value, measure, budget // (_HURRIED if time.thread_time() > deadline else 1)
            )
            fresh[name] = Estimate(outlines[name], origin, parts.pieces, frozenset(parts.names))

    renew([name for name in outlines if name not in kept])
    moved = [*fresh.values(), *(was for name, was in earlier.by_root.items() if name not in kept)]
    keys = {key for each in moved for key in each.pieces}
    shares_moved = _shares(fresh) != _shares({n: e for n, e in earlier.by_root.items() if n not in kept})
    if keys:
        renew(
            [n for n, was in kept.items() if not keys.isdisjoint(was.pieces) or (shares_moved and was.shares)]
        )
    return Estimates({name: fresh.get(name) or kept[name] for name in outlines})


def _shares(estimates: dict[str, Estimate]) -> dict[int, int]:
    sharing = (each for each in estimates.values() if each.shares)
    return {key: piece.shared for each in sharing for key, piece in each.pieces.items()}


def _reachable(mentioned: Iterable[str], earlier: Estimates) -> set[str]:
    """The roots that code with these names can have changed, also through functions and classes."""
    names, pending = set[str](), set(mentioned)
    while pending:
        names |= pending
        pending = set().union(*(earlier.by_root[n].names for n in pending if n in earlier.by_root)) - names
    return set(earlier.by_root) if names & ANY_GLOBAL else names

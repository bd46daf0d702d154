"""Finds what each of several cells adds to, such as a metric's state that is never reset."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from nbmem.records.evidence.running import GrowingHolder, Pace
from nbmem.records.public.tensors import Growth, TensorRow
from nbmem.scope import Scope
from nbmem.tensors.running import source
from nbmem.tensors.running.room import Room
from nbmem.tensors.running.stack import Root
from nbmem.tensors.running.survey import Holder, survey
from nbmem.tensors.running.trends import with_siblings
from nbmem.torch_private.tensors import native, undisturbed
from nbmem.units import MIB

_CELLS = 3
_MOST_ROOTS, _MOST_HOLDERS = 4, 100


class _Streak(NamedTuple):
    cells: int
    start: int  # bytes, after the first of them
    bytes: int
    first_item: int


class Streaks:
    """It keeps only numbers and names."""

    def __init__(self) -> None:
        self._streaks: dict[tuple[str, str], _Streak] = {}  # by holder and device

    def after_cell(
        self, scope: Scope, rows: Sequence[TensorRow], growth: Growth | None, least: int, free: int | None
    ) -> tuple[GrowingHolder, ...]:
        """Only the variables that the cell has changed by some MiB are looked at. `free` is the host's."""
        changed = [row.holder for row in rows if abs(row.bytes) >= MIB and not row.saved]
        roots = [row.group for row in rows if row.holder in changed and row.group]
        others = list(growth.variables) if growth else []
        names, reader = list(dict.fromkeys([*roots, *others]))[:_MOST_ROOTS], native()
        if not names or reader is None:
            return ()
        variables, found = scope.variables(), []
        with undisturbed():
            for holder in survey([[Root(name, variables.get(name), None) for name in names]], reader):
                name = holder.way.name
                if holder.way.root.name in others or any(each.startswith(name) for each in changed):
                    found += [
                        (holder.way.owner_name, _described(holder, device, streak, variables, scope, free))
                        for device in holder.size.by_device
                        if (streak := self._extended(holder, device)) and streak.cells >= _CELLS
                        if streak.bytes - streak.start >= least / 4
                    ]
        self._streaks = dict(list(self._streaks.items())[-_MOST_HOLDERS:])
        return with_siblings([(owner, each) for owner, each in found if each is not None])

    def _extended(self, holder: Holder, device: str) -> _Streak | None:
        key, held, first = (holder.way.name, device), holder.size.by_device[device], holder.size.first
        known = self._streaks.pop(key, None)
        if held < MIB:
            return None
        if known is None or held <= known.bytes or first != known.first_item:
            self._streaks[key] = _Streak(1, held, held, first)
        else:
            self._streaks[key] = known._replace(cells=known.cells + 1, bytes=held)
        return self._streaks[key]


def _described(
    holder: Holder, device: str, streak: _Streak, variables: dict[str, object], scope: Scope, free: int | None
) -> GrowingHolder | None:
    handling = source.handling(holder, [], scope, variables)
    if holder.length is None and not handling.concatenated:
        return None
    return GrowingHolder(
        holder=holder.way.name,
        function=None,
        bytes=streak.bytes,
        grown=streak.bytes - streak.start,
        pace=Pace(device, room=free if device == "cpu" else Room().on(device)),
        handling=dataclasses.replace(handling, emptied=False),  # whatever could empty it has not
        estimated=holder.size.estimated,
        cells=streak.cells,
        final_bytes=holder.final_bytes(streak.bytes),
    )

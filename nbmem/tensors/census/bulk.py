"""Counts a column of ordinary tensors in bulk, and reuses the storages of what has not changed.

Making a storage costs several times as much as reading a tensor, and a storage that two censuses share
is skipped when they are compared.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbmem.faults import tolerate
from nbmem.tensors.census.columns import FEW, Column
from nbmem.tensors.census.graphs import Results
from nbmem.tensors.census.storages import Role, Storage, Storages, StorageTally, name_of, overlap, total
from nbmem.torch_private.tensors import Native

_ROLE, _PATH = operator.attrgetter("role"), operator.attrgetter("path")


class _Facts(NamedTuple):
    route: int
    role: Role
    refs: list[weakref.ref[Any]]  # they compare by identity first, and so does a storage
    addresses: list[int]
    sizes: list[int]
    shapes: list[tuple[int, ...]]
    dtypes: list[object]


class Run(NamedTuple):
    """A column's storages."""

    facts: _Facts
    storages: Storages
    bytes: int
    examples: list[Storage]  # one of each dtype and shape
    whole: bool  # each tensor shows all of its storage, so no rule asks about them


Memory = dict[int, Run]  # by the key of the first storage


class BulkCounter:
    """With the memory of an `earlier` walk, it keeps its runs apart in the tally until `hand_over`."""

    def __init__(
        self, native: Native, tally: StorageTally, follow: Callable[[Results], None], earlier: Memory | None
    ) -> None:
        self._native, self._tally, self._earlier = native, tally, earlier
        self._memory: Memory = {}
        self._follow = follow

    def hand_over(self) -> Memory:
        memory, self._memory, self._earlier = self._memory, {}, None
        for place, run in list(memory.items()):
            if set(map(_ROLE, run.storages.values())) != {run.facts.role}:  # from another holder of a storage
                for key in memory.pop(place).storages:
                    self._tally.tensors[key] = self._tally.in_bulk.pop(key)
        return memory

    def take(self, column: Column) -> Iterator[tuple[Column, bool]]:
        """For tensors of torch's own type: its parts, each with whether it is now in the tally."""
        native = self._native
        for tracked, part in column.split(map(native.requires_grad, column.values)).items():
            torch_storages = []
            with tolerate(RuntimeError):  # some have no storage
                ordinary = native.are_results(part.values) if tracked else native.are_bare(part.values)
                torch_storages = list(map(native.storage, part.values)) if ordinary else []
            if torch_storages:
                yield from self._by_storage(part, torch_storages, "activations" if tracked else "other")
            else:
                yield part, False

    def _by_storage(
        self, column: Column, torch_storages: list[Any], role: Role
    ) -> Iterator[tuple[Column, bool]]:
        tally, refs = self._tally, list(map(weakref.ref, torch_storages))
        keys = set(map(id, refs))
        common = (tally.tensors.keys() & keys) | (tally.in_bulk.keys() & keys)
        if not common and len(keys) == len(refs):
            yield column, self._add(functools.partial(self._add_run, refs=refs), column, torch_storages, role)
            return
        if (distinct := column.distinct()) is not column:
            yield from self._by_storage(distinct, list(map(self._native.storage, distinct.values)), role)
            return
        common.update(key for key, count in collections.Counter(map(id, refs)).items() if count > 1)
        for shared, part in column.split(map(common.__contains__, map(id, refs))).items():
            own = torch_storages if part is column else list(map(self._native.storage, part.values))
            yield part, self._add(self._add_slices if shared else self._add_run, part, own, role)

    def _add(self, add: Callable[..., bool], column: Column, torch_storages: list[Any], role: Role) -> bool:
        with tolerate(RuntimeError):  # some have no one shape
            return len(torch_storages) >= FEW and add(column, torch_storages, role)
        return False

    def _add_slices(self, column: Column, torch_storages: list[Any], role: Role) -> bool:
        """Parts of larger storages, as `unbind` and `split` give."""
        kind, tensors = self._native.torch.UntypedStorage, column.values
        shown = list(map(self._native.nbytes, tensors))
        devices = set(map(kind.device.__get__, torch_storages))
        if len(devices) > 1 or any(map(operator.ge, shown, map(kind.nbytes, torch_storages))):
            return False
        starts = [
            0,
            *itertools.compress(itertools.count(1), map(operator.is_not, torch_storages, torch_storages[1:])),
        ]
        ends = [*starts[1:], len(tensors)]
        for start, end, path in zip(starts, ends, column.paths(starts), strict=True):
            if storage := self._tally.add_tensor(tensors[start], path, role):
                storage.visible += sum(shown[start + 1 : end])
        if role == "activations":
            self._follow(Results(tensors, column.paths(), name_of(*devices), sum(shown)))
        return True

    def _add_run(
        self,
        column: Column,
        torch_storages: list[Any],
        role: Role,
        refs: list[weakref.ref[Any]] | None = None,
    ) -> bool:
        refs = refs or list(map(weakref.ref, torch_storages))
        run, tally = self._run(column, torch_storages, refs, role), self._tally
        if run is None:
            return False
        if self._earlier is not None and run.whole:
            self._memory[id(run.facts.refs[0])] = run
            tally.in_bulk.update(run.storages)
        else:
            tally.tensors.update(run.storages)
        if role == "activations":
            shown = run.bytes if run.whole else sum(map(self._native.nbytes, column.values))
            paths = list(map(_PATH, run.storages.values()))
            self._follow(Results(column.values, paths, run.examples[0].device, shown))
        return True

    def _run(
        self, column: Column, torch_storages: list[Any], refs: list[weakref.ref[Any]], role: Role
    ) -> Run | None:
        """None unless all are on one device, none is in shared memory, and all or none are torch's own."""
        native, kind, tensors = self._native, self._native.torch.UntypedStorage, column.values
        facts = _Facts(
            route=column.route(),
            role=role,
            refs=refs,
            addresses=list(map(kind.data_ptr, torch_storages)),
            sizes=list(map(kind.nbytes, torch_storages)),
            shapes=list(map(native.shape, tensors)),
            dtypes=list(map(native.dtype, tensors)),
        )
        earlier = (self._earlier or {}).get(id(refs[0]))
        if earlier is not None and earlier.facts == facts:
            return earlier
        devices, own = set(map(kind.device.__get__, torch_storages)), set(map(kind.resizable, torch_storages))
        if not (all(facts.addresses) and all(facts.sizes)) or len(devices) > 1 or len(own) > 1:
            return None
        borrowed = own == {False}
        if borrowed and any(map(kind.is_shared, torch_storages)):
            return None
        alike = {shape: tuple(shape) for shape in set(facts.shapes)}
        facts = facts._replace(shapes=list(map(alike.__getitem__, facts.shapes)))
        shown, dtypes, each = list(map(native.nbytes, tensors)), map(name_of, facts.dtypes), itertools.repeat
        what = refs, each(name_of(*devices)), dtypes, facts.shapes, facts.sizes, shown, facts.addresses
        made = map(Storage, *what, column.paths(), each(role), each(borrowed))
        storages = dict(zip(map(id, refs), made, strict=True))
        examples = dict(zip(zip(facts.dtypes, facts.shapes, strict=True), storages.values(), strict=True))
        return Run(facts, storages, sum(facts.sizes), list(examples.values()), shown == facts.sizes)


def run_of(storages: Storages, role: Role) -> Run:
    """For storages that show all of their storages. It matches no column, so no later walk reuses it."""
    examples = {(storage.dtype, storage.shape): storage for storage in storages.values()}
    facts = _Facts(0, role, [], [], [], [], [])
    return Run(facts, storages, total(storages.values()), list(examples.values()), whole=True)


def without(run: Run, taken: Storages) -> Run | None:
    """The part of a run that is not among `taken`."""
    if taken.keys().isdisjoint(run.storages.keys()):
        return run
    storages = {key: storage for key, storage in run.storages.items() if key not in taken}
    return run_of(storages, run.facts.role) if storages else None


def borrowed_storages(memory: Memory, singles: Storages, in_bulk: Storages) -> list[Storage]:
    """Those of the runs. Storages that overlap will be trimmed, so then copies become singles instead."""
    runs = {place: run for place, run in memory.items() if run.examples[0].borrowed}
    storages = list(itertools.chain.from_iterable(run.storages.values() for run in runs.values()))
    if not storages or not overlap(
        [*storages, *(storage for storage in singles.values() if storage.borrowed)]
    ):
        return storages
    for place in runs:
        for key in memory.pop(place).storages:
            singles[key] = dataclasses.replace(in_bulk.pop(key))
    return []

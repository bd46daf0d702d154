"""Reads long lists and dicts of plain tensors in bulk, and reuses the blocks of what has not changed.

Making a block costs several times as much as reading a tensor, and a block that two censuses share
is skipped when they are compared.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from nbmem import paths
from nbmem.tensors.blocks import Block, Blocks, Tally, name_of
from nbmem.tensors.native import Native
from nbmem.tensors.trail import Step, Trail

_CHUNK, _WIDEST = 500, 8
_KEYS = {id(int), id(str)}
_ATOMS = {*_KEYS, id(float), id(bool), id(bytes), id(type(None))}
_ROLE = operator.attrgetter("role")


class _Facts(NamedTuple):
    refs: list[weakref.ref[Any]]  # they compare by identity first, and so does a storage
    addresses: list[int]
    sizes: list[int]
    shapes: list[tuple[int, ...]]
    dtypes: list[object]


class Run(NamedTuple):
    """A chunk's blocks."""

    facts: _Facts
    blocks: Blocks
    bytes: int
    examples: list[Block]  # one of each dtype and shape
    whole: bool  # each tensor shows all of its storage, so no rule asks about them


Memory = dict[Hashable, Run]  # by where in which container they were


class Chunk(NamedTuple):
    """Neighbouring items of a container. The lists are empty if they must be visited one by one."""

    tensors: Sequence[object] = ()
    tuples: Sequence[object] = ()  # that hold them, and nothing else of interest


class Crowds:
    """With the memory of an `earlier` walk, it keeps its runs apart in the tally until `hand_over`."""

    def __init__(self, native: Native, tally: Tally, seen: dict[int, object], earlier: Memory | None) -> None:
        self._native, self._tally, self._seen, self._earlier = native, tally, seen, earlier
        self._memory: Memory = {}

    def hand_over(self) -> Memory:
        memory, self._memory, self._earlier = self._memory, {}, None
        for place, run in list(memory.items()):
            if set(map(_ROLE, run.blocks.values())) != {"other"}:  # from another holder of the same storage
                for key in memory.pop(place).blocks:
                    self._tally.tensors[key] = self._tally.crowded.pop(key)
        return memory

    def take(self, container: Any, trail: Trail) -> Iterator[Chunk]:
        """Add a list's or dict's blocks to the tally, as far as that can be done in bulk."""
        if type(container) is dict:
            copy = container.copy()
            keys, items = list(copy), list(copy.values())
        else:
            keys, items = None, container[:]
        for start in range(0, len(items), _CHUNK):
            part = items[start : start + _CHUNK]
            if keys is None:
                yield self._chunk(part, trail, start, range(start, start + len(part)).__iter__)
            elif _types(names := tuple(keys[start : start + _CHUNK])) <= _KEYS:
                yield self._chunk(part, trail, hash(names), functools.partial(map, paths.key_step, names))
            else:
                yield Chunk()

    def _chunk(self, items: list[Any], trail: Trail, at: int, steps: Callable[[], Iterator[Step]]) -> Chunk:
        columns = _columns(items)
        tensors = list(itertools.chain.from_iterable(columns.values()))
        if not self._native.are_bare(tensors):
            return Chunk()

        def trails(count: int | None = None) -> list[Trail]:
            rows = trail.to_each(itertools.islice(steps(), count))
            return [row if column is None else row.to(column) for column in columns for row in rows]

        try:
            taken = self._add_run(tensors, (trail.steps, trail.pattern, at, *columns), trails)
            taken = taken or self._add_slices(tensors, trails(1)[0])
        except RuntimeError:  # some have no storage or no one shape
            return Chunk()
        return Chunk(tensors, () if None in columns else items) if taken else Chunk()

    def _add_slices(self, tensors: list[Any], first: Trail) -> bool:
        """Equal parts of one storage, as `unbind` and `split` give."""
        native, keys = self._native, set(map(id, tensors))
        storages, shown = list(map(native.storage, tensors)), set(map(native.nbytes, tensors))
        alike = len(shown) == 1 and len(set(map(id, storages))) == 1
        if not alike or len(keys) < len(tensors) or not self._seen.keys().isdisjoint(keys):
            return False
        if block := self._tally.add_tensor(tensors[0], first, "other"):
            block.visible += shown.pop() * (len(tensors) - 1)
        return block is not None

    def _add_run(self, tensors: list[Any], place: Hashable, trails: Callable[[], list[Trail]]) -> bool:
        tally, storage = self._tally, self._native.storage
        if storage(tensors[0]) is storage(tensors[-1]) and len(tensors) > 1:
            return False
        run = self._run(tensors, (self._earlier or {}).get(place), trails)
        if run is None or any(run.blocks.keys() & old.keys() for old in (tally.tensors, tally.crowded)):
            return False
        if self._earlier is not None and run.whole and place not in self._memory:
            self._memory[place] = run
            tally.crowded.update(run.blocks)
        else:
            tally.tensors.update(run.blocks)
        return True

    def _run(self, tensors: list[Any], earlier: Run | None, trails: Callable[[], list[Trail]]) -> Run | None:
        """None unless each has a storage of torch's own to itself, and all are on one device."""
        native, kind = self._native, self._native.torch.UntypedStorage
        storages = list(map(native.storage, tensors))
        refs = list(map(weakref.ref, storages))
        facts = _Facts(
            refs=refs,
            addresses=list(map(kind.data_ptr, storages)),
            sizes=list(map(kind.nbytes, storages)),
            shapes=list(map(native.shape, tensors)),
            dtypes=list(map(native.dtype, tensors)),
        )
        if earlier is not None and earlier.facts == facts:
            return earlier
        devices = set(map(kind.device.__get__, storages))
        own = all(facts.addresses) and all(map(kind.resizable, storages))
        if not own or len(devices) > 1 or len(set(map(id, refs))) < len(refs):
            return None
        alike = {shape: tuple(shape) for shape in set(facts.shapes)}
        facts = facts._replace(shapes=list(map(alike.__getitem__, facts.shapes)))
        shown, device = list(map(native.nbytes, tensors)), itertools.repeat(name_of(*devices))
        dtypes = map(name_of, facts.dtypes)
        made = map(Block, refs, device, dtypes, facts.shapes, facts.sizes, shown, facts.addresses, trails())
        blocks = dict(zip(map(id, refs), made, strict=True))
        examples = dict(zip(zip(facts.dtypes, facts.shapes, strict=True), blocks.values(), strict=True))
        return Run(facts, blocks, sum(facts.sizes), list(examples.values()), shown == facts.sizes)


def _types(values: Sequence[object]) -> set[int]:
    return set(map(id, map(type, values)))


def _columns(items: list[Any]) -> dict[int | None, Sequence[object]]:
    """The items themselves or, of tuples such as `(image, label)`, each field that is no mere number."""
    if type(items[0]) is not tuple or _types(items) != {id(tuple)}:
        return {None: items}
    if len(items[0]) > _WIDEST or len(set(map(len, items))) > 1:
        return {}
    fields = enumerate(zip(*items, strict=True))
    return {index: field for index, field in fields if not _types(field) <= _ATOMS}

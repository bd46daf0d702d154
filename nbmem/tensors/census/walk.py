"""Walks from named roots to the tensors and arrays that they hold."""

from __future__ import annotations

import collections
import gc
import operator
import time
from collections.abc import Container, Iterator
from typing import Any

from nbmem.records.evidence.memory import Origin
from nbmem.tensors.census import arrays, columns
from nbmem.tensors.census.bulk import BulkCounter, Memory
from nbmem.tensors.census.columns import LONG, Column
from nbmem.tensors.census.edges import Opener
from nbmem.tensors.census.graphs import Graphs, GraphShape, Results
from nbmem.tensors.census.holder_path import INDIRECT, HolderPath
from nbmem.tensors.census.kinds import CELLS, Kind, Kinds
from nbmem.tensors.census.storages import SMALL_ARRAY, Role, Storage, StorageTally
from nbmem.torch_private.names import TENSOR_HOOKS
from nbmem.torch_private.tensors import Native, native

# Objects that may be opened under one root before the rest is put off; each tensor found earns more.
_ROOT_OBJECTS, _OBJECTS_EARNED = 300, 30
_HUGE = 1_000_000
# Items, with those of its items, that make a container worth a walk of its own. One with fewer is read
# after every cell, which takes up to a millisecond.
_LARGE = 500
_LEADS = ("tensor", "module", "optimizer")
_LAST = ("node", "storage")  # a tensor names their memory better
_BULK_VIAS = frozenset({"module", "table"})  # rules ask about each tensor that is held in any other way
_BASE, _NBYTES, _HAS_OBJECTS = map(operator.attrgetter, ("base", "nbytes", "dtype.hasobject"))
Entry = tuple[Any, Kind, HolderPath]


class Walk:
    """Breadth first, but models before plain data, and that before hooks, closures and graphs.

    So a parameter is `net.weight`, although an optimizer or a loop variable has a shorter way to
    it. A walk holds the user's objects, and must not outlive the call that made it.
    """

    def __init__(
        self,
        kinds: Kinds | None = None,
        *,
        skip: dict[int, object] | None = None,
        bulk: Memory | None = None,
        large: Container[int] | None = None,
        pooling: bool = False,
    ) -> None:
        """Given the ids of the `large` containers known so far, it sets all such aside for `take_large`.

        With `pooling`, small arrays in long containers are only listed, and get no storages.
        """
        self._known_large, self._pooling = large, pooling
        self._large: list[Entry] = []
        self.native = native()
        self.kinds = kinds or Kinds(self.native)
        self.tally = StorageTally(self.native)
        self.seen: dict[int, object] = skip.copy() if skip else {}
        self.tensors: list[object] = []
        self.bulk_size = 0  # plain tensors that are not in that list
        self.graphs = Graphs(self.native, self) if self.native else None
        self._results: collections.deque[Results] = collections.deque()
        self._bulk = BulkCounter(self.native, self.tally, self._results.append, bulk) if self.native else None
        self._named: dict[int, Storage] = {}
        self.opener = Opener(self.kinds, self._named, self.seen, self.tally.sharers)
        self._queues: tuple[collections.deque[Entry], ...] = tuple(collections.deque() for _ in range(3))
        self._put_off: list[Entry] = []
        self._allowances: dict[object, int] = {}
        self._deadline: float | None = None

    @property
    def complete(self) -> bool:
        return not self._put_off

    @property
    def shapes(self) -> dict[str, GraphShape]:
        return self.graphs.shapes if self.graphs else {}

    @property
    def unopened(self) -> list[int]:
        """The ids of the objects that were put off."""
        return [id(value) for value, _, _ in self._put_off]

    def hand_over_bulk(self) -> Memory:
        """For the next walk from the same roots. What this one finds from here on is not kept apart."""
        return self._bulk.hand_over() if self._bulk else {}

    def add(self, name: str, value: object, origin: Origin = "variable") -> None:
        kind = self.kinds.of(value)
        if kind.form != "skip":
            rank = 2 if kind.form in _LAST else kind.form != "module"
            self._queues[rank].append((value, kind, HolderPath.start(name, origin)))

    def take_large(self) -> list[Entry]:
        large, self._large = self._large, []
        return large

    def open(self, entry: Entry) -> None:
        """Take up a container that this walk or another has set aside."""
        value, kind, path = entry
        self._earn(path, 8 * kind.length(value))  # breadth first, its items come before their tensors
        self.seen[_key(value, kind)] = value
        self._open(*entry)

    def put_off(self, entry: Entry) -> None:
        """Leave a container that was set aside to `finish`."""
        self.seen.pop(_key(*entry[:2]), None)
        self._put_off.append(entry)

    def run(self) -> Walk:
        """Visit what is likely to hold tensors, and put off the rest."""
        models, plain, indirect = self._queues
        while queue := models or plain or indirect or self._results:
            if queue is self._results:
                self._follow(self._results.popleft())
            elif type(queue[0][0]) is Column:
                self._visit_column(*queue.popleft()[:2])
            else:
                self._visit(*queue.popleft())
        return self

    def finish(self, seconds: float) -> Walk:
        """Visit everything, or as much as this much CPU time allows."""
        self._deadline = time.thread_time() + seconds
        waiting, self._put_off = self._put_off, []
        self._queues[1].extend(sorted(waiting, key=lambda entry: entry[1].length(entry[0])))
        return self.run()

    def _follow(self, results: Results) -> None:
        if self.graphs is not None:
            self.graphs.follow(results)

    def _push(self, value: object, path: HolderPath) -> None:
        if id(value) in self.seen:
            self.tally.sharers.add(path.root)
            self._prefer_list(value, path)
            return
        kind = self.kinds.known.get(id(type(value))) or self.kinds.of(value)
        form, via = kind.form, path.via
        if form == "skip":
            return
        if form in _LAST or (
            via and (via & INDIRECT or ("optimizer" in via and form == "tensor" and self._is_leaf(value)))
        ):
            self._queues[2].append((value, kind, path))
        elif form in ("tensor", "array"):
            self._visit(value, kind, path)
        else:
            self._queues[form != "module"].append((value, kind, path))

    def _prefer_list(self, value: object, path: HolderPath) -> None:
        """A loop's variable is also the last item of the list that the loop filled."""
        storage, step = self._named.get(id(value)), path.steps[-1]
        if storage and len(storage.path.steps) == 1 and type(step) is int and step > 3 and not path.via:
            storage.path = path

    def keep(self, value: object, path: HolderPath) -> bool:
        """Take an object from a graph. True if it brought a new storage."""
        before, kind = len(self.tally.tensors), self.kinds.of(value)
        if kind.form == "tensor":
            self._visit(value, kind, path)
        else:
            self._push(value, path)
        return len(self.tally.tensors) > before

    def _visit(self, value: Any, kind: Kind, path: HolderPath) -> None:
        if _key(value, kind) in self.seen:
            self.tally.sharers.add(path.root)
            return
        if kind.form in ("tensor", "array"):
            self.seen[id(value)] = value
            self._earn(path, _OBJECTS_EARNED)
            if kind.form == "tensor":
                try:
                    self._tensor(value, kind, path)
                except RuntimeError as error:
                    # On older torch, another thread's collection can leave a tensor object emptied.
                    if "undefined tensor" not in str(error):
                        raise
            else:
                self._array(value, path)
        elif kind.form == "storage":
            self.seen[id(value)] = value
            self.tally.add_storage(value, path)
        elif kind.form == "node":
            self.seen[id(value)] = value
            if self.graphs is not None:
                self.graphs.follow_node(value, path)
        elif self._is_large(value, kind, path):
            self.seen[_key(value, kind)] = value
            self._large.append((value, kind, path))
        elif self._affordable(value, kind, path):
            self.seen[_key(value, kind)] = value
            self._open(value, kind, path)
        else:
            self._put_off.append((value, kind, path))

    def _open(self, value: Any, kind: Kind, path: HolderPath) -> None:
        if self._take_bulk(value, kind, path):
            return
        for count, (item, step) in enumerate(self.opener.open(value, kind, path), 1):
            self._push(item, step)
            if count % 4096 == 0 and self._late():
                self._put_off.append((value, kind, path))
                return

    def _take_bulk(self, container: Any, kind: Kind, path: HolderPath) -> bool:
        chunks = columns.chunks(container, kind, path) if path.via <= _BULK_VIAS else []
        for chunk in chunks:
            if self._late():
                self._put_off.append((container, kind, path))
                break
            self._push_column(chunk)
        return bool(chunks)

    def _push_column(self, column: Column) -> None:
        """As `_push` for each value."""
        for part in column.by_type():
            kind, ordinary = self.kinds.of(part.values[0]), type(part.values[0])
            if self._bulk and self.native and ordinary is self.native.tensor:
                self._take_tensors(self._bulk, part)
            elif self._pooling and kind.form == "array" and ordinary is arrays.plain():
                self._take_arrays(part)
            elif columns.has_fields(part, kind):
                self._queues[1].append((part, kind, part.source))
            elif kind.form != "skip":
                self._push_each(part)

    def _push_each(self, column: Column) -> None:
        for value, path in column.pairs():
            self._push(value, path)

    def _take_tensors(self, bulk: BulkCounter, column: Column) -> None:
        parts = self._by_seen(column)
        if True in parts and not self._named.keys().isdisjoint(map(id, parts[True].values)):
            self._push_each(parts[True])
        for part, taken in bulk.take(parts[False]) if False in parts else ():
            if taken:
                self._mark_seen(part, _OBJECTS_EARNED * len(part.values))
                self.bulk_size += len(part.values)
            else:
                self._push_each(part)

    def _take_arrays(self, column: Column) -> None:
        """Rows of one array, and small arrays of their own, need no visit each."""
        bases = list(map(id, map(_BASE, column.values)))
        if len(set(bases)) > len(bases) // 2 + 1 or any(map(_HAS_OBJECTS, column.values)):
            self._push_each(column)
            return
        self._earn(column.source, _OBJECTS_EARNED * len(bases))
        for part in column.split(bases).values():
            (path,) = part.paths([0])
            if part.values[0].base is not None:
                if storage := self.tally.add_array(part.values[0], path):
                    storage.visible += sum(map(_NBYTES, part.values[1:]))
            elif max(map(_NBYTES, part.values)) >= SMALL_ARRAY:
                self._push_each(part)
            elif new := self._by_seen(part).get(False):
                new = new.distinct()
                self.tally.small_arrays.append((path, list(map(id, new.values))))
                self._mark_seen(new, 0)

    def _visit_column(self, column: Column, kind: Kind) -> None:
        """As `_visit` for each value."""
        new = self._by_seen(column).get(False)
        if new is None:
            return
        left = self._allowances.get(column.source.steps[0], _ROOT_OBJECTS)
        affordable = left > 0 if self._deadline is None else not self._late()
        for group, parts in columns.fields(new.distinct(), kind) if affordable else [(new, None)]:
            if parts is None:
                for value, path in group.pairs():
                    self._visit(value, kind, path)
            else:
                self._mark_seen(group, -len(group.values) - sum(len(part.values) for part in parts) // 8)
                for part in parts:
                    self._push_column(part)

    def _by_seen(self, column: Column) -> dict[bool, Column]:
        if self.seen.keys().isdisjoint(map(id, column.values)):
            return {False: column}
        return column.split(map(self.seen.__contains__, map(id, column.values)))

    def _mark_seen(self, column: Column, earned: int) -> None:
        self.seen.update(zip(map(id, column.values), column.values, strict=True))
        self._earn(column.source, earned)

    def _earn(self, path: HolderPath, objects: int) -> None:
        root = path.steps[0]
        self._allowances[root] = self._allowances.get(root, _ROOT_OBJECTS) + objects

    def _late(self) -> bool:
        return self._deadline is not None and time.thread_time() > self._deadline

    def _affordable(self, value: Any, kind: Kind, path: HolderPath) -> bool:
        if kind.form == "module":
            return True
        length = kind.length(value)
        if self._deadline is not None:
            return not self._late() and (length < _HUGE or self._promising(value, kind))
        root = path.steps[0]
        left = self._allowances.get(root, _ROOT_OBJECTS)
        if length <= LONG:
            self._allowances[root] = left - 1 - length // 8
            return left > 0
        if not self._promising(value, kind):
            return False
        self._allowances[root] = left + 8 * length  # breadth first, its items come before their tensors
        return True

    def _is_large(self, value: Any, kind: Kind, path: HolderPath) -> bool:
        """Whether to set it aside: it takes long to read, and seems to hold data and no model or graph."""
        if self._known_large is None or self._deadline is not None or kind.base is None or kind.slots:
            return False
        length = kind.length(value)
        if length <= 2 * columns.FEW or not path.via <= _BULK_VIAS:
            return False
        first = next(kind.items(value), None)
        if length * max(1, self.kinds.of(first).length(first)) <= _LARGE:
            return False
        if id(value) in self._known_large:
            return True
        data = [(form, item) for form, item in self._sampled(value, kind) if form in (*_LEADS, "array")]
        return bool(data) and all(
            form == "array" or (form == "tensor" and not self._is_leaf(item)) for form, item in data
        )

    def _promising(self, container: Any, kind: Kind) -> bool:
        """Whether a sample of a long container leads to a tensor or a sizeable array."""
        return any(
            form in _LEADS or (form == "array" and (self._pooling or _is_sizeable(item)))
            for form, item in self._sampled(container, kind)
        )

    def _sampled(self, container: Any, kind: Kind) -> Iterator[tuple[str, object]]:
        """A few of its items, and what they lead to within a few steps, each with its form."""
        level = kind.sample(container)
        for _ in range(4):
            kinds = [(self.kinds.of(item), item) for item in level[:200]]
            yield from ((each.form, item) for each, item in kinds)
            level = []
            for each, item in kinds:
                if each.length(item) > LONG:
                    level += each.sample(item)
                elif each.form not in ("skip", "class", "callable", "tensor"):
                    level += gc.get_referents(item)

    def _array(self, array: Any, path: HolderPath) -> None:
        self.tally.add_array(array, path)
        if arrays.holds_objects(array):  # as a column of a pandas frame may
            owner = arrays.owner_of(array)[0]  # a view keeps all of its items alive
            if owner is not array or arrays.plain().ndim.__get__(array) != 1:
                step = ".flat" if owner is array else ".base.flat"
                path = path.to(step, step)
            if arrays.holds_objects(owner):
                self._queues[1].append((owner, CELLS, path))

    def _is_leaf(self, tensor: object) -> bool:
        return self.native is not None and self.native.requires_grad(tensor)

    def _tensor(self, tensor: Any, kind: Kind, path: HolderPath, role: Role | None = None) -> None:
        reader: Any = self.native
        self.tensors.append(tensor)
        tracked = reader.requires_grad(tensor)
        node = reader.grad_fn(tensor) if tracked else None
        storage = self.tally.add_tensor(tensor, path, role or _role(reader, tensor, path, node))
        if storage is not None:
            self._named[id(tensor)] = storage
        if node is not None:
            size = reader.extent(tensor)[1] if storage else 0
            self._results.append(Results([tensor], [path], storage.device if storage else "cpu", size))
        if node is None or reader.retains_grad(tensor):
            self._gradient(tensor, path)
        if tracked and (hooks := reader.hooks(tensor)):
            self._push(*self.opener.hook_table(hooks, path, TENSOR_HOOKS))
        if reader.attributes(tensor):
            self._open(tensor, kind, path)

    def _gradient(self, tensor: Any, path: HolderPath) -> None:
        reader: Any = self.native
        grad = reader.grad(tensor)
        if grad is not None and id(grad) not in self.seen:
            self.seen[id(grad)] = grad
            self._tensor(grad, self.kinds.of(grad), path.to(".grad", ".grad"), "gradients")


def _key(value: object, kind: Kind) -> int:
    """In `seen`. An array of objects is visited twice: for its memory, and for its items."""
    return -id(value) if kind is CELLS else id(value)


def _role(reader: Native, tensor: Any, path: HolderPath, node: object) -> Role:
    if reader.is_parameter(tensor):
        return "parameters"
    if node is not None or "graph" in path.via:
        return "activations"
    return "optimizer" if "optimizer" in path.via else "other"


def _is_sizeable(array: Any) -> bool:
    return type(array).__name__ == "ndarray" and bool(array.nbytes >= 4096 or array.base is not None)

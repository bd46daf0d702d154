"""Walks from named roots to the tensors and arrays that they hold."""

from __future__ import annotations

import collections
import gc
import itertools
import time
from typing import Any

from nbmem.records.memory import Origin
from nbmem.tensors import columns
from nbmem.tensors.blocks import Block, Role, Tally
from nbmem.tensors.columns import LONG, Column
from nbmem.tensors.crowds import Crowds, Memory
from nbmem.tensors.edges import Opener
from nbmem.tensors.graphs import Graphs, Results
from nbmem.tensors.kinds import Kind, Kinds
from nbmem.tensors.native import native
from nbmem.tensors.trail import Trail

# Objects that may be opened under one root before the rest is put off; each tensor found earns more.
_ROOT_OBJECTS, _OBJECTS_EARNED = 300, 30
_HUGE, _SAMPLE = 1_000_000, 8
_LEADS = ("tensor", "module", "optimizer")
_INDIRECT = frozenset({"hook", "closure", "replay", "graph"})
_CROWD_VIAS = frozenset({"module"})  # rules ask about each tensor that is held in any other way
Entry = tuple[Any, Kind, Trail]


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
        crowds: Memory | None = None,
    ) -> None:
        self.native = native()
        self.kinds = kinds or Kinds(self.native)
        self.tally = Tally(self.native)
        self.seen: dict[int, object] = skip.copy() if skip else {}
        self.tensors: list[object] = []
        self.crowd_size = 0  # plain tensors that are not in that list
        self.graphs = Graphs(self.native, self._keep) if self.native else None
        self._results: collections.deque[Results] = collections.deque()
        self._crowds = Crowds(self.native, self.tally, self._results.append, crowds) if self.native else None
        self._named: dict[int, Block] = {}
        self.opener = Opener(self.kinds, self._named, self.seen)
        self._queues: tuple[collections.deque[Entry], ...] = tuple(collections.deque() for _ in range(3))
        self._put_off: list[Entry] = []
        self._allowances: dict[object, int] = {}
        self._deadline: float | None = None

    @property
    def complete(self) -> bool:
        return not self._put_off

    @property
    def unopened(self) -> list[int]:
        """The ids of the objects that were put off."""
        return [id(value) for value, _, _ in self._put_off]

    def hand_over_crowds(self) -> Memory:
        """For the next walk from the same roots. What this one finds from here on is not kept apart."""
        return self._crowds.hand_over() if self._crowds else {}

    def add(self, name: str, value: object, origin: Origin = "variable") -> None:
        kind = self.kinds.of(value)
        if kind.form != "skip":
            self._queues[kind.form != "module"].append((value, kind, Trail.start(name, origin)))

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

    def _push(self, value: object, trail: Trail) -> None:
        if id(value) in self.seen:
            self._prefer_list(value, trail)
            return
        kind = self.kinds.known.get(id(type(value))) or self.kinds.of(value)
        form, via = kind.form, trail.via
        if form == "skip":
            return
        if via and (via & _INDIRECT or ("optimizer" in via and form == "tensor" and self._is_leaf(value))):
            self._queues[2].append((value, kind, trail))
        elif form in ("tensor", "array"):
            self._visit(value, kind, trail)
        else:
            self._queues[form != "module"].append((value, kind, trail))

    def _prefer_list(self, value: object, trail: Trail) -> None:
        """A loop's variable is also the last item of the list that the loop filled."""
        block, step = self._named.get(id(value)), trail.steps[-1]
        if block and len(block.trail.steps) == 1 and type(step) is int and step > 3 and not trail.via:
            block.trail = trail

    def _keep(self, value: object, trail: Trail) -> bool:
        """Take an object from a graph. True if it brought a new storage."""
        before, kind = len(self.tally.tensors), self.kinds.of(value)
        if kind.form == "tensor":
            self._visit(value, kind, trail)
        else:
            self._push(value, trail)
        return len(self.tally.tensors) > before

    def _visit(self, value: Any, kind: Kind, trail: Trail) -> None:
        if id(value) in self.seen:
            return
        if kind.form in ("tensor", "array"):
            self.seen[id(value)] = value
            root = trail.steps[0]
            self._allowances[root] = self._allowances.get(root, _ROOT_OBJECTS) + _OBJECTS_EARNED
            if kind.form == "tensor":
                try:
                    self._tensor(value, kind, trail)
                except RuntimeError as error:
                    # On older torch, another thread's collection can leave a tensor object emptied.
                    if "undefined tensor" not in str(error):
                        raise
            else:
                self.tally.add_array(value, trail)
        elif self._affordable(value, kind, trail):
            self.seen[id(value)] = value
            self._open(value, kind, trail)
        else:
            self._put_off.append((value, kind, trail))

    def _open(self, value: Any, kind: Kind, trail: Trail) -> None:
        if self._take_crowd(value, kind, trail):
            return
        for count, (item, step) in enumerate(self.opener.open(value, kind, trail), 1):
            self._push(item, step)
            if count % 4096 == 0 and self._late():
                self._put_off.append((value, kind, trail))
                return

    def _take_crowd(self, container: Any, kind: Kind, trail: Trail) -> bool:
        chunks = columns.chunks(container, kind, trail) if trail.via <= _CROWD_VIAS else []
        for chunk in chunks:
            if self._late():
                self._put_off.append((container, kind, trail))
                break
            self._push_column(chunk)
        return bool(chunks)

    def _push_column(self, column: Column) -> None:
        """As `_push` for each value."""
        for part in column.by_type():
            kind, ordinary = self.kinds.of(part.values[0]), type(part.values[0])
            if self._crowds and self.native and ordinary is self.native.tensor:
                self._take_tensors(self._crowds, part)
            elif columns.has_fields(part, kind):
                self._queues[1].append((part, kind, part.source))
            elif kind.form != "skip":
                self._push_each(part)

    def _push_each(self, column: Column) -> None:
        for value, trail in column.pairs():
            self._push(value, trail)

    def _take_tensors(self, crowds: Crowds, column: Column) -> None:
        parts = self._by_seen(column)
        if True in parts and not self._named.keys().isdisjoint(map(id, parts[True].values)):
            self._push_each(parts[True])
        for part, taken in crowds.take(parts[False]) if False in parts else ():
            if taken:
                self._mark_seen(part, _OBJECTS_EARNED * len(part.values))
                self.crowd_size += len(part.values)
            else:
                self._push_each(part)

    def _visit_column(self, column: Column, kind: Kind) -> None:
        """As `_visit` for each value."""
        new = self._by_seen(column).get(False)
        if new is None:
            return
        left = self._allowances.get(column.source.steps[0], _ROOT_OBJECTS)
        affordable = left > 0 if self._deadline is None else not self._late()
        for group, parts in columns.fields(new.distinct(), kind) if affordable else [(new, None)]:
            if parts is None:
                for value, trail in group.pairs():
                    self._visit(value, kind, trail)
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
        root = column.source.steps[0]
        self._allowances[root] = self._allowances.get(root, _ROOT_OBJECTS) + earned

    def _late(self) -> bool:
        return self._deadline is not None and time.thread_time() > self._deadline

    def _affordable(self, value: Any, kind: Kind, trail: Trail) -> bool:
        if kind.form == "module":
            return True
        length = kind.length(value)
        if self._deadline is not None:
            return not self._late() and (length < _HUGE or self._promising(value, length))
        root = trail.steps[0]
        left = self._allowances.get(root, _ROOT_OBJECTS)
        if length <= LONG:
            self._allowances[root] = left - 1 - length // 8
            return left > 0
        if not self._promising(value, length):
            return False
        self._allowances[root] = left + 8 * length  # breadth first, its items come before their tensors
        return True

    def _promising(self, container: Any, length: int) -> bool:
        """Whether a sample of a large container leads to a tensor or a sizeable array within a few steps."""
        if type(container) is list or type(container) is tuple:
            level = [*container[:: length // _SAMPLE], *container[-1:]]
        else:
            level = list(itertools.islice(self.kinds.of(container).items(container), _SAMPLE))
        for _ in range(4):
            forms = [(self.kinds.of(item).form, item) for item in level[:200]]
            if any(form in _LEADS or (form == "array" and _is_sizeable(item)) for form, item in forms):
                return True
            small = [i for form, i in forms if form not in ("skip", "class", "callable")]
            level = gc.get_referents(*(i for i in small if self.kinds.of(i).length(i) < 100_000))
        return False

    def _is_leaf(self, tensor: object) -> bool:
        return self.native is not None and self.native.requires_grad(tensor)

    def _tensor(self, tensor: Any, kind: Kind, trail: Trail, role: Role | None = None) -> None:
        reader: Any = self.native
        self.tensors.append(tensor)
        tracked = reader.requires_grad(tensor)
        node = reader.grad_fn(tensor) if tracked else None
        block = self.tally.add_tensor(tensor, trail, role or _role(tensor, trail, tracked, node))
        if block is not None:
            self._named[id(tensor)] = block
        if node is not None:
            size = reader.extent(tensor)[1] if block else 0
            self._results.append(Results([tensor], [trail], block.device if block else "cpu", size))
        if node is None or reader.retains_grad(tensor):
            self._gradient(tensor, trail)
        if tracked and (hooks := reader.hooks(tensor)):
            self._push(*self.opener.hook_table(hooks, trail, "_backward_hooks"))
        if reader.attributes(tensor):
            self._open(tensor, kind, trail)

    def _gradient(self, tensor: Any, trail: Trail) -> None:
        reader: Any = self.native
        grad = reader.grad(tensor)
        if grad is not None and id(grad) not in self.seen:
            self.seen[id(grad)] = grad
            self._tensor(grad, self.kinds.of(grad), trail.to(".grad", ".grad"), "gradients")


def _role(tensor: Any, trail: Trail, tracked: bool, node: object) -> Role:
    if node is None and (tracked or type(tensor).__name__ == "Parameter"):
        return "parameters"
    if node is not None or "graph" in trail.via:
        return "activations"
    return "optimizer" if "optimizer" in trail.via else "other"


def _is_sizeable(array: Any) -> bool:
    return type(array).__name__ == "ndarray" and bool(array.nbytes >= 4096 or array.base is not None)

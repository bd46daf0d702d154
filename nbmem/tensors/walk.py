"""Walks from named roots to the tensors and arrays that they hold."""

from __future__ import annotations

import collections
import gc
import itertools
import time
from typing import Any

from nbmem.records.memory import Origin
from nbmem.tensors.blocks import Block, Role, Tally
from nbmem.tensors.crowds import Crowds, Memory
from nbmem.tensors.edges import Opener
from nbmem.tensors.graphs import Graphs
from nbmem.tensors.kinds import Kind, Kinds
from nbmem.tensors.native import native
from nbmem.tensors.trail import Trail

# Objects that may be opened under one root before the rest is put off; each tensor found earns more.
_ROOT_OBJECTS, _OBJECTS_EARNED = 300, 30
_LARGE, _HUGE, _SAMPLE = 200, 1_000_000, 8
_LEADS = ("tensor", "module", "optimizer")
_INDIRECT = frozenset({"hook", "closure", "replay", "graph"})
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
        self._crowds = Crowds(self.native, self.tally, self.seen, crowds) if self.native else None
        self._named: dict[int, Block] = {}
        self.opener = Opener(self.kinds, self._named, self.seen)
        self._queues: tuple[collections.deque[Entry], ...] = tuple(collections.deque() for _ in range(3))
        self._results: collections.deque[tuple[Any, Trail, str, int]] = collections.deque()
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
            if queue is not self._results:
                self._visit(*queue.popleft())
            elif self.graphs is not None:
                self.graphs.follow(*self._results.popleft())
        return self

    def finish(self, seconds: float) -> Walk:
        """Visit everything, or as much as this much CPU time allows."""
        self._deadline = time.thread_time() + seconds
        waiting, self._put_off = self._put_off, []
        self._queues[1].extend(sorted(waiting, key=lambda entry: entry[1].length(entry[0])))
        return self.run()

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
        if self._take_crowd(value, trail):
            return
        for count, (item, step) in enumerate(self.opener.open(value, kind, trail), 1):
            self._push(item, step)
            if count % 4096 == 0 and self._late():
                self._put_off.append((value, kind, trail))
                return

    def _take_crowd(self, container: Any, trail: Trail) -> bool:
        """True if it was a long list or dict of plain tensors, and all of them are now counted."""
        common = type(container) is list or type(container) is dict or type(container) is tuple
        if self._crowds is None or not common or len(container) <= _LARGE or trail.via:
            return False
        misses = 0
        for index, (tensors, tuples) in enumerate(self._crowds.take(container, trail)):
            for taken in (tensors, tuples):
                self.seen.update(zip(map(id, taken), taken, strict=True))
            self.crowd_size += len(tensors)
            misses += not tensors
            if misses > 1 + index // 2:
                break
        return not misses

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
        if length <= _LARGE:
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
            self._results.append((node, trail, block.device if block else "cpu", size))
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

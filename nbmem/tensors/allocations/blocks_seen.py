"""Labels the blocks behind the tensors that the tracer comes across: their variable, and what is saved."""

from __future__ import annotations

import dis
import itertools
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from nbmem.faults import tolerate
from nbmem.introspect import objects
from nbmem.introspect.frames import is_function, local_variables
from nbmem.tensors.allocations.kept_search import tensors_kept
from nbmem.tensors.allocations.places import Label
from nbmem.tensors.census.storages import name_of
from nbmem.torch_private.calls import node_number
from nbmem.torch_private.tensors import Native

Target = tuple[str, str | None]  # a variable, and the attribute of it that is set
_MOST_ITEMS = 16  # of a container of results
_MOST_NEW_NODES = 500  # of a loss that no variable had, as in `scaler.scale(loss).backward()`
_CONTAINERS = (list, tuple, dict)


class _Saved(NamedTuple):
    label: Label
    nodes: set[int]  # the numbers of those that saved it


class BlocksSeen:
    """`work` counts the tensors and nodes that it has looked at. Call it under `undisturbed()`."""

    def __init__(self, native: Native) -> None:
        self._native, self.work = native, 0
        self._named: set[weakref.ref[Any]] = set()  # storages
        self._saved: dict[weakref.ref[Any], _Saved] = {}
        self._nodes: set[int] = set()

    def forget_ended(self) -> None:
        self._nodes.clear()
        self._named = {storage for storage in self._named if storage() is not None}
        self._saved = {storage: saved for storage, saved in self._saved.items() if storage() is not None}

    def assigned(self, frame: FrameType, targets: list[Target], *, graphs: bool) -> list[Label]:
        """After the line that set these. A block keeps the first name that it gets."""
        own = local_variables(frame) if is_function(frame) else {}
        labels = []
        for name, attribute in targets:
            value = own[name] if name in own else dict.get(frame.f_globals, name)
            if attribute is not None:
                name, value = f"{name}.{attribute}", objects.attributes(value).get(attribute)
            for holder, tensor in self._tensors(name, value):
                if (label := self._unnamed(tensor)) is not None:
                    labels.append(label._replace(holder=holder))
                if graphs:
                    labels += self._saved_behind(tensor)
        return labels

    def returned(self, result: object) -> list[Label]:
        return [label for _, tensor in self._tensors("", result) for label in self._saved_behind(tensor)]

    def bytes_in(self, values: Iterable[object]) -> int:
        """Of the tensors among them, and in those that are containers."""
        tensors = (tensor for value in values for _, tensor in self._tensors("", value))
        return sum(self._native.extent(tensor)[1] for tensor in tensors)

    def _tensors(self, name: str, value: object) -> Iterator[tuple[str, object]]:
        if objects.is_a(value, self._native.tensor):
            yield name, value
        elif objects.is_a(value, _CONTAINERS):
            for step, item in itertools.islice(objects.children(value, _MOST_ITEMS), _MOST_ITEMS):
                self.work += 1
                if objects.is_a(item, self._native.tensor):
                    yield name + step, item

    def _saved_behind(self, tensor: object) -> list[Label]:
        """In the part of its graph that has not been followed before."""
        native, labels = self._native, []
        pending = [native.grad_fn(tensor)]
        while pending:
            node = pending.pop()
            if node is None or type(node) is native.leaf_node or (number := node_number(node)) in self._nodes:
                continue
            self._nodes.add(number)
            self.work += 1
            saved = [] if native.saves_nothing(node) else native.saved_by(native.wrapped_by(node) or node)
            if saved is None:  # its backward pass is over
                continue
            pending += (source for source, _ in node.next_functions)
            for item in saved:
                if objects.is_a(item, native.tensor) and not native.is_parameter(item):
                    labels += self._saved_in(number, item)
        return labels

    def _saved_in(self, node: int, tensor: object) -> list[Label]:
        if (storage := self._storage(tensor)) is None:
            return []
        if storage in self._saved:
            self._saved[storage].nodes.add(node)
        elif (label := block_of(self._native, tensor)) is not None:
            self._saved[storage] = _Saved(label, {node})
            return [label._replace(role="activations")]
        return []

    def released(self, roots: Iterable[object]) -> list[Label]:
        """After a backward pass from these tensors: the blocks that it let go of, and that live on."""
        native, alive = self._native, {it: saved for it, saved in self._saved.items() if it() is not None}
        wanted = {node for saved in alive.values() for node in saved.nodes}
        pending = [native.grad_fn(root) for root in roots if objects.is_a(root, native.tensor)]
        spent, seen = set(), set[int]()
        while pending and wanted and len(seen) < len(self._nodes) + _MOST_NEW_NODES:
            node = pending.pop()
            if node is None or (number := node_number(node)) in seen:
                continue
            seen.add(number)
            if number in wanted and native.saved_by(native.wrapped_by(node) or node) is None:
                spent.add(number)
            wanted.discard(number)
            pending += (source for source, _ in node.next_functions)
        self.work += len(seen) // 2
        self._saved = {it: saved for it, saved in alive.items() if not saved.nodes <= spent}
        return [saved.label._replace(released=True) for it, saved in alive.items() if it not in self._saved]

    def kept(self, variables: Iterable[tuple[str, object]]) -> list[Label]:
        """Between two steps: the blocks in the containers that these variables are, or have."""
        tensors, looked_at = tensors_kept(self._native, variables)
        self.work += looked_at
        blocks = ((path, block_of(self._native, tensor)) for path, tensor in tensors)
        return [label._replace(holder=path, kept=True) for path, label in blocks if label is not None]

    def _unnamed(self, tensor: object) -> Label | None:
        if (storage := self._storage(tensor)) is None or storage in self._named:
            return None
        self._named.add(storage)
        return block_of(self._native, tensor)

    def _storage(self, tensor: object) -> weakref.ref[Any] | None:
        self.work += 1
        with tolerate(RuntimeError):  # it has no storage of its own
            return weakref.ref(self._native.storage(tensor))
        return None


def block_of(native: Native, tensor: object) -> Label | None:
    """None for a tensor with no memory of its own."""
    with tolerate(RuntimeError):
        storage = native.storage(tensor)
        device = name_of(storage.device)
        if device != "meta" and (size := storage.nbytes()):
            return Label(device, storage.data_ptr(), size, whole=native.nbytes(tensor) >= size)
    return None


def shows_its_locals(code: CodeType) -> bool:
    """Before Python 3.13, reading such a function's variables would update a dict that it may hold."""
    return "locals" in code.co_names or "vars" in code.co_names


def targets_by_line(code: CodeType) -> dict[int, list[Target]]:
    """What each line assigns to: `x = ...` and `self.x = ...`."""
    found: dict[int, list[Target]] = {}
    if shows_its_locals(code):
        return found
    lines = {offset: line for start, stop, line in code.co_lines() for offset in range(start, stop, 2)}
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        target: list[Target] = []
        if step.opname == "STORE_ATTR" and before.opname.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_DEREF")):
            target = [(_names(before)[-1], step.argval)]
        elif step.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")):
            # Python 3.13 joins two instructions into one, such as STORE_FAST_LOAD_FAST.
            target = [(name, None) for name in _names(step)[: step.opname.count("STORE")] if name != "_"]
        if target and (line := lines.get(step.offset)) is not None:
            found.setdefault(line, []).extend(target)
    return found


def _names(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if type(step.argval) is tuple else (step.argval,)

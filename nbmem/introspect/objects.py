"""What one object is and holds, read without running any of the user's code."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from nbmem.faults import tolerate
from nbmem.introspect.paths import attribute_step, key_step, member_step
from nbmem.introspect.signals import from_signal
from nbmem.torch_private.names import MODULE_TABLES, SUBMODULES

ATOMS = (str, bytes, int, float, bool, type(None))
# Nothing that these hold is the user's data.
INERT = (types.ModuleType, types.CodeType, types.GenericAlias, weakref.ref, *ATOMS)
SEQUENCES: tuple[Any, ...] = (list, tuple, collections.deque, set, frozenset)

# Read through `type`'s own descriptors, since a metaclass can override these names.
_ANCESTRY, _MEMBERS, _MODULE = (vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__module__"))
_GLOBALS = vars(types.ModuleType)["__dict__"].__get__  # any other way to them would make a lazy module load


def ancestry(kind: type) -> tuple[type, ...]:
    """Some types written in C are set up only on first use, and until then have none."""
    return _ANCESTRY(kind) or (kind, object)


def own_members(kind: type) -> Mapping[str, Any]:
    """Without those that it inherits. A type that is not set up yet has none."""
    return _MEMBERS(kind) or {}


def is_a(value: object, kind: type | tuple[type, ...]) -> bool:
    """`isinstance` that does not run a `__class__` property."""
    return issubclass(type(value), kind)


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether `value` is a `module.name`. Nothing can be, if that module was never imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def file_of(module: object) -> str | None:
    """A module's `__file__`. None if it has none, or is no module."""
    # On Python 3.10, a module that was never initialised has None for its globals.
    members = _GLOBALS(module) if is_a(module, types.ModuleType) else None
    file = None if members is None else dict.get(members, "__file__")
    return file if type(file) is str else None


def package_of(kind: type) -> str:
    try:
        module = _MODULE(kind)
    except AttributeError as error:
        if from_signal(error):
            raise
        return ""
    return module.partition(".")[0] if type(module) is str else ""


def layout(kind: type) -> list[tuple[str, Any]]:
    """The descriptors behind which instances of `kind` keep data: `__dict__`, and each slot."""
    found: list[tuple[str, Any]] = []
    for base in ancestry(kind):
        members = own_members(base)
        if type(members.get("__dict__")) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            found.append(("__dict__", members["__dict__"]))
        if "__slots__" in members:
            found += [pair for pair in members.items() if type(pair[1]) is types.MemberDescriptorType]
    return found


def attributes(value: object, slots: list[tuple[str, Any]] | None = None) -> dict[str, object]:
    """Instance attributes and slots, read past `__getattr__` and properties. `slots` is its `layout`."""
    found: dict[str, object] = {}
    for name, member in layout(type(value)) if slots is None else slots:
        try:
            held = member.__get__(value)
        except (AttributeError, TypeError) as error:
            if from_signal(error):
                raise
            continue
        if name != "__dict__":
            found[name] = held
        elif is_a(held, dict):
            found.update(dict.items(held))
    if all(map(operator.is_, map(type, found), itertools.repeat(str))):
        return found
    return {name: item for name, item in found.items() if type(name) is str}


def children(value: Any, most: int | None = None) -> Iterator[tuple[str, object]]:
    """(step, child) pairs, with at most `most` items of a container."""
    if is_a(value, (*INERT, type, types.FrameType)):
        return
    if is_a(value, dict):
        yield from ((key_step(k), v) for k, v in list(itertools.islice(dict.items(value), most)))
    for kind in SEQUENCES:
        if is_a(value, kind):
            items = list(itertools.islice(kind.__iter__(value), most))
            yield from ((f"[{index}]", member) for index, member in enumerate(items))
    yield from callable_parts(value)
    yield from attribute_steps(value, attributes(value))


def attribute_steps(owner: object, held: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """(step, child) for each of `held`, taken as the attributes of `owner`."""
    for name, item in held.items():
        if name in MODULE_TABLES and is_a(item, dict):
            yield from _members(owner, name, item)
        else:
            yield attribute_step(name), item


def submodules(module: object) -> Iterator[tuple[str, object]]:
    """(step, child) for each of a torch module's own children."""
    table = attributes(module).get(SUBMODULES)
    return _members(module, SUBMODULES, table if is_a(table, dict) else {})


def _members(module: object, name: str, table: Any) -> Iterator[tuple[str, object]]:
    for position, (key, member) in enumerate(list(dict.items(table))):
        step = member_step(module, name, key, position)
        yield (f"[{step}]" if type(step) is int else str(step)), member


def callable_parts(value: Any) -> Iterator[tuple[str, object]]:
    if is_a(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif type(value) is types.MethodType:
        yield from ((".__self__", value.__self__), (".__func__", value.__func__))
    elif type(value) is types.FunctionType:
        for index, cell in enumerate(value.__closure__ or ()):
            with tolerate(ValueError):  # a cell that is not yet filled
                yield f".__closure__[{index}].cell_contents", cell.cell_contents

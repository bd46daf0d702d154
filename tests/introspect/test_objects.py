"""Naming the steps from an object to what it holds."""

import collections
import functools
import types

import pytest
import torch

from nbmem.introspect import objects
from nbmem.introspect.paths import key_step
from nbmem.introspect.walker import walk


@pytest.mark.parametrize(
    ("key", "step"),
    [
        ("val", "['val']"),
        (3, "[3]"),
        (("a", 1), "[('a', 1)]"),
        (10**5000, "[<int>]"),
        (object(), "[<object>]"),
    ],
    ids=["text", "number", "tuple", "huge number", "object"],
)
def test_keys_read_as_python_unless_that_would_run_code(key, step):
    assert key_step(key) == step


def test_attributes_come_from_slots_and_the_dict_but_not_from_properties():
    class Base:
        __slots__ = ("filled", "unset")

    class Child(Base):
        computed = property(lambda self: 1 / 0)

    child = Child()
    child.filled, child.plain = 1, 2

    assert objects.attributes(child) == {"filled": 1, "plain": 2}


def test_each_path_of_a_walk_evaluates_to_its_object():
    target = object()
    root = types.SimpleNamespace(steps=[{"f": functools.partial(print, lambda: target)}])
    root.again = root

    found = dict(walk([("root", root)]))

    assert target in found.values()
    assert all(eval(path, {"root": root}) is value for path, value in found.items())


def test_paths_through_modules_with_odd_member_names_evaluate():
    model = torch.nn.Module()
    model.add_module("my-head", torch.nn.Linear(1, 1))
    model.add_module("class", torch.nn.Sequential(collections.OrderedDict({"7": torch.nn.Linear(1, 1)})))
    model.add_module("0", torch.nn.ModuleDict({"a b": torch.nn.Linear(1, 1)}))
    model.register_buffer("1st", torch.ones(1))
    model.scales = torch.nn.ParameterList([torch.ones(1)])
    model.named = torch.nn.ParameterDict({"x y": torch.ones(1)})

    found = dict(walk([("model", model)]))

    assert {id(tensor) for tensor in [*model.parameters(), *model.buffers()]} <= set(map(id, found.values()))
    assert all(eval(path, {"model": model}) is value for path, value in found.items())


def test_a_modules_file_is_read_without_running_its_code():
    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            raise AssertionError(name)

    lazy = Lazy("lazy")
    lazy.__file__ = "lazy.py"
    without = [types.ModuleType("empty"), types.ModuleType.__new__(types.ModuleType), None]

    assert objects.file_of(lazy) == "lazy.py"
    assert list(map(objects.file_of, without)) == [None] * 3

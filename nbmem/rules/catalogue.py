"""Every rule, found by scanning the family packages."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import NamedTuple

from nbmem.rules.rule import Rule

FAMILIES = ("memory", "launch", "workers", "data", "model")


class Entry(NamedTuple):
    rule: Rule
    family: str
    doc: str


@functools.cache
def catalogue() -> dict[str, Entry]:
    """Rules by name. Modules that start with `_` hold what a family's rules share."""
    entries = {}
    for family in FAMILIES:
        package = importlib.import_module(f"nbmem.rules.{family}")
        for found in pkgutil.iter_modules(package.__path__):
            if not found.name.startswith("_"):
                module = importlib.import_module(f"{package.__name__}.{found.name}")
                entries[module.RULE.name] = Entry(module.RULE, family, module.__doc__ or "")
    return entries

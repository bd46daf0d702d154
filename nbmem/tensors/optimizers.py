"""Learns which blocks are parameters and optimizer state, even if they are gone when the cell ends."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from nbmem import paths
from nbmem.tensors.blocks import Role
from nbmem.tensors.ledger import Ledger
from nbmem.tensors.native import Native, native

_MOST_TAGGED = 1_000


class Optimizers:
    """Calls `stepped(optimizer, first)` after each step of any optimizer."""

    def __init__(self, torch: Any, stepped: Callable[[Any, bool], None]) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._seen: set[tuple[int, int]] = set()
        seen, is_compiling = self._seen, torch.compiler.is_compiling

        def hook(optimizer: Any, arguments: object, options: object) -> None:
            __tracebackhide__ = True
            if not is_compiling():
                # A later optimizer can reuse an earlier one's id, but hardly its state's too.
                key = id(optimizer), id(vars(optimizer).get("state"))
                first = key not in seen and len(seen) < _MOST_TAGGED
                if first:
                    seen.add(key)
                stepped(optimizer, first)

        self._handle = register_optimizer_step_post_hook(hook)

    def remove(self) -> None:
        self._handle.remove()

    def forget(self) -> None:
        self._seen.clear()


def tag_state(optimizer: Any, ledgers: Mapping[str, Ledger]) -> None:
    reader, facts = native(), paths.attributes(optimizer)
    roles: dict[str, Role] = {"param_groups": "parameters", "state": "optimizer"}
    for name, role in roles.items():
        for _, value in paths.walk([("", facts.get(name))], items=5_000):
            if reader is not None and paths.is_a(value, reader.tensor):
                _tag(reader, value, role, ledgers)


def _tag(reader: Native, tensor: Any, role: Role, ledgers: Mapping[str, Ledger]) -> None:
    with contextlib.suppress(RuntimeError):  # it has no storage of its own
        storage = reader.storage(tensor)
        if ledger := ledgers.get(str(storage.device)):
            ledger.tag(storage.data_ptr(), role)

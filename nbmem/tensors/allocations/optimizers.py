"""Learns which blocks are parameters and optimizer state, even if they are gone when the cell ends."""

from __future__ import annotations

import collections
import gc
from collections.abc import Iterable, Mapping
from typing import Any

from nbmem.faults import tolerate
from nbmem.introspect import objects
from nbmem.introspect.walker import walk
from nbmem.tensors.allocations.ledger import Ledger
from nbmem.torch_private.tensors import native
from nbmem.units import MIB

# Frozen parameters are in no optimizer. They are found by a search of the heap, which is slow.
_MOST_SEARCHES, _WORTH_A_SEARCH = 3, 64 * MIB
Places = dict[str, list[tuple[int, int]]]  # by device: address, size


class Optimizers:
    def __init__(self, torch: Any) -> None:
        self._torch, self._searches = torch, _MOST_SEARCHES

    def tag(self, optimizer: Any, ledgers: Mapping[str, Ledger]) -> None:
        facts = objects.attributes(optimizer)
        parameters, state = (_places(_inside(facts.get(name))) for name in ("param_groups", "state"))
        if self._searches and any(_is_new_model(ledgers.get(d), found) for d, found in parameters.items()):
            self._searches -= 1
            kinds = (self._torch.nn.Parameter, *self._torch.nn.Parameter.__subclasses__())
            for device, found in _places(gc.get_referrers(*kinds)).items():
                parameters[device] += found
        for device, ledger in ledgers.items():
            ledger.tag(parameters[device], "parameters")
            ledger.tag(state[device], "optimizer")


def _is_new_model(ledger: Ledger | None, parameters: list[tuple[int, int]]) -> bool:
    return ledger is not None and ledger.level >= _WORTH_A_SEARCH and ledger.is_new(parameters[0][0])


def _inside(container: object) -> Iterable[object]:
    return (value for _, value in walk([("", container)], items=5_000))


def _places(values: Iterable[object]) -> Places:
    reader, found = native(), collections.defaultdict(list)
    for value in values:
        if reader is not None and objects.is_a(value, reader.tensor):
            with tolerate(RuntimeError):  # it has no storage of its own
                storage = reader.storage(value)
                place = storage.data_ptr(), storage.nbytes()
                found[str(storage.device)].append(place)
    return found

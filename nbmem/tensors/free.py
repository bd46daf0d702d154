"""`%memfree`: releases what no variable holds."""

from __future__ import annotations

import collections
import gc
from collections.abc import Callable

from nbmem.devices import registry
from nbmem.host import heap
from nbmem.records.sheet import Row, Sheet, Table
from nbmem.scope import Scope
from nbmem.tensors import census
from nbmem.tensors.blocks import Block, total
from nbmem.tensors.growth import Gauges, cached, read_gauges
from nbmem.tensors.rows import by_root
from nbmem.tensors.who import ORIGINS
from nbmem.units import MIB, size

_LOOSE = ("output", "traceback", "cycle")
_MOST_ROWS, _MOST_HOLDERS = 20, 5


def reclaimable(scope: Scope) -> dict[str, int]:
    """By device, the tensors and arrays that `free` would release."""
    sums: collections.Counter[str] = collections.Counter()
    for block in _loose(census.take(scope)):
        sums[block.device] += block.bytes
    return dict(sums)


def free(scope: Scope, release: Callable[[], None], *, dry_run: bool) -> Sheet:
    """`release` drops the notebook's own references."""
    before, start = census.take(scope, census.THOROUGH), read_gauges()
    debuggable = any(held.kind == "traceback" for held in scope.hidden())
    if dry_run:
        return _preview(before, start, debuggable)
    release()
    gc.collect()
    after = census.take(scope, census.THOROUGH)
    registry.empty_caches()
    heap.trim()
    end, alive = read_gauges(), after.blocks()
    freed = [block for key, block in before.blocks().items() if key not in alive]
    returned = {"The process": start.resident - end.resident} | {
        f"The reserve on {device}": (use.reserved or 0) - (end.accelerators.get(device, use).reserved or 0)
        for device, use in start.accelerators.items()
    }
    notes = [f"{what} shrank by {size(amount)}." for what, amount in returned.items() if amount >= MIB]
    if debuggable:
        notes.append("The last traceback is gone, and with it `%debug` for that error.")
    headline = f"Freed {size(total(freed))} of tensors and arrays" if freed else "No tensors needed freeing"
    return Sheet(headline, (*_table(freed, "was held by"), *_paragraph(notes), *_remainder(after)))


def _preview(now: census.Census, gauges: Gauges, debuggable: bool) -> Sheet:
    loose = _loose(now)
    caches = {"the heap": gauges.free_heap or 0}
    caches |= {f"the cache on {device}": cached(use) for device, use in gauges.accelerators.items()}
    notes = [
        f"It would return {size(amount)} from {what}." for what, amount in caches.items() if amount >= MIB
    ]
    if debuggable:
        notes.append("It would drop the last traceback, and with it `%debug` for that error.")
    notes.append("Nothing was changed.")
    what = f"{size(total(loose))} of tensors and arrays" if loose else "no tensors"
    return Sheet(f"%memfree would free {what}", (*_table(loose, "held by"), *_paragraph(notes)))


def _loose(now: census.Census) -> list[Block]:
    return [block for block in now.blocks().values() if block.trail.origin in _LOOSE]


def _table(blocks: list[Block], column: str) -> list[Table]:
    rows = []
    for group in by_root(blocks)[:_MOST_ROWS]:
        trail = group[0].trail
        origin = ORIGINS.get(trail.origin if trail.origin in _LOOSE else "cycle", "")
        rows.append(Row((trail.root, origin, group[0].device, size(total(group)))))
    columns = ("holder", column, "device", "size")
    return [Table(columns, tuple(rows), numeric=("size",), code=("holder",))] if rows else []


def _paragraph(sentences: list[str]) -> list[str]:
    return [" ".join(sentences)] if sentences else []


def _remainder(now: census.Census) -> list[str]:
    groups = by_root(now.blocks().values())
    if not groups:
        return []
    named = ", ".join(f"`{group[0].trail.root}` {size(total(group))}" for group in groups[:_MOST_HOLDERS])
    more = " and others" if len(groups) > _MOST_HOLDERS else ""
    return [f"{size(sum(map(total, groups)))} is still held: {named}{more}. `%memwho NAME` shows by what."]

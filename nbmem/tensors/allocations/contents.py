"""What a ledger's kept steps were made of, as a report gives it."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nbmem.records.public.tensors import PARTS, PHASES, DeviceUse, ModuleUse, PeakTensor, Phase, StepCurve
from nbmem.records.public.thinning import thin
from nbmem.tensors.allocations.alive import Allocation
from nbmem.tensors.allocations.layers import Layers
from nbmem.tensors.allocations.ledger import Ledger
from nbmem.tensors.allocations.places import Layer, Line, UsersCode
from nbmem.tensors.allocations.step import Step
from nbmem.tensors.allocations.steps import OVERALL, High
from nbmem.tensors.census.storages import Storage
from nbmem.units import MIB

_MOST_TENSORS = 20
_POINTS = 160
_INDEX = re.compile(r"(?<=\[)\d+(?=\])")
_BYTES = operator.attrgetter("bytes")


class _Tensor(NamedTuple):
    role: str
    line: Line | None
    layer: Layer | None
    holder: str | None


def with_contents(use: DeviceUse, ledger: Ledger, code: UsersCode, unseen_parameters: int) -> DeviceUse:
    highs = ledger.steps.highs
    top = highs[OVERALL]
    maker = top.step.subjects[top.events - 1] if top.events else None
    phases = {name: _phase(use, ledger, highs[name], unseen_parameters) for name in PHASES if name in highs}
    return dataclasses.replace(
        use,
        peak_source=code.text(maker.place.line) if maker and maker.place else None,
        peak_tensors=_largest(ledger, top, code),
        phases=phases,
        step=_curve(ledger, unseen_parameters) if phases else None,
    )


def _phase(use: DeviceUse, ledger: Ledger, high: High, unseen_parameters: int) -> Phase:
    peak = high.level + unseen_parameters
    if high.level == ledger.known_peak or peak >= use.peak:
        return Phase(use.peak, use.peak_parts)
    known = ledger.parts(high)
    known["parameters"] += unseen_parameters
    parts = {str(part): size for part, size in known.items()}
    return Phase(known.total(), {part: parts.get(part, 0) for part in PARTS})


def _largest(ledger: Ledger, high: High, code: UsersCode) -> tuple[PeakTensor, ...]:
    """There may be very many tensors, so only the sizes that can reach the list are looked at."""
    blocks: dict[int, list[Allocation | Storage]] = collections.defaultdict(list)
    for block in ledger.alive_after(high.step, high.events):
        blocks[block.asked].append(block)
    for storage in ledger.alive.untouched():
        blocks[storage.bytes].append(storage)
    rows: list[PeakTensor] = []
    for size in sorted(blocks, key=lambda size: -size * len(blocks[size])):
        if len(rows) == _MOST_TENSORS and size * len(blocks[size]) <= rows[-1].bytes:
            break
        rows += _rows(size, blocks[size], high, code)
        rows = sorted(rows, key=_BYTES, reverse=True)[:_MOST_TENSORS]
    return tuple(rows)


def _rows(
    size: int, blocks: Sequence[Allocation | Storage], high: High, code: UsersCode
) -> Iterator[PeakTensor]:
    groups: dict[object, list[Allocation | Storage]] = collections.defaultdict(list)
    for block in blocks:
        if isinstance(block, Storage):
            groups[block.role, block.path.pattern].append(block)
        else:
            role, line, layer, holder = _described(block, high)
            kind = layer and (_INDEX.sub("", layer.name), layer.kind)
            groups[role, line, kind, holder and _INDEX.sub("", holder)].append(block)
    for members in groups.values():
        some = members if len(members) <= 1_000 else [*members[:500], *members[-500:]]
        tensors = [_described(block, high) for block in some]
        if (first := tensors[0]).role != "workspace":
            yield PeakTensor(
                holder=_common_name(tensor.holder for tensor in tensors),
                module=_common_name(tensor.layer.name for tensor in tensors if tensor.layer),
                source=code.text(first.line),
                role=first.role,
                count=len(members),
                bytes=size * len(members),
            )


def _described(block: Allocation | Storage, high: High) -> _Tensor:
    if isinstance(block, Storage):
        return _Tensor(block.role, None, None, _holder(block))
    role, line, layer = high.step.part_of(block, high.events), *(block.place or (None, None))[:2]
    named = block.holder if block.owner else None
    holder = named or _holder(block.survivor) or _holder(block.older) or block.holder
    if (piece := block.survivor) and 2 * piece.bytes < block.asked and _holder(piece):
        holder = piece.path.root  # a mapped checkpoint is one block, with all the weights inside it
    return _Tensor(role, line, block.owner or layer, holder)


def _holder(storage: Storage | None) -> str | None:
    """Not a graph, an error's traceback or the like, which is only what happens to hold it in the end."""
    if storage is None or storage.saved or storage.path.origin not in ("variable", "output", "library"):
        return None
    return str(storage.path)


def _common_name(names: Iterable[str | None]) -> str | None:
    """For names that differ only in their indices: `[*]` stands for those that do."""
    known = [name for name in dict.fromkeys(names) if name]
    if not known:
        return None
    columns = zip(*map(_INDEX.findall, known), strict=False)
    indices = iter([column[0] if len(set(column)) == 1 else "*" for column in columns])
    return _INDEX.sub(lambda _: next(indices, "*"), known[0])


def _curve(ledger: Ledger, unseen_parameters: int) -> StepCurve | None:
    """Of the step that has the highest phase, from where its first phase begins to where its last ends."""
    highs = ledger.steps.highs
    high = max((highs[name] for name in PHASES if name in highs), key=lambda high: high.level)
    step = high.step
    stretches = ledger.steps.stretches_around(high)
    if not stretches or (start := stretches[0].start) + 1 >= (stop := stretches[-1].stop):
        return None
    borders = {edge for stretch in stretches for edge in (stretch.start, stretch.stop)}
    outline, _ = thin(range(start, stop + 1), step.levels[start : stop + 1], _POINTS)
    points = sorted({*map(int, outline), *borders})
    # Some blocks change their part where backward ends, so the sums are taken afresh there.
    backward = step.stretch("backward")
    turn = bisect.bisect_left(points, backward.stop) if backward else 0
    columns = [
        column
        for these in (points[:turn], points[turn:])
        if these
        for column in _replayed(ledger, step, these, unseen_parameters)
    ]
    parts = {part: tuple(column[part] for column in columns) for part in PARTS}
    return StepCurve(
        events=tuple(point - start for point in points),
        parts={part: values for part, values in parts.items() if any(values)},
        phases=tuple((str(it.phase), it.start - start, it.stop - start) for it in stretches),
    )


def _replayed(
    ledger: Ledger, step: Step, points: list[int], unseen_parameters: int
) -> Iterator[Mapping[str, int]]:
    done = points[0]
    sums = collections.Counter({str(part): n for part, n in ledger.parts(High(0, step, done)).items()})
    sums["parameters"] += unseen_parameters
    for point in points:
        for size, block in zip(step.sizes[done:point], step.subjects[done:point], strict=True):
            if block is not None:
                sign = 1 if size > 0 else -1
                sums[step.part_of(block, points[0])] += sign * block.asked
                sums["workspace"] += sign * (block.size - block.asked)
        done = point
        yield sums.copy()


def module_uses(layers: Layers, ledgers: Mapping[str, Ledger]) -> tuple[ModuleUse, ...]:
    """Those that have any memory. Of models that had one name in turn, only the largest."""
    trees: dict[str, list[ModuleUse]] = {}
    for members, own in layers.models():
        sums: dict[str, dict[Layer, collections.Counter[str]]] = collections.defaultdict(
            lambda: collections.defaultdict(collections.Counter)
        )
        inside = set(members)
        saved = [
            ((layer, device, "activations"), size)
            for device, ledger in ledgers.items()
            for layer, size in ledger.steps.saved.items()
            if layer is not None and layer in inside
        ]
        for (layer, device, role), size in [*own.items(), *saved]:
            for each in layer.and_above():
                sums[device][each][role] += size
        rows = [
            ModuleUse(layer.name, device, **sums[device][layer])
            for device in sorted(sums, key=lambda device: (device == "cpu", device))
            # Adam counts its steps on the CPU, which does not put the model there.
            if sums[device][members[0]]["parameters"]
            or sums[device][members[0]].total() >= MIB
            or len(sums) == 1
            for layer in members
            if layer in sums[device]
        ]
        name = members[0].name
        trees[name] = max(rows, trees.get(name, []), key=_weight)
    return tuple(row for rows in sorted(trees.values(), key=_weight, reverse=True) for row in rows)


def _weight(tree: list[ModuleUse]) -> int:
    return max((row.parameters + row.gradients + row.optimizer + row.activations for row in tree), default=0)

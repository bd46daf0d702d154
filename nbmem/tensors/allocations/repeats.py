"""Labels a step that ran without the tracer from one that ran with it.

A model makes and frees its tensors in the same order in every step, whatever their sizes. So where the
order is the same, each allocation has the same line, module and variable. A GPU's kernels may take scratch
memory for some sizes only. Then the tensors that are saved for backward are still the same ones.
"""

from __future__ import annotations

import collections
import itertools
import operator
from typing import NamedTuple

from nbmem.tensors.allocations.alive import Allocation
from nbmem.tensors.allocations.places import Layer, Line
from nbmem.tensors.allocations.step import Step, Stretch

_MOST_MODELS, _MOST_EVENTS = 10, 60_000  # of the traced steps that are kept
_TELLING = 32  # events; a shorter order could be anything's, unless a backward pass or the sizes confirm it
_TELLING_SAVED = 4  # blocks


class _Model(NamedTuple):
    """A traced step."""

    step: Step
    order: bytes
    forward: Stretch
    sizes: frozenset[int]
    first_layer: Layer | None

    @property
    def forward_order(self) -> bytes:
        return self.order[self.forward.start : self.forward.stop]


class _Match(NamedTuple):
    """The model's events from `start` up to `stop` are the other step's, `shift` later."""

    model: _Model
    shift: int
    start: int
    stop: int


class Repeats:
    def __init__(self) -> None:
        # By the forward pass's order and first layer, and the line of `backward()`. The latest comes last.
        self._models: dict[tuple[bytes, Layer | None, Line | None], _Model] = {}

    def learn(self, step: Step) -> None:
        forward = step.stretch("forward")
        if forward is None or not step.is_labelled(forward):
            return
        layers = (block.place and block.place.layer for _, block in step.made(forward.start, forward.stop))
        model = _Model(step, _order(step), forward, frozenset(step.sizes), next(filter(None, layers), None))
        key, models = (model.forward_order, model.first_layer, step.backward_line), self._models
        earlier = models.pop(key, None)
        models[key] = earlier if earlier and _is_better(earlier.step, step) else model
        while len(models) > 1 and (
            len(models) > _MOST_MODELS or sum(len(model.order) for model in models.values()) > _MOST_EVENTS
        ):
            del models[next(iter(models))]

    def _likeliest_first(self, step: Step) -> list[_Model]:
        """Networks that are built alike have one order, but their lines or sizes tell them apart."""
        sizes = set(step.sizes)

        def likeness(model: _Model) -> tuple[bool, float]:
            shared = len(model.sizes & sizes) / len(model.sizes)
            return model.step.backward_line == step.backward_line, shared

        return sorted(self._models.values(), key=likeness)[::-1]  # of equals, the latest

    def _is_ambiguous(self, model: _Model, step: Step) -> bool:
        """Whether nothing in the step tells that network from another, as in an ensemble."""
        sizes = set(step.sizes)

        def features(one: _Model) -> tuple[object, ...]:
            return one.forward_order, one.step.backward_line, one.sizes & sizes

        own = features(model)
        alike = (one for one in self._models.values() if features(one) == own)
        return len({one.first_layer.name for one in alike if one.first_layer}) > 1

    def covers(self, step: Step, events: int) -> bool:
        """Whether that moment of the step is in a repeat of a traced forward pass."""
        match = self._around(step, _order(step), events)
        return match is not None and events - match.shift <= match.model.forward.stop

    def forward_around(self, step: Step, events: int) -> Stretch | None:
        """The forward pass that this moment of the step is in, or follows from."""
        order = _order(step)
        if (match := self._around(step, order, events) or self._before_backward(step, order)) is None:
            return None
        _, start, stop = match.model.forward
        return (
            Stretch("forward", start + match.shift, stop + match.shift)
            if start + match.shift <= events
            else None
        )

    def saved_by_layer(self, step: Step) -> collections.Counter[Layer | None]:
        forward = step.stretch("forward")
        if forward is not None and step.is_labelled(forward):
            return step.saved_by_layer(step.sizes)
        if (match := self._before_backward(step, _order(step))) is None:
            self._copy_to_saved(step)
        elif self._is_ambiguous(match.model, step):
            return collections.Counter()
        return (match.model.step.saved_by_layer(step.sizes, match.shift) if match else None) or (
            step.saved_by_layer(step.sizes)
        )

    def copy_labels(self, step: Step, events: int) -> None:
        """To the blocks that were alive at that moment of the step."""
        order = _order(step)
        match = self._around(step, order, events) or self._before_backward(step, order)
        if match is None:
            self._copy_to_saved(step)
        if match is None or match.model.step is step or self._is_ambiguous(match.model, step):
            return
        model, shift = match.model.step, match.shift
        if step.guessed and not model.guessed:
            _match_frees(step, match)
            for at, original in model.made(match.start, match.stop):
                if (twin := step.subjects[at + shift]) is not None:
                    twin.place = None  # even if it was traced, its labels were guesses too
                    _copy(original, twin)
            return
        stop = max(match.start, min(match.stop, events - shift))
        # Paired by size and not by event: without addresses, a free may have been matched with a twin.
        originals = collections.defaultdict(list)
        for at, block in model.made(match.start, stop):
            if block.last >= model.first + stop:
                originals[step.sizes[at + shift]].append(block)
        for _, block in reversed(list(step.made(match.start + shift, stop + shift))):
            if block.last >= step.first + stop + shift and originals[block.size]:
                _copy(originals[block.size].pop(), block)

    def _copy_to_saved(self, step: Step) -> None:
        if len(blocks := step.released_by_backward()) < _TELLING_SAVED:
            return
        for model in self._likeliest_first(step):
            if len(originals := model.step.released_by_backward()) == len(blocks):
                if not self._is_ambiguous(model, step):
                    for original, block in zip(originals, blocks, strict=True):
                        _copy(original, block)
                return

    def _before_backward(self, step: Step, order: bytes) -> _Match | None:
        backward = step.stretch("backward")
        for model in self._likeliest_first(step) if backward else ():
            key = model.forward_order
            if backward and model.step.stretch("backward") and order.endswith(key, 0, backward.start):
                start, shift = model.forward.start, backward.start - model.forward.stop
                # A longer forward pass may end as the model's does, but it has saved more before that.
                if model.step.guessed or _saved_before(step, start + shift) <= _saved_before(
                    model.step, start
                ):
                    return _widened(model, order, shift)
        return None

    def _around(self, step: Step, order: bytes, events: int) -> _Match | None:
        anchored = self._before_backward(step, order)
        if anchored and anchored.model.forward.start < events - anchored.shift <= anchored.stop:
            return anchored
        for model in sorted(self._likeliest_first(step), key=lambda model: -len(model.forward_order)):
            key = model.forward_order
            forward, at = model.forward, max(0, events - len(key)) - 1
            while (at := order.find(key, at + 1, events - 1 + len(key))) >= 0:
                sizes = step.sizes[at : at + len(key)]
                if len(key) >= _TELLING or sizes == model.step.sizes[forward.start : forward.stop]:
                    return _Match(model, at - forward.start, forward.start, forward.stop)
        return None


def _saved_before(step: Step, events: int) -> int:
    return sum(bool(block.ended_in_backward) for _, block in step.made(0, events))


def _is_better(earlier: Step, step: Step) -> bool:
    """As a model. The tracer may have stopped in the middle of the later one."""
    if not step.is_labelled():
        return True
    return step.guessed and not earlier.guessed and _layers(step) <= _layers(earlier)


def _layers(step: Step) -> set[Layer | None]:
    return {block.place.layer for _, block in step.made(0, len(step)) if block.place}


def _match_frees(step: Step, match: _Match) -> None:
    """Have each free of a step without addresses end the block that the model's free ended."""
    model, shift = match.model.step, match.shift
    for at in range(match.start, match.stop):
        original, ended = model.subjects[at], step.subjects[at + shift]
        if model.sizes[at] > 0 or original is None or ended is None or ended.first < step.first:
            continue
        if (made := original.first - model.first) >= match.start:
            meant = step.subjects[made + shift]
            if meant is not None and meant.size == ended.size and meant.last > ended.last:
                step.swap_makings(meant, ended)


def _order(step: Step) -> bytes:
    """1 for an allocation and 0 for a free."""
    return bytes(map(operator.gt, step.sizes, itertools.repeat(0)))


def _widened(model: _Model, order: bytes, shift: int) -> _Match:
    """From the forward pass, as far as the two orders agree on either side."""
    _, start, stop = model.forward
    agreeing = itertools.takewhile(bool, map(operator.eq, model.order[stop:], order[stop + shift :]))
    # Unless the two agree all the way back to the step before, anything may have run before it.
    whole = not shift and model.order[:start] == order[:start]
    return _Match(model, shift, 0 if whole else start, stop + sum(agreeing))


def _copy(original: Allocation, block: Allocation) -> None:
    if not (block.place and block.place.traced) and original.backward == block.backward:
        block.place = original.place or block.place
        block.holder, block.owner = original.holder, original.owner
        block.copy_saving(original)

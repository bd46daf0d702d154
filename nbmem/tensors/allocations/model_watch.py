"""What the tracer and torch's hooks learn of the model: its phases, its layers and its tensors' roles."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from types import FrameType

from nbmem.faults import shield
from nbmem.introspect import objects
from nbmem.introspect.frames import is_function, local_variables, stack
from nbmem.introspect.walker import walk
from nbmem.tensors.allocations.blocks_seen import BlocksSeen, Target, shows_its_locals
from nbmem.tensors.allocations.layers import Layers
from nbmem.tensors.allocations.moments import Moments
from nbmem.tensors.allocations.places import Label, Layer, UsersCode
from nbmem.torch_private.calls import module_inputs
from nbmem.torch_private.tensors import Native, undisturbed

_MOST_SEARCHES = 30  # for a module's name
_PASSES = 3  # to measure a model's gradients after; two models may take turns


class ModelWatch:
    """Only the cell's thread calls it."""

    def __init__(self, native: Native, code: UsersCode, moments: Moments) -> None:
        self._native, self._code, self._moments = native, code, moments
        self.layers, self._blocks = Layers(native), BlocksSeen(native)
        self._searches = _MOST_SEARCHES
        self._without_grad: set[Layer] = set()  # outermost layers that this step has called so
        self._step = 0
        self.keeps = False  # whether the tensors in some function's containers have been seen to change
        self._found: dict[tuple[int, ...], frozenset[Label]] = {}  # at first, by the user's functions
        self.gradients_wanted = 0  # the backward passes still to measure after

    @property
    def work(self) -> int:
        """The objects looked at so far."""
        return self.layers.work + self._blocks.work

    def called(self, module: object, outer: Layer | None, frame: FrameType) -> Layer:
        """Its layer. One that is no part of a model, such as `nn.ReLU()(x)`, counts as the `outer` one."""
        if (layer := self.layers.known(module) or outer) is not None:
            return layer
        self._searches -= 1
        with undisturbed():
            layer = self.layers.add(module, self._variables(frame) if self._searches >= 0 else ())
            if self._searches >= 0 and self.layers.known(module):
                self._moments.add_labels(self.layers.measure())
                self.gradients_wanted = _PASSES
        return layer

    def forward_began(self, layer: Layer, users: Sequence[FrameType]) -> None:
        """`users` are the frames of the user's code."""
        phases = self._moments.phases
        phases.forward_began(anew=layer in self._without_grad and phases.step == self._step)
        if phases.step != self._step:
            self._step = phases.step
            self._without_grad.clear()
            self._blocks.forget_ended()
            self.look_in_containers(users)
        if not self._native.torch.is_grad_enabled():
            self._without_grad.add(layer)

    def look_in_containers(self, users: Sequence[FrameType]) -> None:
        functions = (it for it in reversed(users) if is_function(it) and not shows_its_locals(it.f_code))
        with undisturbed():
            variables = [pair for frame in functions for pair in local_variables(frame).items()]
            labels = self._blocks.kept(variables)
        # A step that keeps a tensor changes what its own frame finds, from one look to the next.
        place, found = tuple(id(frame.f_code) for frame in users), frozenset(labels)
        self.keeps |= self._found.setdefault(place, found) != found
        self._moments.add_labels(labels)

    def input_bytes(self, call: FrameType) -> int:
        with undisturbed():
            return self._blocks.bytes_in(module_inputs(local_variables(call)))

    def returned(self, result: object) -> None:
        if self._may_follow_graphs():
            with undisturbed():
                self._moments.add_labels(self._blocks.returned(result))

    def assigned(self, frame: FrameType, targets: list[Target]) -> None:
        with undisturbed():
            self._moments.add_labels(self._blocks.assigned(frame, targets, graphs=self._may_follow_graphs()))

    def backward_ended(self, roots: Iterable[object]) -> None:
        with shield("following the graph"), undisturbed():
            self._moments.add_labels(self._blocks.released(roots))

    def _may_follow_graphs(self) -> bool:
        """A backward pass may hold its nodes' locks."""
        return self._native.torch.is_grad_enabled() and not self._moments.phases.in_backward

    def measure_gradients(self) -> None:
        self.gradients_wanted -= 1
        with shield("measuring the modules"), undisturbed():
            self._moments.add_labels(self.layers.measure(parameters=False))

    def first_step(self, optimizer: object, frame: FrameType) -> None:
        """A model whose calls were not traced, as in a compiled function, is found by its parameters."""
        with shield("measuring the modules"), undisturbed():
            groups = objects.attributes(optimizer).get("param_groups")
            if self._searches > 0:
                self._searches -= 1
                parameters = (value for _, value in walk([("", groups)], objects=50, items=8))
                self.layers.add_owners(parameters, self._variables(frame))
            self._moments.add_labels(self.layers.measure([optimizer]))

    def finish(self, variables: Iterable[tuple[str, object]]) -> None:
        with shield("measuring the modules"), undisturbed():
            optimizers = [value for _, value in variables if objects.is_a(value, self._native.optimizer)]
            self._moments.add_labels(self.layers.measure(optimizers))

    def _variables(self, frame: FrameType) -> Iterator[tuple[str, object]]:
        """The outermost code's come first, since those are the names that the user will look for."""
        frames = [each for each in stack(frame) if self._code.includes(each.f_code.co_filename)][::-1]
        spaces = [each.f_globals for each in frames[:1]]
        spaces += [local_variables(each) for each in frames[:20] if not shows_its_locals(each.f_code)]
        spaces += [each.f_globals for each in frames]
        for space in {id(space): space for space in spaces}.values():
            for name, value in list(dict.items(space)):
                if type(name) is str and name[:1] != "_" and name not in ("In", "Out"):
                    yield name, value

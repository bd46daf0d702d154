"""The memory behind tensors and arrays, each storage once, held only weakly."""

from __future__ import annotations

import functools
import operator
import sys
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nbmem.tensors.native import Native
from nbmem.tensors.trail import Trail

Role = Literal["parameters", "gradients", "optimizer", "activations", "other", "temporaries"]


@dataclass(slots=True, eq=False)
class Block:
    ref: weakref.ref[Any] | None  # to the storage, never a tensor: that would break `swap_tensors`
    device: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    visible: int  # what the tensors on it show, which can exceed `bytes` when they overlap
    address: int
    trail: Trail
    role: Role = "other"
    borrowed: bool = False  # the memory may be someone else's, so blocks may overlap
    shared: bool = False
    array: bool = False  # held through numpy
    settled: bool = False  # named by a dear search, which is not repeated while it lives

    @property
    def alive(self) -> bool:
        return self.ref is not None and self.ref() is not None

    @property
    def saved(self) -> bool:
        return "graph" in self.trail.via


# Python keeps one plain weak reference to an object, so while a census holds it, its id is an
# identity that no later storage can reuse, as it can an address.
Blocks = dict[int, Block]
_BYTES, _ADDRESS = operator.attrgetter("bytes"), operator.attrgetter("address")


def total(blocks: Iterable[Block]) -> int:
    return sum(map(_BYTES, blocks))


@functools.lru_cache(256)
def name_of(constant: Hashable) -> str:
    """Of a device or dtype."""
    return str(constant).removeprefix("torch.")


class Tally:
    """Collects blocks. The first holder names a block, unless it shows only a part of it."""

    def __init__(self, native: Native | None) -> None:
        self.tensors: Blocks = {}
        self.crowded: Blocks = {}  # more tensors, which a walk was asked to keep apart
        self.arrays: Blocks = {}
        self._native: Any = native

    def add_tensor(self, tensor: Any, trail: Trail, role: Role, shown: int | None = None) -> Block | None:
        """`shown` is given for a tensor that is seen through a numpy array of that size."""
        native = self._native
        try:
            storage = native.storage(tensor)
            device = name_of(storage.device)
            size = 0 if device == "meta" else storage.nbytes()
            address = storage.data_ptr() if size else 0
            shape, visible = native.extent(tensor)
        except RuntimeError:
            return self._add_pieces(tensor, trail, role)
        if not address:
            return None
        ref = weakref.ref(storage)
        block = self.tensors.get(id(ref)) or self.crowded.get(id(ref))
        visible = visible if shown is None else shown
        if block is not None:
            _seen_again(block, trail, role, shape, visible)
            return block
        dtype = name_of(native.dtype(tensor))
        block = self.tensors[id(ref)] = Block(ref, device, dtype, shape, size, visible, address, trail, role)
        if not storage.resizable():
            block.borrowed, block.array = True, shown is not None
            block.shared = device == "cpu" and storage.is_shared()
        return block

    def _add_pieces(self, tensor: Any, trail: Trail, role: Role) -> Block | None:
        block = None
        if opaque := self._native.opaque_memory(tensor):
            address, size = opaque
            dtype, shape = name_of(self._native.dtype(tensor)), tuple(self._native.shape(tensor))
            block = self.tensors.setdefault(
                -address, Block(None, "cpu", dtype, shape, size, size, address, trail)
            )
        for name, piece in self._native.sparse_pieces(tensor):
            block = self.add_tensor(piece, trail.to(name, name), role)
        return block

    def add_array(self, array: Any, trail: Trail) -> None:
        plain = sys.modules["numpy"].ndarray
        visible, owner = plain.nbytes.__get__(array), array
        while issubclass(type(base := plain.base.__get__(owner)), plain):
            owner = base
        if self._native is not None and issubclass(type(base), self._native.tensor):
            self.add_tensor(base, trail, "other", visible)
        elif base is None or type(base) in (bytes, bytearray):  # anything else may be a mapped file
            ref, shape = weakref.ref(owner), plain.shape.__get__(array)
            if block := self.arrays.get(id(ref)):
                _seen_again(block, trail, "other", shape, visible)
            elif size := plain.nbytes.__get__(owner):
                dtype = name_of(plain.dtype.__get__(array))
                self.arrays[id(ref)] = Block(ref, "cpu", dtype, shape, size, visible, 0, trail, array=True)


def _seen_again(block: Block, trail: Trail, role: Role, shape: tuple[int, ...], visible: int) -> None:
    if block.visible < block.bytes <= visible and trail.via <= block.trail.via:
        block.trail, block.shape = trail, shape
    block.visible += visible
    if block.role == "other" and role != "activations":  # a named input is data, though a graph saves it
        block.role = role


def overlap(blocks: list[Block]) -> bool:
    blocks = sorted(blocks, key=_ADDRESS)
    starts = list(map(_ADDRESS, blocks))
    return any(map(operator.gt, map(operator.add, starts, map(_BYTES, blocks)), starts[1:]))


def drop_overlaps(tensors: Blocks, arrays: Blocks, apart: Sequence[Block] = ()) -> None:
    """Count memory once where several storages, or a storage and an array, are laid over it.

    `apart` are more borrowed blocks, which are known to overlap no tensor.
    """
    borrowed = [block for block in tensors.values() if block.borrowed]
    _trim(borrowed)
    borrowed += apart
    if not (borrowed and arrays):
        return
    for block in arrays.values():
        if not block.address and block.ref is not None and (array := block.ref()) is not None:
            block.address = sys.modules["numpy"].ndarray.__array_interface__.__get__(array)["data"][0]
    tensor_ids = set(map(id, borrowed))
    under: Block | None = None
    for block in sorted([*arrays.values(), *borrowed], key=_ADDRESS):
        if id(block) not in tensor_ids:
            under, end = block, block.address + block.bytes
        elif under is not None and block.device == "cpu" and block.address < end:
            under.bytes = max(0, under.bytes - block.bytes)


def _trim(blocks: list[Block]) -> None:
    cover: Block | None = None
    for block in sorted(blocks, key=lambda block: (block.device, block.address, -block.bytes)):
        end = block.address + block.bytes
        if cover is not None and cover.device == block.device and block.address < cover.address + cover.bytes:
            covered = cover.address + cover.bytes
            cover.visible += block.visible
            block.address, block.bytes = covered, max(0, end - covered)
        if block.bytes:
            cover = block

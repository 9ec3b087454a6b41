"""Foresees, before layouts are assigned, where each tile will be kept and how much of it a thread will hold."""

import math
from functools import cache
from typing import NamedTuple

from mlir import ir

from tilec.analysis.affine import Conditions, NotAffine, Reader
from tilec.analysis.contiguity import Contiguity
from tilec.analysis.dot_tiling import DotForm, form_of, tile_over
from tilec.analysis.formulas import formulas_in
from tilec.analysis.operands import comes_from_dot, memory_axis
from tilec.analysis.peeling import widest_vector
from tilec.analysis.shared_memory import SMALLEST_ASYNC_BYTES
from tilec.ir.cache import cached
from tilec.ir.declare import Op
from tilec.ir.module import kernel_of
from tilec.ir.ops import Access, Broadcast, Dot, Load, Permute, Rearrangement, Reduce, Reshape
from tilec.ir.traverse import is_elementwise, owners_in, producer, users, walk
from tilec.ir.types import bits_of, bytes_of, is_float, is_tile, pointee_of, shape_of
from tilec.ir.upstream import For
from tilec.layout.registers import Point, RegisterLayout
from tilec.layout.shared import CHUNK_BYTES
from tilec.targets import WARP_SIZE, Target


class Frame(NamedTuple):
    """A tile whose layout others follow: a dot's result, or else one that is laid out as memory is."""

    shape: Point
    dot: DotForm | None
    axis: int
    run: int


class Place(NamedTuple):
    """A tile that has some of a frame's axes, and is the same along the others."""

    frame: Frame
    kept: tuple[bool, ...]

    @property
    def shape(self) -> Point:
        return tuple(extent for extent, is_kept in zip(self.frame.shape, self.kept, strict=True) if is_kept)


@cache
def layout_in(frame: Frame, warps: int, gpu: Target) -> RegisterLayout:
    if frame.dot:
        return tile_over(frame.dot, warps, gpu)[0].accumulator
    return RegisterLayout.blocked(frame.shape, warps * WARP_SIZE, frame.axis, frame.run)


@cache
def elements_held(place: Place | None, warps: int, gpu: Target) -> int:
    """By one thread. None stands for a scalar."""
    if place is None:
        return 1
    modes = layout_in(place.frame, warps, gpu).value_modes
    return math.prod(mode.extent for mode in modes if place.kept[mode.axis])


class Tiles:
    def __init__(self, module: ir.Module) -> None:
        kernel = kernel_of(module)
        self.facts, self.formulas = cached(Contiguity, module), formulas_in(kernel)
        self._ops, dots = walk(kernel), walk(kernel, Dot)
        chained = {dot for dot in dots if comes_from_dot(dot.a, dot.block)}
        self.forms = {dot: form_of(dot, memory_axis(dot.a, self.facts), bool(chained)) for dot in dots}
        self.takes_a_from_registers = chained | {dot for dot in dots if self.forms[dot].is_decoded}
        self.addresses: set[ir.Value] = set()
        """Tiles that only become pointers and masks, of which an access needs one element for each vector."""
        self.fetches: set[Load] = set()
        """The loads that will go through shared memory."""
        self._find_uses()
        self.fetched = {load.result for load in self.fetches}
        self._frames = {
            shape_of(dot.result): Frame(shape_of(dot.result), form, 1, 2) for dot, form in self.forms.items()
        }
        for access in sorted(walk(kernel, Access), key=lambda op: -self.vector_of(op)):
            shape, axis = shape_of(access.pointer), self.facts.memory_axis(access.pointer)
            if axis is not None:
                self._frames.setdefault(shape, Frame(shape, None, axis, self.vector_of(access)))
        self._places: dict[ir.Value, Place] = {}
        self._find_places(kernel)

    def vector_of(self, access: Access) -> int:
        axis = self.facts.memory_axis(access.pointer)
        return 1 if axis is None else max(widest_vector(access, self.facts, axis, 1 if self.forms else CHUNK_BYTES), 1)

    def is_window(self, load: Access) -> bool:
        """Whether TMA could take it, as far as that shows before `recognize-views`."""
        axis, reader = self.facts.memory_axis(load.pointer), Reader()
        if axis is None or self.facts.aligned_run(load.pointer, axis) * bytes_of(load.result) < CHUNK_BYTES:
            return False
        try:
            reader.address(load.pointer)
            reader.mask(load.mask, Conditions()).by_axis()
        except NotAffine:
            return False
        return True

    def width_held(self, tile: ir.Value) -> int:
        """Bytes of a register for one element. A broadcast takes none, and only narrow floats and loads are packed."""
        op = producer(tile)
        if isinstance(op, Broadcast):
            return 0
        return bytes_of(tile) if isinstance(op, Load) or is_float(tile) or bytes_of(tile) > 4 else min(bits_of(tile), 4)

    def place_of(self, value: ir.Value) -> Place | None:
        if not (shape := shape_of(value)):
            return None
        if value in self._places:
            return self._places[value]
        frame = self._frames.get(shape) or Frame(shape, None, len(shape) - 1, CHUNK_BYTES // 4)
        return Place(frame, (True,) * len(shape))

    def _find_uses(self) -> None:
        data: set[ir.Value] = set()
        feeds_dot: set[ir.Value] = set()
        for op in reversed(self._ops):
            operands = list(op.operands)
            if isinstance(op, Access):
                self.addresses.update(operands[:2])
                data.update(operands[2:])
            elif (is_elementwise(op) or isinstance(op, Rearrangement)) and len(op.results) == 1:
                (data if op.result in data else self.addresses).update(operands)
                if op.result in feeds_dot:
                    feeds_dot.update(operands)
            else:
                data.update(operands)
            if isinstance(op, Dot):
                feeds_dot.update(operands[:2])
            if isinstance(op, Load) and op.result in feeds_dot and self._may_be_fetched(op):
                self.fetches.add(op)
        self.addresses -= data

    def _may_be_fetched(self, load: Load) -> bool:
        if len(shape_of(load.result)) != 2 or min(shape_of(load.result)) == 1 or load.volatile:
            return False
        is_async = self.vector_of(load) * bytes_of(pointee_of(load.pointer)) >= SMALLEST_ASYNC_BYTES
        is_direct = all(isinstance(user, Dot | Permute) for user in users(load.result))
        return is_async and (is_direct or isinstance(load.parent, For))

    def _find_places(self, kernel: Op) -> None:
        """A vector follows the tile that it is broadcast into, or else the one that it was reduced from."""
        tiles = [(tile, op) for tile, op in owners_in(kernel).items() if is_tile(tile) and tile not in self.formulas]
        for tile, op in reversed(tiles):
            if isinstance(op, Broadcast) and (place := self.place_of(tile)) and all(place.kept):
                self._places.setdefault(op.source, Place(place.frame, tuple(n > 1 for n in shape_of(op.source))))
            elif tile in self._places and (is_elementwise(op) or isinstance(op, Reshape)):
                for operand in op.operands:
                    self._places.setdefault(operand, self._places[tile])
        for tile, op in tiles:
            if isinstance(op, Reduce) and (place := self.place_of(op.tiles[0])) and all(place.kept):
                self._places.setdefault(tile, Place(place.frame, tuple(i != op.axis for i in range(len(place.kept)))))
            elif is_elementwise(op) and (known := [self._places[x] for x in op.operands if x in self._places]):
                self._places.setdefault(tile, known[0])

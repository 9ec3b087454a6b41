"""The ops that passes add: buffers, rings, tensor maps and the roles of warps.

Only their values are modelled: a copy lands at once, and a persistent kernel has a block for each program. Timing is
for the simulator to check.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mlir import ir

from tilec.emulator.interpreter.access import masked_load, note_read, noting_write
from tilec.emulator.interpreter.folds import product
from tilec.emulator.interpreter.program import Fault, Meaning, Program, function_of, meaning_of
from tilec.emulator.memory import BadAccess
from tilec.emulator.races import Ordering
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import (
    AnyMma,
    BlockId,
    Cluster,
    ConsumerId,
    Copy,
    CopyScalar,
    Fetch,
    MmaWait,
    NumBlocks,
    OrderArrive,
    OrderWait,
    PassTurn,
    Prefetch,
    ProxyFence,
    Ring,
    RingAcquire,
    RingBuffer,
    RingPublish,
    RingRelease,
    RingWait,
    Role,
    TakeTurn,
    TmaLoad,
    TmaStore,
    TmaStoreWait,
    Transfer,
    Transposed,
)
from tilec.ir.hardware import View, view_of
from tilec.ir.locations import source_location
from tilec.ir.semantics import Array, Operator, numpy_dtype
from tilec.ir.traverse import ancestors
from tilec.ir.types import is_tile, shape_of
from tilec.launch_plan import evaluate


@dataclass
class _Ring:
    capacity: int
    acquired: int = 0
    published: int = 0
    awaited: int = 0
    released: int = 0
    slots: dict[int, dict[int, Array]] = field(default_factory=dict)
    """By their number since the start, and then by offset."""


@dataclass
class _Place:
    """A buffer in a ring's slot. Any other buffer is just its contents."""

    ring: _Ring
    slot: int
    offset: int
    is_transposed: bool = False

    def fill(self, contents: Array) -> Sequence[Array]:
        if not self.ring.published <= self.slot < self.ring.acquired:
            raise Fault("this fills a slot that has been published")
        self.ring.slots[self.slot][self.offset] = contents
        return ()


def _contents(buffer: Any) -> Array:
    if not isinstance(buffer, _Place):
        return np.asarray(buffer)
    if buffer.slot < buffer.ring.released or buffer.offset not in buffer.ring.slots[buffer.slot]:
        raise Fault("this reads a buffer that was never filled, or whose slot has been released")
    contents = buffer.ring.slots[buffer.slot][buffer.offset]
    return contents.T if buffer.is_transposed else contents


@function_of(Transfer)
def _same(op: Transfer) -> Operator:
    return _contents


@meaning_of(Transposed)
def _transposed(op: Transposed) -> Meaning:
    def transposed(program: Program, buffer: Any) -> Sequence[Any]:
        if isinstance(buffer, _Place):
            return (_Place(buffer.ring, buffer.slot, buffer.offset, not buffer.is_transposed),)
        return (buffer.T,)

    return transposed


@function_of(AnyMma)
def _mma(op: AnyMma) -> Operator:
    dot = product(op)
    return lambda a, b, total: dot(_contents(a), _contents(b), total)


@meaning_of(MmaWait)
def _mma_wait(op: MmaWait) -> Meaning:
    tiles = [index for index, operand in enumerate(op.values) if is_tile(operand)]
    return lambda program, *operands: [operands[index] for index in tiles]


@meaning_of(Cluster, TmaStoreWait, ProxyFence, TakeTurn, PassTurn, OrderWait, OrderArrive, Prefetch)
def _no_effect(op: Op) -> Meaning:
    return lambda program, *operands: ()


@function_of(Role)
def _role(op: Role) -> Operator:
    """A program plays both roles. `control` interleaves their branches."""
    return lambda: np.array(True)


@function_of(ConsumerId)
def _consumer_id(op: ConsumerId) -> Operator:
    return lambda: np.array(0, np.int32)


@meaning_of(BlockId)
def _block_id(op: BlockId) -> Meaning:
    return lambda program: (np.array(np.ravel_multi_index(program.id, program.grid, order="F"), np.int32),)


@meaning_of(NumBlocks)
def _num_blocks(op: NumBlocks) -> Meaning:
    return lambda program: (np.array(math.prod(program.grid), np.int32),)


@meaning_of(Ring)
def _ring(op: Ring) -> Meaning:
    capacity = op.slots

    def make(program: Program) -> Sequence[Any]:
        return (_Ring(capacity),)

    return make


@meaning_of(RingBuffer)
def _ring_buffer(op: RingBuffer) -> Meaning:
    offset = op.offset

    def find(program: Program, ring: _Ring, slot: Array) -> Sequence[Any]:
        return (_Place(ring, int(slot), offset),)

    return find


@meaning_of(RingAcquire, RingPublish, RingWait, RingRelease)
def _advance(op: RingAcquire | RingPublish | RingWait | RingRelease) -> Meaning:
    kind, is_empty = type(op), isinstance(op, RingPublish) and op.empty

    def advance(program: Program, ring: _Ring) -> Sequence[Array]:
        if kind is RingAcquire:
            ring.slots[ring.acquired] = {}
            ring.acquired += 1
            return (np.array(ring.acquired - 1, np.int32),)
        if kind is RingWait:
            ring.awaited += 1
            if ring.awaited > ring.published:
                raise Fault("deadlock: this waits for a slot that is never published")
            slot = np.array(ring.awaited - 1, np.int32)
            program.strand.saw(slot)  # A loop that takes slots makes progress.
            return (slot,)
        if kind is RingPublish:
            ring.published += not is_empty
        else:
            ring.slots.pop(ring.released, None)
            ring.released += 1
        if ring.published > ring.acquired or ring.released > ring.awaited:
            raise Fault("this passes on a slot that was never taken")
        return ()

    return advance


@meaning_of(Copy)
def _copy(op: Copy) -> Meaning:
    load = masked_load(op)
    return lambda program, pointer, mask, other, place: place.fill(*load(program, pointer, mask, other))


@meaning_of(CopyScalar)
def _copy_scalar(op: CopyScalar) -> Meaning:
    load, zero = masked_load(op), np.zeros((), numpy_dtype(op.buffer))
    return lambda program, pointer, mask, place: place.fill(load(program, pointer, mask, zero)[0].reshape(1, 1))


def _view(op: Fetch | TmaLoad | TmaStore) -> View:
    *_, module = ancestors(op)
    return view_of(module, op)


def _box(program: Program, view: View, shape: tuple[int, ...], at: Sequence[Array], width: int) -> tuple[Array, Array]:
    """Which of a box's elements lie inside its map, and their addresses."""
    extents = [evaluate(extent, program.arguments) for extent in view.extents]
    strides = [width, *(evaluate(stride, program.arguments) for stride in view.strides)]
    corner = evaluate(view.address, program.arguments) + sum(int(c) * stride for c, stride in zip(at, strides))
    across, along = np.indices(shape) if view.contiguous_axis else np.indices(shape)[::-1]
    inside = (int(at[0]) + along < extents[0]) & (int(at[1]) + across < extents[1])
    return inside, ((corner + 2**63) % 2**64 - 2**63 + along * strides[0] + across * strides[1])[inside]


def _box_reader(op: Fetch | TmaLoad, buffer: ir.Value) -> Meaning:
    view, shape, dtype, where = _view(op), shape_of(buffer), numpy_dtype(buffer), source_location(op)

    def read(program: Program, *at: Array) -> Sequence[Array]:
        box = np.zeros(shape, dtype)
        inside, addresses = _box(program, view, shape, at, dtype.itemsize)
        try:
            box[inside] = program.memory.read(addresses, dtype)
            note_read(program, where, addresses, box)
        except BadAccess as bad:
            raise Fault(f"TMA: {bad}") from None
        return (box,)

    return read


@meaning_of(Fetch)
def _fetch(op: Fetch) -> Meaning:
    load = masked_load(op)
    read = _box_reader(op, op.result) if op.map >= 0 else None

    def fetch(
        program: Program, pointer: Array, mask: Array, other: Array, is_view: Array, *at: Array
    ) -> Sequence[Array]:
        return read(program, *at) if read and is_view else load(program, pointer, mask, other)

    return fetch


@meaning_of(TmaLoad)
def _tma_load(op: TmaLoad) -> Meaning:
    read = _box_reader(op, op.buffer)
    return lambda program, place, is_shared, *at: place.fill(*read(program, *at))


@meaning_of(TmaStore)
def _tma_store(op: TmaStore) -> Meaning:
    view, where, adds = _view(op), source_location(op), op.adds

    def store(program: Program, tile: Array, *at: Array) -> Sequence[Array]:
        inside, addresses = _box(program, view, tile.shape, at, tile.itemsize)
        try:
            with noting_write(program, where, addresses, tile.itemsize, Ordering() if adds else None):
                (program.memory.add if adds else program.memory.write)(addresses, tile[inside])
        except BadAccess as bad:
            raise Fault(f"TMA: {bad}") from None
        return ()

    return store

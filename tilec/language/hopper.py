"""Explicit control of layouts, tensor cores, shared memory, TMA and the roles of warps, among ordinary tile code.

These give the ops that the passes would otherwise make. What is said here, the compiler does or refuses.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.language.casts import convert
from tilec.language.constants import unwrap
from tilec.language.emitter import emit, emitter
from tilec.language.memory import in_memory, mask_of, pointee, write_operands
from tilec.language.shapes import stretch_all
from tilec.language.values import Operand, Shape, choice, constant_int, describe, element_type, sequence, tensor
from tilec.targets import TARGETS

__all__ = ["cluster", "copy", "is_producer", "mma", "pin", "ring", "shared", "tma_load", "tma_store", "to_shared"]

_BUFFER_ALIGNMENT = 1024
_CHUNK_BYTES, _WIDEST_SWIZZLE, _SWIZZLE_ROWS = 16, 128, 8
_MOST_SLOTS, _LARGEST_CLUSTER = 32, 16


class _Handle(DType):
    """The type of an IR value that is neither a number nor a pointer."""

    def __init__(self, mlir: str) -> None:
        self.name = self.mlir = mlir


@dataclass(frozen=True)
class shared:
    """The form of a buffer: a matrix whose `contiguous_axis` runs along shared memory, with the widest swizzle."""

    shape: Shape
    dtype: DType
    contiguous_axis: int = 1

    def __post_init__(self) -> None:
        shape = tuple(constant_int(extent, "a buffer's extent") for extent in sequence(self.shape))
        axis, dtype = constant_int(self.contiguous_axis, "contiguous_axis"), element_type(self.dtype)
        if len(shape) != 2 or axis not in (0, 1) or dtype.is_ptr() or dtype.is_bool():
            raise CompilationError("a buffer is a matrix of numbers, contiguous along axis 0 or 1")
        if min(shape) < 1 or shape[axis] * dtype.itemsize % _CHUNK_BYTES or shape[1 - axis] % _SWIZZLE_ROWS:
            raise CompilationError(f"a buffer is a multiple of 16 bytes long and of 8 across, and {list(shape)} is not")
        vars(self).update(shape=shape, dtype=dtype, contiguous_axis=axis)

    @property
    def _type(self) -> _Handle:
        swizzle = math.gcd(self.shape[self.contiguous_axis] * self.dtype.itemsize, _WIDEST_SWIZZLE)
        space = f"#tile.shared<{self.contiguous_axis} : i32, {swizzle} : i32>"
        return _Handle(f"memref<{self.shape[0]}x{self.shape[1]}x{self.dtype.mlir}, {space}>")

    @property
    def _bytes(self) -> int:
        return -(-math.prod(self.shape) * self.dtype.itemsize // _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT


class Buffer:
    """A matrix in shared memory. It cannot be carried out of the loop or branch that made it."""

    def __init__(self, form: shared, name: str, *operands: tensor, **attributes: Any) -> None:
        self.shape, self.dtype, self._form = form.shape, form.dtype, form
        self._handle = emit(name, operands, form._type, (), **attributes)

    def load(self) -> tensor:
        """Its contents, in registers."""
        return emit("tile.from_shared", [self._handle], self.dtype, self.shape)

    def transposed(self) -> Buffer:
        """The same bytes, seen as the transposed matrix."""
        form = shared(self.shape[::-1], self.dtype, 1 - self._form.contiguous_axis)
        return Buffer(form, "tile.transposed", self._handle)


class ring:
    """A queue of `slots` slots, each with one buffer of each form and two mbarriers: one for full, one for empty."""

    def __init__(self, slots: int, *forms: shared) -> None:
        count = constant_int(slots, "the count of slots")
        if not 1 <= count <= _MOST_SLOTS or not forms or not all(isinstance(form, shared) for form in forms):
            raise CompilationError(f"a ring takes 1 to {_MOST_SLOTS} slots, and then one or more hopper.shared(...)")
        _require("a ring", "has_warp_roles")
        self._forms = forms
        sizes = {"slots": count, "slot_bytes": sum(form._bytes for form in forms)}
        self._handle = emit(
            "tile.ring", [], _Handle("!tile.ring_handle"), (), **sizes, signal="mbarriers", explicit=True
        )

    def _take(self, name: str) -> tuple[Buffer, ...]:
        slot, offset, buffers = emit(name, [self._handle], dtypes.int32, ()), 0, []
        for form in self._forms:
            buffers.append(Buffer(form, "tile.ring_buffer", self._handle, slot, offset=offset))
            offset += form._bytes
        return tuple(buffers)

    def acquire(self) -> tuple[Buffer, ...]:
        """Waits until the next slot is empty, and gives its buffers to fill."""
        return self._take("tile.ring_acquire")

    def publish(self) -> None:
        """Makes the acquired slot count as full once its copies have landed."""
        emitter().emit("tile.ring_publish", [self._handle], [])

    def wait(self) -> tuple[Buffer, ...]:
        """Waits until the next slot is full, and gives its buffers to read."""
        return self._take("tile.ring_wait")

    def release(self) -> None:
        """Marks the oldest slot that was waited for as empty, once the wgmmas that read it are done."""
        emitter().emit("tile.ring_release", [self._handle], [])


def _require(what: str, capability: str) -> None:
    if not getattr(emitter().options.gpu, capability):
        able = " or ".join(name for name, target in TARGETS.items() if getattr(target, capability))
        raise CompilationError(f"{what} needs the target {able}, not {emitter().options.target}")


def _tile(value: Any, role: str) -> tensor:
    if not isinstance(value, tensor) or not value.shape:
        raise CompilationError(f"{role} must be a tile, not {describe(value)}")
    return value


def _fill(buffer: Buffer, pointer: Operand, mask: Operand | None, other: Operand, **attributes: Any) -> None:
    if not isinstance(buffer, Buffer):
        raise CompilationError(f"expected a buffer from a ring's acquire(), not {describe(buffer)}")
    operands = stretch_all(pointer, mask_of(mask), in_memory(other, pointee(pointer)))
    if (operands[0].shape, pointee(pointer)) != (buffer.shape, buffer.dtype):
        raise CompilationError(f"cannot fill a buffer of {buffer.dtype}{list(buffer.shape)} from {describe(pointer)}")
    emitter().emit("tile.copy", [*operands, buffer._handle], [], **attributes)


def copy(buffer: Buffer, pointer: Operand, mask: Operand | None = None, other: Operand = 0) -> None:
    """Fills an acquired buffer by threads, with `cp.async` where that applies."""
    _fill(buffer, pointer, mask, other)


def tma_load(buffer: Buffer, pointer: Operand, mask: Operand | None = None, multicast: bool = False) -> None:
    """Fills an acquired buffer by TMA, with zeros where `mask` fails.

    `multicast` promises that programs 2i and 2i + 1 load the same tile, in step; each then loads half for both.
    """
    _fill(buffer, pointer, mask, 0, demand="multicast" if multicast else "tma")


def tma_store(pointer: Operand, value: Operand, mask: Operand | None = None) -> None:
    """Stores by TMA a wgmma's result, or what elementwise ops made of one."""
    _require("TMA", "has_tma")
    emitter().emit("tile.store", write_operands(_tile(pointer, "the pointers"), mask, value), [], demand="tma")


def to_shared(tile: tensor, contiguous_axis: int = 1) -> Buffer:
    """A new buffer that holds a tile."""
    return Buffer(shared(_tile(tile, "what is stored").shape, tile.dtype, contiguous_axis), "tile.to_shared", tile)


def mma(a: Buffer | tensor, b: Buffer, accumulator: tensor, grid: Any, atom: str = "wgmma") -> tensor:
    """`accumulator + a @ b`, on `grid[0]` by `grid[1]` warpgroups for "wgmma", or warps for "mma.sync".

    A tile as `a` stays in registers. A wgmma is as wide as its share of the columns, and is waited for when needed.
    """
    unit, counts = choice(atom, ("wgmma", "mma.sync"), "atom"), tuple(constant_int(n, "grid") for n in sequence(grid))
    if unit == "wgmma":
        _require("wgmma", "has_wgmma")
    if not isinstance(b, Buffer):
        raise CompilationError(f"b must be a buffer, as from hopper.to_shared, not {describe(b)}")
    left = a._handle if isinstance(a, Buffer) else _tile(a, "a")
    total = convert(_tile(accumulator, "the accumulator"), _accumulated(b.dtype))
    return emit("tile.mma", [left, b._handle, total], total.dtype, total.shape, unit=unit, grid=counts)


def _accumulated(operand: DType) -> DType:
    return dtypes.int32 if operand.is_int() else operand if operand == dtypes.float64 else dtypes.float32


def pin(tile: tensor, layout: Any) -> tensor:
    """The tile in a register layout: a `Layout`, or its text, from (thread, value) to the row-major index."""
    return emit("tile.pin", [_tile(tile, "what is pinned")], layout=str(unwrap(layout)))


def is_producer() -> tensor:
    """True in one extra warpgroup, which runs only what fills rings; false in the kernel's own `num_warps` warps."""
    _require("a producer", "has_warp_roles")
    return emit("tile.is_producer", [], dtypes.int1, ())


def cluster(blocks: int) -> None:
    """Spreads each program's rows over a cluster of blocks, whose reductions meet in each other's shared memory."""
    count = constant_int(blocks, "the count of blocks")
    if not 2 <= count <= _LARGEST_CLUSTER or count & (count - 1):
        raise CompilationError(f"a cluster has 2, 4, 8 or 16 blocks, not {count}")
    _require("a cluster", "has_clusters")
    emitter().emit("tile.cluster", [], [], blocks=count)

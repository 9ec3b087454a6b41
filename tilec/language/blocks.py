"""Block pointers and tensor descriptors: windows on a strided array, which expand to masked tiles of pointers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.language import atomics, memory, values
from tilec.language.arithmetic import add, logical_and
from tilec.language.casts import convert
from tilec.language.emitter import to_tensor
from tilec.language.shapes import indices_along, item, stretch
from tilec.language.values import (
    Aggregate,
    Operand,
    Shape,
    choice,
    constant_axis,
    constant_int,
    constant_shape,
    describe,
    sequence,
    tensor,
)

Scalars = tuple[tensor, ...]


def _integers(given: Any, rank: int, what: str) -> Scalars:
    scalars = tuple(map(item, sequence(given)))
    if len(scalars) != rank:
        raise CompilationError(f"{what} must have {rank} entries, one for each axis of the block, not {len(scalars)}")
    for scalar in scalars:
        if not scalar.dtype.is_int():
            raise CompilationError(f"{what} must hold integers, not {describe(scalar)}")
    return tuple(convert(x, dtypes.int32 if x.dtype.get_int_max_value() < 2**31 else dtypes.int64) for x in scalars)


@dataclass(frozen=True, eq=False)
class _Window(Aggregate):
    base: tensor
    shape: Scalars
    strides: Scalars
    block_shape: Shape

    def fill(self, padding: str | None) -> float:
        if choice(padding or "zero", ("zero", "nan"), "padding_option") == "zero":
            return 0
        if not memory.pointee(self.base).is_floating():
            raise CompilationError(f"cannot pad {memory.pointee(self.base)} with NaN")
        return math.nan

    def _indices(self, origin: Scalars) -> list[tensor]:
        return [start + indices_along(self.block_shape, axis) for axis, start in enumerate(origin)]

    def _locate(self, indices: Sequence[tensor], checked: Collection[int]) -> tuple[tensor, tensor | None]:
        offsets = [index * stride for index, stride in zip(indices, self.strides, strict=True)]
        inside = [(indices[axis] >= 0) & (indices[axis] < self.shape[axis]) for axis in sorted(checked)]
        return functools.reduce(add, offsets, self.base), functools.reduce(logical_and, inside) if inside else None


def _window(base: Operand, shape: Any, strides: Any, block_shape: Any) -> tuple[tensor, Scalars, Scalars, Shape]:
    memory.pointee(base)
    block = constant_shape(block_shape)
    if base.shape or not block:
        raise CompilationError("a block needs a single pointer as its base, and at least one axis")
    wide_strides = tuple(convert(stride, dtypes.int64) for stride in _integers(strides, len(block), "strides"))
    return base, _integers(shape, len(block), "shape"), wide_strides, block


class _PointedBlock(DType):
    """What a block pointer points to. Some Tritons make that the block and others its element, so it serves as both."""

    def __init__(self, element_ty: DType, shape: Shape) -> None:
        super().__init__(element_ty.name)
        self.element_ty, self.shape, self.numel = element_ty, shape, math.prod(shape)

    @property
    def scalar(self) -> DType:
        return self.element_ty


@dataclass(frozen=True, eq=False)
class block_pointer(_Window):
    """A block at some offsets in an array, as `make_block_ptr` gives it. `tl.load` and `tl.store` take one."""

    offsets: Scalars

    @property
    def dtype(self) -> DType:
        element = self.base.dtype.element_ty
        return self.base.dtype if element.is_ptr() else dtypes.PointerType(_PointedBlock(element, self.block_shape))

    type = dtype

    def addresses(self, boundary_check: Any) -> tuple[tensor, tensor | None]:
        axes = () if boundary_check is None else sequence(boundary_check)
        return self._locate(self._indices(self.offsets), {constant_axis(axis, len(self.shape)) for axis in axes})

    def advance(self, offsets: Any) -> block_pointer:
        steps = _integers(offsets, len(self.offsets), "offsets")
        moved = (at if step.known == 0 else convert(at + step, at.dtype) for at, step in zip(self.offsets, steps))
        return replace(self, offsets=tuple(moved))

    def store(self, value: Operand, *args: Any, **kwargs: Any) -> None:
        memory.store(self, value, *args, **kwargs)


def make_block_ptr(
    base: Operand, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
) -> block_pointer:
    """A block of `block_shape` at `offsets` in the array with this `shape` and `strides`, which count elements.

    `order` lists the axes from the fastest in memory. It is checked, but the strides alone decide the addresses.
    """
    window = _window(base, shape, strides, block_shape)
    rank = len(window[-1])
    if sorted(constant_int(axis, "the order") for axis in sequence(order)) != list(range(rank)):
        raise CompilationError(f"the order must name each of the block's {rank} axes once, not {order}")
    return block_pointer(*window, _integers(offsets, rank, "offsets"))


def advance(base: block_pointer, offsets: Any) -> block_pointer:
    """A block pointer moved by some elements along each axis. The old one is unchanged."""
    if not isinstance(base, block_pointer):
        raise CompilationError(f"tl.advance needs a block pointer, not {describe(base)}")
    return base.advance(offsets)


def _reduction(update: Callable[..., tensor]) -> Callable[..., None]:
    def reduce_into(self: tensor_descriptor, offsets: Any, value: Operand) -> None:
        pointers, mask = self._at(offsets)
        update(pointers, self._block_of(value), mask, sem="relaxed")

    return reduce_into


@dataclass(frozen=True)
class descriptor_type:
    """The type of a descriptor, as `desc.type` gives it."""

    block_type: values.block_type


@dataclass(frozen=True, eq=False)
class tensor_descriptor(_Window):
    """An array that is read and written in blocks. Outside it, loads give the padding and stores do nothing.

    It has `load(offsets)`, `store(offsets, value)`, `atomic_add(offsets, value)` and the like, `gather` and `scatter`.
    """

    padding: str

    @property
    def dtype(self) -> DType:
        return memory.pointee(self.base)

    @property
    def block_type(self) -> values.block_type:
        return values.block_type(self.dtype, self.block_shape)

    @property
    def type(self) -> descriptor_type:
        return descriptor_type(self.block_type)

    def _at(self, offsets: Any) -> tuple[tensor, tensor | None]:
        rank = len(self.block_shape)
        return self._locate(self._indices(_integers(offsets, rank, "offsets")), range(rank))

    def _block_of(self, value: Operand) -> tensor:
        return stretch(convert(to_tensor(value), self.dtype), self.block_shape)

    def _at_rows(self, rows: Operand, column: Operand) -> tuple[tensor, tensor | None]:
        picks = to_tensor(rows)
        if self.block_shape[:-1] != (1,) or len(picks.shape) != 1 or not picks.dtype.is_int():
            raise CompilationError("gather and scatter need a block of shape [1, n], and a row of integer offsets")
        return self._locate([picks[:, None], item(column) + indices_along(self.block_shape, 1)], (0, 1))

    def load(self, offsets: Any, latency: int | None = None) -> tensor:
        return memory.load(*self._at(offsets), self.fill(self.padding))

    def store(self, offsets: Any, value: Operand) -> None:
        pointers, mask = self._at(offsets)
        memory.store(pointers, self._block_of(value), mask)

    def gather(self, rows: Operand, column: Operand) -> tensor:
        return memory.load(*self._at_rows(rows, column), self.fill(self.padding))

    def scatter(self, value: Operand, rows: Operand, column: Operand) -> None:
        pointers, mask = self._at_rows(rows, column)
        memory.store(pointers, value, mask)

    atomic_add = _reduction(atomics.atomic_add)
    atomic_min = _reduction(atomics.atomic_min)
    atomic_max = _reduction(atomics.atomic_max)
    atomic_and = _reduction(atomics.atomic_and)
    atomic_or = _reduction(atomics.atomic_or)
    atomic_xor = _reduction(atomics.atomic_xor)


def make_tensor_descriptor(
    base: Operand, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
) -> tensor_descriptor:
    """Describes an array for access in blocks. Any strides and alignment work; TMA is used where they allow it."""
    descriptor = tensor_descriptor(*_window(base, shape, strides, block_shape), padding_option)
    descriptor.fill(padding_option)
    return descriptor


def _descriptor(desc: Any) -> tensor_descriptor:
    if not isinstance(desc, tensor_descriptor):
        raise CompilationError(f"expected a tensor descriptor, not {describe(desc)}")
    return desc


def load_tensor_descriptor(desc: tensor_descriptor, offsets: Any) -> tensor:
    """`desc.load(offsets)`."""
    return _descriptor(desc).load(offsets)


def store_tensor_descriptor(desc: tensor_descriptor, offsets: Any, value: Operand) -> None:
    """`desc.store(offsets, value)`."""
    _descriptor(desc).store(offsets, value)

"""What a register holds, and how MLIR's types break down into registers."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import ml_dtypes
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Lanes: TypeAlias = Any
"""A register: an array with one entry a thread, or a NumPy scalar if all threads agree. Integers are held signed."""
Slot: TypeAlias = int
"""The number of a register."""
Value: TypeAlias = tuple[Slot, ...]
"""The registers of an SSA value: one for a scalar, one for each element of a vector or struct."""

I1, I8, I16, I32, I64 = (np.dtype(name) for name in ("bool", "int8", "int16", "int32", "int64"))
F16, F32, F64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
BF16, E4M3, E5M2 = (np.dtype(t) for t in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))
SIGNED: dict[int, DType] = {1: I8, 2: I16, 4: I32, 8: I64}
UNSIGNED: dict[int, DType] = {size: np.dtype(f"u{size}") for size in SIGNED}
RAW: dict[int, DType] = {**UNSIGNED, 16: np.dtype("V16")}
"""For each size of access, a type that moves that many bytes as one element."""

_SCALARS: dict[str, DType] = {
    "i1": I1, "i8": I8, "i16": I16, "i32": I32, "i64": I64, "index": I64,
    "f16": F16, "bf16": BF16, "f32": F32, "f64": F64,
}  # fmt: skip


class Fault(Exception):
    """An instruction is illegal: the current one, unless `pc` says otherwise. The scheduler adds line and block."""

    def __init__(self, message: str, warp: int | None = None, pc: int | None = None) -> None:
        super().__init__(message)
        self.warp = warp
        self.pc = pc


class Unsupported(Exception):
    """The simulator has no rule for something in the module. The translator adds its source line."""


@dataclass(frozen=True)
class ValueType:
    """A type as its scalars, with their byte offsets in memory. A pointer is an i64 with an address space."""

    leaves: tuple[DType, ...]
    offsets: tuple[int, ...]
    size: int
    alignment: int
    members: tuple[ValueType, ...] = ()
    space: int = 0

    @property
    def element(self) -> DType:
        return self.leaves[0]


@functools.cache
def parse_type(text: str) -> ValueType:
    text = text.strip().removeprefix("!llvm.")
    if text in _SCALARS:
        return ValueType((_SCALARS[text],), (0,), _SCALARS[text].itemsize, _SCALARS[text].itemsize)
    if match := re.fullmatch(r"ptr(?:<(\d+)>)?", text):
        return ValueType((I64,), (0,), 8, 8, space=int(match[1] or 0))
    if match := re.fullmatch(r"(?:vector|array)<(\d+) ?x(.*)>", text):
        return _aggregate([parse_type(match[2])] * int(match[1]))
    if match := re.fullmatch(r"struct<\((.*)\)>", text):
        return _aggregate([parse_type(member) for member in split_top_level(match[1], "<", ">")])
    raise Unsupported(f"the type {text}")


def _aggregate(members: list[ValueType]) -> ValueType:
    offsets: list[int] = []
    end = 0
    for member in members:
        end += -end % member.alignment
        offsets += [end + offset for offset in member.offsets]
        end += member.size
    alignment = max((member.alignment for member in members), default=1)
    leaves = tuple(leaf for member in members for leaf in member.leaves)
    return ValueType(leaves, tuple(offsets), end + -end % alignment, alignment, tuple(members))


def split_top_level(text: str, opening: str, closing: str) -> list[str]:
    """Splits at the commas that are outside all brackets."""
    parts: list[str] = []
    depth = start = 0
    for match in re.finditer(f"[,{re.escape(opening + closing)}]", text):
        depth += (match[0] in opening) - (match[0] in closing)
        if match[0] == "," and depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def unsigned(x: Lanes) -> Lanes:
    return x.view(UNSIGNED[x.itemsize])


def wrapped(value: int, dtype: DType) -> Lanes:
    """The scalar of this type whose bits are the low bits of `value`."""
    if dtype == I1:
        return np.bool_(value & 1)
    return UNSIGNED[dtype.itemsize].type(value % (1 << 8 * dtype.itemsize)).view(dtype)


@dataclass(eq=False)
class Product:
    """The result of one wgmma: `values[register, lane]`, and for each lane the epoch of the wait that it needs."""

    values: Array
    epochs: Array


class InFlight(NDArrayOperatorsMixin):
    """Stands in a register for an accumulator that has not been through its wait. Any arithmetic on it faults."""

    __slots__ = ("product", "row")

    def __init__(self, product: Product, row: int) -> None:
        self.product = product
        self.row = row

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise Fault("a wgmma accumulator is read before it has passed through a wgmma.wait_group that covers it")

    __array__ = __array_ufunc__ = __getattr__ = _refuse


def blend(mask: Array, new: Lanes, old: Lanes) -> Lanes:
    """`new` in the lanes of the mask and `old` elsewhere. Not a read: an accumulator stays in flight."""
    if type(new) is not InFlight and type(old) is not InFlight:
        return np.where(mask, new, old)
    (new, new_epochs), (old, old_epochs) = (
        (x.product.values[x.row], x.product.epochs) if type(x) is InFlight else (x, 0) for x in (new, old)
    )
    epochs = np.where(mask, new_epochs, old_epochs)
    values: Lanes = np.where(mask, new, old)
    return InFlight(Product(values[None], epochs), 0) if epochs.any() else values

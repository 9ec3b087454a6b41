"""The GPU's arithmetic on registers, where NumPy's differs. No function here may fail on garbage."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

import ml_dtypes
import numpy as np

from tilec.emulator.simulator.values import BF16, F16, F32, F64, I1, I16, I32, SIGNED, UNSIGNED, DType, Lanes, unsigned

Function: TypeAlias = Callable[..., Lanes]

_limits: Function = functools.cache(ml_dtypes.finfo)


def on_unsigned(function: Function) -> Function:
    """The operation applied to its two operands read as unsigned."""
    return lambda a, b: function(unsigned(a), unsigned(b)).view(a.dtype)


def select(condition: Lanes, a: Lanes, b: Lanes) -> Lanes:
    if condition.ndim:
        return np.where(condition, a, b)
    return a if condition else b


def divide_signed(a: Lanes, b: Lanes) -> Lanes:
    return (a - np.fmod(a, b)) // b


def multiply_high(a: Lanes, b: Lanes) -> Lanes:
    """The upper half of the product, signed or unsigned as the operands are."""
    if a.itemsize < 8:
        wide = np.int64 if a.dtype.kind == "i" else np.uint64
        return (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)
    exact = np.asarray(a).astype(object) * np.asarray(b).astype(object) >> 64
    return np.asarray(exact, a.dtype)[()]


def count_ones(x: Lanes) -> Lanes:
    return np.bitwise_count(unsigned(x)).astype(x.dtype)


def leading_zeros(x: Lanes) -> Lanes:
    smeared = unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return np.bitwise_count(~smeared).astype(x.dtype)


def trailing_zeros(x: Lanes) -> Lanes:
    return count_ones(~x & x - 1)


def permute_bytes(a: Lanes, b: Lanes, selector: Lanes) -> Lanes:
    """`prmt`: each nibble of the selector picks one of the eight bytes, or with its top bit that byte's sign."""
    pool = unsigned(a).astype(np.int64) | b.astype(np.int64) << 32
    result = np.int32(0)
    for position in range(4):
        nibble = selector >> 4 * position
        byte = (pool >> 8 * (nibble & 7)).astype(np.int8)
        result = result | unsigned(select(nibble & 8 != 0, byte >> 7, byte)).astype(np.int32) << 8 * position
    return result


def extremum(function: Function, join_bits: Function) -> Function:
    """A maximum or minimum for which -0 is below +0. NumPy leaves the choice between zeros open."""

    def apply(a: Lanes, b: Lanes) -> Lanes:
        result = function(a, b)
        if np.count_nonzero(result) == result.size:
            return result
        return select(a == b, join_bits(unsigned(a), unsigned(b)).view(a.dtype), result)

    return apply


max_number, min_number = extremum(np.fmax, operator.and_), extremum(np.fmin, operator.or_)
max_or_nan, min_or_nan = extremum(np.maximum, operator.and_), extremum(np.minimum, operator.or_)


def fused_multiply_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    wide = np.longdouble if a.itemsize == 8 else np.float64
    return to_float(a.astype(wide) * b.astype(wide) + c.astype(wide), a.dtype)


def to_float(x: Lanes, dtype: DType) -> Lanes:
    """Rounds once, to nearest even."""
    if dtype == BF16 and x.dtype not in (F32, F16):
        # ml_dtypes goes through f32. Rounding that step to odd keeps the second rounding honest.
        if x.dtype.kind in "iu" and x.itemsize == 8:  # So would its step to f64 be.
            x = select(np.abs(x.astype(F64)) < 2**53, x, (x >> 11 | (x & 2047 != 0).astype(x.dtype)) << 11)
        x = x.astype(F64)
        single = x.astype(F32)
        inexact = np.isfinite(single) & (single != x)
        x = (single.view(I32) - (inexact & (np.abs(single) > np.abs(x))) | inexact).view(F32)
    return x.astype(dtype)


def to_integer(x: Lanes, dtype: DType) -> Lanes:
    """Truncates and saturates to a signed or unsigned type. NaN becomes zero."""
    x, limits = x.astype(F64), np.iinfo(dtype)
    result = np.fmax(select(np.isnan(x), np.float64(0), x), limits.min).astype(dtype)
    return select(x >= float(limits.max), dtype.type(limits.max), result).view(SIGNED[dtype.itemsize])


def zero_extend(x: Lanes, dtype: DType) -> Lanes:
    return unsigned(x).astype(dtype)


def sign_extend(x: Lanes, dtype: DType) -> Lanes:
    return -x.astype(dtype) if x.dtype == I1 else x.astype(dtype)


def truncate(x: Lanes, dtype: DType) -> Lanes:
    return (x & 1 if dtype == I1 else x).astype(dtype)


def flush_subnormal(x: Lanes) -> Lanes:
    return select(np.abs(x) < _limits(x.dtype).smallest_normal, np.copysign(x.dtype.type(0), x), x)


def flushing(function: Function) -> Function:
    """The `.ftz` form of an operation."""
    return lambda *operands: flush_subnormal(function(*map(flush_subnormal, operands)))


def round_to_tf32(x: Lanes) -> Lanes:
    """To nearest, with ties away from zero. The result is the bits, as an i32."""
    bits = x.view(I32)
    return select(np.isfinite(x), bits + 0x1000 & ~0x1FFF, select(np.isnan(x), np.int32(0x7FFFE000), bits))


def saturate(x: Lanes, dtype: DType) -> Lanes:
    """`cvt.rn.satfinite`: overflow gives the largest finite value."""
    largest = np.float32(_limits(dtype).max)
    return np.minimum(np.maximum(x.astype(F32), -largest), largest).astype(dtype)


def pack(*parts: Lanes) -> Lanes:
    """The integer that holds these values side by side, the first in its low bits."""
    size = parts[0].itemsize
    wide = UNSIGNED[size * len(parts)]
    shifted = (unsigned(part).astype(wide) << 8 * size * index for index, part in enumerate(parts))
    return functools.reduce(operator.or_, shifted).view(SIGNED[wide.itemsize])


def unpack(x: Lanes, dtype: DType, index: int) -> Lanes:
    return (unsigned(x) >> 8 * dtype.itemsize * index).astype(UNSIGNED[dtype.itemsize]).view(dtype)


def fp8_pair(dtype: DType) -> Function:
    """`cvt.rn.satfinite.e4m3x2.f32` and its e5m2 twin: the first operand goes in the high byte."""
    return lambda high, low: pack(saturate(low, dtype), saturate(high, dtype)).view(I16)


APPROXIMATIONS: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x.astype(F64))).astype(x.dtype),
    "div": operator.truediv,
}
"""The special-function unit. NumPy's results are within the hardware's error bounds, but not the same bits."""

FLOAT_COMPARISONS: dict[str, Function] = {
    "false": lambda a, b: np.False_,
    "oeq": operator.eq,
    "ogt": operator.gt,
    "oge": operator.ge,
    "olt": operator.lt,
    "ole": operator.le,
    "one": lambda a, b: (a < b) | (a > b),
    "ord": lambda a, b: (a == a) & (b == b),
    "ueq": lambda a, b: ~((a < b) | (a > b)),
    "ugt": lambda a, b: ~(a <= b),
    "uge": lambda a, b: ~(a < b),
    "ult": lambda a, b: ~(a >= b),
    "ule": lambda a, b: ~(a > b),
    "une": operator.ne,
    "uno": lambda a, b: (a != a) | (b != b),
    "true": lambda a, b: np.True_,
}
INTEGER_COMPARISONS: dict[str, Function] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "slt": operator.lt,
    "sle": operator.le,
    "sgt": operator.gt,
    "sge": operator.ge,
    "ult": lambda a, b: unsigned(a) < unsigned(b),
    "ule": lambda a, b: unsigned(a) <= unsigned(b),
    "ugt": lambda a, b: unsigned(a) > unsigned(b),
    "uge": lambda a, b: unsigned(a) >= unsigned(b),
}
"""Both tables are in the order in which MLIR numbers its predicates."""

"""The rows and columns of the edge-value table: element types, their awkward values, and the operations on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import tilec.language as tl

VALUES_PER_TYPE = 16
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
WIDE_INTEGERS = INTEGERS[4:]
WIDE_FLOATS = ("float32", "float64")
FLOATS = ("float16", "bfloat16", *WIDE_FLOATS)
BYTE_FLOATS = ("float8e4nv", "float8e5")
NUMBERS = (*INTEGERS, *FLOATS)
BITS = ("int1", *INTEGERS)
TYPES = (*FLOATS[::-1], *INTEGERS[::-1], *BYTE_FLOATS, "int1")


@dataclass(frozen=True)
class Op:
    expression: str
    """Of `x`, and of `y` if it is binary."""
    types: tuple[str, ...]
    triton_types: tuple[str, ...] | None = None
    """Where Triton accepts fewer than `types`."""
    is_binary: bool = False
    steps: int = 0
    """By how many steps of its type an approximate result may differ."""
    is_defined: Callable[[Any, Any, tl.dtype], bool] = lambda x, y, dtype: True
    """Whether Triton gives these operands a meaning. tilec's backends must agree even where it does not."""
    is_folded: bool = True


def edge_values(name: str) -> np.ndarray:
    dtype = getattr(tl, name)
    if name == "int1":
        return np.arange(VALUES_PER_TYPE) % 2 == 1
    if dtype.is_int():
        bits, low, high = dtype.primitive_bitwidth, dtype.get_int_min_value(), dtype.get_int_max_value()
        ties = [(1 << 24) + 1, (1 << 62) + (1 << 38) + 1]  # Rounding these to a float twice gives another answer.
        numbers = [0, 1, 2, 7, -1, -2, -7, bits - 1, bits, low + 1, 1 << bits - 1, high // 2, high - 1, high, *ties]
        return np.array([number % (1 << bits) for number in numbers], f"u{bits // 8}").view(dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    largest, infinity = float(info.max), math.inf if name != "float8e4nv" else float(info.max)
    small = [float(info.smallest_subnormal), float(info.smallest_normal), 1 + float(info.eps)]
    numbers = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, -100.0, 300.0, *small, largest, infinity, -infinity, math.nan]
    return np.array(numbers).astype(dtype.numpy)


def _divides(x: int, y: int, dtype: tl.dtype) -> bool:
    return y != 0 and not (y == -1 and x == dtype.get_int_min_value())


def _negates(x: int, y: int, dtype: tl.dtype) -> bool:
    """Under Triton, ptxas gives +32768, which no int16 holds."""
    return (x, dtype) != (-32768, tl.int16)


def _shifts(x: int, y: int, dtype: tl.dtype) -> bool:
    return 0 <= y < dtype.primitive_bitwidth


def _has_small_quotient(x: float, y: float, dtype: tl.dtype) -> bool:
    """Triton's remainder is `x - trunc(x / y) * y`, which holds while that is exact, and loses the sign of a zero."""
    return _is_normal(y, y, dtype) and math.isfinite(x) and y != 0 and abs(x / y) < 256 and math.fmod(x, y) != 0


def _is_normal(x: float, y: float, dtype: tl.dtype) -> bool:
    """Triton's library flushes subnormal numbers of fp32."""
    return not 0 < abs(x) < 2.0**-126


def _cast(target: str) -> Op:
    to = getattr(tl, target)

    def fits(x: float, y: float, dtype: tl.dtype) -> bool:
        if (dtype, to) == (tl.float8e5, tl.bfloat16):  # Triton's conversion knows neither infinity nor NaN.
            return math.isfinite(x)
        if not (dtype.is_floating() and target in INTEGERS):
            return True
        return math.isfinite(x) and to.get_int_min_value() <= math.trunc(x) <= to.get_int_max_value()

    if target in BYTE_FLOATS:
        return Op(f"x.to(tl.{target})", TYPES, ("float16", "bfloat16", "float32"))
    from_bytes = BYTE_FLOATS if target in FLOATS[:3] else ()
    return Op(f"x.to(tl.{target})", TYPES, ("int1", *NUMBERS, *from_bytes), is_defined=fits)


def _binary(expression: str, types: tuple[str, ...], **more: Any) -> Op:
    return Op(expression, types, is_binary=True, **more)


_APPROXIMATE = ("log", "log2", "sin", "cos", "erf", "exp2", "sqrt", "rsqrt", "exp", "sigmoid")
_PROPAGATE = "propagate_nan=tl.PropagateNan.ALL"
OPS = [
    *(_binary(f"x {symbol} y", NUMBERS) for symbol in "+-*"),
    *(_binary(f"x {symbol} y", ("int1", *NUMBERS)) for symbol in ("<", "<=", "==", "!=")),
    *(_binary(f"x {symbol} y", BITS) for symbol in "&|^"),
    *(_binary(f"x {symbol} y", INTEGERS, is_defined=_divides) for symbol in ("//", "%")),
    *(_binary(f"x {symbol} y", INTEGERS, is_defined=_shifts) for symbol in ("<<", ">>")),
    *(_binary(f"tl.{name}(x, y)", NUMBERS) for name in ("minimum", "maximum")),
    *(_binary(f"tl.{name}(x, y, {_PROPAGATE})", FLOATS) for name in ("minimum", "maximum")),
    _binary("x / y", NUMBERS, steps=2),
    _binary("x % y", FLOATS, is_defined=_has_small_quotient),
    _binary("tl.div_rn(x, y)", FLOATS, triton_types=("float32",)),
    _binary("tl.fma(x, y, x)", FLOATS),
    _binary("tl.umulhi(x, y)", WIDE_INTEGERS),
    _binary("tl.randint(x, y)", WIDE_INTEGERS, is_folded=False),
    _binary("tl.rand(x, y)", WIDE_INTEGERS, is_folded=False),
    _binary("tl.randn(x, y)", WIDE_INTEGERS, is_folded=False, steps=16),
    Op("-x", NUMBERS, is_defined=_negates),
    Op("~x", BITS),
    Op("tl.abs(x)", NUMBERS, is_defined=_negates),
    *(Op(f"tl.{name}(x)", FLOATS, WIDE_FLOATS, is_defined=_is_normal) for name in ("floor", "ceil")),
    *(Op(f"tl.{name}(x)", FLOATS, WIDE_FLOATS, steps=4, is_defined=_is_normal) for name in _APPROXIMATE),
    Op("tl.sqrt_rn(x)", FLOATS, ("float32",)),
    *map(_cast, TYPES),
    Op('x.to(tl.float16, fp_downcast_rounding="rtz")', ("float32",)),
    Op('x.to(tl.bfloat16, fp_downcast_rounding="rtz")', ("float32",)),
]

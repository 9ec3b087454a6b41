"""The one definition of each elementwise operator, on NumPy. Constant folding and the emulators share it.

Integers wrap, and are held as signed arrays (i1 as bool). Division by zero, and a shift by the width or more, give an
unspecified value. Floats round once, to nearest even; fp8 saturates.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from tilec import dtypes
from tilec.ir.declare import attribute
from tilec.ir.types import POINTER, element_name
from tilec.ir.upstream import FLOAT_PREDICATES, INTEGER_PREDICATES

Array: TypeAlias = NDArray[Any]
Dtype: TypeAlias = np.dtype[Any]
Operator: TypeAlias = Callable[..., Array]

_UNSIGNED: dict[int, Dtype] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_FP8_LIMITS = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


def dtype_named(element: str) -> Dtype:
    return dtypes.from_name("i64" if element == POINTER else element).numpy


def numpy_dtype(item: ir.Type | ir.Value) -> Dtype:
    return dtype_named(element_name(item))


def signed(x: Array) -> Array:
    """As a signed number, a true i1 is -1."""
    return np.asarray(-x.astype(np.int8)) if x.dtype == np.bool_ else x


def unsigned(x: Array) -> Array:
    return x.view(_UNSIGNED[x.itemsize])


def _wrap(x: Array, dtype: Dtype) -> Array:
    return (x & 1 if dtype == np.bool_ else x).astype(dtype, copy=False)


def _widen(x: Array) -> Array:
    return x.astype(np.float32) if x.itemsize < 4 else x


def _to_odd(nearest: Array, error: Array) -> Array:
    """Of the two floats around `nearest + error`, the odd one. Rounding that again is like rounding once."""
    moves = (np.abs(error) > 0) & (unsigned(np.asarray(nearest)) & 1 == 0)
    return np.where(moves, np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype)), nearest)


def round_float(x: Array, dtype: Dtype) -> Array:
    """Converts between any two float types."""
    if x.dtype == dtype:
        return x
    if x.itemsize == 8 and dtype.itemsize < 4:
        nearest = x.astype(np.float32)
        x = _to_odd(nearest, x - nearest)
    x = _widen(x)
    if dtype.itemsize == 1:
        limit = _FP8_LIMITS[dtype.name]
        x = np.clip(x, -limit, limit)
    return x.astype(dtype, copy=False)


def integer_to_float(x: Array, dtype: Dtype) -> Array:
    if dtype.itemsize >= 4:
        return x.astype(dtype)
    if x.itemsize < 8:
        return round_float(x.astype(np.float64), dtype)
    high, low = (x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)
    return round_float(_to_odd(*_two_sum(high, low)), dtype)


def float_to_integer(x: Array, dtype: Dtype) -> Array:
    """Truncates and saturates; NaN gives 0. `dtype` may be unsigned."""
    limits, whole = np.iinfo(dtype), np.trunc(x.astype(np.float64))
    above = whole >= float(limits.max + 1)
    inside = np.where(above | np.isnan(whole), 0.0, np.maximum(whole, float(limits.min)))
    return np.where(above, dtype.type(limits.max), inside.astype(dtype))


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _exact_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.itemsize == 8:
        return np.asarray(np.frompyfunc(_exact_fma, 3, 1)(a, b, c), np.float64)
    product = a.astype(np.float64) * b.astype(np.float64)
    return round_float(_to_odd(*_two_sum(product, c.astype(np.float64))), a.dtype)


def _extreme(pick: Operator, merge_bits: Operator) -> Operator:
    """Equal floats differ at most in the sign of a zero, which merging their bits settles."""
    return lambda a, b: np.where(a == b, merge_bits(unsigned(a), unsigned(b)).view(a.dtype), pick(a, b))


def _divisor(b: Array) -> Array:
    """Dividing by zero is dividing by one, as in the lowering."""
    return np.asarray(b + (b == 0))


def _quotient(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // _divisor(b))


_ON_SIGNED: dict[str, Operator] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _quotient,
    "arith.remsi": np.fmod,
    "arith.shrsi": np.right_shift,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "math.absi": np.abs,
}
_ON_UNSIGNED: dict[str, Operator] = {
    "arith.divui": lambda a, b: a // _divisor(b),
    "arith.remui": np.remainder,
    "arith.shli": np.left_shift,
    "arith.shrui": np.right_shift,
    "arith.minui": np.minimum,
    "arith.maxui": np.maximum,
}
# Narrow floats compute in f32, which has enough bits for the second rounding to do no harm.
_ON_FLOATS: dict[str, Operator] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.minnumf": _extreme(np.fmin, np.bitwise_or),
    "arith.maxnumf": _extreme(np.fmax, np.bitwise_and),
    "arith.minimumf": _extreme(np.minimum, np.bitwise_or),
    "arith.maximumf": _extreme(np.maximum, np.bitwise_and),
    "math.sqrt": np.sqrt,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
}
_TRANSCENDENTAL: dict[str, Operator] = {
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.sin": np.sin,
    "math.cos": np.cos,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.erf": lambda x: np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64),
}
_AS_THEY_ARE: dict[str, Operator] = {
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.select": np.where,
    "arith.negf": np.negative,
    "math.absf": np.abs,
    "math.fma": fma,
}
_CASTS: dict[str, Callable[[Array, Dtype], Array]] = {
    "arith.extsi": lambda x, dtype: signed(x).astype(dtype),
    "arith.extui": lambda x, dtype: unsigned(x).astype(dtype),
    "arith.trunci": _wrap,
    "arith.extf": round_float,
    "arith.truncf": round_float,
    "arith.sitofp": lambda x, dtype: integer_to_float(signed(x), dtype),
    "arith.uitofp": lambda x, dtype: integer_to_float(unsigned(x), dtype),
    "arith.fptosi": lambda x, dtype: _widen(x) <= -1 if dtype == np.bool_ else float_to_integer(x, dtype),
    "arith.fptoui": lambda x, dtype: (
        _widen(x) >= 1 if dtype == np.bool_ else float_to_integer(x, _UNSIGNED[dtype.itemsize]).view(dtype)
    ),
    "arith.bitcast": lambda x, dtype: x.view(dtype),
}
_RELATIONS: dict[str, Operator] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

SUPPORTED: frozenset[str] = frozenset(
    {*_ON_SIGNED, *_ON_UNSIGNED, *_ON_FLOATS, *_TRANSCENDENTAL, *_AS_THEY_ARE, *_CASTS, "arith.cmpi", "arith.cmpf"}
)


def _integer_comparison(predicate: str) -> Operator:
    relation, view = _RELATIONS[predicate[-2:]], unsigned if predicate[0] == "u" else signed
    return lambda a, b: relation(view(a), view(b))


def _float_comparison(predicate: str) -> Operator:
    def compare(a: Array, b: Array) -> Array:
        a, b = _widen(a), _widen(b)
        if predicate[0] == "o" and predicate != "ord":
            return _RELATIONS[predicate[1:]](a, b)
        unordered: Array = np.isnan(a) | np.isnan(b)
        if predicate in ("true", "false"):
            return np.full_like(unordered, predicate == "true")
        if predicate in ("ord", "uno"):
            return unordered if predicate == "uno" else ~unordered
        return np.asarray(unordered | _RELATIONS[predicate[1:]](a, b))

    return compare


def _definition(name: str, dtype: Dtype, predicate: str) -> Operator:
    if name in _AS_THEY_ARE:
        return _AS_THEY_ARE[name]
    if name in _CASTS:
        return lambda x: _CASTS[name](x, dtype)
    if name in _ON_SIGNED and dtype != np.bool_:
        return _ON_SIGNED[name]
    if name in _ON_SIGNED:
        return lambda *xs: _wrap(_ON_SIGNED[name](*map(signed, xs)), dtype)
    if name in _ON_UNSIGNED:
        return lambda *xs: _wrap(_ON_UNSIGNED[name](*map(unsigned, xs)), dtype)
    if name in _ON_FLOATS:
        return lambda *xs: round_float(_ON_FLOATS[name](*map(_widen, xs)), dtype)
    if name in _TRANSCENDENTAL:
        return lambda x: round_float(_TRANSCENDENTAL[name](x.astype(np.float64)), dtype)
    return {"arith.cmpi": _integer_comparison, "arith.cmpf": _float_comparison}[name](predicate)


def operator_named(name: str, result: Dtype, predicate: str = "") -> Operator:
    """The meaning of one of the `SUPPORTED` ops. It takes arrays, 0-d ones included, and never warns."""
    definition = _definition(name, result, predicate)

    def operator(*operands: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(definition(*operands))

    return operator


def operator_of(op: ir.Operation) -> Operator:
    """Holds no handle to `op`, so it may outlive the IR."""
    name = op.operation.name
    predicates = {"arith.cmpi": INTEGER_PREDICATES, "arith.cmpf": FLOAT_PREDICATES}.get(name)
    return operator_named(name, numpy_dtype(op.result), predicates[attribute(op, "predicate")] if predicates else "")

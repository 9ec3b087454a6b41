"""NVIDIA's libdevice on NumPy, for both emulators.

Floats arrive and leave as float arrays, and integers as signed arrays. Approximate functions are computed in double
precision, so they match the GPU only to within its stated error.
"""

import ctypes
import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilec.ir.semantics import Array, Operator, float_to_integer, fma, operator_named, unsigned

__all__ = ["LIBDEVICE"]

LIBDEVICE: dict[str, Operator] = {}


def _define(name: str, result: DTypeLike, function: Callable[..., Any]) -> None:
    def call(*operands: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(function(*map(np.asarray, operands))).astype(result, copy=False)

    LIBDEVICE[f"__nv_{name}"] = call


def _each(function: Callable[..., Any], result: DTypeLike = np.float64) -> Operator:
    """Lifts a function of Python numbers to arrays."""
    return lambda *operands: np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), result)


def _in_double(function: Operator) -> Operator:
    return lambda *operands: function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in operands))


# Real functions, each as `name` for doubles and `namef` for floats.


@functools.cache
def _c_function(name: str) -> Callable[..., float]:
    function = ctypes.CDLL(None)[name]
    function.restype = ctypes.c_double
    return function


def _from_c(name: str) -> Operator:
    """The C library's function. NumPy lacks these, and Python's `math` raises where C gives infinity or NaN."""
    return _each(lambda *xs: _c_function(name)(*(ctypes.c_double(x) if isinstance(x, float) else x for x in xs)))


def _normcdfinv(p: float) -> float:
    return NormalDist().inv_cdf(p) if 0 < p < 1 else {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)


def _erfinv(x: float) -> float:
    root = -_normcdfinv((1 - abs(x)) / 2) / math.sqrt(2)
    if abs(x) < 0.5:  # The subtraction lost low bits, which a Newton step restores.
        root -= (math.erf(root) - abs(x)) * math.exp(root * root) * math.sqrt(math.pi) / 2
    return math.copysign(root, x)


def _erfcx(x: Array) -> Array:
    series = sum(math.prod(range(1, 2 * n, 2)) * (-0.5 / (x * x)) ** n for n in range(9))
    return np.where(x < 25, np.exp(x * x) * _from_c("erfc")(x), series / (x * math.sqrt(math.pi)))


def _bessel_i1(x: float) -> float:
    term, total, k = x / 2, 0.0, 0
    while abs(term) > abs(total) * 1e-17:
        total, k = total + term, k + 1
        term *= x * x / (4 * k * (k + 1))
    return total or x


def _sinpi(x: Array) -> Array:
    whole = np.rint(x)
    return np.where(x == whole, x * 0, np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2)))


def _norm(*xs: Array) -> Array:
    return functools.reduce(np.hypot, xs)


_REAL: dict[str, Operator] = {
    **{name: getattr(np, name) for name in (
        "fabs", "floor", "ceil", "trunc", "rint", "sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10",
        "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2", "asinh", "acosh",
        "atanh", "hypot", "pow", "fmod", "copysign", "ldexp",
    )},
    **{name: _from_c(name) for name in (
        "erf", "erfc", "lgamma", "tgamma", "remainder", "round", "logb", "fdim", "j0", "j1", "jn", "y0", "y1", "yn",
    )},
    "nearbyint": np.rint,
    "scalbn": np.ldexp,
    "powi": np.pow,
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "sinpi": _sinpi,
    "cospi": lambda x: _sinpi(0.5 - np.abs(np.fmod(x, 2))),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *xs: 1 / _norm(*xs)),
    "cyl_bessel_i0": np.i0,
    "cyl_bessel_i1": _each(_bessel_i1),
    "erfinv": _each(_erfinv),
    "erfcinv": lambda x: -_each(_normcdfinv)(x / 2) / math.sqrt(2),
    "erfcx": _erfcx,
    "normcdf": lambda x: _from_c("erfc")(-x / math.sqrt(2)) / 2,
    "normcdfinv": _each(_normcdfinv),
}  # fmt: skip


def _ilogb(x: Array) -> Array:
    return np.select([np.isinf(x), np.isnan(x) | (x == 0)], [2**31 - 1, -(2**31)], np.frexp(x)[1] - 1)


def _define_real_functions(suffix: str, letter: str, dtype: np.dtype[Any]) -> None:
    for name, function in _REAL.items():
        _define(name + suffix, dtype, _in_double(function))
    _define(f"fma{suffix}", dtype, fma)
    _define(f"fmin{suffix}", dtype, operator_named("arith.minnumf", dtype))
    _define(f"fmax{suffix}", dtype, operator_named("arith.maxnumf", dtype))
    _define(f"nextafter{suffix}", dtype, np.nextafter)
    _define(f"ilogb{suffix}", np.int32, _ilogb)
    _define(f"llrint{suffix}", np.int64, _to_integer(np.rint, np.int64))
    _define(f"llround{suffix}", np.int64, _to_integer(_REAL["round"], np.int64))
    for name in ("isnan", "isinf", "signbit"):
        _define(name + letter, np.int32, getattr(np, name))
    _define("finitef" if suffix else "isfinited", np.int32, np.isfinite)


# Arithmetic and conversions in a chosen rounding mode.

_TO_WHOLE: dict[str, Operator] = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}
_INTEGERS = {"int": np.int32, "uint": np.uint32, "ll": np.int64, "ull": np.uint64}


def _to_integer(to_whole: Operator, dtype: DTypeLike) -> Operator:
    return lambda x: float_to_integer(np.asarray(to_whole(x)), np.dtype(dtype))


def _rounded(mode: str, to_nearest: Operator, exact: Callable[..., Fraction]) -> Operator:
    """Steps from the nearest result to its neighbour, where the exact one says that `mode` wants that."""

    def error_sign(nearest: float, *operands: float) -> int:
        try:
            value = exact(*map(Fraction, operands))
        except (ValueError, OverflowError, ZeroDivisionError):  # Infinities and NaN need no rounding.
            return 0
        return (value > nearest) - (value < nearest)

    def compute(*operands: Array) -> Array:
        nearest = np.asarray(to_nearest(*operands))
        side = _each(error_sign)(nearest, *operands)
        wanted = {"rd": -1, "ru": 1, "rz": -np.sign(nearest)}[mode]
        neighbour = np.nextafter(nearest, (side * np.inf).astype(nearest.dtype))
        return np.where((side == wanted) & (side != 0), neighbour, nearest)

    return to_nearest if mode == "rn" else compute


def _root(x: Fraction) -> Fraction:
    """Exact for a square, and otherwise nearer to the root than any double is."""
    scale = 2**600
    return Fraction(math.isqrt(x.numerator * x.denominator * scale**2), x.denominator * scale)


def _converter(source: DTypeLike, result: DTypeLike) -> Operator:
    return lambda x: x.view(source).astype(result)


def _define_rounded_functions(mode: str, letter: str, word: str, dtype: DTypeLike) -> None:
    arithmetic: dict[str, tuple[Operator, Callable[..., Fraction]]] = {
        f"{letter}add": (np.add, operator.add),
        f"{letter}sub": (np.subtract, operator.sub),
        f"{letter}mul": (np.multiply, operator.mul),
        f"{letter}div": (np.divide, operator.truediv),
        f"{letter}rcp": (np.reciprocal, lambda x: 1 / x),
        f"{letter}sqrt": (np.sqrt, _root),
        "fmaf" if letter == "f" else "fma": (fma, lambda a, b, c: a * b + c),
    }
    for name, (to_nearest, exact) in arithmetic.items():
        _define(f"{name}_{mode}", dtype, _rounded(mode, to_nearest, exact))
    for name, integer in _INTEGERS.items():
        _define(f"{word}2{name}_{mode}", f"i{np.dtype(integer).itemsize}", _to_integer(_TO_WHOLE[mode], integer))
        convert = _rounded(mode, _converter(integer, dtype), Fraction)
        _define(f"{name}2{word}_{mode}", dtype, _on_unsigned(convert) if name[0] == "u" else convert)


# Integers and bits.


def _on_unsigned(function: Operator) -> Operator:
    return lambda *operands: function(*map(unsigned, operands))


def _byte_perm(low: int, high: int, selector: int) -> int:
    source = (high << 32 | low).to_bytes(8, "little")
    return int.from_bytes([source[selector >> 4 * i & 7] for i in range(4)], "little")


def _low_24(x: int) -> int:
    return (x + 2**23) % 2**24 - 2**23


def _define_integer(name: str, function: Callable[..., int], bits: int = 32, is_unsigned: bool = False) -> None:
    lifted = _each(lambda *numbers: function(*numbers) % 2**bits, np.uint64)
    _define(name, f"i{bits // 8}", _on_unsigned(lifted) if is_unsigned else lifted)


def _define_bit_functions(suffix: str, bits: int) -> None:
    _define_integer(f"clz{suffix}", lambda x: bits - x.bit_length(), is_unsigned=True)
    _define_integer(f"popc{suffix}", int.bit_count, is_unsigned=True)
    _define_integer(f"ffs{suffix}", lambda x: (x & -x).bit_length())
    _define_integer(f"brev{suffix}", lambda x: int(f"{x:0{bits}b}"[::-1], 2), bits, is_unsigned=True)
    _define_integer(f"{suffix}abs", abs, bits)


def _mulhi(a: Array, b: Array) -> Array:
    """Random numbers spend their time here, so it avoids Python's integers."""
    wide = f"{a.dtype.kind}8"
    return np.asarray(a.astype(wide) * b.astype(wide) >> 32)


def _define_integer_functions() -> None:
    _define_bit_functions("", 32)
    _define_bit_functions("ll", 64)
    for prefix, is_unsigned in (("", False), ("u", True)):
        _define(f"{prefix}mulhi", np.int32, _on_unsigned(_mulhi) if is_unsigned else _mulhi)
        _define_integer(f"{prefix}mul64hi", lambda a, b: a * b >> 64, 64, is_unsigned)
        _define_integer(f"{prefix}hadd", lambda a, b: a + b >> 1, 32, is_unsigned)
        _define_integer(f"{prefix}rhadd", lambda a, b: a + b + 1 >> 1, 32, is_unsigned)
        _define_integer(f"{prefix}sad", lambda a, b, c: abs(a - b) + c, 32, is_unsigned)
    _define_integer("mul24", lambda a, b: _low_24(a) * _low_24(b))
    _define_integer("umul24", lambda a, b: (a % 2**24) * (b % 2**24))
    _define_integer("byte_perm", _byte_perm, is_unsigned=True)


def _define_reinterpretations() -> None:
    for name, dtype in {
        "int_as_float": "f4", "uint_as_float": "f4", "float_as_int": "i4", "float_as_uint": "i4",
        "longlong_as_double": "f8", "double_as_longlong": "i8",
    }.items():  # fmt: skip
        _define(name, dtype, operator.methodcaller("view", dtype))
    _define("double2loint", np.int32, lambda x: x.view(np.int64))
    _define("double2hiint", np.int32, lambda x: x.view(np.int64) >> 32)
    _define("hiloint2double", np.float64, lambda high, low: (high.astype(np.int64) << 32 | unsigned(low)).view("f8"))


def _high_half(x: Array) -> Array:
    return np.asarray(x.view(np.int64) >> 32 << 32).view(np.float64)


def _define_all() -> None:
    _define_real_functions("f", "f", np.dtype(np.float32))
    _define_real_functions("", "d", np.dtype(np.float64))
    for name in ("sin", "cos", "tan", "tanh", "log", "log2", "log10", "exp", "exp10", "pow"):
        _define(f"fast_{name}f", np.float32, _in_double(_REAL[name]))
    _define("fast_fdividef", np.float32, np.divide)
    _define("frsqrt_rn", np.float32, _in_double(_REAL["rsqrt"]))
    _define("saturatef", np.float32, lambda x: np.fmin(np.fmax(x, 0), 1))
    _define("rcp64h", np.float64, lambda x: _high_half(1 / _high_half(x)))
    for mode in _TO_WHOLE:
        _define_rounded_functions(mode, "f", "float", np.float32)
        _define_rounded_functions(mode, "d", "double", np.float64)
        _define(f"double2float_{mode}", np.float32, _rounded(mode, _converter("f8", "f4"), Fraction))
    _define_integer_functions()
    _define_reinterpretations()


_define_all()

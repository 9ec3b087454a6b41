"""Elementwise mathematics. Narrow floats are computed in fp32 and keep their type; integers give fp32."""

from collections.abc import Callable

from tilec import dtypes
from tilec.errors import CompilationError
from tilec.language.arithmetic import operator, where
from tilec.language.casts import bits_of, convert, filled, reinterpret
from tilec.language.emitter import emit, to_tensor
from tilec.language.promotion import as_type, common_type, operation_type, promote, widen_narrow_float
from tilec.language.shapes import stretch_all
from tilec.language.values import Operand, constant_int, describe, method, tensor

__all__ = [
    "abs", "ceil", "cos", "div_rn", "erf", "exp", "exp2", "fdiv", "floor", "fma", "log", "log2", "rsqrt", "sigmoid",
    "sin", "sqrt", "sqrt_rn", "umulhi",
]  # fmt: skip


def _number(x: Operand) -> tensor:
    value = to_tensor(x)
    if value.dtype.is_ptr():
        raise CompilationError(f"expected numbers, not {describe(value)}; is a tl.load missing?")
    return value


def _in_full_precision(compute: Callable[..., tensor], *operands: Operand) -> tensor:
    """The operands have one type."""
    values = [_number(operand) for operand in operands]
    dtype = values[0].dtype if values[0].dtype.is_floating() else dtypes.float32
    return convert(compute(*stretch_all(*(widen_narrow_float(convert(x, dtype)) for x in values))), dtype)


def _unary(name: str, x: Operand) -> tensor:
    return _in_full_precision(lambda wide: emit(f"math.{name}", [wide]), x)


def _from_libdevice(single: str, double: str, *operands: Operand) -> tensor:
    def call(*wide: tensor) -> tensor:
        return emit("tile.extern", wide, symbol=f"__nv_{double if wide[0].dtype.is_fp64() else single}")

    return _in_full_precision(call, *operands)


@method
def exp(x: Operand) -> tensor:
    """e to the power `x`; approximate in fp32."""
    return _unary("exp", x)


@method
def exp2(x: Operand) -> tensor:
    """2 to the power `x`; approximate in fp32."""
    return _unary("exp2", x)


@method
def log(x: Operand) -> tensor:
    """The natural logarithm."""
    return _unary("log", x)


@method
def log2(x: Operand) -> tensor:
    """The logarithm to base 2."""
    return _unary("log2", x)


@method
def sin(x: Operand) -> tensor:
    """The sine of an angle in radians."""
    return _unary("sin", x)


@method
def cos(x: Operand) -> tensor:
    """The cosine of an angle in radians."""
    return _unary("cos", x)


@method
def sqrt(x: Operand) -> tensor:
    """The square root; approximate in fp32."""
    return _unary("sqrt", x)


@method
def sqrt_rn(x: Operand) -> tensor:
    """The square root, correctly rounded."""
    return _from_libdevice("fsqrt_rn", "dsqrt_rn", x)


@method
def rsqrt(x: Operand) -> tensor:
    """`1 / sqrt(x)`; approximate."""
    return _unary("rsqrt", x)


@method
def erf(x: Operand) -> tensor:
    """The error function."""
    return _unary("erf", x)


@method
def floor(x: Operand) -> tensor:
    """Rounds down to a whole number, as a float."""
    return _unary("floor", x)


@method
def ceil(x: Operand) -> tensor:
    """Rounds up to a whole number, as a float."""
    return _unary("ceil", x)


@method
def sigmoid(x: Operand) -> tensor:
    """`1 / (1 + exp(-x))`."""
    return _in_full_precision(lambda wide: 1 / (1 + exp(emit("arith.negf", [wide]))), x)


@method
def abs(x: Operand) -> tensor:
    """The magnitude, in the same type. The most negative integer stays as it is."""
    value = _number(x)
    if value.dtype.is_fp8():
        return reinterpret(bits_of(value) & 0x7F, value.dtype)
    if value.dtype.is_int_unsigned():
        return value
    return emit("math.absf" if value.dtype.is_floating() else "math.absi", [value])


setattr(tensor, "__abs__", abs)  # noqa: B010


def fdiv(x: Operand, y: Operand, ieee_rounding: bool = False, approx: bool = False) -> tensor:
    """`x / y` in the operands' own type; approximate in fp32, unless `ieee_rounding`. `approx` changes nothing."""
    return div_rn(x, y) if ieee_rounding else _in_full_precision(lambda a, b: a / b, *promote(x, y))


def div_rn(x: Operand, y: Operand) -> tensor:
    """`x / y`, correctly rounded."""
    return _from_libdevice("fdiv_rn", "ddiv_rn", *promote(x, y))


def fma(x: Operand, y: Operand, z: Operand) -> tensor:
    """`x * y + z` with one rounding. A Python float beside narrower types gives fp32."""
    a, b, c = _number(x), _number(y), _number(z)
    dtype = common_type(common_type(c.dtype, a.dtype), b.dtype)
    a, b, c = stretch_all(*(convert(operand, dtype) for operand in (a, b, c)))
    if dtype.is_int():
        return convert(a * b + c, dtype)
    if dtype.is_fp8():
        return _in_full_precision(fma, a, b, c)
    return emit("math.fma", [a, b, c])


def umulhi(x: Operand, y: Operand) -> tensor:
    """The upper half of the product of two 32-bit or 64-bit integers, both read as unsigned."""
    a, b = promote(to_tensor(x), to_tensor(y))
    if not a.dtype.is_int() or a.dtype.primitive_bitwidth < 32:
        raise CompilationError(f"tl.umulhi needs integers of 32 or 64 bits, not {a.dtype}")
    if a.dtype.primitive_bitwidth == 64:
        return emit("tile.extern", stretch_all(a, b), symbol="__nv_umul64hi")
    wide_a, wide_b = (convert(convert(operand, dtypes.uint32), dtypes.uint64) for operand in (a, b))
    return convert(wide_a * wide_b >> 32, a.dtype)


def _whole_power(base: tensor, exponent: int) -> tensor:
    if exponent < 2:
        return base if exponent else filled(1, base)
    root = _whole_power(base, exponent // 2)
    power: tensor = root * root * base if exponent % 2 else root * root
    return power


@operator("pow")
def _power(x: Operand, y: Operand) -> tensor:
    dtype = operation_type(x, y)
    base = _number(as_type(x, dtype))
    exponent = y.known if isinstance(y, tensor) else y
    if isinstance(exponent, int) and 0 <= exponent <= (64 if dtype.is_int() else 4):
        return _whole_power(base, constant_int(y, "the exponent"))
    if dtype.is_floating():
        return _from_libdevice("powf", "pow", base, as_type(y, dtype))
    if isinstance(x, int) and x == 2:
        return where(y < dtype.primitive_bitwidth, 1 << y, 0)
    raise CompilationError("a power of integers needs the base 2, or a constant exponent from 0 to 64; cast to a float")

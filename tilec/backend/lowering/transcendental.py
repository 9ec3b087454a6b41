"""Division, exponentials and the other functions of floats, by the special-function unit or by libdevice."""

import math

from mlir import ir

from tilec.backend.lowering.context import (
    Context,
    Operator,
)
from tilec.errors import CompilationError
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma
from tilec.ir.locations import source_location
from tilec.ir.module import options_of
from tilec.ir.ops import Fold
from tilec.ir.traverse import (
    applies,
    arithmetic_of,
    constant_behind,
    is_elementwise,
    ops_in,
    producer,
    users,
)
from tilec.ir.types import element_name, named
from tilec.ir.upstream import Arithmetic

_APPROXIMATE = {
    "divf": "nvvm.div.full",
    "exp2": "nvvm.ex2.approx.ftz",
    "sqrt": "nvvm.sqrt.approx.f",
    "rsqrt": "nvvm.rsqrt.approx.f",
}
_USES_OF_A_RECIPROCAL = 16


def library(lower: Context, symbol: str, type_: ir.Type) -> Operator:
    return lambda *values: lower.emit.remember((symbol, *values), lambda: lower.call(symbol, values, type_).result)


def transcendental(lower: Context, op: Arithmetic) -> Operator:
    emit, name, element = lower.emit, op.operator, element_name(op.result)
    if element not in ("f32", "f64"):
        raise CompilationError(f"{op.name} takes f32 or f64, not {element}", source_location(op))
    may_flush = options_of(lower.module).enable_reflect_ftz
    if element == "f32" and name == "exp2" and not may_flush:
        return lambda x: emit.intrinsic("nvvm.ex2.approx", [x], emit.f32)
    if element == "f32" and name == "exp":
        # Keeping subnormal results takes three more instructions, too many for a softmax that feeds a dot.
        exp2 = (
            _APPROXIMATE["exp2"] if (may_flush and _feeds_a_dot(op.result)) or _drowns(op.result) else "nvvm.ex2.approx"
        )
        return lambda x: emit.intrinsic(exp2, [emit.arith("mulf", x, math.log2(math.e))], emit.f32)
    if element == "f32" and _is_sigmoid(op):
        return lambda a, b: emit.arith("mulf", a, _reciprocal_of_large(lower, b))
    if element == "f32" and name in _APPROXIMATE:
        return lambda *values: emit.intrinsic(_APPROXIMATE[name], values, emit.f32)
    function = "fmod" if name == "remf" else name
    return library(lower, f"__nv_{function}{'f' * (element == 'f32')}", named(element))


def _feeds_a_dot(value: ir.Value) -> bool:
    """Whether a dot takes the value, narrowed, as its first operand."""
    narrowed = (op.result for op in users(value) if applies(op, "truncf"))
    return any(isinstance(op, AnyMma) and op.a == tile for tile in narrowed for op in users(tile))


def _is_sigmoid(op: Arithmetic) -> bool:
    """Whether it divides by a constant of 1 or more plus an exponential, which can never be too small to invert."""
    total = arithmetic_of(op.rhs, "addf") if op.operator == "divf" else None
    pairs = ((total.lhs, total.rhs), (total.rhs, total.lhs)) if total else ()
    return any((constant_behind(one) or 0) >= 1 and arithmetic_of(power, "exp", "exp2") for one, power in pairs)


def _reciprocal_of_large(lower: Context, value: ir.Value) -> ir.Value:
    """The instruction flushes a subnormal result, so it is given a quarter of the value."""
    emit = lower.emit
    return emit.arith(
        "mulf", emit.intrinsic("nvvm.rcp.approx.ftz.f", [emit.arith("mulf", value, 0.25)], emit.f32), 0.25
    )


def _drowns(value: ir.Value) -> bool:
    """Whether no use could tell a subnormal from zero, as in a sigmoid's `1 + exp(x)`."""

    def adds_far_more(op: Op) -> bool:
        return applies(op, "addf", "subf") and any(abs(constant_behind(each) or 0) >= 2**-100 for each in op.operands)

    return all(adds_far_more(op) or (applies(op, "truncf") and element_name(op.result) == "f16") for op in users(value))


def divides_whole_tile(op: Arithmetic, divisors: list[ir.Value]) -> bool:
    """Whether few divisors serve a tile that is all in registers anyway, as one that is held across a reduction is."""
    if len(set(divisors)) * _USES_OF_A_RECIPROCAL > len(divisors):
        return False
    maker = producer(op.lhs)
    if maker is None or maker.block != op.block or not is_elementwise(maker):
        return True
    ops = ops_in(op.block)
    return any(isinstance(between, Fold) for between in ops[ops.index(maker) : ops.index(op)])


def divide_by_few(
    lower: Context, divide: Operator, dividends: list[ir.Value], divisors: list[ir.Value]
) -> list[ir.Value]:
    """A division is a reciprocal and three multiplications, two of which only matter if the reciprocal overflows."""
    emit = lower.emit
    reciprocals = {divisor: divide(emit.constant(1, emit.f32), divisor) for divisor in dict.fromkeys(divisors)}
    exponents = (emit.arith("andi", lower.pack.bitcast(divisor, emit.i32), 0x7F800000) for divisor in reciprocals)
    are_normal = emit.both(*(emit.compare("ne", exponent, 0) for exponent in exponents))

    def multiply() -> list[ir.Value]:
        return [emit.arith("mulf", a, reciprocals[b]) for a, b in zip(dividends, divisors, strict=True)]

    return emit.either(
        are_normal, multiply, lambda: list(map(divide, dividends, divisors)), [emit.f32] * len(dividends)
    )

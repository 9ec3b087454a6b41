"""Exponentials and the other functions of floats, by the special-function unit or by libdevice."""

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
from tilec.ir.traverse import (
    applies,
    constant_behind,
    users,
)
from tilec.ir.types import element_name, named
from tilec.ir.upstream import Arithmetic

_APPROXIMATE = {
    "exp2": "nvvm.ex2.approx.ftz",
    "sqrt": "nvvm.sqrt.approx.f",
    "rsqrt": "nvvm.rsqrt.approx.f",
}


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
    if element == "f32" and name in _APPROXIMATE:
        return lambda *values: emit.intrinsic(_APPROXIMATE[name], values, emit.f32)
    function = "fmod" if name == "remf" else name
    return library(lower, f"__nv_{function}{'f' * (element == 'f32')}", named(element))


def _feeds_a_dot(value: ir.Value) -> bool:
    """Whether a dot takes the value, narrowed, as its first operand."""
    narrowed = (op.result for op in users(value) if applies(op, "truncf"))
    return any(isinstance(op, AnyMma) and op.a == tile for tile in narrowed for op in users(tile))


def _drowns(value: ir.Value) -> bool:
    """Whether no use could tell a subnormal from zero, as in a sigmoid's `1 + exp(x)`."""

    def adds_far_more(op: Op) -> bool:
        return applies(op, "addf", "subf") and any(abs(constant_behind(each) or 0) >= 2**-100 for each in op.operands)

    return all(adds_far_more(op) or (applies(op, "truncf") and element_name(op.result) == "f16") for op in users(value))

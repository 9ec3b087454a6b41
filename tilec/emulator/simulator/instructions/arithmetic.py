"""Elementwise ops of the `arith` and `llvm` dialects, and constants."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from mlir import ir

from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.instructions import numerics
from tilec.emulator.simulator.instructions.numerics import Function, on_unsigned
from tilec.emulator.simulator.op import Op, Rule, ignore
from tilec.emulator.simulator.values import (
    I1,
    I8,
    SIGNED,
    UNSIGNED,
    DType,
    Lanes,
    Slot,
    Unsupported,
    Value,
    split_top_level,
    unsigned,
)


def elementwise(function: Function) -> Rule:
    def rule(b: Builder, op: Op) -> Value:
        dtype = op.type.element
        return tuple([b.pure(function, dtype, *sources) for sources in zip(*op.operands, strict=True)])

    return rule


def _integer(function: Function) -> Rule:
    """NumPy's arithmetic on booleans is not modulo 2, so i1 is widened to 0 or -1 and narrowed again."""

    def on_bits(*bits: Lanes) -> Lanes:
        result = function(*(numerics.sign_extend(bit, I8) for bit in bits))
        return result if result.dtype == I1 else numerics.truncate(result, I1)

    plain, widened = elementwise(function), elementwise(on_bits)
    return lambda b, op: (widened if b.dtypes[op.operands[0][0]] == I1 else plain)(b, op)


def cast(function: Callable[[Lanes, DType], Lanes]) -> Rule:
    def rule(b: Builder, op: Op) -> Value:
        dtype = op.type.element
        return tuple([b.pure(lambda x: function(x, dtype), dtype, slot) for slot in op.operands[0]])

    return rule


def _by_predicate(rules: list[Rule]) -> Rule:
    return lambda b, op: rules[op.get("predicate")](b, op)


def _select(b: Builder, op: Op) -> Value:
    conditions, chosen, others = op.operands
    conditions *= len(chosen) // len(conditions)
    return tuple([b.pure(numerics.select, b.dtypes[x], c, x, y) for c, x, y in zip(conditions, chosen, others)])


def _extended_product(view: Function) -> Rule:
    low = elementwise(operator.mul)
    high = elementwise(lambda x, y: numerics.multiply_high(view(x), view(y)).view(x.dtype))
    return lambda b, op: (*(low(b, op) or ()), *(high(b, op) or ()))


def _scalar_constant(b: Builder, attribute: Any, dtype: DType) -> Slot:
    if dtype == I1 or dtype in SIGNED.values():
        return b.integer(int(attribute.value), dtype)
    return b.constant(dtype.type(attribute.value))


def _constant(b: Builder, op: Op) -> Value:
    attribute, leaves = op.raw.attributes["value"], op.type.leaves
    if not op.type.members:
        return (_scalar_constant(b, attribute, leaves[0]),)
    if not isinstance(attribute, ir.DenseElementsAttr):
        raise Unsupported(f"the constant {attribute}")
    if attribute.is_splat:
        return (_scalar_constant(b, attribute.get_splat_value(), leaves[0]),) * len(leaves)
    # The bindings cannot index dense f16 or bf16 elements, but they can parse each one.
    text = str(attribute)
    items = split_top_level(text[text.index("[") + 1 : text.index("]")], "[", "]")
    suffix = "" if leaves[0] == I1 else f" : {attribute.type.element_type}"
    return tuple(_scalar_constant(b, ir.Attribute.parse(item + suffix), leaves[0]) for item in items)


def _zero(b: Builder, op: Op) -> Value:
    return tuple(b.integer(0, leaf) for leaf in op.type.leaves)


def _undefined(b: Builder, op: Op) -> Value:
    """All ones, a NaN as a float, so that a result which depends on it looks wrong."""
    return tuple(b.integer(-1, leaf) for leaf in op.type.leaves)


def _truncate_float(b: Builder, op: Op) -> Value | None:
    if op.get("roundingmode", 0) != 0:
        raise Unsupported("arith.truncf with a rounding mode other than to nearest even")
    return cast(numerics.to_float)(b, op)


to_signed = cast(numerics.to_integer)
to_unsigned = cast(lambda x, dtype: numerics.to_integer(x, UNSIGNED[dtype.itemsize]))

# Each row is an op's names in `arith` and in `llvm`, and its rule.
_OPS: list[tuple[str, str, Rule]] = [
    ("constant", "mlir.constant", _constant),
    ("addi", "add", _integer(operator.add)),
    ("subi", "sub", _integer(operator.sub)),
    ("muli", "mul", _integer(operator.mul)),
    ("divsi", "sdiv", _integer(numerics.divide_signed)),
    ("divui", "udiv", _integer(on_unsigned(operator.floordiv))),
    ("remsi", "srem", _integer(np.fmod)),
    ("remui", "urem", _integer(on_unsigned(operator.mod))),
    ("floordivsi", "", _integer(operator.floordiv)),
    ("ceildivsi", "", _integer(lambda a, b: a // b + (a % b != 0))),
    ("ceildivui", "", _integer(on_unsigned(lambda a, b: a // b + (a % b != 0)))),
    ("mulsi_extended", "", _extended_product(lambda x: x)),
    ("mului_extended", "", _extended_product(unsigned)),
    ("andi", "and", elementwise(operator.and_)),
    ("ori", "or", elementwise(operator.or_)),
    ("xori", "xor", elementwise(operator.xor)),
    ("shli", "shl", _integer(operator.lshift)),
    ("shrsi", "ashr", _integer(operator.rshift)),
    ("shrui", "lshr", _integer(on_unsigned(operator.rshift))),
    ("minsi", "intr.smin", _integer(np.minimum)),
    ("maxsi", "intr.smax", _integer(np.maximum)),
    ("minui", "intr.umin", _integer(on_unsigned(np.minimum))),
    ("maxui", "intr.umax", _integer(on_unsigned(np.maximum))),
    ("", "intr.abs", _integer(np.abs)),
    ("", "intr.ctpop", elementwise(numerics.count_ones)),
    ("", "intr.ctlz", elementwise(numerics.leading_zeros)),
    ("", "intr.cttz", elementwise(numerics.trailing_zeros)),
    ("addf", "fadd", elementwise(operator.add)),
    ("subf", "fsub", elementwise(operator.sub)),
    ("mulf", "fmul", elementwise(operator.mul)),
    ("divf", "fdiv", elementwise(operator.truediv)),
    ("remf", "frem", elementwise(np.fmod)),
    ("negf", "fneg", elementwise(operator.neg)),
    ("maxnumf", "intr.maxnum", elementwise(numerics.max_number)),
    ("minnumf", "intr.minnum", elementwise(numerics.min_number)),
    ("maximumf", "intr.maximum", elementwise(numerics.max_or_nan)),
    ("minimumf", "intr.minimum", elementwise(numerics.min_or_nan)),
    ("", "intr.fma", elementwise(numerics.fused_multiply_add)),
    ("", "intr.fabs", elementwise(np.abs)),
    ("", "intr.floor", elementwise(np.floor)),
    ("", "intr.ceil", elementwise(np.ceil)),
    ("", "intr.trunc", elementwise(np.trunc)),
    ("", "intr.roundeven", elementwise(np.rint)),
    ("", "intr.rint", elementwise(np.rint)),
    ("", "intr.sqrt", elementwise(np.sqrt)),
    ("", "intr.copysign", elementwise(np.copysign)),
    ("cmpi", "icmp", _by_predicate([_integer(f) for f in numerics.INTEGER_COMPARISONS.values()])),
    ("cmpf", "fcmp", _by_predicate([elementwise(f) for f in numerics.FLOAT_COMPARISONS.values()])),
    ("select", "select", _select),
    ("extui", "zext", cast(numerics.zero_extend)),
    ("extsi", "sext", cast(numerics.sign_extend)),
    ("trunci", "trunc", cast(numerics.truncate)),
    ("index_cast", "", cast(numerics.sign_extend)),
    ("extf", "fpext", cast(numerics.to_float)),
    ("truncf", "fptrunc", _truncate_float),
    ("sitofp", "sitofp", cast(lambda x, dtype: numerics.to_float(-x.view(I8) if x.dtype == I1 else x, dtype))),
    ("uitofp", "uitofp", cast(lambda x, dtype: numerics.to_float(unsigned(x), dtype))),
    ("fptosi", "fptosi", to_signed),
    ("fptoui", "fptoui", to_unsigned),
    ("", "freeze", lambda b, op: op.operands[0]),
    ("", "mlir.zero", _zero),
    ("", "mlir.undef", _undefined),
    ("", "mlir.poison", _undefined),
    ("", "intr.assume", ignore),
]

RULES: dict[str, Rule] = {
    **{f"arith.{name}": rule for name, _, rule in _OPS if name},
    **{f"llvm.{name}": rule for _, name, rule in _OPS if name},
    "ub.poison": _undefined,
    "nvvm.rcp.approx.ftz.f": elementwise(numerics.flushing(np.reciprocal)),
}

"""Elementwise ops, on one thread's scalars."""

import functools
from typing import Any

import numpy as np
from mlir import ir

from tilec.analysis.fusion import is_carried_product
from tilec.backend.lowering.context import (
    ELEMENT_RULES,
    Context,
    Operator,
    PairOperator,
    Tile,
    lowers,
    lowers_element,
    no_rule_for,
    paired_points_of,
    points_of,
)
from tilec.backend.lowering.conversions import (
    FP8,
    compared_in_pairs,
    conversion_for,
    less_a_zero_point,
    narrow_pair,
    narrows_in_pairs,
    small_integers_to_halves,
    widen_fp8_pair,
    widen_pair,
)
from tilec.backend.lowering.division import divide_by_few, divides_whole_tile, division
from tilec.backend.lowering.emitter import parsed
from tilec.backend.lowering.packing import register_type
from tilec.backend.lowering.transcendental import library, transcendental
from tilec.ir.declare import Op, attribute, from_attribute
from tilec.ir.hardware import OPERAND_NOT_NEGATIVE, REMATERIALIZED
from tilec.ir.ops import AddPtr, Extern, Hint, PtrCast
from tilec.ir.semantics import numpy_dtype
from tilec.ir.traverse import applies, constant_of, is_zero
from tilec.ir.types import bytes_of, element_name, is_pointer, named, pointee_of
from tilec.ir.upstream import Arithmetic, Constant

_LLVM_INTRINSICS = {"floor": "floor", "ceil": "ceil", "absf": "fabs", "fma": "fma"}


def constant_element(lower: Context, op: Constant) -> ir.Value:
    """Of a scalar, or of a tile that holds one value everywhere."""
    literal = op.attributes["value"]
    number = from_attribute(literal.get_splat_value() if isinstance(literal, ir.DenseElementsAttr) else literal)
    if element_name(op.result) in FP8:
        number = 0 if is_zero(op.result) else int(np.array(number).astype(numpy_dtype(op.result)).view(np.int8))
    return lower.emit.constant(number, register_type(op.result))


@lowers(Constant)
def _constant(lower: Context, op: Constant) -> None:
    lower.define(op.result, [constant_element(lower, op)] * len(points_of(op.result)))


def lower_elementwise(lower: Context, op: Op, may_fuse: bool = True, on_demand: bool = False) -> None:
    """With `on_demand`, each pair of elements is computed when it is first asked for."""
    emit, points, tiles = lower.emit, paired_points_of(op.result), [lower[operand] for operand in op.operands]
    depth, operator = emit.depth, _pair_operator(lower, op, may_fuse and not is_carried_product(op))
    if len(points) % 2 == 0 and (found := less_a_zero_point(lower, op)):
        tiles, operator = [lower[found[0]]], found[1]
    if applies(op, "divf") and element_name(op.result) == "f32" and divides_whole_tile(op, tiles[1]):
        lower.define(op.result, divide_by_few(lower, operator_for(lower, op), *(tile.elements for tile in tiles)))
        return
    if flags := compared_in_pairs(lower, op, points):
        lower.define_by(op.result, dict(zip(points, flags, strict=True)).__getitem__)
        return

    @functools.cache
    def pair_from(first: int) -> list[ir.Value]:
        with emit.outside(depth), op.location:
            return operator(*([tile[point] for point in points[first : first + 2]] for tile in tiles))

    if on_demand:
        order = {point: index for index, point in enumerate(points)}
        lower.values[op.result] = Tile(points_of(op.result), lambda at: pair_from(order[at] & -2)[order[at] & 1])
    else:
        columns = [[tile[point] for point in points] for tile in tiles]
        pairs = (operator(*(column[i : i + 2] for column in columns)) for i in range(0, len(points), 2))
        values = dict(zip(points, (value for pair in pairs for value in pair), strict=True))
        lower.define_by(op.result, values.__getitem__)


def _pair_operator(lower: Context, op: Op, may_fuse: bool) -> PairOperator:
    """From up to two neighbouring elements of each operand, to those of the result."""
    if applies(op, "truncf") and len(points_of(op.result)) % 2 == 0 and narrows_in_pairs(op):
        return lambda pair: narrow_pair(lower, op.result, pair)
    is_paired = len(points_of(op.result)) % 2 == 0 and element_name(op.result) in ("f16", "bf16")
    if is_paired and (convert := small_integers_to_halves(lower, op)):
        return convert
    is_from_e4m3 = applies(op, "extf") and element_name(op.lhs) == "f8E4M3FN" and lower.gpu.has_fp8_conversions
    if is_from_e4m3 and isinstance(op, Arithmetic) and len(points_of(op.result)) % 2 == 0:
        return functools.partial(widen_fp8_pair, lower, op)
    is_from_bf16 = applies(op, "extf") and (element_name(op.lhs), element_name(op.result)) == ("bf16", "f32")
    operator = operator_for(lower, op, may_fuse)

    def apply(*pairs: list[ir.Value]) -> list[ir.Value]:
        if is_paired and _is_fusible(op) and all(map(lower.pack.is_packed, pairs)):
            vectors, flags = list(map(lower.pack.vector, pairs)), _fusion_flags(lower, may_fuse)
            return lower.pack.elements(lower.emit.pure(op.name, vectors, vectors[0].type, **flags))
        return widen_pair(lower, *pairs) if is_from_bf16 else list(map(operator, *pairs))

    return (lambda pair: apply(_opaque_copy(lower, pair, copy))) if (copy := attribute(op, REMATERIALIZED)) else apply


def _opaque_copy(lower: Context, values: list[ir.Value], copy: int) -> list[ir.Value]:
    """The same values, XORed with a zero that LLVM and ptxas cannot see, so that they merge no use of them."""
    emit, pack = lower.emit, lower.pack
    (word,) = pack.words(values)
    return pack.unpack([emit.arith("xori", word, lower.opaque_zero(copy))], values[0].type)


def operator_for(lower: Context, op: Op, may_fuse: bool = True) -> Operator:
    """The function that emits an elementwise op for one element."""
    for kind in type(op).__mro__:
        if kind in ELEMENT_RULES:
            return functools.partial(ELEMENT_RULES[kind], lower, op)
    if not isinstance(op, Arithmetic):
        raise no_rule_for(op)
    return _arithmetic(lower, op, may_fuse)


@lowers_element(Hint)
def _hint(lower: Context, op: Hint, source: ir.Value) -> ir.Value:
    return source


@lowers_element(AddPtr)
def _add_ptr(lower: Context, op: AddPtr, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return lower.emit.offset(pointer, offset, named(f"i{8 * bytes_of(pointee_of(op.result))}"))


@lowers_element(PtrCast)
def _ptr_cast(lower: Context, op: PtrCast, source: ir.Value) -> ir.Value:
    type_, cast = register_type(op.result), "llvm.inttoptr" if is_pointer(op.result) else "llvm.ptrtoint"
    return source if source.type == type_ else lower.emit.pure(cast, [source], type_)


@lowers_element(Extern)
def _extern(lower: Context, op: Extern, *inputs: ir.Value) -> ir.Value:
    return library(lower, op.symbol, register_type(op.result))(*inputs)


def _arithmetic(lower: Context, op: Arithmetic, may_fuse: bool) -> Operator:
    emit, name, operator, type_ = lower.emit, op.name, op.operator, register_type(op.result)
    result = element_name(op.result)
    if operator == "bitcast" and register_type(op.lhs) == type_:
        return lambda value: value
    if operator in ("divsi", "divui", "remsi", "remui") and not constant_of(op.rhs):
        return functools.partial(_divide, lower, op, _fits_32_bits(lower, op))
    if operator in ("divsi", "remsi") and OPERAND_NOT_NEGATIVE in op.attributes and (constant_of(op.rhs) or 0) > 0:
        return lambda a, b: emit.pure(name.replace("si", "ui"), [a, b], type_)
    if operator in ("shli", "shrsi", "shrui") and result == "i64" and constant_of(op.rhs) is None:
        # The instruction clamps its count, but sees only the low half of it.
        return lambda a, b: emit.pure(name, [a, emit.arith("minui", b, 2**32 - 1)], type_)
    if convert := conversion_for(lower, op):
        return convert
    if operator == "absi":
        return lambda value: emit.select(emit.compare("slt", value, 0), emit.arith("subi", 0, value), value)
    if operator in _LLVM_INTRINSICS:
        return lambda *values: emit.pure(f"llvm.intr.{_LLVM_INTRINSICS[operator]}", values, type_)
    if name.startswith("math.") or operator == "remf":
        return transcendental(lower, op)
    if (operator, result) == ("divf", "f32"):
        return division(
            lower, op, lambda a, b: emit.pure("arith.mulf", [a, b], type_, **_fusion_flags(lower, may_fuse))
        )
    attributes = {"predicate": attribute(op, "predicate")} if operator in ("cmpi", "cmpf") else {}
    if _is_fusible(op):
        attributes |= _fusion_flags(lower, may_fuse)
    return lambda *values: emit.pure(name, values, type_, **attributes)


def _fits_32_bits(lower: Context, op: Arithmetic) -> bool:
    """Whether it is a signed division of 64 bits that needs only half of them, as is usual for an index."""
    if not applies(op, "divsi", "remsi") or element_name(op.result) != "i64":
        return False
    left, right = lower.ranges[op.lhs], lower.ranges[op.rhs]
    return min(left.least - 1, right.least) >= -(2**31) and max(left.most, right.most) < 2**31


def _divide(lower: Context, op: Arithmetic, is_narrow: bool, *operands: ir.Value) -> ir.Value:
    emit = lower.emit
    a, b = (emit.pure("arith.trunci", [value], emit.i32) if is_narrow else value for value in operands)
    # LLVM may assume that a divisor is not zero, even in a lane whose result is thrown away.
    result = emit.pure(op.name, [a, emit.select(emit.compare("eq", b, 0), 1, b)], a.type)
    return emit.pure("arith.extsi", [result], emit.i64) if is_narrow else result


def _is_fusible(op: Op) -> bool:
    return applies(op, "addf", "subf", "mulf")


def _fusion_flags(lower: Context, may_fuse: bool) -> dict[str, Any]:
    return {"fastmath": parsed("#arith.fastmath<contract>")} if may_fuse and lower.options.enable_fp_fusion else {}

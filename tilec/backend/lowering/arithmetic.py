"""Elementwise ops, on one thread's scalars."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from mlir import ir

from tilec.backend.lowering.context import (
    ELEMENT_RULES,
    Context,
    Tile,
    lowers,
    lowers_element,
    no_rule_for,
    paired_points_of,
    points_of,
)
from tilec.backend.lowering.emitter import parsed
from tilec.backend.lowering.packing import register_type, vector_of, width_of
from tilec.errors import CompilationError
from tilec.ir.declare import Op, attribute, from_attribute
from tilec.ir.gpu_ops import AnyMma, FromShared
from tilec.ir.hardware import OPERAND_NOT_NEGATIVE, REMATERIALIZED
from tilec.ir.locations import source_location
from tilec.ir.module import options_of
from tilec.ir.ops import AddPtr, Extern, Hint, Load, PtrCast
from tilec.ir.semantics import numpy_dtype
from tilec.ir.traverse import applies, constant_of, producer, users
from tilec.ir.types import bits_of, bytes_of, element_name, is_pointer, named, pointee_of
from tilec.ir.upstream import FLOAT_PREDICATES, Arithmetic, Constant

Operator: TypeAlias = Callable[..., ir.Value]

_LLVM_INTRINSICS = {"floor": "floor", "ceil": "ceil", "absf": "fabs", "fma": "fma"}
_APPROXIMATE = {
    "divf": "nvvm.div.full",
    "exp2": "nvvm.ex2.approx.ftz",
    "sqrt": "nvvm.sqrt.approx.f",
    "rsqrt": "nvvm.rsqrt.approx.f",
}
_USES_OF_A_RECIPROCAL = 16
_PAST_F64 = 2**11 - 1
"""The bits of a 64-bit integer that an f64 may have no room for."""
_HALF_MAGIC = {"f16": 0x6400, "bf16": 0x4300}
"""The bits of the power of two whose lowest mantissa bit is worth 1."""
_FP8 = {"f8E4M3FN": "e4m3x2", "f8E5M2": "e5m2x2"}


def constant_element(lower: Context, op: Constant) -> ir.Value:
    """Of a scalar, or of a tile that holds one value everywhere."""
    literal = op.attributes["value"]
    number = from_attribute(literal.get_splat_value() if isinstance(literal, ir.DenseElementsAttr) else literal)
    if element_name(op.result) in _FP8:
        number = int(np.array(number).astype(numpy_dtype(op.result)).view(np.int8))
    return lower.emit.constant(number, register_type(op.result))


@lowers(Constant)
def _constant(lower: Context, op: Constant) -> None:
    lower.define(op.result, [constant_element(lower, op)] * len(points_of(op.result)))


def lower_elementwise(lower: Context, op: Op, may_fuse: bool = True, on_demand: bool = False) -> None:
    """With `on_demand`, each pair of elements is computed when it is first asked for."""
    emit, points, tiles = lower.emit, paired_points_of(op.result), [lower[operand] for operand in op.operands]
    depth, operator = emit.depth, _pair_operator(lower, op, may_fuse)
    if applies(op, "divf") and element_name(op.result) == "f32" and _shares_divisors(tiles[1].elements):
        lower.define(op.result, _divide_by_few(lower, operator_for(lower, op), *(tile.elements for tile in tiles)))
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


def _pair_operator(lower: Context, op: Op, may_fuse: bool) -> Callable[..., list[ir.Value]]:
    """From up to two neighbouring elements of each operand, to those of the result."""
    if applies(op, "truncf") and len(points_of(op.result)) % 2 == 0 and _narrows_in_pairs(op):
        return lambda pair: _narrow_pair(lower, op.result, pair)
    is_paired = len(points_of(op.result)) % 2 == 0 and element_name(op.result) in _HALF_MAGIC
    if is_paired and applies(op, "sitofp", "uitofp") and bits_of(op.lhs) >= 8:
        found = lower.ranges[op.lhs]
        least, most = found.least, found.most
        if least < 0 and op.operator == "uitofp":
            least, most = 0, 2 ** bits_of(op.lhs) - 1
        if least >= 0 and most < 128 and not producer(op.lhs, Load, FromShared):
            return lambda pair: _fields_to_halves(lower, op.result, pair)
        if (least >= -128 and most < 128) or (least >= 0 and most < 256):
            return lambda pair: _bytes_to_halves(lower, op.result, pair, is_signed=most < 128)
    is_from_bf16 = applies(op, "extf") and (element_name(op.lhs), element_name(op.result)) == ("bf16", "f32")
    operator = operator_for(lower, op, may_fuse)

    def apply(*pairs: list[ir.Value]) -> list[ir.Value]:
        if is_paired and _is_fusible(op) and all(map(lower.pack.is_packed, pairs)):
            vectors, flags = list(map(lower.pack.vector, pairs)), _fusion_flags(lower, may_fuse)
            return lower.pack.elements(lower.emit.pure(op.name, vectors, vectors[0].type, **flags))
        return _widen_pair(lower, *pairs) if is_from_bf16 else list(map(operator, *pairs))

    return (lambda pair: apply(_opaque_copy(lower, pair, copy))) if (copy := attribute(op, REMATERIALIZED)) else apply


def _opaque_copy(lower: Context, values: list[ir.Value], copy: int) -> list[ir.Value]:
    """The same values, XORed with a zero that LLVM and ptxas cannot see, so that they merge no use of them."""
    emit, pack = lower.emit, lower.pack
    text = f"shr.u32 $0, $1, {16 + copy % 16};"  # Zero, since a grid has fewer than 2**16 rows.
    zero = emit.remember(text, lambda: emit.ptx(text, ["=r", "r"], [lower.special("nctaid.y")], [emit.i32])[0])
    (word,) = pack.words(values)
    return pack.unpack([emit.arith("xori", word, zero)], values[0].type)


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
    return _library(lower, op.symbol, register_type(op.result))(*inputs)


def _arithmetic(lower: Context, op: Arithmetic, may_fuse: bool) -> Operator:
    emit, name, operator, type_ = lower.emit, op.name, op.operator, register_type(op.result)
    source, result = element_name(op.lhs), element_name(op.result)
    if operator == "bitcast" and register_type(op.lhs) == type_:
        return lambda value: value
    if operator in ("divsi", "divui", "remsi", "remui") and not constant_of(op.rhs):
        # LLVM may assume that a divisor is not zero, even in a lane whose result is thrown away.
        return lambda a, b: emit.pure(name, [a, emit.select(emit.compare("eq", b, 0), 1, b)], type_)
    if operator in ("divsi", "remsi") and OPERAND_NOT_NEGATIVE in op.attributes and (constant_of(op.rhs) or 0) > 0:
        return lambda a, b: emit.pure(name.replace("si", "ui"), [a, b], type_)
    if operator in ("shli", "shrsi", "shrui") and result == "i64" and constant_of(op.rhs) is None:
        # The instruction clamps its count, but sees only the low half of it.
        return lambda a, b: emit.pure(name, [a, emit.arith("minui", b, 2**32 - 1)], type_)
    if operator in ("fptosi", "fptoui"):
        return lambda value: emit.intrinsic(f"{operator}.sat", [_to_f32(lower, value)], type_)
    if operator in ("sitofp", "uitofp", "truncf") and result == "bf16" and not lower.gpu.has_bf16_conversions:
        return lambda value: _to_bf16(lower, op, value, type_)
    if operator == "extf" and source in _FP8:
        return lambda value: _resize(lower, _fp8_to_half(lower, value, source), type_)
    if operator == "truncf" and result in _FP8:
        return lambda value: _narrow_pair(lower, op.result, [value, value])[0]
    if operator == "absi":
        return lambda value: emit.select(emit.compare("slt", value, 0), emit.arith("subi", 0, value), value)
    if operator in _LLVM_INTRINSICS:
        return lambda *values: emit.pure(f"llvm.intr.{_LLVM_INTRINSICS[operator]}", values, type_)
    if name.startswith("math.") or operator == "remf" or (operator, result) == ("divf", "f32"):
        return _transcendental(lower, op)
    attributes = {"predicate": attribute(op, "predicate")} if operator in ("cmpi", "cmpf") else {}
    if _is_fusible(op):
        attributes |= _fusion_flags(lower, may_fuse)
    return lambda *values: emit.pure(name, values, type_, **attributes)


def _is_fusible(op: Op) -> bool:
    return applies(op, "addf", "subf", "mulf")


def _fusion_flags(lower: Context, may_fuse: bool) -> dict[str, Any]:
    return {"fastmath": parsed("#arith.fastmath<contract>")} if may_fuse and lower.options.enable_fp_fusion else {}


def _library(lower: Context, symbol: str, type_: ir.Type) -> Operator:
    return lambda *values: lower.emit.remember((symbol, *values), lambda: lower.call(symbol, values, type_).result)


def _transcendental(lower: Context, op: Arithmetic) -> Operator:
    emit, name, element = lower.emit, op.operator, element_name(op.result)
    if element not in ("f32", "f64"):
        raise CompilationError(f"{op.name} takes f32 or f64, not {element}", source_location(op))
    may_flush = options_of(lower.module).enable_reflect_ftz
    if element == "f32" and name == "exp2" and not may_flush:
        return lambda x: emit.intrinsic("nvvm.ex2.approx", [x], emit.f32)
    if element == "f32" and name == "exp":
        # Keeping subnormal results takes three more instructions, too many for a softmax that feeds a dot.
        exp2 = _APPROXIMATE["exp2"] if may_flush and _feeds_a_dot(op.result) else "nvvm.ex2.approx"
        return lambda x: emit.intrinsic(exp2, [emit.arith("mulf", x, math.log2(math.e))], emit.f32)
    if element == "f32" and name in _APPROXIMATE:
        return lambda *values: emit.intrinsic(_APPROXIMATE[name], values, emit.f32)
    function = "fmod" if name == "remf" else name
    return _library(lower, f"__nv_{function}{'f' * (element == 'f32')}", named(element))


def _feeds_a_dot(value: ir.Value) -> bool:
    """Whether a dot takes the value, narrowed, as its first operand."""
    narrowed = (op.result for op in users(value) if applies(op, "truncf"))
    return any(isinstance(op, AnyMma) and op.a == tile for tile in narrowed for op in users(tile))


def _to_f32(lower: Context, value: ir.Value) -> ir.Value:
    return value if bits_of(value) >= 32 else lower.emit.pure("arith.extf", [value], lower.emit.f32)


def _resize(lower: Context, half: ir.Value, type_: ir.Type) -> ir.Value:
    if half.type == type_:
        return half
    if width_of(type_) > 2:
        return lower.emit.pure("arith.extf", [half], type_)
    return lower.emit.pure("arith.truncf", [_to_f32(lower, half)], type_)


def _shares_divisors(divisors: list[ir.Value]) -> bool:
    return len(set(divisors)) * _USES_OF_A_RECIPROCAL <= len(divisors)


def _divide_by_few(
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


def _widen_pair(lower: Context, pair: Sequence[ir.Value]) -> list[ir.Value]:
    """A bf16 is the top half of its f32, so the upper of two in a register needs only a mask."""
    emit, pack = lower.emit, lower.pack
    if not pack.is_packed(pair):
        return [_to_f32(lower, value) for value in pair]
    (word,) = pack.words(pair)
    return [pack.bitcast(bits, emit.f32) for bits in (emit.arith("shli", word, 16), emit.arith("andi", word, -(2**16)))]


def _fields_to_halves(lower: Context, result: ir.Value, pair: Sequence[ir.Value]) -> list[ir.Value]:
    """Of integers below 128, such as nibbles. In plain shifts, which LLVM merges with those that took them out."""
    emit, pack, halves = lower.emit, lower.pack, vector_of(register_type(result), 2)
    low, high = (pack.full_words(value)[0] for value in pair)
    magic = emit.constant(_HALF_MAGIC[element_name(result)] * 0x10001, emit.i32)
    word = emit.arith("ori", emit.arith("ori", low, magic), emit.arith("shli", high, 16))
    return pack.elements(emit.pure("arith.subf", [pack.bitcast(word, halves), pack.bitcast(magic, halves)], halves))


def _bytes_to_halves(lower: Context, result: ir.Value, pair: Sequence[ir.Value], is_signed: bool) -> list[ir.Value]:
    """Conversions are slow. A signed byte is its low seven bits less its top one, each set in a float's mantissa."""
    emit, pack, halves = lower.emit, lower.pack, vector_of(register_type(result), 2)
    (first, low_place), (second, high_place) = map(pack.byte_in_word, pair)
    word = emit.intrinsic("nvvm.prmt", [first, second, emit.value(low_place | (4 + high_place) << 8)], emit.i32)

    def both(bits: int) -> int:
        return bits * 0x10001

    word = word if is_signed else emit.xor(word, both(0x80))
    magic = both(_HALF_MAGIC[element_name(result)])
    low, top = (emit.arith("ori", emit.arith("andi", word, both(bits)), magic) for bits in (0x7F, 0x80))
    value = emit.pure("arith.subf", [pack.bitcast(low, halves), pack.bitcast(top, halves)], halves)
    if not is_signed:
        value = emit.pure("arith.addf", [value, pack.vector([emit.constant(128, register_type(result))] * 2)], halves)
    return pack.elements(value)


def _narrows_in_pairs(op: Arithmetic) -> bool:
    return element_name(op.lhs) == "f32" or element_name(op.result) in _FP8


def _narrow_pair(lower: Context, result: ir.Value, pair: Sequence[ir.Value]) -> list[ir.Value]:
    """One instruction rounds two floats and packs them."""
    emit, pack, name = lower.emit, lower.pack, element_name(result)
    if name not in _FP8:
        return pack.elements(emit.pure("arith.truncf", [pack.vector(pair)], vector_of(register_type(result), 2)))
    low, high = (_round_to_odd_f32(lower, value) for value in pair)
    if not lower.gpu.has_fp8_conversions:
        return [_f32_to_fp8(lower, value, name) for value in (low, high)]
    return pack.unpack([emit.intrinsic(f"nvvm.ff.to.{_FP8[name]}.rn", [high, low], emit.i16)], emit.i8)


def _round_to_odd_f32(lower: Context, value: ir.Value) -> ir.Value:
    """So that rounding once more, to fewer bits, is as if it were the only rounding."""
    if bits_of(value) <= 32:
        return _to_f32(lower, value)
    emit = lower.emit
    (toward_zero,) = emit.ptx("cvt.rz.f32.f64 $0, $1;", ["=f", "d"], [value], [emit.f32], pure=True)
    back = emit.pure("arith.extf", [toward_zero], value.type)
    is_inexact = emit.pure("arith.cmpf", [back, value], emit.i1, predicate=FLOAT_PREDICATES.index("one"))
    bits = emit.arith(
        "ori", lower.pack.bitcast(toward_zero, emit.i32), emit.pure("arith.extui", [is_inexact], emit.i32)
    )
    return lower.pack.bitcast(bits, emit.f32)


def _to_bf16(lower: Context, op: Arithmetic, value: ir.Value, type_: ir.Type) -> ir.Value:
    """For GPUs that convert only from f32. LLVM rounds an integer twice, even one that came by way of an f64."""
    exact = value if op.operator == "truncf" else _integer_to_float(lower, op, value)
    return lower.emit.pure("arith.truncf", [_round_to_odd_f32(lower, exact)], type_)


def _integer_to_float(lower: Context, op: Arithmetic, value: ir.Value) -> ir.Value:
    """Exact, or else rounded to odd."""
    emit = lower.emit
    if bits_of(value) == 64:
        sticky = emit.arith("addi", emit.arith("andi", value, _PAST_F64), _PAST_F64)
        to_odd = emit.arith("andi", emit.arith("ori", value, sticky), ~_PAST_F64)
        shifted = emit.arith("addi", value, 2**52 * (op.operator == "sitofp"))
        value = emit.select(emit.compare("ult", shifted, 2**53), value, to_odd)
    return emit.pure(op.name, [value], named("f64" if bits_of(value) > 16 else "f32"))


def _f32_to_fp8(lower: Context, value: ir.Value, name: str) -> ir.Value:
    """For GPUs without the instruction: to nearest even, saturating."""
    emit, bitcast = lower.emit, lower.pack.bitcast
    mantissa, bias, largest = (3, 7, 448.0) if name == "f8E4M3FN" else (2, 15, 57344.0)
    dropped, bits = 23 - mantissa, bitcast(value, emit.i32)
    magnitude = emit.arith("andi", bits, 0x7FFFFFFF)
    clamped = emit.arith("minui", magnitude, int(np.float32(largest).view(np.int32)))
    odd = emit.arith("andi", emit.arith("shrui", clamped, dropped), 1)
    rounded = emit.arith("shrui", emit.add(clamped, odd, (1 << (dropped - 1)) - 1), dropped)
    normal = emit.arith("subi", rounded, (127 - bias) << mantissa)
    # Adding this leaves the multiples of the smallest subnormal in the low bits, rounded by the adder.
    magic = 2.0 ** (24 - bias - mantissa)
    subnormal = emit.arith("andi", bitcast(emit.arith("addf", bitcast(clamped, emit.f32), magic), emit.i32), 0xFF)
    finite = emit.select(emit.compare("ult", clamped, (128 - bias) << 23), subnormal, normal)
    signed = emit.arith("ori", finite, emit.arith("andi", emit.arith("shrui", bits, 24), 0x80))
    return emit.pure("arith.trunci", [emit.select(emit.compare("ugt", magnitude, 0x7F800000), 0x7F, signed)], emit.i8)


def _fp8_to_half(lower: Context, value: ir.Value, name: str) -> ir.Value:
    emit, pack, half = lower.emit, lower.pack, named("f16")
    bits = emit.pure("arith.extui", [value], emit.i16)
    if name == "f8E5M2":
        return pack.bitcast(emit.arith("shli", bits, 8), half)
    if lower.gpu.has_fp8_conversions:
        return pack.elements(emit.intrinsic("nvvm.e4m3x2.to.f16x2.rn", [bits], vector_of(half, 2)))[0]
    magnitude, sign = emit.arith("andi", bits, 0x7F), emit.arith("shli", emit.arith("andi", bits, 0x80), 8)
    scaled = emit.arith("mulf", pack.bitcast(emit.arith("ori", emit.arith("shli", magnitude, 7), sign), half), 256.0)
    return emit.select(emit.compare("eq", magnitude, 0x7F), emit.constant(math.nan, half), scaled)

"""Conversions between element types, two elements at a time where an instruction takes two."""

import math
from collections.abc import Sequence

import numpy as np
from mlir import ir

from tilec.analysis.ranges import byte_range
from tilec.backend.lowering.context import (
    Context,
    Operator,
    PairOperator,
)
from tilec.backend.lowering.packing import register_type, vector_of, width_of
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import FromShared
from tilec.ir.ops import Load
from tilec.ir.semantics import numpy_dtype
from tilec.ir.traverse import (
    applies,
    arithmetic_of,
    constant_behind,
    producer,
)
from tilec.ir.types import bits_of, element_name, named
from tilec.ir.upstream import FLOAT_PREDICATES, Arithmetic
from tilec.layout.registers import Point

_PAST_F64 = 2**11 - 1
"""The bits of a 64-bit integer that an f64 may have no room for."""
_HALF_MAGIC = {"f16": 0x6400, "bf16": 0x4300}
"""The bits of the power of two whose lowest mantissa bit is worth 1."""
FP8 = {"f8E4M3FN": "e4m3x2", "f8E5M2": "e5m2x2"}


def conversion_for(lower: Context, op: Arithmetic) -> Operator | None:
    """None for any other op, and for a conversion that LLVM's own does well."""
    emit, operator, type_ = lower.emit, op.operator, register_type(op.result)
    source, result = element_name(op.lhs), element_name(op.result)
    if operator in ("fptosi", "fptoui") and bits_of(op.lhs) <= 32 and 8 <= bits_of(op.result) <= 32:
        return lambda value: _to_integer(lower, _to_f32(lower, value), type_, is_signed=operator == "fptosi")
    if operator in ("fptosi", "fptoui"):
        return lambda value: emit.intrinsic(f"{operator}.sat", [_to_f32(lower, value)], type_)
    if operator in ("sitofp", "uitofp", "truncf") and result == "bf16" and not lower.gpu.has_bf16_conversions:
        return lambda value: _to_bf16(lower, op, value, type_)
    if operator == "extf" and source in FP8:
        return lambda value: _resize(lower, _fp8_to_half(lower, value, source), type_)
    if operator == "truncf" and result in FP8:
        return lambda value: narrow_pair(lower, op.result, [value, value])[0]
    return None


def _to_integer(lower: Context, value: ir.Value, type_: ir.Type, is_signed: bool) -> ir.Value:
    """The instruction saturates, and gives zero for NaN. LLVM does not know that, and would test for both."""
    emit, text = lower.emit, f"cvt.rzi.{'s' if is_signed else 'u'}{8 * width_of(type_)}.f32 $0, $1;"
    (word,) = emit.remember((text, value), lambda: emit.ptx(text, ["=r", "f"], [value], [emit.i32], pure=True))
    return word if type_ == emit.i32 else emit.pure("arith.trunci", [word], type_)


def _to_f32(lower: Context, value: ir.Value) -> ir.Value:
    return value if bits_of(value) >= 32 else lower.emit.pure("arith.extf", [value], lower.emit.f32)


def _resize(lower: Context, half: ir.Value, type_: ir.Type) -> ir.Value:
    if half.type == type_:
        return half
    if width_of(type_) > 2:
        return lower.emit.pure("arith.extf", [half], type_)
    return lower.emit.pure("arith.truncf", [_to_f32(lower, half)], type_)


def widen_pair(lower: Context, pair: Sequence[ir.Value]) -> list[ir.Value]:
    """A bf16 is the top half of its f32, so the upper of two in a register needs only a mask."""
    emit, pack = lower.emit, lower.pack
    if not pack.is_packed(pair):
        return [_to_f32(lower, value) for value in pair]
    (word,) = pack.words(pair)
    return [pack.bitcast(bits, emit.f32) for bits in (emit.arith("shli", word, 16), emit.arith("andi", word, -(2**16)))]


def widen_fp8_pair(lower: Context, op: Arithmetic, pair: Sequence[ir.Value]) -> list[ir.Value]:
    """One instruction makes halves of two e4m3."""
    (bits,), halves = lower.pack.words(pair), vector_of(named("f16"), 2)
    found = lower.pack.elements(lower.emit.intrinsic("nvvm.e4m3x2.to.f16x2.rn", [bits], halves))
    if element_name(op.result) == "bf16":
        return narrow_pair(lower, op.result, [_to_f32(lower, half) for half in found])
    return [_resize(lower, half, register_type(op.result)) for half in found]


def before_widening(lower: Context, tile: ir.Value, pairs: Sequence[Sequence[Point]]) -> list[ir.Value] | None:
    """These pairs of a tile in 16 bits each, if it is such floats widened, or their magnitudes, and they came packed.

    Widening keeps their order, so they can be compared two at a time.
    """
    magnitude = arithmetic_of(tile, "absf")
    widening = arithmetic_of(magnitude.lhs if magnitude else tile, "extf")
    if not widening or bits_of(widening.lhs) != 16:
        return None
    narrow = [[lower[widening.lhs][point] for point in pair] for pair in pairs]
    if not all(map(lower.pack.is_packed, narrow)):
        return None
    vectors = list(map(lower.pack.vector, narrow))
    return [lower.emit.pure("llvm.intr.fabs", [each], each.type) for each in vectors] if magnitude else vectors


def compared_in_pairs(lower: Context, op: Op, points: Sequence[Point]) -> list[ir.Value] | None:
    """For widened floats and a constant that their own type holds exactly, as the steps of a quantiser are."""
    if not applies(op, "cmpf") or (number := constant_behind(op.rhs)) is None:
        return None
    emit, pairs = lower.emit, [points[at : at + 2] for at in range(0, len(points), 2)]
    if not (vectors := before_widening(lower, op.lhs, pairs)):
        return None
    element = lower.pack.elements(vectors[0])[0]
    with np.errstate(over="ignore"):
        if float(np.array(number).astype(numpy_dtype(element))) != number:
            return None
    limit, flags = lower.pack.vector([emit.constant(number, element.type)] * 2), vector_of(emit.i1, 2)
    found = (emit.pure(op.name, [each, limit], flags, predicate=attribute(op, "predicate")) for each in vectors)
    return [flag for each in found for flag in lower.pack.elements(each)]


def small_integers_to_halves(lower: Context, op: Op) -> PairOperator | None:
    """For a conversion to a 16-bit float, if its integers fit a byte."""
    if not applies(op, "sitofp", "uitofp") or not (ends := byte_range(op, lower.ranges)):
        return None
    if _takes_fields(lower, op):
        return lambda pair: _fields_to_halves(lower, op.result, pair)
    return lambda pair: _bytes_to_halves(lower, op.result, pair, is_signed=ends[1] < 128)


def less_a_zero_point(lower: Context, op: Op) -> tuple[ir.Value, PairOperator] | None:
    """For `float(codes) - 8`: the codes, and what does both in one subtraction. Either way it is exact."""
    if not applies(op, "subf") or element_name(op.result) not in _HALF_MAGIC:
        return None
    conversion, zero = arithmetic_of(op.lhs, "sitofp", "uitofp"), (constant_behind(op.rhs) or 0)
    if conversion and _takes_fields(lower, conversion) and zero in range(1, 128):
        return conversion.lhs, lambda pair: _fields_to_halves(lower, op.result, pair, int(zero))
    return None


def _takes_fields(lower: Context, conversion: Arithmetic) -> bool:
    found = lower.ranges[conversion.lhs]
    is_small = bits_of(conversion.lhs) >= 8 and found.least >= 0 and found.most < 128
    return is_small and not producer(conversion.lhs, Load, FromShared)


def _fields_to_halves(lower: Context, result: ir.Value, pair: Sequence[ir.Value], zero: int = 0) -> list[ir.Value]:
    """Of integers below 128, such as nibbles. In plain shifts, which LLVM merges with those that took them out."""
    emit, pack, halves = lower.emit, lower.pack, vector_of(register_type(result), 2)
    low, high = (_in_32_bits(lower, value) for value in pair)
    word = emit.arith("ori", emit.arith("ori", low, emit.arith("shli", high, 16)), _magic(lower, result))
    bias = emit.constant((_HALF_MAGIC[element_name(result)] + zero) * 0x10001, emit.i32)
    return pack.elements(emit.pure("arith.subf", [pack.bitcast(word, halves), pack.bitcast(bias, halves)], halves))


def _in_32_bits(lower: Context, field: ir.Value) -> ir.Value:
    """LLVM merges no shift of a narrow integer with a later one of a word, so they are done again on words."""
    emit, op = lower.emit, field.owner
    if width_of(field.type) < 4 and not isinstance(op, ir.Block) and op.name in ("arith.andi", "arith.shrui"):
        source, amount = op.operands[0], emit.number(op.operands[1])
        if amount is not None and amount >= 0:
            return emit.pure(op.name, [_in_32_bits(lower, source), emit.value(amount)], emit.i32)
    return lower.pack.full_words(field)[0]


def _magic(lower: Context, result: ir.Value) -> ir.Value:
    """In a register. An instruction takes one constant, and `ptxas` would set up the second again for each pair."""
    with lower.emit.outside(1):
        return lower.emit.arith("ori", lower.opaque_zero(), _HALF_MAGIC[element_name(result)] * 0x10001)


def _bytes_to_halves(lower: Context, result: ir.Value, pair: Sequence[ir.Value], is_signed: bool) -> list[ir.Value]:
    """Conversions are slow. A signed byte is its low seven bits less its top one, each set in a float's mantissa."""
    emit, pack, halves = lower.emit, lower.pack, vector_of(register_type(result), 2)
    (first, low_place), (second, high_place) = map(pack.byte_in_word, pair)
    word = emit.intrinsic("nvvm.prmt", [first, second, emit.value(low_place | (4 + high_place) << 8)], emit.i32)

    def both(bits: int) -> int:
        return bits * 0x10001

    word = word if is_signed else emit.xor(word, both(0x80))
    magic = _magic(lower, result)
    low, top = (emit.arith("ori", emit.arith("andi", word, both(bits)), magic) for bits in (0x7F, 0x80))
    value = emit.pure("arith.subf", [pack.bitcast(low, halves), pack.bitcast(top, halves)], halves)
    if not is_signed:
        value = emit.pure("arith.addf", [value, pack.vector([emit.constant(128, register_type(result))] * 2)], halves)
    return pack.elements(value)


def narrows_in_pairs(op: Arithmetic) -> bool:
    return element_name(op.lhs) == "f32" or element_name(op.result) in FP8


def narrow_pair(lower: Context, result: ir.Value, pair: Sequence[ir.Value]) -> list[ir.Value]:
    """One instruction rounds two floats and packs them."""
    emit, pack, name = lower.emit, lower.pack, element_name(result)
    if name not in FP8:
        return pack.elements(emit.pure("arith.truncf", [pack.vector(pair)], vector_of(register_type(result), 2)))
    low, high = (_round_to_odd_f32(lower, value) for value in pair)
    if not lower.gpu.has_fp8_conversions:
        return [_f32_to_fp8(lower, value, name) for value in (low, high)]
    return pack.unpack([emit.intrinsic(f"nvvm.ff.to.{FP8[name]}.rn", [high, low], emit.i16)], emit.i8)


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

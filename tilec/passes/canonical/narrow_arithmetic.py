"""Does float arithmetic in 16 bits where that gives the same result, so that one instruction takes two elements.

    %0 = arith.sitofp %codes : ... to f32      %0 = arith.sitofp %codes : ... to bf16
    %1 = arith.extf %scale : ... to f32    ->  %weights = arith.mulf %0, %scale
    %2 = arith.mulf %0, %1
    %weights = arith.truncf %2 : ... to bf16

Quantised weights are decoded like this. Every step before the last must be exact in the narrow type, and the last one
exact in fp32, so that both versions round once, and the same number.
"""

import operator

from mlir import ir

from tilec.analysis.ranges import Ranges, byte_range
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.module import kernel_of, remark
from tilec.ir.ops import Broadcast, Dot, Permute, Reshape, Splat
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import applies, arithmetic_of, constant_of, producer, users, walk
from tilec.ir.types import element_name, element_of, is_tile, with_element
from tilec.ir.upstream import Arithmetic
from tilec.passes.registry import tile_pass

_EXACT_INTEGERS = {"f16": 2**11, "bf16": 2**8}
"""The type holds every integer up to this size."""
_MOVES = Broadcast, Permute, Reshape, Splat
_SUMS = {"addf": operator.add, "subf": operator.sub}
_DEEPEST = 8
"""Steps towards an integer. Those that share an operand are followed once for each use."""


@tile_pass
def narrow_arithmetic(module: ir.Module) -> None:
    """Scale small integers in the 16-bit type that the product is rounded to."""
    kernel, ranges = kernel_of(module), Ranges(module)
    roundings = [op for op in walk(kernel, Arithmetic) if _is_rounding(op)]
    found = [op for op in roundings if _is_exact_product(op.lhs, element_name(op.result), ranges)]
    for rounding in found:
        with builder.before(rounding):
            replace(rounding, [_narrowed(rounding.lhs, element_of(rounding.result))])
        remark(module, rounding, f"arithmetic: done in {element_name(rounding.result)}, which gives the same result")
    if found:
        sweep(kernel)


def _is_rounding(op: Arithmetic) -> bool:
    is_narrowing = applies(op, "truncf") and element_name(op.lhs) == "f32" and is_tile(op.lhs)
    return is_narrowing and element_name(op.result) in _EXACT_INTEGERS and users(op.lhs) == [op] and _feeds_dots(op)


def _feeds_dots(op: Op) -> bool:
    """And nothing else. An addition could fuse with the narrow product, and skip its rounding."""
    return all(isinstance(user, Dot) or (isinstance(user, _MOVES) and _feeds_dots(user)) for user in users(op.result))


def _is_exact_product(value: ir.Value, narrow: str, ranges: Ranges) -> bool:
    """Whether it is a small integer, or such an integer times a number of the narrow type."""

    def is_small(factor: ir.Value) -> bool:
        return _integers_in(factor, _EXACT_INTEGERS[narrow], ranges) is not None

    def was_narrow(factor: ir.Value) -> bool:
        while move := producer(factor, *_MOVES):
            factor = move.operands[0]
        return (widening := arithmetic_of(factor, "extf")) is not None and element_name(widening.lhs) == narrow

    if product := arithmetic_of(value, "mulf"):
        return any(is_small(a) and was_narrow(b) for a, b in ((product.lhs, product.rhs), (product.rhs, product.lhs)))
    return is_small(value)


def _integers_in(value: ir.Value, most: int, ranges: Ranges, depth: int = 0) -> tuple[float, float] | None:
    """The least and the greatest, if it and every step towards it is an integer no larger than `most`."""
    op, ends = producer(value), list[float]()
    if (number := constant_of(value)) is not None:
        ends = [number] * float(number).is_integer()
    elif op is None or depth > _DEEPEST:
        return None
    elif isinstance(op, _MOVES):
        return _integers_in(op.operands[0], most, ranges, depth + 1)
    elif applies(op, "sitofp", "uitofp"):
        ends = list(byte_range(op, ranges) or ())
    elif applies(op, "addf", "subf") and (left := _integers_in(op.lhs, most, ranges, depth + 1)):
        right = _integers_in(op.rhs, most, ranges, depth + 1) or ()
        ends = [_SUMS[op.operator](a, b) for a in left for b in right]
    return (min(ends), max(ends)) if ends and max(map(abs, ends)) <= most else None


def _narrowed(value: ir.Value, element: ir.Type) -> ir.Value:
    type_, op = with_element(value, element), producer(value)
    if (number := constant_of(value)) is not None:
        return builder.constant(number, type_)
    assert op is not None
    if applies(op, "extf"):
        return op.lhs
    is_conversion = applies(op, "sitofp", "uitofp")
    operands = [operand if is_conversion else _narrowed(operand, element) for operand in op.operands]
    with op.location:
        return builder.like(op, operands, [type_]).result

"""Takes the maximum of a dot's result before it is scaled, so that the scaling fuses with what follows.

    %scaled = arith.mulf %scores, %scale           ->  %raw = tile.reduce %scores {combiner = @max}
    %peak = tile.reduce %scaled {combiner = @max}      %peak = arith.mulf %raw, %scale

A positive, finite factor commutes exactly with a maximum, and with a `where` that fills in minus infinity. The kernel
tests a factor that is not constant, and applies any other kind before the maximum.
"""

import math

from mlir import ir

from tilec.analysis.combiners import combiner_of, identity_of
from tilec.analysis.operands import comes_from_dot
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Reduce, Splat
from tilec.ir.rewrite import clone, replace, sweep
from tilec.ir.traverse import applies, arithmetic_of, constant_of, ops_in, producer, uses, walk
from tilec.ir.types import element_name
from tilec.ir.upstream import Select
from tilec.passes.registry import tile_pass


@tile_pass
def defer_scales(module: ir.Module) -> None:
    """Turn `max(dot * s)` into `max(dot) * s`."""
    kernel = kernel_of(module)
    if not options_of(module).enable_fp_fusion or not walk(kernel, AnyMma):
        return
    maxima = [op for op in walk(kernel, Reduce) if _is_maximum(module, op)]
    for maximum in maxima:
        if chain := _chain(maximum.tiles[0]):
            remark(module, chain[0], "multiply: applied after the maximum, where it can fuse with a subtraction")
            _defer(chain, maximum)
        elif not producer(tile := maximum.tiles[0], AnyMma) and comes_from_dot(tile, maximum.block):
            remark(module, maximum, "max: taken after any scaling, as its operand is not `where(m, dot * s, -inf)`")
    if maxima:
        sweep(kernel)


def _is_maximum(module: ir.Module, reduction: Reduce) -> bool:
    combiner = combiner_of(module, reduction)
    is_plain = identity_of(combiner) is not None and element_name(reduction.tiles[0]) == "f32"
    return is_plain and applies(ops_in(combiner)[0], "maxnumf", "maximumf")


def _factors(multiply: Op) -> tuple[ir.Value, ir.Value] | None:
    """The operands of a multiplication, as a dot's result and a scalar."""
    for tile, other in (list(multiply.operands), list(multiply.operands)[::-1]):
        if producer(tile, AnyMma) and (splat := producer(other, Splat)):
            return tile, splat.scalar
    return None


def _chain(tile: ir.Value) -> list[Op]:
    """The ops of `where(..., dot * scalar, -inf)` that make a tile, multiplication first. Empty for other tiles."""
    masks: list[Op] = []
    while (where := producer(tile, Select)) and constant_of(where.if_false) == -math.inf:
        masks.insert(0, where)
        if len(uses(tile := where.if_true)) != 1:
            return []
    multiply = arithmetic_of(tile, "mulf")
    return [multiply, *masks] if multiply and _factors(multiply) else []


def _defer(chain: list[Op], maximum: Reduce) -> None:
    multiply, *masks = chain
    factors = _factors(multiply)
    assert factors is not None
    product, factor = factors
    with builder.before(multiply):
        tile = product
        if not 0 < (constant_of(factor) or 0) < math.inf:
            commutes = builder.arith(
                "andi", builder.compare("ogt", factor, 0), builder.compare("olt", factor, math.inf)
            )
            arms = (lambda: [product]), (lambda: [builder.arith("mulf", product, factor)])
            tile = builder.if_else(commutes, *arms, [product.type]).result
            factor = builder.select(commutes, factor, 1)
    for where in (op for op in masks if isinstance(op, Select)):
        with builder.before(where):
            tile = builder.select(where.condition, tile, where.if_false)
    with builder.before(maximum):
        replace(maximum, [builder.arith("mulf", clone(maximum, {maximum.tiles[0]: tile}).result, factor)])
    with builder.before(chain[-1]):
        replace(chain[-1], [builder.arith("mulf", tile, factor)])

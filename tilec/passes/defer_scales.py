"""Takes the maximum of a dot's result before it is scaled, so that the scaling fuses with what follows.

A positive, finite factor commutes exactly with a maximum, and with a `where` that fills in minus infinity. Any other
factor is applied at once, behind a branch, and 1 is deferred in its place.
"""

import math

from mlir import ir

from tilec.ir import builder
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.rewrite import clone, replace, sweep
from tilec.ir.traverse import constant_of, ops_in, producer, uses, walk
from tilec.ir.types import element_name
from tilec.passes.analysis.combiners import combiner_of, identity_of
from tilec.passes.registry import tile_pass


@tile_pass
def defer_scales(module: ir.Module) -> None:
    """Turn `max(dot * s)` into `max(dot) * s`."""
    kernel = kernel_of(module)
    if not options_of(module).enable_fp_fusion or not walk(kernel, "tile.mma"):
        return
    maxima = [op for op in walk(kernel, "tile.reduce") if _is_maximum(module, op) and _chain(op.operands[0])]
    for maximum in maxima:
        if chain := _chain(maximum.operands[0]):
            remark(module, chain[0], "multiply: applied after the maximum, where it can fuse with a subtraction")
            _defer(chain, maximum)
    if maxima:
        sweep(kernel)


def _is_maximum(module: ir.Module, reduction: ir.Operation) -> bool:
    combiner = combiner_of(module, reduction)
    is_plain = identity_of(combiner) is not None and element_name(reduction.operands[0]) == "f32"
    return is_plain and ops_in(combiner)[0].name in ("arith.maxnumf", "arith.maximumf")


def _factors(multiply: ir.Operation) -> tuple[ir.Value, ir.Value] | None:
    """The dot's result and the scalar."""
    for tile, other in (list(multiply.operands), list(multiply.operands)[::-1]):
        if producer(tile, "tile.mma") and (splat := producer(other, "tile.splat")):
            return tile, splat.operands[0]
    return None


def _chain(tile: ir.Value) -> list[ir.Operation]:
    """The multiplication behind a tile, then each `where` between; nothing if it is not of that form."""
    masks: list[ir.Operation] = []
    while (where := producer(tile, "arith.select")) and constant_of(where.operands[2]) == -math.inf:
        masks.insert(0, where)
        if len(uses(tile := where.operands[1])) != 1:
            return []
    multiply = producer(tile, "arith.mulf")
    return [multiply, *masks] if multiply and _factors(multiply) else []


def _defer(chain: list[ir.Operation], maximum: ir.Operation) -> None:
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
    for where in masks:
        with builder.before(where):
            tile = builder.select(where.operands[0], tile, where.operands[2])
    with builder.before(maximum):
        replace(maximum, [builder.arith("mulf", clone(maximum, {maximum.operands[0]: tile}).result, factor)])
    with builder.before(chain[-1]):
        replace(chain[-1], [builder.arith("mulf", tile, factor)])

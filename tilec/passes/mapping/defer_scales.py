"""Takes the maximum of a dot's result before it is scaled, so that the scaling fuses with what follows.

    %scaled = arith.mulf %scores, %scale           ->  %raw = tile.reduce %scores {combiner = @max}
    %peak = tile.reduce %scaled {combiner = @max}      %peak = arith.mulf %raw, %scale

The scores may pass through any number of scalar factors and masks, in any order. A positive, finite factor commutes
with a maximum, and with the last masks if they fill in minus infinity. The kernel tests the factors, and that each
other mask leaves this tile alone. Where a test fails, it does what the source says.
"""

import math
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from mlir import ir

from tilec.analysis.combiners import combiner_of, identity_of
from tilec.analysis.masks import Mask, leaves_alone, mask_of
from tilec.analysis.operands import comes_from_dot
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Reduce, Splat
from tilec.ir.rewrite import clone, replace, sweep
from tilec.ir.traverse import applies, constant_of, ops_in, producer, uses, walk
from tilec.ir.types import element_name
from tilec.ir.upstream import Select
from tilec.passes.registry import tile_pass

_LEAST_NORMAL = float(np.finfo(np.float32).tiny)


class _Scale(NamedTuple):
    op: Op
    kept: ir.Value
    factor: ir.Value

    def applied_to(self, tile: ir.Value) -> ir.Value:
        return builder.arith("mulf", tile, self.factor)


@tile_pass
def defer_scales(module: ir.Module) -> None:
    """Turn `max(dot * s)` into `max(dot) * s`."""
    kernel = kernel_of(module)
    if not options_of(module).enable_fp_fusion or not walk(kernel, AnyMma):
        return
    maxima = [op for op in walk(kernel, Reduce) if _is_maximum(module, op) and comes_from_dot(op.tiles[0], op.block)]
    for maximum in maxima:
        links, tests = _chain(maximum.tiles[0])
        if scales := [link.op for link in links if isinstance(link, _Scale)]:
            remark(module, scales[0], "multiply: applied after the maximum, where it can fuse with a subtraction")
            _defer(links, tests, maximum)
        elif not producer(maximum.tiles[0], AnyMma):
            remark(module, maximum, "max: taken after any scaling, as more than masks on indices come between")
    if maxima:
        sweep(kernel)


def _is_maximum(module: ir.Module, reduction: Reduce) -> bool:
    combiner = combiner_of(module, reduction)
    is_plain = identity_of(combiner) is not None and element_name(reduction.tiles[0]) == "f32"
    return is_plain and applies(ops_in(combiner)[0], "maxnumf", "maximumf")


def _link(op: Op | None) -> _Scale | Mask | None:
    for tile, other in ((op.lhs, op.rhs), (op.rhs, op.lhs)) if applies(op, "mulf") else ():
        if op and (splat := producer(other, Splat)):
            return _Scale(op, tile, splat.scalar)
    return mask_of(op, may_drop_zero=True)


def _commutes(link: _Scale | Mask) -> bool:
    """Whether it is a mask that gives the same before a positive factor as after."""
    op = link.op
    return isinstance(op, Select) and constant_of(op.if_false if link.kept == op.if_true else op.if_true) == -math.inf


def _chain(tile: ir.Value) -> tuple[list[_Scale | Mask], list[ir.Value]]:
    """The factors and masks that make a tile, from the first factor on, and a test for each mask that has one."""
    links, tests, last = list[_Scale | Mask](), dict[Op, ir.Value](), producer(tile)
    while last and (link := _link(producer(tile))) and (not links or len(uses(tile)) == 1):
        if isinstance(link, Mask) and not all(map(_commutes, (link, *links))):
            with builder.before(last):
                if (is_idle := leaves_alone(link)) is None:
                    break
            tests[link.op] = is_idle
        links.insert(0, link)
        tile = link.kept
    while links and not isinstance(links[0], _Scale):
        tests.pop(links.pop(0).op, None)
    return links, list(tests.values())


def _apply(links: list[_Scale | Mask], tile: ir.Value) -> ir.Value:
    return reduce(lambda tile, link: link.applied_to(tile), links, tile)


def _defer(links: list[_Scale | Mask], tests: list[ir.Value], maximum: Reduce) -> None:
    first, last, factors = links[0].kept, links[-1].op, [link.factor for link in links if isinstance(link, _Scale)]
    # The last masks, if they commute, are applied whichever way the tests go. Any others must leave the tile alone.
    cut = max(place for place, link in enumerate(links) if not _commutes(link)) + 1
    before, after = links[:cut], links[cut:]
    with builder.before(last):
        tile, factor = first, reduce(partial(builder.arith, "mulf"), factors)
        if not _LEAST_NORMAL <= (constant_of(factor) or 0) < math.inf:
            tests += [builder.compare("oge", factor, _LEAST_NORMAL), builder.compare("olt", factor, math.inf)]
        if tests:
            holds = reduce(partial(builder.arith, "andi"), tests)
            tile = builder.if_else(holds, lambda: [first], lambda: [_apply(before, first)], [first.type]).result
            factor = builder.select(holds, factor, 1)
        tile = _apply(after, tile)
        scaled = builder.arith("mulf", tile, factor)
    with builder.before(maximum):
        replace(maximum, [builder.arith("mulf", clone(maximum, {maximum.tiles[0]: tile}).result, factor)])
    replace(last, [scaled])

"""Branches around a `where` on a dot's result in the tiles where its condition holds throughout.

A causal mask only bites on the diagonal, and a bound only in the last trip, yet each costs two instructions for every
element of every tile. If the condition compares indices, its worst corner decides for the whole tile.
"""

from functools import reduce

from mlir import ir

from tilec.ir import builder
from tilec.ir.module import kernel_of, remark
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import walk
from tilec.ir.types import is_float, shape_of
from tilec.passes.analysis.affine import Conditions, NotAffine, Reader, Sum
from tilec.passes.registry import tile_pass

_LARGEST_FACTOR = 2**16
"""A larger one may belong to a hash, which is meant to overflow."""


@tile_pass
def skip_masks(module: ir.Module) -> None:
    """Test a mask on indices once for the tile, and apply it only where it bites."""
    kernel = kernel_of(module)
    dots = [dot for dot in walk(kernel, "tile.mma") if dot.parent.name == "scf.for"]
    products = {(dot.block, shape_of(dot.result)) for dot in dots}
    selects = [
        op for op in walk(kernel, "arith.select") if is_float(op.result) and (op.block, shape_of(op.result)) in products
    ]
    for select in selects:
        if margins := _margins(module, select.operands[0]):
            with builder.before(select):
                _branch_around(select, margins)
            remark(module, select, "where: skipped in the tiles that it does not mask")
    if selects:
        sweep(kernel)


def _margins(module: ir.Module, condition: ir.Value) -> list[Sum] | None:
    """Scalars that are all positive if the condition holds for every element."""
    reader = Reader(module)
    try:
        found = reader.mask(condition, Conditions())
    except NotAffine:
        return None
    if found.uniform or reader.assumed != Conditions():
        return None
    margins = []
    for slack in found.slacks:
        if any(abs(count) > _LARGEST_FACTOR for count in slack.terms.values()):
            return None
        margin = slack.along(None)
        for axis, extent in enumerate(shape_of(condition)):
            if (slope := slack.along(axis).number) is None:
                return None
            margin += Sum.of(min(slope, 0) * (extent - 1))
        margins.append(margin)
    return margins


def _branch_around(select: ir.Operation, margins: list[Sum]) -> None:
    condition, kept, fill = select.operands
    holds = reduce(
        lambda a, b: builder.arith("andi", a, b), (builder.compare("sgt", m.emit("i64"), 0) for m in margins)
    )
    branch = builder.if_else(holds, lambda: [kept], lambda: [builder.select(condition, kept, fill)], [kept.type])
    replace(select, branch.results)

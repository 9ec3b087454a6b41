"""Skips a `where` on a dot's result in the tiles where its condition is true for every element.

    %s = arith.select %seen, %scores, %fill  ->  %s = scf.if %all_seen { scf.yield %scores }
                                                      else { %0 = arith.select %seen, %scores, %fill; scf.yield %0 }

A causal mask only matters on the diagonal, and a bound only in the last trip, yet each costs two instructions for every
element of every tile. If the condition compares affine indices, testing the element that is nearest to failing decides
for the whole tile.
"""

from functools import reduce

from mlir import ir

from tilec.analysis.affine import Conditions, Index, NotAffine, Reader
from tilec.analysis.corner import Corner
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma
from tilec.ir.module import kernel_of, remark
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import walk
from tilec.ir.types import bits_of, is_float, shape_of
from tilec.ir.upstream import For, Select
from tilec.passes.registry import tile_pass


@tile_pass
def skip_masks(module: ir.Module) -> None:
    """Test a mask on indices once for the tile, and apply it only where it masks something."""
    kernel = kernel_of(module)
    dots = [dot for dot in walk(kernel, AnyMma) if isinstance(dot.parent, For)]
    products = {(dot.block, shape_of(dot.result)) for dot in dots}
    selects = [op for op in walk(kernel, Select) if is_float(op.result) and (op.block, shape_of(op.result)) in products]
    for select in selects:
        with builder.before(select):
            if (holds := _holds_throughout(select.condition)) is None:
                remark(module, select, "where: applied in every tile, as its condition is not bounds on indices alone")
                continue
            _branch_around(select, holds)
        remark(module, select, "where: skipped in the tiles that it does not mask")
    if selects:
        sweep(kernel)


def _holds_throughout(condition: ir.Value) -> ir.Value | None:
    """A scalar that is true only if every element of the condition is."""
    reader, corner, shape = Reader(), Corner(), shape_of(condition)
    try:
        found = reader.mask(condition, Conditions())
        if found.uniform or reader.assumed != Conditions() or not found.comparisons:
            return None
        tests = []
        for comparison in found.comparisons:
            (low_fall, low_rise), (high_fall, high_rise) = (_reach(side, shape) for side in comparison[:2])
            tests.append(corner.holds(comparison, margin=low_rise + high_fall))
            # Only the outward directions can overflow: inwards, the test above keeps each side short of the other.
            tests += _stays_in_type(corner, comparison.low, low_fall, 0)
            tests += _stays_in_type(corner, comparison.high, 0, high_rise)
        for index in reader.extended:
            tests += _stays_in_type(corner, index, *_reach(index, shape))
    except NotAffine:
        return None
    return reduce(lambda a, b: builder.arith("andi", a, b), tests)


def _reach(index: Index, shape: tuple[int, ...]) -> tuple[int, int]:
    """How far below and above its first element the others lie."""
    slopes = [index.sum.along(axis).number for axis in range(len(shape))]
    spans = [slope * (extent - 1) for slope, extent in zip(slopes, shape, strict=True) if slope is not None]
    if None in slopes or index.tile is None or sum(map(abs, spans)) >= 2 ** (bits_of(index.tile) - 1):
        raise NotAffine("its indices do not step by small constants")
    return -sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)


def _stays_in_type(corner: Corner, index: Index, fall: int, rise: int) -> list[ir.Value]:
    assert index.tile is not None
    first, half = corner.of(index.tile), 2 ** (bits_of(index.tile) - 1)
    tests = [("sge", fall - half)] * bool(fall) + [("slt", half - rise)] * bool(rise)
    return [builder.compare(predicate, first, limit) for predicate, limit in tests]


def _branch_around(select: Op, holds: ir.Value) -> None:
    condition, kept, fill = select.operands
    branch = builder.if_else(holds, lambda: [kept], lambda: [builder.select(condition, kept, fill)], [kept.type])
    replace(select, branch.results)

"""Computes A·B as (Bᵀ·Aᵀ)ᵀ where the model finds that cheaper, and transposes the arithmetic on its result too.

    %s = tile.dot %q, %kt, %zero       %st = tile.dot %k, %qt, %zero
    %p = math.exp2 %s              ->  %pt = math.exp2 %st
    %pt = tile.permute %p              %dv = tile.dot %pt, %do, %acc
    %dv = tile.dot %pt, %do, %acc

So a converted weight, or another dot's result, becomes the operand that stays in registers, and a tile of 16 rows can
reach wgmma. `analysis/plan/orientation.py` chooses. The transposes end at addresses and at shared memory, for free.
"""

from mlir import ir

from tilec.analysis.plan.orientation import Group, groups_to_transpose
from tilec.ir import builder
from tilec.ir.declare import Op, Trait
from tilec.ir.module import kernel_of, remark
from tilec.ir.ops import Atomic, Broadcast, Dot, Hint, InlinePtx, Load, Reduce, Scan, Store
from tilec.ir.rewrite import set_type
from tilec.ir.traverse import is_elementwise, is_used, owner_of, targets_of, uses, walk
from tilec.ir.types import element_of, shape_of, tile_type
from tilec.ir.upstream import Control
from tilec.passes.canonical.simplify import simplify
from tilec.passes.registry import tile_pass


@tile_pass(needs=["split-batched-dots"])
def swap_operands(module: ir.Module) -> None:
    """Choose which operand of each dot is A."""
    kernel = kernel_of(module)
    if not walk(kernel, Dot) or walk(kernel, Trait.EXPLICIT) or not (groups := groups_to_transpose(module)):
        return
    tiles = frozenset().union(*groups)
    for dot in walk(kernel, Dot):
        if dot.result in tiles:
            remark(module, dot, "dot: operands swapped, as the transposed product is cheaper")
    _transpose(kernel, tiles)
    simplify(module)


def _transposed(tile: ir.Value) -> ir.Value:
    shape = shape_of(tile)
    return builder.reshape(tile, shape[::-1]) if 1 in shape else builder.permute(tile, (1, 0))


def _is_symmetric(op: Op, tiles: Group) -> bool:
    """Whether it belongs with these tiles, and does the same work on the transposes of its matrices."""
    if isinstance(op, Store | Atomic):
        return op.value in tiles and not any(map(is_used, op.results))
    if isinstance(op, Reduce):
        return op.tiles[0] in tiles
    takes_any = isinstance(op, Dot | Load | Broadcast | Scan) or (is_elementwise(op) and not isinstance(op, Hint))
    takes_any &= not (isinstance(op, InlinePtx) and op.pack > 1)  # It may mix neighbours in a row.
    return takes_any and not tiles.isdisjoint(op.results)


def _transpose(kernel: Op, tiles: Group) -> None:
    turned = [op for op in walk(kernel) if _is_symmetric(op, tiles)]
    retyped = {result for op in turned for result in op.results if len(shape_of(result)) == 2}
    retyped |= {tile for tile in tiles if isinstance(owner_of(tile), Control)}
    takes_transpose = {(op, index) for op in turned for index in range(len(op.operands))}
    for op in walk(kernel):
        takes_transpose |= {(op, at) for at in range(len(op.operands)) if not retyped.isdisjoint(targets_of(op, at))}
    given_transpose = {use for tile in retyped for use in uses(tile)}
    for tile in retyped:
        set_type(tile, tile_type(shape_of(tile)[::-1], element_of(tile)))
    for op in walk(kernel):
        for index, operand in enumerate(op.operands):
            if ((op, index) in takes_transpose) != ((op, index) in given_transpose):
                with builder.before(op):
                    op.set_operand(index, _transposed(operand))
    for op in turned:
        if isinstance(op, Dot):
            op.a, op.b = op.b, op.a
        elif isinstance(op, Reduce | Scan):
            op.axis = 1 - op.axis

"""Skips a `where` on a dot's result in the tiles where its condition is true for every element.

    %s = arith.select %seen, %scores, %fill  ->  %s = scf.if %all_seen { scf.yield %scores }
                                                      else { %0 = arith.select %seen, %scores, %fill; scf.yield %0 }

A causal mask only matters on the diagonal, and a bound only in the last trip, yet each costs two instructions for every
element of every tile. `analysis/masks.py` knows their spellings, and builds the test.
"""

from mlir import ir

from tilec.analysis.masks import Mask, leaves_alone, mask_of
from tilec.ir import builder
from tilec.ir.gpu_ops import AnyMma
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import constant_of, walk
from tilec.ir.types import shape_of
from tilec.ir.upstream import Arithmetic, Loop
from tilec.passes.registry import tile_pass


@tile_pass
def skip_masks(module: ir.Module) -> None:
    """Test a mask on indices once for the tile, and apply it only where it masks something."""
    kernel, may_drop_zero = kernel_of(module), options_of(module).enable_fp_fusion
    products = {(dot.block, shape_of(dot.result)) for loop in walk(kernel, Loop) for dot in walk(loop, AnyMma)}
    found = filter(None, (mask_of(op, may_drop_zero) for op in walk(kernel, Arithmetic)))
    masks = [m.op for m in found if (m.op.block, shape_of(m.kept)) in products and constant_of(m.kept) is None]
    for op in masks:
        mask = mask_of(op, may_drop_zero)  # Its operand may have been replaced since.
        with builder.before(op):
            if mask and (is_idle := leaves_alone(mask)) is not None:
                _branch_around(mask, is_idle)
                remark(module, op, "where: skipped in the tiles that it does not mask")
            else:
                remark(module, op, "where: applied in every tile, as its condition is not bounds on indices alone")
    if masks:
        sweep(kernel)


def _branch_around(mask: Mask, is_idle: ir.Value) -> None:
    arms = (lambda: [mask.kept]), (lambda: [mask.applied_to(mask.kept)])
    replace(mask.op, builder.if_else(is_idle, *arms, [mask.kept.type]).results)

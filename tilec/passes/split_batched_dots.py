"""Tensor cores multiply one pair of matrices at a time, so a dot of rank 3 becomes one for each batch."""

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.module import kernel_of
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import walk
from tilec.ir.types import shape_of
from tilec.passes.registry import tile_pass


@tile_pass
def split_batched_dots(module: ir.Module) -> None:
    """Turn each dot of rank 3 into dots of rank 2."""
    kernel = kernel_of(module)
    batched = [dot for dot in walk(kernel, "tile.dot") if len(shape_of(dot.result)) == 3]
    for dot in batched:
        with builder.before(dot):
            replace(dot, [_products(dot, range(shape_of(dot.result)[0]))])
    if batched:
        sweep(kernel)


def _products(dot: ir.Operation, batches: range) -> ir.Value:
    if len(batches) > 1:
        half = len(batches) // 2
        return builder.concat(_products(dot, batches[:half]), _products(dot, batches[half:]), 0)
    a, b, c = (builder.reshape(builder.window(x, 0, batches[0], 1), shape_of(x)[1:]) for x in dot.operands)
    product = builder.value("tile.dot", [a, b, c], c.type, precision=attribute(dot, "precision"))
    return builder.reshape(product, (1, *shape_of(c)))

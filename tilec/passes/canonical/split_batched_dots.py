"""Splits a dot of rank 3 into a dot for each batch, since tensor cores multiply one pair of matrices at a time.

    %c = tile.dot %a, %b, %z : tensor<2x16x8xf32>  ->  %c0 = tile.dot %a0, %b0, %z0 : tensor<16x8xf32>
                                                       %c1 = tile.dot %a1, %b1, %z1 : tensor<16x8xf32>
                                                       %c = tile.concat ... : tensor<2x16x8xf32>

A few batches are unrolled, and more become a loop.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.module import kernel_of
from tilec.ir.ops import Dot
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import walk
from tilec.ir.types import shape_of
from tilec.passes.registry import Invariant, tile_pass

_MOST_UNROLLED = 4


def _batched(module: ir.Module) -> list[Dot]:
    return [dot for dot in walk(kernel_of(module), Dot) if len(shape_of(dot.result)) == 3]


@tile_pass(ensures=Invariant("every dot to have rank 2", lambda module: next(iter(_batched(module)), None)))
def split_batched_dots(module: ir.Module) -> None:
    """Turn each dot of rank 3 into dots of rank 2."""
    batched = _batched(module)
    for dot in batched:
        with builder.before(dot):
            batches = shape_of(dot.result)[0]
            replace(dot, [_products(dot, range(batches)) if batches <= _MOST_UNROLLED else _loop(dot)])
    if batched:
        sweep(kernel_of(module))


def _products(dot: Dot, batches: range) -> ir.Value:
    if len(batches) > 1:
        half = len(batches) // 2
        return builder.concat(_products(dot, batches[:half]), _products(dot, batches[half:]), 0)
    return _product(dot, [builder.window(operand, 0, batches[0], 1) for operand in dot.operands])


def _loop(dot: Dot) -> ir.Value:
    shape = shape_of(dot.result)

    def step(batch: ir.Value, sums: ir.Value) -> list[ir.Value]:
        tiles = dot.a, dot.b, sums
        product = _product(dot, [builder.gather(x, builder.splat(batch, (1, *shape_of(x)[1:])), 0) for x in tiles])
        is_here = builder.compare("eq", builder.coordinates(shape, 0), batch)
        return [builder.select(is_here, builder.broadcast(product, shape), sums)]

    start, stop, one = map(builder.constant, (0, shape[0], 1))
    return builder.for_loop(start, stop, one, [dot.accumulator], step).result


def _product(dot: Dot, batch: list[ir.Value]) -> ir.Value:
    a, b, c = (builder.reshape(tile, shape_of(tile)[1:]) for tile in batch)
    product = Dot(a, b, c, c.type, dot.precision).result
    return builder.reshape(product, (1, *shape_of(c)))

"""Turns a dot of rank 3 into one of rank 2 whose batches are stacked, so that each warp multiplies batches of its own.

    %c = tile.dot %a, %b, %z : tensor<8x16x32xf32>  ->  %0 = tile.dot %a0, %b0, %z0 {batches = 8} : tensor<128x32xf32>
                                                        %c = tile.reshape %0 : tensor<8x16x32xf32>

Batches that are too large to be in shared memory together are halved first.
"""

import math

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.nearness import nearest_axis
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import Dot, Load, Permute
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import producer, walk
from tilec.ir.types import bytes_of, element_of, shape_of, tile_type
from tilec.layout.registers import Point, placed
from tilec.passes.registry import Invariant, tile_pass

_LEAST_EXTENT, _LEAST_DEPTH_BYTES = 16, 32


def _batched(module: ir.Module) -> list[Dot]:
    return [dot for dot in walk(kernel_of(module), Dot) if len(shape_of(dot.result)) == 3]


@tile_pass(ensures=Invariant("every dot to have rank 2", lambda module: next(iter(_batched(module)), None)))
def split_batched_dots(module: ir.Module) -> None:
    """Turn each dot of rank 3 into dots of rank 2."""
    if not (batched := _batched(module)):
        return
    kernel, facts = kernel_of(module), cached(Contiguity, module)
    # `pad-tiles` must leave a stack as it is, and it pads an extent everywhere if any dot needs that.
    least = max(_LEAST_EXTENT, *(_LEAST_DEPTH_BYTES // bytes_of(dot.a) for dot in walk(kernel, Dot)))
    follows_k = {dot: _follows_k(dot.b, facts) for dot in batched}
    for dot in batched:
        with builder.before(dot):
            stacker = _Stacker(dot, least, follows_k[dot], options_of(module).shared_bytes // 2)
            replace(dot, [stacker.product(*dot.operands)])
    sweep(kernel)


def _follows_k(b: ir.Value, facts: Contiguity) -> bool:
    permute = producer(b, Permute)
    load = producer(permute.source if permute else b, Load)
    axis = nearest_axis(load.pointer, facts) if load else 2
    return axis == (permute.order[1] if permute else 1)


class _Stacker:
    def __init__(self, dot: Dot, least: int, follows_k: bool, room: int) -> None:
        self._dot, self._least, self._follows_k, self._room = dot, least, follows_k, room

    def product(self, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
        (batches, m, k), n = shape_of(a), shape_of(sums)[2]
        if batches == 1:
            a, b, total = (builder.reshape(tile, shape_of(tile)[1:]) for tile in (a, b, sums))
            return builder.reshape(self._dot.like(a, b, total), shape_of(sums))
        rows, depth, columns = _rounded_up(m, _LEAST_EXTENT), _rounded_up(k, self._least), _rounded_up(n, self._least)
        # Sums count as a byte each, so that they are no more than the registers can hold.
        size = batches * ((rows + columns) * depth * bytes_of(a) + rows * columns)
        if batches.bit_count() > 1 or size > self._room:
            half = 1 << (batches - 1).bit_length() - 1
            parts = (
                [builder.window(x, 0, *part) for x in (a, b, sums)] for part in ((0, half), (half, batches - half))
            )
            first, second = (self.product(*part) for part in parts)
            return builder.concat(first, second, 0)
        a, b, total = _padded(a, (rows, depth)), _padded(b, (depth, columns)), _padded(sums, (rows, columns))
        b = builder.permute(_stacked(builder.permute(b, (0, 2, 1))), (1, 0)) if self._follows_k else _stacked(b)
        product = builder.reshape(self._dot.like(_stacked(a), b, _stacked(total), batches=batches), shape_of(total))
        return builder.window(builder.window(product, 1, 0, m), 2, 0, n)


def _rounded_up(extent: int, least: int) -> int:
    return max(1 << (extent - 1).bit_length(), least)


def _padded(tile: ir.Value, matrix: Point) -> ir.Value:
    for axis, extent in enumerate(matrix, 1):
        if missing := extent - shape_of(tile)[axis]:
            zeros = builder.constant(0, tile_type(placed(shape_of(tile), axis, missing), element_of(tile)))
            tile = builder.concat(tile, zeros, axis)
    return tile


def _stacked(tile: ir.Value) -> ir.Value:
    *outer, last = shape_of(tile)
    return builder.reshape(tile, (math.prod(outer), last))

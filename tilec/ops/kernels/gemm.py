"""What the matrix products of `tilec.ops` and `torch.compile` share: the loop over K, the order of tiles, configs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tilec
import tilec.language as tl
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.runtime.machine import Machine
from tilec.tuning.cost import Tiling

SCALE_SPAN = 128  # How much of K one scale of an fp8 operand covers.
_BAND_TILES, _OUTPUT_STAGING_BYTES = 16, 34 << 10


@tilec.jit
def sum_products(
    a: Value, b: Value, a_stride: Value, b_stride: Value, live_rows: Value, live_columns: Value, first: Value,
    end: Value, BY: constexpr, K: Value, BK: constexpr, scales_of: constexpr = None, scale_arguments: Value = None,
) -> Value:  # fmt: skip
    """One tile of A·B in fp32. It takes `BK` of K, starting at `first`, for each step of `range(0, end, BY)`.

    `a` points at the start of each of the tile's rows, and `b` of each of its columns. The strides are along K.
    `scales_of(step, *scale_arguments)`, if it is given, loads two factors for a step's product.
    """
    total = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    for step in range(0, end, BY):
        ks = first + step * (BK // BY) + tl.arange(0, BK)
        a_tile = tl.load(a + ks[None, :] * a_stride, live_rows & (ks[None, :] < K), 0.0)
        b_tile = tl.load(b + ks[:, None] * b_stride, (ks[:, None] < K) & live_columns, 0.0)
        if scales_of is None:
            total = tl.dot(a_tile, b_tile, total, input_precision="ieee")
        else:
            of_a, of_b = scales_of(step, *scale_arguments)
            total += tl.dot(a_tile, b_tile) * (of_a * of_b)
    return total


@tilec.jit
def find_tile(down: Value, across: Value, BATCHED: constexpr) -> Value:
    """This program's matrix, and its tile's row and column."""
    matrix = tl.program_id(0) // (down * across) if BATCHED else 0
    return matrix, *place_of(tl.program_id(0) - matrix * down * across, down, across)


@tilec.jit
def place_of(tile: Value, down: Value, across: Value) -> Value:
    """Neighbours in a band of rows share operands in L2."""
    band = tile // (_BAND_TILES * across) * _BAND_TILES
    in_band, height = tile - band * across, tl.minimum(down - band, _BAND_TILES)
    return band + in_band % height, in_band // height


@dataclass(frozen=True)
class GemmConfig:
    tiling: Tiling
    options: Mapping[str, bool] = field(default_factory=dict, hash=False)
    """Launch options, such as `multicast`."""
    stream_k: bool = False

    def keywords(self) -> dict[str, Any]:
        return dict(zip(("BM", "BN", "BK", "num_warps", "num_stages"), self.tiling), **self.options)


def fitting_stages(stage_bytes: int, machine: Machine) -> int:
    """How many fit in shared memory, beside the buffer through which a tile is stored."""
    return (machine.shared_bytes - _OUTPUT_STAGING_BYTES) // stage_bytes

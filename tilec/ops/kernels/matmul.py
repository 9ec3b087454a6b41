"""The matrix product, and the choice of its tiles."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import starmap

import tilec
import tilec.language as tl
from tilec import cdiv
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.leading_axes import offset_of
from tilec.runtime.machine import Machine
from tilec.tuning.cost import Gemm, Tiling, estimate_cycles

_BAND_TILES = 16


@tilec.jit
def multiply(
    a: Value, b: Value, out: Value, bias: Value, epilogue: constexpr, bias_stride: Value,
    M: Value, N: Value, K: Value, splits: Value, span: Value,
    a_batch: Value, a_axes: Value, a_row: Value, a_column: Value,
    b_batch: Value, b_axes: Value, b_row: Value, b_column: Value,
    out_batch: Value, out_axes: Value, out_row: Value, out_column: Value,
    BATCHED: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """A program sums `span` of K for one tile. Each split of K has a matrix of its own in `out`."""
    matrix, rows, columns = place_tile(M, N, BATCHED, BM, BN)
    batch, first = matrix // splits, matrix % splits * span
    a += offset_of(batch, a_batch, a_axes) + rows * a_row
    b += offset_of(batch, b_batch, b_axes) + columns * b_column
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, span, BK):
        ks = first + start + tl.arange(0, BK)
        left = tl.load(a + ks[None, :] * a_column, mask=(rows < M) & (ks[None, :] < K), other=0.0)
        right = tl.load(b + ks[:, None] * b_row, mask=(ks[:, None] < K) & (columns < N), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    out += offset_of(matrix, out_batch, out_axes) + rows * out_row + columns * out_column
    tl.store(out, finish(total, bias, bias_stride, epilogue, columns, N), mask=(rows < M) & (columns < N))


@tilec.jit
def add_splits(
    partial: Value, out: Value, bias: Value, epilogue: constexpr, bias_stride: Value,
    M: Value, N: Value, splits: Value, out_batch: Value, out_axes: Value, out_row: Value, out_column: Value,
    BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """Adds in a fixed order, which atomics would not, so that every run gives the same bits."""
    batch, rows, columns = place_tile(M, N, True, BM, BN)
    inside = (rows < M) & (columns < N)
    total = tl.zeros((BM, BN), tl.float32)
    for split in range(splits):
        total += tl.load(partial + ((batch * splits + split) * M + rows) * N + columns, mask=inside, other=0.0)
    out += offset_of(batch, out_batch, out_axes) + rows * out_row + columns * out_column
    tl.store(out, finish(total, bias, bias_stride, epilogue, columns, N), mask=inside)


@tilec.jit
def place_tile(M: Value, N: Value, BATCHED: constexpr, BM: constexpr, BN: constexpr) -> Value:
    """This program's matrix, rows and columns. Programs go down a band and then across, to share operands in L2."""
    down, across = tl.cdiv(M, BM), tl.cdiv(N, BN)
    matrix = tl.program_id(0) // (down * across) if BATCHED else 0
    tile = tl.program_id(0) - matrix * down * across
    top = tile // (_BAND_TILES * across) * _BAND_TILES
    in_band, height = tile - top * across, tl.minimum(down - top, _BAND_TILES)
    rows = (top + in_band % height) * BM + tl.arange(0, BM)
    columns = in_band // height * BN + tl.arange(0, BN)
    return matrix, rows[:, None], columns[None, :]


@tilec.jit
def finish(total: Value, bias: Value, bias_stride: Value, epilogue: constexpr, columns: Value, N: Value) -> Value:
    if bias is not None:
        total += tl.load(bias + columns * bias_stride, mask=columns < N, other=0.0).to(tl.float32)
    return total if epilogue is None else epilogue(total)


@dataclass(frozen=True)
class MatmulConfig:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int = 1
    """Programs that share the K of one tile."""
    options: Mapping[str, bool] = field(default_factory=dict, hash=False)
    """Launch options, such as `multicast`."""


_TMA_TILES = ((128, 256, 8), (128, 128, 4), (64, 128, 4), (64, 64, 4))  # Rows, columns, warps.
_COPIED_TILES = ((128, 128, 8), (64, 128, 4), (64, 64, 4))
_FP32_TILES = ((128, 128, 8), (64, 64, 4))
_FEW_ROWS = 32
"""Up to here the product only streams B, and `mma.sync` does that faster than a wgmma that is mostly padding."""
_MOST_STAGES = 8
_OUTPUT_STAGING_BYTES = 34 << 10
_LONG_K = 2048
"""From here on, a lone program takes longer than a second launch does."""
_SHORTEST_SPLIT = 512


def choose_config(batch: int, M: int, N: int, K: int, itemsize: int, aligned: bool, machine: Machine) -> MatmulConfig:
    """`aligned` says that both operands are dense along one axis, and step by whole 16 bytes along the others."""
    is_fast = machine.is_hopper and aligned and itemsize == 2

    def configured(m: int, n: int, warps: int) -> MatmulConfig:
        programs = max(batch * cdiv(M, m) * cdiv(N, n), 1)
        splits = max(min(machine.multiprocessors // programs, K // _SHORTEST_SPLIT), 1) if K >= _LONG_K else 1
        if not is_fast:
            return MatmulConfig(m, n, 64 // itemsize, warps, 3, splits)
        # Small tiles wait on memory, so they take long steps, and prefetch as far as shared memory allows.
        k = 128 if m <= 64 and K // splits >= _LONG_K else 64
        stages = min((machine.shared_bytes - _OUTPUT_STAGING_BYTES) // ((m + n) * k * itemsize), _MOST_STAGES)
        # With one program each, blocks have no next tile to load ahead, and small ones gain nothing from pairing.
        is_one_wave = m == 64 and programs * splits <= machine.multiprocessors
        return MatmulConfig(m, n, k, warps, stages, splits, {"persistent": False} if is_one_wave else {})

    def cycles(config: MatmulConfig) -> float:
        tiling = Tiling(config.block_m, config.block_n, config.block_k, config.warps, config.stages, config.splits)
        return estimate_cycles(Gemm(M, N, K, itemsize, batch, is_fast, on_tensor_cores=itemsize == 2), tiling, machine)

    if is_fast and M <= _FEW_ROWS:
        return configured(16 * max(cdiv(M, 16), 1), 64, 4)
    tiles = _TMA_TILES if is_fast else _COPIED_TILES if itemsize == 2 else _FP32_TILES
    return min(starmap(configured, tiles), key=cycles)

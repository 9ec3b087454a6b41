"""The matrix product, and the choice of its tiles."""

from itertools import starmap

import tilec
import tilec.language as tl
from tilec import cdiv
from tilec.language.extra.cuda import gdc_wait
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.gemm import GemmConfig, find_tile, fitting_stages, sum_products
from tilec.ops.kernels.leading_axes import offset_of
from tilec.runtime.machine import Machine
from tilec.tuning.cost import Gemm, Tiling, estimate_cycles, estimate_stream_k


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
    matrix, row, column = find_tile(tl.cdiv(M, BM), tl.cdiv(N, BN), BATCHED)
    rows, columns = row * BM + tl.arange(0, BM)[:, None], column * BN + tl.arange(0, BN)[None, :]
    batch, first = matrix // splits, matrix % splits * span
    a += offset_of(batch, a_batch, a_axes) + rows * a_row
    b += offset_of(batch, b_batch, b_axes) + columns * b_column
    total = sum_products(a, b, a_column, b_row, rows < M, columns < N, first, span, BK, K, BK)
    out += offset_of(matrix, out_batch, out_axes) + rows * out_row + columns * out_column
    tl.store(out, finish(total, bias, bias_stride, epilogue, columns, N), mask=(rows < M) & (columns < N))


@tilec.jit
def add_splits(
    partial: Value, out: Value, bias: Value, epilogue: constexpr, bias_stride: Value,
    M: Value, N: Value, splits: Value, out_batch: Value, out_axes: Value, out_row: Value, out_column: Value,
    BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """Adds in a fixed order, which atomics would not, so that every run gives the same bits."""
    gdc_wait()
    batch, row, column = find_tile(tl.cdiv(M, BM), tl.cdiv(N, BN), True)
    rows, columns = row * BM + tl.arange(0, BM)[:, None], column * BN + tl.arange(0, BN)[None, :]
    inside = (rows < M) & (columns < N)
    total = tl.zeros((BM, BN), tl.float32)
    for split in range(splits):
        total += tl.load(partial + ((batch * splits + split) * M + rows) * N + columns, mask=inside, other=0.0)
    out += offset_of(batch, out_batch, out_axes) + rows * out_row + columns * out_column
    tl.store(out, finish(total, bias, bias_stride, epilogue, columns, N), mask=inside)


@tilec.jit
def finish(total: Value, bias: Value, bias_stride: Value, epilogue: constexpr, columns: Value, N: Value) -> Value:
    if bias is not None:
        total += tl.load(bias + columns * bias_stride, mask=columns < N, other=0.0).to(tl.float32)
    return total if epilogue is None else epilogue(total)


_TMA_TILES = ((128, 256, 8), (128, 128, 4), (64, 128, 4), (64, 64, 4))  # Rows, columns, warps.
_COPIED_TILES = ((128, 128, 8), (64, 128, 4), (64, 64, 4))
_FP32_TILES = ((128, 128, 8), (64, 64, 4))
_FEW_ROWS = 32
"""Up to here the product only streams B, and `mma.sync` does that faster than a wgmma that is mostly padding."""
_MOST_STAGES = 8
_LONG_K = 2048
"""From here on, a lone program takes longer than a second launch does."""
_SHORTEST_SPLIT = 512


def choose_config(batch: int, M: int, N: int, K: int, itemsize: int, aligned: bool, machine: Machine) -> GemmConfig:
    """`aligned` says that both operands are dense along one axis, and step by whole 16 bytes along the others."""
    is_fast = machine.gpu.has_tma and aligned and itemsize == 2

    def configured(m: int, n: int, warps: int) -> GemmConfig:
        programs = max(batch * cdiv(M, m) * cdiv(N, n), 1)
        splits = max(min(machine.multiprocessors // programs, K // _SHORTEST_SPLIT), 1) if K >= _LONG_K else 1
        if not is_fast:
            return GemmConfig(Tiling(m, n, 64 // itemsize, warps, 3, splits))
        # Small tiles wait on memory, so they take long steps, and prefetch as far as shared memory allows.
        k = 128 if m <= 64 and K // splits >= _LONG_K else 64
        stages = min(fitting_stages((m + n) * k * itemsize, machine), _MOST_STAGES)
        # With one program each, blocks have no next tile to load ahead, and small ones gain nothing from pairing.
        is_one_wave = m == 64 and programs * splits <= machine.multiprocessors
        return GemmConfig(Tiling(m, n, k, warps, stages, splits), {"persistent": False} if is_one_wave else {})

    if is_fast and M <= _FEW_ROWS:
        return configured(16 * max(cdiv(M, 16), 1), 64, 4)
    tiles = _TMA_TILES if is_fast else _COPIED_TILES if itemsize == 2 else _FP32_TILES
    gemm = Gemm(M, N, K, itemsize, batch, is_fast, on_tensor_cores=itemsize == 2)
    configs = list(starmap(configured, tiles))
    configs += [GemmConfig(config.tiling, stream_k=True) for config in configs if is_fast]
    estimates = estimate_cycles, estimate_stream_k
    return min(configs, key=lambda config: estimates[config.stream_k](gemm, config.tiling, machine))

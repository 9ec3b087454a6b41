"""The tiles of a last, partial wave, with their steps along K dealt evenly among the multiprocessors (stream-K).

The steps of those tiles are numbered in one sequence, and a *share* is `span` of them. Share `s` leaves its sum for
tile `t` in slot `s + t`, and a second kernel adds a tile's slots in order, so every run gives the same bits. Shares
start at about the same places in each tile, so that neighbours pass through K together and L2 serves them all.
"""

import tilec
import tilec.language as tl
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.gemm import place_of, sum_products
from tilec.ops.kernels.matmul import finish


@tilec.jit
def multiply_shares(
    a: Value, b: Value, slots: Value, M: Value, N: Value, K: Value, first_tile: Value, span: Value,
    a_row: Value, a_column: Value, b_row: Value, b_column: Value, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    share, steps, down, across = tl.program_id(0), tl.cdiv(K, BK), tl.cdiv(M, BM), tl.cdiv(N, BN)
    begin, end = share * span, tl.minimum((share + 1) * span, (down * across - first_tile) * steps)
    i, j = tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
    for tile in range(begin // steps, tl.cdiv(end, steps)):
        row, column = place_of(first_tile + tile, down, across)
        rows, columns = row * BM + i, column * BN + j
        first, last = tl.maximum(begin - tile * steps, 0), tl.minimum(end - tile * steps, steps)
        total = sum_products(
            a + rows * a_row, b + columns * b_column, a_column, b_row, rows < M, columns < N, first * BK, last - first,
            1, K, BK,
        )  # fmt: skip
        tl.store(slots + ((share + tile) * BM + i) * BN + j, total)


@tilec.jit
def add_shares(
    slots: Value, out: Value, bias: Value, epilogue: constexpr, bias_stride: Value, M: Value, N: Value, steps: Value,
    first_tile: Value, span: Value, out_row: Value, out_column: Value, BM: constexpr, BN: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS rows of one tile."""
    tile, i, j = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BN)[None, :]
    total = tl.zeros((ROWS, BN), tl.float32)
    for share in range(tile * steps // span, tl.cdiv((tile + 1) * steps, span)):
        total += tl.load(slots + ((share + tile) * BM + i) * BN + j)
    row, column = place_of(first_tile + tile, tl.cdiv(M, BM), tl.cdiv(N, BN))
    rows, columns = row * BM + i, column * BN + j
    result = finish(total, bias, bias_stride, epilogue, columns, N)
    tl.store(out + rows * out_row + columns * out_column, result, (rows < M) & (columns < N))

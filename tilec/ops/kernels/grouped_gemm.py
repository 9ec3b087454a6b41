"""A·Bᵀ, where each row of A meets its own group's B. fp8 operands carry a scale for every 128 of K."""

import tilec
import tilec.language as tl
from tilec.ops.kernels.annotations import Value, constexpr


@tilec.jit
def multiply_groups(
    a: Value, a_scales: Value, b: Value, b_scales: Value, out: Value, row_groups: Value, live_rows: Value,
    M: Value, groups: Value, index_stride: Value,
    a_strides: Value, a_scale_strides: Value, b_strides: Value, b_scale_strides: Value, out_strides: Value,
    N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """The grid is tiles down, tiles across, and groups if they have `live_rows`. Strides are (group, row, column)."""
    group: Value = 0
    top, end = tl.program_id(0) * BM, M
    if row_groups is not None:
        group = tl.load(row_groups + top // 128 * 128 * index_stride)
        # A mask and not a branch, so that all programs load equally often and neighbours can share their loads.
        is_group = (group >= 0) & (group < groups)
        group, end = tl.where(is_group, group, 0), tl.where(is_group, M, 0)
    if live_rows is not None:
        group = tl.program_id(2)
        end = tl.minimum(tl.maximum(tl.load(live_rows + group * index_stride), 0), M)
    arrays = a, a_scales, b, b_scales, out
    strides = a_strides, a_scale_strides, b_strides, b_scale_strides, out_strides
    if live_rows is None:
        multiply_tile(arrays, strides, group, top, end, M, N, K, BM, BN, BK)
    else:
        # The grid covers the rows that were expected, so a group with more goes round again.
        for later_top in range(top, end, tl.num_programs(0) * BM):
            multiply_tile(arrays, strides, group, later_top, end, M, N, K, BM, BN, BK)


@tilec.jit
def multiply_tile(
    arrays: Value, strides: Value, group: Value, top: Value, end: Value, M: Value,
    N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    a, a_scales, b, b_scales, out = arrays
    a_strides, a_scale_strides, b_strides, b_scale_strides, out_strides = strides
    left = tl.program_id(1) * BN
    rows, columns = top + tl.arange(0, BM)[:, None], left + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        ks = step * BK + tl.arange(0, BK)
        a_tile = tl.load(at(a, a_strides, group, rows, ks[None, :]), (rows < end) & (ks[None, :] < K), 0.0)
        b_tile = tl.load(at(b, b_strides, group, columns, ks[:, None]), (columns < N) & (ks[:, None] < K), 0.0)
        if a_scales is None:
            total = tl.dot(a_tile, b_tile, total)
        else:
            of_rows = tl.load(at(a_scales, a_scale_strides, group, rows, step), rows < M, 0.0)
            scale = of_rows * tl.load(at(b_scales, b_scale_strides, group, left // 128, step))
            if 128 % BN:
                # The tile may reach into a second of B's blocks. Runs of columns lie in one, and so share a select.
                RUN: tl.constexpr = BN & -BN
                last = tl.load(at(b_scales, b_scale_strides, group, (tl.minimum(left + BN, N) - 1) // 128, step))
                scale = tl.where(tl.arange(0, BN)[None, :] // RUN < (128 - left % 128) // RUN, scale, of_rows * last)
            total += tl.dot(a_tile, b_tile) * scale
    tl.store(at(out, out_strides, group, rows, columns), total, (rows < end) & (columns < N))


@tilec.jit
def at(array: Value, strides: Value, group: Value, row: Value, column: Value) -> Value:
    return array + group * strides[0] + row * strides[1] + column * strides[2]

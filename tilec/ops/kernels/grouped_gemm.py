"""A·Bᵀ, where each row of A meets its own group's B. fp8 operands carry a scale for every 128 of K."""

import tilec
import tilec.language as tl
from tilec import cdiv
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.gemm import GemmConfig, fitting_stages, sum_products
from tilec.runtime.machine import Machine
from tilec.tuning.cost import Tiling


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
    matrices = (a, a_strides), (a_scales, a_scale_strides), (b, b_strides), (b_scales, b_scale_strides)
    if live_rows is None:
        multiply_tile(*matrices, (out, out_strides), group, top, end, M, N, K, BM, BN, BK)
    else:
        # The grid covers the rows that were expected, so a group with more goes round again.
        for later_top in range(top, end, tl.num_programs(0) * BM):
            multiply_tile(*matrices, (out, out_strides), group, later_top, end, M, N, K, BM, BN, BK)


@tilec.jit
def multiply_tile(
    a: Value, a_scales: Value, b: Value, b_scales: Value, out: Value, group: Value, top: Value, end: Value, M: Value,
    N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """Each matrix is an array and its strides."""
    left = tl.program_id(1) * BN
    rows, columns = top + tl.arange(0, BM)[:, None], left + tl.arange(0, BN)[None, :]
    total = sum_products(
        at(*a, group, rows, 0), at(*b, group, columns, 0), a[1][2], b[1][2], rows < end, columns < N, 0, tl.cdiv(K, BK),
        1, K, BK, None if a_scales[0] is None else block_scales, (a_scales, b_scales, group, rows, left, M, N, BN),
    )  # fmt: skip
    tl.store(at(*out, group, rows, columns), total, (rows < end) & (columns < N))


@tilec.jit
def block_scales(
    step: Value, of_a: Value, of_b: Value, group: Value, rows: Value, left: Value, M: Value, N: constexpr, BN: constexpr
) -> Value:
    of_rows = tl.load(at(*of_a, group, rows, step), rows < M, 0.0)
    scale = of_rows * tl.load(at(*of_b, group, left // 128, step))
    if 128 % BN:
        # The tile may reach into a second of B's blocks. Runs of columns lie in one, and so share a select.
        RUN: tl.constexpr = BN & -BN
        last = tl.load(at(*of_b, group, (tl.minimum(left + BN, N) - 1) // 128, step))
        scale = tl.where(tl.arange(0, BN)[None, :] // RUN < (128 - left % 128) // RUN, scale, of_rows * last)
    return scale, 1  # A's and B's are multiplied already.


@tilec.jit
def at(array: Value, strides: Value, group: Value, row: Value, column: Value) -> Value:
    return array + group * strides[0] + row * strides[1] + column * strides[2]


_STEP_BYTES = 128
_TILES = {
    1: [*((m, n) for m in (64, 128) for n in range(16, 129, 16)), (128, 192), (192, 128)],
    2: [(m, n) for m in (64, 128) for n in range(16, 257, 16)],
}
"""By the size of an operand's element. An fp8 tile needs a second accumulator, and meets at most two of B's scales."""
_PRODUCTS_PER_LOADED_ROW = 48
"""How many of a tile's elements take as long to multiply as one row of an operand takes to load."""
_STRADDLING_COST = 1.1
_SHORTEST_MULTICAST = 1024
_SCALE_BYTES = 1 << 10
_FEWEST_STAGES, _MOST_STAGES = 4, 16


def choose_config(matrices: int, M: int, N: int, itemsize: int, is_contiguous: bool, machine: Machine) -> GemmConfig:
    """For so many results of M by N. In a contiguous product, a tile must lie within 128 rows of one group."""
    block_k = _STEP_BYTES // itemsize
    if not machine.gpu.has_wgmma:
        return GemmConfig(Tiling(64, 64, block_k, 4, 3))

    def waves(m: int, n: int) -> int:
        return cdiv(matrices * cdiv(M, m) * cdiv(N, n), machine.multiprocessors)

    def duration(tile: tuple[int, int]) -> float:
        m, n = tile
        straddles = itemsize == 1 and 128 % n
        # The last wave takes as long as any other, however few programs it has.
        return waves(m, n) * (m * n + (m + n) * _PRODUCTS_PER_LOADED_ROW) * (_STRADDLING_COST if straddles else 1)

    m, n = min((tile for tile in _TILES[itemsize] if tile[0] <= 128 or not is_contiguous), key=duration)
    # Small tiles wait on memory, so they prefetch as far as shared memory allows.
    fitting = fitting_stages((m + n) * _STEP_BYTES + _SCALE_BYTES, machine)
    # A lone wave starts sooner with no loop over programs, but multicast needs one.
    is_tall = M >= _SHORTEST_MULTICAST
    options = {"persistent": is_tall or waves(m, n) > 1, "multicast": is_tall}
    return GemmConfig(Tiling(m, n, block_k, m // 16, min(max(fitting, _FEWEST_STAGES), _MOST_STAGES)), options)

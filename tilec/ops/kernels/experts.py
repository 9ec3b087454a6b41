"""A mixture-of-experts layer. A *choice* is one of a token's experts; choices are sorted by expert into tiles."""

import tilec
import tilec.language as tl
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.gemm import SCALE_SPAN, sum_products


@tilec.jit
def count_choices(experts: Value, counts: Value, choices: Value, BLOCK: constexpr) -> None:
    found = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, choices, BLOCK):
        at = start + tl.arange(0, BLOCK)
        found += tl.load(experts + at, at < choices, -1) == tl.program_id(0)
    tl.store(counts + tl.program_id(0), tl.sum(found))


@tilec.jit
def sort_choices(
    experts: Value, counts: Value, order: Value, choices: Value, EXPERTS: constexpr, BM: constexpr, BLOCK: constexpr
) -> None:
    """Each program lists one expert's choices, from the start of a tile."""
    expert, earlier = tl.program_id(0), tl.arange(0, EXPERTS)
    order += tl.sum(tl.cdiv(tl.load(counts + earlier, earlier < expert, 0), BM)) * BM
    for start in range(0, choices, BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_mine = tl.load(experts + at, at < choices, -1) == expert
        tl.store(order + tl.cumsum(is_mine.to(tl.int32)) - 1, at, is_mine)
        order += tl.sum(is_mine.to(tl.int32))


@tilec.jit
def find_rows(counts: Value, order: Value, EXPERTS: constexpr, BM: constexpr) -> Value:
    """This tile's expert, which is EXPERTS past the last tile; its rows in sorted order; which exist; their choices."""
    tile, sizes = tl.program_id(1), tl.load(counts + tl.arange(0, EXPERTS))
    is_done = tl.cumsum(tl.cdiv(sizes, BM)) <= tile
    expert, first = tl.sum(is_done.to(tl.int32)), tl.sum(tl.where(is_done, tl.cdiv(sizes, BM), 0)) * BM
    rows = tile * BM + tl.arange(0, BM)[:, None]
    is_live = rows < first + tl.load(counts + expert, expert < EXPERTS, 0)
    return expert, rows, is_live, tl.load(order + rows, is_live, 0)


@tilec.jit
def project(a: Value, b: Value, expert: Value, rows: Value, is_live: Value, left: Value, end: Value, K: constexpr,
            BN: constexpr, BK: constexpr) -> Value:  # fmt: skip
    """Some rows of `a` times an expert's weights from row `left`. Each is data and scales, with their strides."""
    columns = left + tl.arange(0, BN)[None, :]
    scales = a[2:], b[2:], expert, rows, is_live, left
    return sum_products(
        a[0] + rows * a[1][0], b[0] + expert * b[1][0] + columns * b[1][1], 1, 1, is_live, columns < end, 0,
        tl.cdiv(K, BK), 1, K, BK, None if a[2] is None else step_scales, scales,
    )  # fmt: skip


@tilec.jit
def step_scales(step: Value, a: Value, b: Value, expert: Value, rows: Value, is_live: Value, left: Value) -> Value:
    of_rows = tl.load(a[0] + rows * a[1][0] + step * a[1][1], is_live, 0.0)
    return of_rows, tl.load(b[0] + expert * b[1][0] + left // SCALE_SPAN * b[1][1] + step * b[1][2])


@tilec.jit
def gate_and_up(
    x: Value, weights: Value, counts: Value, order: Value, hidden: Value, TOP: constexpr, EXPERTS: constexpr,
    N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """`silu(x @ gate.T) * (x @ up.T)`, in sorted order. The rows of `x` are gathered as they are loaded."""
    expert, rows, is_live, choices = find_rows(counts, order, EXPERTS, BM)
    if expert < EXPERTS:
        left, tokens = tl.program_id(0) * BN, choices // TOP
        gate = project(x, weights, expert, tokens, is_live, left, N, K, BN, BK)
        up = project(x, weights, expert, tokens, is_live, N + left, 2 * N, K, BN, BK)
        columns = left + tl.arange(0, BN)[None, :]
        tl.store(hidden + rows * N + columns, gate * tl.sigmoid(gate) * up, columns < N)


@tilec.jit
def down(
    hidden: Value, weights: Value, counts: Value, order: Value, results: Value, EXPERTS: constexpr,
    N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """Each row goes back to the place of its choice."""
    expert, rows, is_live, choices = find_rows(counts, order, EXPERTS, BM)
    if expert < EXPERTS:
        left = tl.program_id(0) * BN
        total = project(hidden, weights, expert, rows, rows >= 0, left, N, K, BN, BK)
        columns = left + tl.arange(0, BN)[None, :]
        tl.store(results + choices * N + columns, total, is_live & (columns < N))


@tilec.jit
def mix(
    results: Value, experts: Value, shares: Value, out: Value, TOP: constexpr, EXPERTS: constexpr, N: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """A choice that names no expert adds nothing."""
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP):
        choice = token * TOP + rank
        expert = tl.load(experts + choice)
        is_expert = (expert >= 0) & (expert < EXPERTS)
        share = tl.load(shares + choice, is_expert, 0.0).to(tl.float32)
        total += share * tl.load(results + choice * N + columns, is_expert & (columns < N), 0.0)
    tl.store(out + token * N + columns, total, columns < N)

"""A mixture-of-experts layer. A *choice* is one of a token's experts; choices are sorted by expert into tiles."""

import tilec
import tilec.language as tl
from tilec.language.extra.cuda import gdc_wait
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.gemm import SCALE_SPAN


@tilec.jit
def count_choices(experts: Value, counts: Value, choices: Value, BLOCK: constexpr) -> None:
    found = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, choices, BLOCK):
        at = start + tl.arange(0, BLOCK)
        found += tl.load(experts + at, at < choices, -1) == tl.program_id(0)
    tl.store(counts + tl.program_id(0), tl.sum(found))


@tilec.jit(do_not_specialize=["tiles"])
def sort_choices(
    experts: Value, counts: Value, order: Value, owners: Value, choices: Value, tiles: Value, EXPERTS: constexpr,
    BM: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Each program lists one expert's choices in whole tiles, padded with -1. The owner of a spare tile is EXPERTS."""
    gdc_wait()
    expert, earlier = tl.program_id(0), tl.arange(0, EXPERTS)
    first, count = tl.sum(tl.cdiv(tl.load(counts + earlier, earlier < expert, 0), BM)), tl.load(counts + expert)
    past = first + tl.cdiv(count, BM)
    end = tiles if expert == EXPERTS - 1 else past
    for start in range(first, end, BM):
        at = start + tl.arange(0, BM)
        tl.store(owners + at, tl.where(at < past, expert, EXPERTS), at < end)
    order += first * BM
    tl.store(order + count + tl.arange(0, BM), -1, count + tl.arange(0, BM) < (past - first) * BM)
    for start in range(0, choices, BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_mine = tl.load(experts + at, at < choices, -1) == expert
        tl.store(order + tl.cumsum(is_mine.to(tl.int32)) - 1, at, is_mine)
        order += tl.sum(is_mine.to(tl.int32))


@tilec.jit
def find_rows(owners: Value, order: Value, BM: constexpr) -> Value:
    """This tile's expert; its rows in sorted order; which exist; their choices."""
    gdc_wait()
    rows = tl.program_id(1) * BM + tl.arange(0, BM)[:, None]
    choices = tl.load(order + rows)
    return tl.load(owners + tl.program_id(1)), rows, choices >= 0, choices


@tilec.jit
def project(a: Value, b: Value, expert: Value, rows: Value, is_live: Value, left: Value, PARTS: constexpr, N: constexpr,
            K: constexpr, BN: constexpr, BK: constexpr) -> Value:  # fmt: skip
    """Some rows of `a` times a tile of each of an expert's PARTS matrices. Each is data and scales, with strides."""
    columns = left + tl.arange(0, BN)[None, :]
    totals = [tl.zeros((rows.shape[0], BN), tl.float32) for _ in range(PARTS)]
    for step in range(tl.cdiv(K, BK)):
        ks = step * BK + tl.arange(0, BK)
        inputs = tl.load(a[0] + rows * a[1][0] + ks[None, :], is_live & (ks[None, :] < K), 0.0)
        if a[2] is not None:
            of_rows = tl.load(a[2] + rows * a[3][0] + step * a[3][1], is_live, 0.0)
        for part in tl.static_range(PARTS):
            at = b[0] + expert * b[1][0] + (part * N + columns) * b[1][1] + ks[:, None]
            weights = tl.load(at, (columns < N) & (ks[:, None] < K), 0.0)
            if a[2] is None:
                totals[part] = tl.dot(inputs, weights, totals[part])
            else:
                scale = tl.load(b[2] + expert * b[3][0] + (part * N + left) // SCALE_SPAN * b[3][1] + step * b[3][2])
                totals[part] += tl.dot(inputs, weights) * (of_rows * scale)
    return totals


@tilec.jit
def gate_and_up(
    x: Value, weights: Value, owners: Value, order: Value, hidden: Value, TOP: constexpr, EXPERTS: constexpr,
    N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """`silu(x @ gate.T) * (x @ up.T)`, in sorted order. The rows of `x` are gathered as they are loaded."""
    expert, rows, is_live, choices = find_rows(owners, order, BM)
    if expert < EXPERTS:
        left, tokens = tl.program_id(0) * BN, choices // TOP
        gate, up = project(x, weights, expert, tokens, is_live, left, 2, N, K, BN, BK)
        columns = left + tl.arange(0, BN)[None, :]
        tl.store(hidden + rows * N + columns, gate * tl.sigmoid(gate) * up, columns < N)


@tilec.jit
def down(
    hidden: Value, weights: Value, owners: Value, order: Value, results: Value, EXPERTS: constexpr,
    N: constexpr, K: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """Each row goes back to the place of its choice."""
    expert, rows, is_live, choices = find_rows(owners, order, BM)
    if expert < EXPERTS:
        left = tl.program_id(0) * BN
        (total,) = project(hidden, weights, expert, rows, rows >= 0, left, 1, N, K, BN, BK)
        columns = left + tl.arange(0, BN)[None, :]
        tl.store(results + choices * N + columns, total, is_live & (columns < N))


@tilec.jit
def mix(
    results: Value, experts: Value, shares: Value, out: Value, TOP: constexpr, EXPERTS: constexpr, N: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """A choice that names no expert adds nothing."""
    gdc_wait()
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP):
        choice = token * TOP + rank
        expert = tl.load(experts + choice)
        is_expert = (expert >= 0) & (expert < EXPERTS)
        share = tl.load(shares + choice, is_expert, 0.0).to(tl.float32)
        total += share * tl.load(results + choice * N + columns, is_expert & (columns < N), 0.0)
    tl.store(out + token * N + columns, total, columns < N)

"""FlexAttention's kernels. A matrix is a pointer and its (batch, head, row) strides. Log-sum-exps are in base 2.

A block mask is two lists for each row of blocks: those that need `mask_mod`, and those that are full. A list is its
counts, their strides, its indices and theirs.
"""

import tilec
import tilec.language as tl
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.attention import LOG2_E, start_of
from tilec.ops.kernels.attention_gradient import load_rows, store_rows
from tilec.ops.kernels.rows import LOWEST


@tilec.jit
def rows_of(matrix: Value, batch: Value, head: Value, rows: Value, count: Value, D: constexpr) -> Value:
    return load_rows(start_of(matrix[0], matrix[1], batch, head, 0), matrix[1][2], rows, count, D)


@tilec.jit
def store_to(matrix: Value, batch: Value, head: Value, rows: Value, count: Value, tile: Value) -> None:
    store_rows(start_of(matrix[0], matrix[1], batch, head, 0), matrix[1][2], rows, count, tile)


@tilec.jit
def count_blocks(blocks: Value, place: Value) -> Value:
    return 0 if blocks is None else tl.load(start_of(blocks[0], blocks[1], *place))


@tilec.jit
def find_start(
    partial: Value, full: Value, place: Value, partials: Value, step: Value, BLOCK: constexpr, TILE: constexpr
) -> Value:
    """Of a step's tile, in the partial blocks and then the full ones. Only a lone block takes fewer steps."""
    at = step // (BLOCK // TILE)
    block = tl.load(start_of(partial[2], partial[3], *place) + at * partial[3][3], at < partials, 0)
    if full is not None:
        block += tl.load(start_of(full[2], full[3], *place) + (at - partials) * full[3][3], at >= partials, 0)
    return tl.maximum(block, 0) * BLOCK + step % (BLOCK // TILE) * TILE


@tilec.jit
def attend_flexibly(
    q: Value, k: Value, v: Value, out: Value, lse: Value, partial: Value, full: Value, buffers: Value, scale: Value,
    group: Value, query_count: Value, key_count: Value, mask_shape: Value, steps: Value, score_mod: constexpr,
    mask_mod: constexpr, BLOCKS: constexpr, RAGGED: constexpr, D: constexpr, DV: constexpr, BM: constexpr,
    BN: constexpr,
) -> None:  # fmt: skip
    """A block takes `steps` tiles of keys. With no `score_mod`, the scale is positive."""
    head, batch = tl.program_id(1), tl.program_id(2)
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM  # Later queries see more keys, as a rule, so they go first.
    rows, place = top + tl.arange(0, BM), (batch % mask_shape[0], head % mask_shape[1], top // BLOCKS[0])
    queries, partials = rows_of(q, batch, head, rows, query_count, D), count_blocks(partial, place)

    peak, total = tl.full((BM,), LOWEST, tl.float32), tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, DV), tl.float32)
    for step in range((partials + count_blocks(full, place)) * steps):
        start = find_start(partial, full, place, partials, step, BLOCKS[1], BN)
        columns = start + tl.arange(0, BN)
        where = batch, head, rows[:, None], columns[None, :]
        scores = tl.dot(queries, rows_of(k, batch, head // group, columns, key_count, D).T)
        if score_mod is not None:
            scores = tl.broadcast_to(score_mod((scores * scale, *where), buffers), (BM, BN)).to(tl.float32)
        if step < partials * steps:
            scores = tl.where(mask_mod(where, buffers), scores, -float("inf"))
        if RAGGED and start + BN > key_count:
            scores = tl.where(columns[None, :] < key_count, scores, -float("inf"))
        if score_mod is None:
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
            weights, fade = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
        else:  # A mod may mask with -1e9, and a fused multiply would leave that product's rounding in the exponent.
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2((scores - new_peak[:, None]) * LOG2_E), tl.exp2((peak - new_peak) * LOG2_E)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        values = rows_of(v, batch, head // group, columns, key_count, DV)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])

    store_to(out, batch, head, rows, query_count, mixed * tl.where(total == 0, 0.0, 1 / total)[:, None])
    logs = (peak if score_mod is None else peak * LOG2_E) + tl.log2(total)
    tl.store(lse + (batch * tl.num_programs(1) + head) * query_count + rows, logs, rows < query_count)


@tilec.jit
def start_gradients(
    out: Value, dout: Value, lse: Value, dlse: Value, moments: Value, dq_sums: Value, query_count: Value,
    D: constexpr, DV: constexpr, BM: constexpr,
) -> None:  # fmt: skip
    """Clears `dq_sums`. `moments` get what a row subtracts from its scores, and from the gradient of its weights."""
    rows, head, batch = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1), tl.program_id(2)
    at, is_row = (batch * tl.num_programs(1) + head) * query_count + rows, rows < query_count
    outs = rows_of(out, batch, head, rows, query_count, DV).to(tl.float32)
    mean = tl.sum(outs * rows_of(dout, batch, head, rows, query_count, DV), 1)
    if dlse is not None:
        mean -= tl.load(dlse + at, is_row) * LOG2_E
    logs = tl.load(lse + at, is_row)
    tl.store(moments[0] + at, tl.where(logs == -float("inf"), 0.0, logs), is_row)
    tl.store(moments[1] + at, mean, is_row)
    store_to(dq_sums, batch, head, rows, query_count, tl.zeros((BM, D), tl.float32))


@tilec.jit
def flexible_gradients(
    q: Value, k: Value, v: Value, dout: Value, moments: Value, dq_sums: Value, dk: Value, dv: Value, partial: Value,
    full: Value, buffers: Value, scale: Value, group: Value, query_count: Value, key_count: Value, mask_shape: Value,
    steps: Value, score_mod: constexpr, mask_mod: constexpr, slope_mod: constexpr, BLOCKS: constexpr,
    RAGGED: constexpr, D: constexpr, DV: constexpr, BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """A program has BM keys, and its scores are keys by queries. `dq_sums` lacks the scale."""
    top, key_head, batch = tl.program_id(0) * BM, tl.program_id(1), tl.program_id(2)
    rows = top + tl.arange(0, BM)
    keys, values = rows_of(k, batch, key_head, rows, key_count, D), rows_of(v, batch, key_head, rows, key_count, DV)

    dkeys, dvalues = tl.zeros((BM, D), tl.float32), tl.zeros((BM, DV), tl.float32)
    for member in range(group):
        head = key_head * group + member
        place = batch % mask_shape[0], head % mask_shape[1], top // BLOCKS[1]
        partials, first = count_blocks(partial, place), (batch * tl.num_programs(1) * group + head) * query_count
        for step in range((partials + count_blocks(full, place)) * steps):
            start = find_start(partial, full, place, partials, step, BLOCKS[0], BN)
            columns = start + tl.arange(0, BN)
            where, is_query = (batch, head, columns[None, :], rows[:, None]), columns < query_count
            queries = rows_of(q, batch, head, columns, query_count, D)
            douts = rows_of(dout, batch, head, columns, query_count, DV)
            logs = tl.load(moments[0] + first + columns, is_query, 0.0)[None, :]
            products = tl.dot(keys, queries.T)
            if score_mod is None:
                exponents = products * (scale * LOG2_E) - logs
            else:
                exponents = tl.broadcast_to(score_mod((products * scale, *where), buffers), (BM, BN)) * LOG2_E - logs
                exponents = tl.minimum(exponents, 0.0, tl.PropagateNan.ALL)  # A row of -1e9 has a rounded log-sum-exp.
            if step < partials * steps:
                exponents = tl.where(mask_mod(where, buffers), exponents, -float("inf"))
            if RAGGED and (top + BM > key_count or start + BN > query_count):
                exponents = tl.where((rows[:, None] < key_count) & is_query[None, :], exponents, -float("inf"))
            weights = tl.exp2(exponents)
            dvalues = tl.dot(weights.to(douts.dtype), douts, dvalues)
            mean = tl.load(moments[1] + first + columns, is_query, 0.0)[None, :]
            slopes = weights * (tl.dot(values, douts.T) - mean)
            if slope_mod is not None:  # What it gives for a masked score may not be finite.
                slopes = tl.where(weights == 0, 0.0, slope_mod((products * scale, *where, slopes), buffers))
            slopes = slopes.to(queries.dtype)
            dqueries = tl.dot(slopes.T, keys)  # First, to be sent under the next dot.
            dkeys = tl.dot(slopes, queries, dkeys)
            sums = start_of(dq_sums[0], dq_sums[1], batch, head, columns[:, None]) + tl.arange(0, D)[None, :]
            tl.atomic_add(sums, dqueries, is_query[:, None], sem="relaxed")
    store_to(dk, batch, key_head, rows, key_count, dkeys * scale)
    store_to(dv, batch, key_head, rows, key_count, dvalues)


@tilec.jit
def finish_gradients(dq_sums: Value, dq: Value, scale: Value, query_count: Value, D: constexpr, BM: constexpr) -> None:
    place = tl.program_id(2), tl.program_id(1), tl.program_id(0) * BM + tl.arange(0, BM), query_count
    store_to(dq, *place, rows_of(dq_sums, *place, D) * scale)

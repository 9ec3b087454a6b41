"""Flash attention, backward. The kernel for keys adds to the queries' gradient as it goes, which takes five dots.
For a fixed order of sums, the queries have a kernel of their own, and the two take seven.

The parameters are those of `attend`. `moments` are each row's log-sum-exp in base 2, and its mean of `dout · v`, which
the derivative of a softmax subtracts. A gradient has the strides of `out`, or of `dk`.
"""

import tilec
import tilec.language as tl
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.attention import LN_2, LOG2_E, UNSPECIALIZED, capped, locate, start_of


@tilec.jit
def load_rows(matrix: Value, stride: Value, rows: Value, count: Value, D: constexpr) -> Value:
    return tl.load(matrix + rows[:, None] * stride + tl.arange(0, D)[None, :], rows[:, None] < count, 0.0)


@tilec.jit
def store_rows(matrix: Value, stride: Value, rows: Value, count: Value, tile: Value) -> None:
    tl.store(matrix + rows[:, None] * stride + tl.arange(0, tile.shape[1])[None, :], tile, rows[:, None] < count)


@tilec.jit
def find_weights(
    scores: Value, logs: Value, gap: Value, is_key: Value, is_edge: Value, log2_scale: Value, behind: Value,
    ahead: Value,
) -> Value:  # fmt: skip
    """The probabilities. `gap` is a key's index less its query's."""
    exponents = scores * log2_scale - logs
    if is_edge:
        is_seen = is_key & (True if behind is None else gap >= -behind) & (True if ahead is None else gap <= ahead)
        exponents = tl.where(is_seen, exponents, -float("inf"))
    return tl.exp2(exponents)


@tilec.jit
def find_slopes(scores: Value, weights: Value, dweights: Value, mean: Value, cap: Value) -> Value:
    """The gradient of the products, up to a constant."""
    slopes = weights * (dweights - mean)
    return slopes if cap is None else slopes * (1 - scores * scores)


@tilec.jit
def touches_edge(least_gap: Value, most_gap: Value, behind: Value, ahead: Value) -> Value:
    return (behind is not None and least_gap < -behind) or (ahead is not None and most_gap > ahead)


@tilec.jit
def slope_factor(log2_scale: Value, SIGN: constexpr, cap: Value) -> Value:
    return log2_scale * (LN_2 * SIGN) * (1.0 if cap is None else cap)


@tilec.jit(do_not_specialize=UNSPECIALIZED)
def query_gradient(
    q: Value, k: Value, v: Value, out: Value, dout: Value, dq: Value, lse: Value, dlse: Value, moments: Value,
    query_ends: Value, key_ends: Value, log2_scale: Value, SIGN: constexpr, cap: Value, first_batch: Value,
    group: Value, query_count: Value, key_count: Value, sequences: Value, behind: Value, ahead: Value,
    q_strides: Value, k_strides: Value, v_strides: Value, out_strides: Value, lse_strides: Value,
    D: constexpr, BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """It also fills `moments`. With no `k`, it leaves `dq` zero."""
    head, batch = tl.program_id(1), first_batch + tl.program_id(2)
    top, first, query_count, first_key, key_count = locate(query_ends, key_ends, sequences, query_count, key_count, BM)
    rows, lead = top + tl.arange(0, BM), key_count - query_count
    at, lse_at = start_of(0, out_strides, batch, head, first), start_of(0, lse_strides, batch, head, first)
    queries = load_rows(start_of(q, q_strides, batch, head, first), q_strides[2], rows, query_count, D)
    douts = load_rows(dout + at, out_strides[2], rows, query_count, D)
    means = tl.sum(douts.to(tl.float32) * load_rows(out + at, out_strides[2], rows, query_count, D), 1)
    means -= tl.load(dlse + lse_at + rows, rows < query_count, 0.0)
    logs = tl.load(lse + lse_at + rows, rows < query_count, 0.0)
    logs = tl.where(logs == -float("inf"), 0.0, logs * LOG2_E)  # A row that sees no key has no weights either way.
    for moment, found in zip(moments, (logs, means)):
        tl.store(moment + lse_at + rows, found, rows < query_count)
    if k is None:
        store_rows(dq + at, out_strides[2], rows, query_count, tl.zeros((BM, D), tl.float32))
        return
    k, v = (
        start_of(k, k_strides, batch, head // group, first_key),
        start_of(v, v_strides, batch, head // group, first_key),
    )

    total = tl.zeros((BM, D), tl.float32)
    begin = 0 if behind is None else tl.maximum(top + lead - behind, 0) // BN * BN
    for start in range(begin, key_count if ahead is None else tl.minimum(top + BM + lead + ahead, key_count), BN):
        columns, gap = start + tl.arange(0, BN), start - top - lead
        keys, values = (
            load_rows(k, k_strides[2], columns, key_count, D),
            load_rows(v, v_strides[2], columns, key_count, D),
        )
        scores, dweights = capped(tl.dot(queries, keys.T) * SIGN, cap), tl.dot(douts, values.T)
        weights = find_weights(
            scores, logs[:, None], columns[None, :] - (rows + lead)[:, None], columns[None, :] < key_count,
            start + BN > key_count or touches_edge(gap - BM + 1, gap + BN - 1, behind, ahead), log2_scale, behind,
            ahead,
        )  # fmt: skip
        slopes = find_slopes(scores, weights, dweights, means[:, None], cap)
        total = tl.dot(slopes.to(keys.dtype), keys, total)
    store_rows(dq + at, out_strides[2], rows, query_count, total * slope_factor(log2_scale, SIGN, cap))


@tilec.jit(do_not_specialize=UNSPECIALIZED)
def key_gradient(
    q: Value, k: Value, v: Value, dout: Value, dk: Value, dv: Value, dq_sums: Value, moments: Value,
    dk_strides: Value, query_ends: Value, key_ends: Value, log2_scale: Value, SIGN: constexpr, cap: Value,
    first_batch: Value, group: Value, query_count: Value, key_count: Value, sequences: Value, behind: Value,
    ahead: Value, q_strides: Value, k_strides: Value, v_strides: Value, out_strides: Value, lse_strides: Value,
    D: constexpr, BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """Its scores are keys by queries, so that they are the left operand of both products."""
    key_head, batch = tl.program_id(1), first_batch + tl.program_id(2)
    top, first_key, key_count, first, query_count = locate(key_ends, query_ends, sequences, key_count, query_count, BM)
    rows, lead = top + tl.arange(0, BM), key_count - query_count
    keys = load_rows(start_of(k, k_strides, batch, key_head, first_key), k_strides[2], rows, key_count, D)
    values = load_rows(start_of(v, v_strides, batch, key_head, first_key), v_strides[2], rows, key_count, D)

    dkeys, dvalues = tl.zeros((BM, D), tl.float32), tl.zeros((BM, D), tl.float32)
    begin = 0 if ahead is None else tl.maximum(top - lead - ahead, 0) // BN * BN
    end = query_count if behind is None else tl.minimum(top + BM - lead + behind, query_count)
    for member in range(group):
        head = key_head * group + member
        at, lse_at = start_of(0, out_strides, batch, head, first), start_of(0, lse_strides, batch, head, first)
        for start in range(begin, end, BN):
            columns, gap = start + tl.arange(0, BN), top - start - lead
            queries = load_rows(start_of(q, q_strides, batch, head, first), q_strides[2], columns, query_count, D)
            douts = load_rows(dout + at, out_strides[2], columns, query_count, D)  # Those past the end add nothing.
            logs = tl.load(moments[0] + lse_at + columns, columns < query_count, 0.0)[None, :]
            scores = capped(tl.dot(keys, queries.T) * SIGN, cap)
            weights = find_weights(
                scores, logs, rows[:, None] - (columns + lead)[None, :], rows[:, None] < key_count,
                top + BM > key_count or touches_edge(gap - BN + 1, gap + BM - 1, behind, ahead), log2_scale, behind,
                ahead,
            )  # fmt: skip
            dvalues = tl.dot(weights.to(douts.dtype), douts, dvalues)
            means = tl.load(moments[1] + lse_at + columns, columns < query_count, 0.0)[None, :]
            slopes = find_slopes(scores, weights, tl.dot(values, douts.T), means, cap).to(queries.dtype)
            dqueries = None if dq_sums is None else tl.dot(slopes.T, keys)  # First, to be sent under the next dot.
            dkeys = tl.dot(slopes, queries, dkeys)
            if dq_sums is not None:
                sums = dq_sums + at + columns[:, None] * out_strides[2] + tl.arange(0, D)[None, :]
                tl.atomic_add(sums, dqueries, columns[:, None] < query_count, sem="relaxed")
    at = start_of(0, dk_strides, batch, key_head, first_key)
    store_rows(dk + at, dk_strides[2], rows, key_count, dkeys * slope_factor(log2_scale, SIGN, cap))
    store_rows(dv + at, dk_strides[2], rows, key_count, dvalues)


@tilec.jit
def finish_queries(
    dq_sums: Value, dq: Value, count: Value, log2_scale: Value, SIGN: constexpr, cap: Value, BLOCK: constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dq + at, tl.load(dq_sums + at, at < count) * slope_factor(log2_scale, SIGN, cap), at < count)

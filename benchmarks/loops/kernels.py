"""Plain kernels that both tilec and Triton compile. `SPELLING` chooses among ways to write the same thing."""

import tilec
import tilec.language as tl


@tilec.jit
def attention_backward(q, k, v, dout, lse, mean, dq, dk, dv, length, scale, SPELLING: tl.constexpr,
                       D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):  # fmt: skip
    """A program keeps BN keys, and adds to the gradient of every query. `lse` is in base 2."""
    head = tl.program_id(1) * length
    keys, across = tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, D)[None, :]
    own = (head + keys[:, None]) * D + across
    key, value = tl.load(k + own), tl.load(v + own)
    of_key, of_value = tl.zeros((BN, D), tl.float32), tl.zeros((BN, D), tl.float32)
    for first in range(0, length, BM):
        rows = first + tl.arange(0, BM)
        at = (head + rows[:, None]) * D + across
        if SPELLING == "keys down":
            query, upstream = tl.load(q + at), tl.load(dout + at)
            weights = tl.exp2(tl.dot(key, query.T) * (scale * 1.44269504) - tl.load(lse + head + rows)[None, :])
            of_value += tl.dot(weights.to(tl.bfloat16), upstream)
            slopes = weights * (tl.dot(value, upstream.T) - tl.load(mean + head + rows)[None, :])
            slopes = slopes.to(tl.bfloat16)
            of_key += tl.dot(slopes, query)
            tl.atomic_add(dq + at, tl.dot(slopes.T, key) * scale, sem="relaxed")
        else:
            inside = rows < length
            query = tl.load(q + at, inside[:, None], 0.0)
            scores = tl.dot(query, tl.trans(key)) * scale * 1.44269504
            weights = tl.exp2(scores - tl.load(lse + head + rows, inside, 0.0)[:, None])
            upstream = tl.load(dout + at, inside[:, None], 0.0)
            of_value += tl.dot(tl.trans(weights.to(tl.bfloat16)), upstream)
            slopes = weights * (tl.dot(upstream, tl.trans(value)) - tl.load(mean + head + rows, inside, 0.0)[:, None])
            of_key += tl.dot(tl.trans(slopes.to(tl.bfloat16)), query)
            tl.atomic_add(dq + at, tl.dot(slopes.to(tl.bfloat16), key) * scale, inside[:, None])
    tl.store(dk + own, of_key * scale)
    tl.store(dv + own, of_value)


@tilec.jit
def block_scaled(a, b, a_scales, b_scales, out, M, N, K, scale_row, scale_step, SPELLING: tl.constexpr,
                 BM: tl.constexpr, BN: tl.constexpr):  # fmt: skip
    """A has a scale for each 128 elements of a row, and B one for each block of 128 x 128."""
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    ks, steps, total = tl.arange(0, 128), K // 128, tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        left = tl.load(a + rows[:, None] * K + step * 128 + ks[None, :], rows[:, None] < M, 0.0)
        right = tl.load(b + columns[None, :] * K + step * 128 + ks[:, None], columns[None, :] < N, 0.0)
        of_rows = tl.load(a_scales + rows * scale_row + step * scale_step, rows < M, 0.0)
        of_columns = tl.load(b_scales + columns // 128 * steps + step, columns < N, 0.0)
        if SPELLING == "one after the other":
            total += tl.dot(left, right) * of_rows[:, None] * of_columns[None, :]
        else:
            total += of_rows[:, None] * of_columns[None, :] * tl.dot(left, right)
    tl.store(out + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


@tilec.jit
def four_bit(a, packed, scales, out, M, N, K, SPELLING: tl.constexpr,
             BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    """A byte holds two weights that are neighbours along K, the earlier one low, each with 8 added."""
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, BK):
        ks = first + tl.arange(0, BK)
        left = tl.load(a + rows * K + ks[None, :], rows < M, 0.0)
        scale = tl.load(scales + first // 128 * N + columns)
        if SPELLING == "shifted":
            codes = tl.load(packed + columns[None, :] * (K // 2) + ks[:, None] // 2) >> (ks[:, None] % 2 * 4) & 15
            total += tl.dot(left, ((codes.to(tl.float32) - 8) * scale[None, :]).to(tl.bfloat16))
        else:
            pairs = tl.load(packed + columns[:, None] * (K // 2) + first // 2 + tl.arange(0, BK // 2)[None, :])
            codes = tl.interleave(pairs & 15, pairs >> 4)
            total += tl.dot(left, tl.trans((codes.to(tl.bfloat16) - 8) * scale[:, None]))
    tl.store(out + rows * N + columns[None, :], total, rows < M)

"""Plain kernels that both tilec and Triton compile. Each writes only its last array."""

import tilec
import tilec.language as tl


@tilec.jit
def matmul(a, b, out, M, N, K, b_row, b_column, IN_BF16: tl.constexpr,
           BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.int32 if out.dtype.element_ty == tl.int32 else tl.float32)
    for first in range(0, K, BK):
        ks = first + tl.arange(0, BK)
        left = tl.load(a + rows * K + ks[None, :], (rows < M) & (ks[None, :] < K), 0.0)
        right = tl.load(b + ks[:, None] * b_row + columns * b_column, (ks[:, None] < K) & (columns < N), 0.0)
        if IN_BF16:
            left, right = left.to(tl.bfloat16), right.to(tl.bfloat16)
        total += tl.dot(left, right)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


@tilec.jit
def matmul_4_bit(a, packed, scales, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, BK):
        left = tl.load(a + rows * K + first + tl.arange(0, BK)[None, :], rows < M, 0.0)
        pairs = tl.load(packed + columns[:, None] * (K // 2) + first // 2 + tl.arange(0, BK // 2)[None, :])
        weights = tl.interleave(pairs & 15, (pairs >> 4) & 15).to(tl.bfloat16)
        total += tl.dot(left, tl.trans(weights * tl.load(scales + first // 128 * N + columns)[:, None]))
    tl.store(out + rows * N + columns[None, :], total, rows < M)


@tilec.jit
def matmul_of_experts(a, experts, routes, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns, ks = tl.program_id(1) * BN + tl.arange(0, BN)[None, :], tl.arange(0, BK)
    tokens, expert = tl.load(routes + rows) % M, tl.load(routes + tl.program_id(0) * BM // 1024) % 8
    a += tokens * K + ks[None, :]
    experts += (expert * N + columns) * K + ks[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, BK):
        total += tl.dot(tl.load(a + first), tl.load(experts + first))
    tl.store(out + rows * N + columns, total)


@tilec.jit
def _attend(scores, values, peak, total, mixed):
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(tl.bfloat16), values, mixed * decay[:, None])
    return new_peak, total * decay + tl.sum(weights, 1), mixed


@tilec.jit
def attention_with_bias(q, k, v, bias, out, length, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    head = tl.program_id(1) * length * D + tl.arange(0, D)[None, :]
    query, mixed = tl.load(q + head + rows * D), tl.zeros((BM, D), tl.float32)
    peak, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    for first in range(0, length, BN):
        keys = first + tl.arange(0, BN)
        scores = tl.dot(query, tl.trans(tl.load(k + head + keys[:, None] * D))) * 0.1
        scores += tl.load(bias + rows * length + keys[None, :])
        peak, total, mixed = _attend(scores, tl.load(v + head + keys[:, None] * D), peak, total, mixed)
    tl.store(out + head + rows * D, mixed / total[:, None])


@tilec.jit
def paged_attention(q, k, v, pages, out, length, PAGES: tl.constexpr, BN: tl.constexpr):
    """Sixteen queries of 128 share pages of 16 keys."""
    across = tl.arange(0, 128)[None, :]
    own = (tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]) * 128 + across
    query, mixed = tl.load(q + own), tl.zeros((16, 128), tl.float32)
    peak, total = tl.full((16,), -float("inf"), tl.float32), tl.zeros((16,), tl.float32)
    for first in range(0, length, BN):
        keys = first + tl.arange(0, BN)
        page = tl.load(pages + (tl.program_id(0) * length + keys) // 16) % PAGES
        at = (page * 16 + keys % 16)[:, None] * 128 + across
        scores = tl.dot(query, tl.trans(tl.load(k + at))) * 0.1
        peak, total, mixed = _attend(scores, tl.load(v + at), peak, total, mixed)
    tl.store(out + own, mixed / total[:, None])


@tilec.jit
def gradients_of_keys(q, k, v, upstream, sums, out, length, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """Of attention's keys and values, side by side. `sums` has two rows of statistics for each head."""
    keys = tl.program_id(0) * BN + tl.arange(0, BN)[:, None]
    head = tl.program_id(1) * length * D + tl.arange(0, D)[None, :]
    sums += tl.program_id(1) * 2 * length
    key, value = tl.load(k + head + keys * D), tl.load(v + head + keys * D)
    of_key, of_value = tl.zeros((BN, D), tl.float32), tl.zeros((BN, D), tl.float32)
    for first in range(0, length, BM):
        rows = first + tl.arange(0, BM)
        query, gradient = tl.load(q + head + rows[:, None] * D), tl.load(upstream + head + rows[:, None] * D)
        weights = tl.exp2(tl.dot(key, tl.trans(query)) * 0.1 - tl.load(sums + rows)[None, :])
        of_value += tl.dot(weights.to(tl.bfloat16), gradient)
        of_scores = weights * (tl.dot(value, tl.trans(gradient)) - tl.load(sums + length + rows)[None, :])
        of_key += tl.dot(of_scores.to(tl.bfloat16), query)
    tl.store(out + head + keys * D, of_key)
    tl.store(out + tl.num_programs(1) * length * D + head + keys * D, of_value)


@tilec.jit
def matrix_by_vector(x, vector, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    rows, total = tl.program_id(0) * BM + tl.arange(0, BM), tl.zeros((BM, BN), tl.float32)
    for first in range(0, N, BN):
        columns = first + tl.arange(0, BN)[None, :]
        part = tl.load(x + rows[:, None] * N + columns, columns < N, 0.0).to(tl.float32)
        total += part * tl.load(vector + columns, columns < N, 0.0)
    tl.store(out + rows, tl.sum(total, 1))


@tilec.jit
def column_sums(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    columns, total = tl.program_id(0) * BN + tl.arange(0, BN), tl.zeros((BM, BN), tl.float32)
    for first in range(0, M, BM):
        rows = first + tl.arange(0, BM)[:, None]
        total += tl.load(x + rows * N + columns[None, :], (rows < M) & (columns[None, :] < N), 0.0)
    tl.store(out + columns, tl.sum(total, 0), columns < N)


@tilec.jit
def log_sum_exp(x, out, M, N, BN: tl.constexpr):
    peak, total = -float("inf"), 0.0
    for first in range(0, N, BN):
        columns = first + tl.arange(0, BN)
        part = tl.load(x + tl.program_id(0) * N + columns, columns < N, -float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(part, 0))
        peak, total = new_peak, total * tl.exp(peak - new_peak) + tl.sum(tl.exp(part - new_peak), 0)
    tl.store(out + tl.program_id(0), peak + tl.log(total))


@tilec.jit
def on_rows(x, out, M, N: tl.constexpr, WHAT: tl.constexpr):
    row = tl.load(x + tl.program_id(0) * N + tl.arange(0, N))
    if WHAT == "argmax":
        tl.store(out + tl.program_id(0), tl.argmax(row, 0))
    elif WHAT == "sort":
        tl.store(out + tl.program_id(0) * N + tl.arange(0, N), tl.sort(row))
    else:
        bins = tl.minimum(tl.abs(row) * 16, 63).to(tl.int32)
        tl.store(out + tl.program_id(0) * 64 + tl.arange(0, 64), tl.histogram(bins, 64))


@tilec.jit
def on_tiles(x, taps, out, M, N, WHAT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    if WHAT == "transpose":
        tl.store(out + columns * M + rows, tl.load(x + rows * N + columns))
    elif WHAT == "scan":
        tl.store(out + rows * N + columns, tl.cumsum(tl.load(x + rows * N + columns).to(tl.float32), 0))
    else:
        total = tl.zeros((BM, BN), tl.float32)
        for tap in tl.static_range(4):
            total += tl.load(x + (rows - tap) * N + columns, rows >= tap, 0.0) * tl.load(taps + columns * 4 + tap)
        tl.store(out + rows * N + columns, total * tl.sigmoid(total))

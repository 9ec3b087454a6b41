"""The kernels under test. Triton gets this same text, with the two imports swapped."""

import tilec
import tilec.language as tl


@tilec.jit
def grouped_tile(tile, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """Goes down eight rows of tiles before it goes across, so that neighbours share operands in L2."""
    per_group = 8 * tl.cdiv(N, BN)
    top = tile // per_group * 8
    height = tl.minimum(tl.cdiv(M, BM) - top, 8)
    return top + tile % per_group % height, tile % per_group // height


@tilec.jit
def matmul(a, b, c, M, N, K, a_row, a_col, b_row, b_col, c_row, c_col,
           BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    down, across = grouped_tile(tl.program_id(0), M, N, BM, BN)
    rows = down * BM + tl.arange(0, BM)[:, None]
    cols = across * BN + tl.arange(0, BN)[None, :]
    ks = tl.arange(0, BK)
    a += rows * a_row + ks[None, :] * a_col
    b += ks[:, None] * b_row + cols * b_col
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        x = tl.load(a, mask=(rows < M) & (ks[None, :] < K - step * BK), other=0.0)
        y = tl.load(b, mask=(ks[:, None] < K - step * BK) & (cols < N), other=0.0)
        total = tl.dot(x, y, total)
        a += BK * a_col
        b += BK * b_row
    tl.store(c + rows * c_row + cols * c_col, total.to(tl.bfloat16), mask=(rows < M) & (cols < N))


@tilec.jit
def matmul_with_descriptors(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """The rewrite that Triton needs to reach TMA: descriptors from the host, and one program on each SM."""
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), tl.num_programs(0), flatten=True):
        down, across = grouped_tile(tile, M, N, BM, BN)
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            total = tl.dot(a.load([down * BM, step * BK]), b.load([step * BK, across * BN]), total)
        c.store([down * BM, across * BN], total.to(tl.bfloat16))


@tilec.jit
def attention(q, k, v, out, length, scale, D: tl.constexpr, CAUSAL: tl.constexpr,
              EVEN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):  # fmt: skip
    """Flash attention, forward. EVEN says that BN divides the length."""
    head = tl.program_id(1).to(tl.int64) * length * D
    rows, d = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)
    queries = tl.load(q + head + rows[:, None] * D + d[None, :], mask=rows[:, None] < length, other=0.0)
    peak = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, D), tl.float32)
    end = tl.minimum((tl.program_id(0) + 1) * BM, length) if CAUSAL else length
    for start in range(0, end, BN):
        cols = start + tl.arange(0, BN)
        at, inside = head + cols[:, None] * D + d[None, :], cols[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + at, mask=inside, other=0.0))) * (scale * 1.44269504)
        if CAUSAL:
            scores = tl.where(cols[None, :] <= rows[:, None], scores, -float("inf"))
        elif not EVEN:
            scores = tl.where(cols[None, :] < length, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * fade + tl.sum(weights, 1), new_peak
        mixed = tl.dot(weights.to(tl.bfloat16), tl.load(v + at, mask=inside, other=0.0), mixed * fade[:, None])
    result = (mixed / total[:, None]).to(tl.bfloat16)
    tl.store(out + head + rows[:, None] * D + d[None, :], result, mask=rows[:, None] < length)


@tilec.jit
def rows_of(matrix, top, D: tl.constexpr, ROWS: tl.constexpr, DESCRIBED: tl.constexpr):
    if DESCRIBED:
        return matrix.load([top, 0])
    else:
        return tl.load(matrix + (top + tl.arange(0, ROWS))[:, None] * D + tl.arange(0, D)[None, :])


@tilec.jit
def attention_for_triton(q, k, v, out, length, scale, D: tl.constexpr, CAUSAL: tl.constexpr, DESCRIBED: tl.constexpr,
                         ROLES: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):  # fmt: skip
    """What an expert would write: whole tiles, a mask on the diagonal alone, and the scale inside the exponent."""
    head, top = tl.program_id(1) * length, (tl.num_programs(0) - 1 - tl.program_id(0)) * BM
    queries, rows, scale = rows_of(q, head + top, D, BM, DESCRIBED), top + tl.arange(0, BM), scale * 1.44269504
    peak, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    mixed, diagonal = tl.zeros((BM, D), tl.float32), top // BN * BN if CAUSAL else length
    for MASKED in tl.static_range(1 + CAUSAL):
        for start in tl.range(diagonal if MASKED else 0, top + BM if MASKED else diagonal, BN, warp_specialize=ROLES):
            scores = tl.dot(queries, tl.trans(rows_of(k, head + start, D, BN, DESCRIBED)))
            if MASKED:
                scores = tl.where(start + tl.arange(0, BN)[None, :] <= rows[:, None], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            total, peak = total * fade + tl.sum(weights, 1), new_peak
            mixed = tl.dot(weights.to(tl.bfloat16), rows_of(v, head + start, D, BN, DESCRIBED), mixed * fade[:, None])
    result = (mixed / total[:, None]).to(tl.bfloat16)
    if DESCRIBED:
        out.store([head + top, 0], result)
    else:
        tl.store(out + (head + rows[:, None]) * D + tl.arange(0, D)[None, :], result)


@tilec.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + cols
    row = tl.load(x + at, mask=cols < width, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), mask=cols < width)


@tilec.jit
def rms_norm(x, weight, out, width, epsilon, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + cols
    row = tl.load(x + at, mask=cols < width, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, 0) / width + epsilon)
    gain = tl.load(weight + cols, mask=cols < width, other=0.0).to(tl.float32)
    tl.store(out + at, row * scale * gain, mask=cols < width)


@tilec.jit
def copy_one(x, out):
    """Compiled first, to take a compiler's start-up out of the time of the others."""
    tl.store(out, tl.load(x))

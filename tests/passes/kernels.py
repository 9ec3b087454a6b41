"""Inputs for the passes that work on loops of loads and dots, whose IR is too long to read at a glance."""

import tilec
import tilec.language as tl


@tilec.jit
def window(base, top, left, pitch, ROWS: tl.constexpr = 64):
    return base + (top + tl.arange(0, ROWS))[:, None] * pitch + (left + tl.arange(0, 64))[None, :]


@tilec.jit
def matmul(a, b, c, size, FILL: tl.constexpr = 0.0):
    top, left = tl.program_id(0) * 64, tl.program_id(1) * 64
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, size, 64):
        x = tl.load(window(a, top, k, size), mask=(top + tl.arange(0, 64))[:, None] < size, other=FILL)
        total = tl.dot(x, tl.load(window(b, k, left, size)), total)
    tl.store(window(c, top, left, size), total)


@tilec.jit
def attention(q, k, v, out, STRIPED: tl.constexpr = False):
    """Causal and without the softmax."""
    top, i = tl.program_id(0) * 64, tl.arange(0, 64)
    queries, total = tl.load(window(q, top, 0, 64)), tl.zeros((64, 64), tl.float32)
    for start in range(0, top + 64, 64):
        scores = tl.dot(queries, tl.trans(tl.load(window(k, start, 0, 64))))
        is_seen = (start + i)[None, :] % 3 == 0 if STRIPED else (start + i)[None, :] <= (top + i)[:, None]
        weights = tl.exp2(tl.where(is_seen, scores, -float("inf")))
        total = tl.dot(weights.to(tl.float16), tl.load(window(v, start, 0, 64)), total)
    tl.store(window(out, top, 0, 64), total)


@tilec.jit
def chain(q, k, v, out, size):
    """Tall enough for two warpgroups."""
    queries, total = tl.load(window(q, 0, 0, 64, 128)), tl.zeros((128, 64), tl.float32)
    for start in range(0, size, 64):
        weights = tl.exp2(tl.dot(queries, tl.load(window(k, start, 0, 64))))
        total = tl.dot(weights.to(tl.float16), tl.load(window(v, start, 0, 64)), total)
    tl.store(window(out, 0, 0, 64, 128), total)


@tilec.jit
def peaks(q, k, out, scale, FILL: tl.constexpr = -float("inf")):
    """The largest scaled product in each row, up to the diagonal."""
    i = tl.arange(0, 64)
    scores = tl.dot(tl.load(window(q, 0, 0, 64)), tl.load(window(k, 0, 0, 64))) * scale
    tl.store(out + i, tl.max(tl.where(i[None, :] <= i[:, None], scores, FILL), 1))


@tilec.jit
def scale_row(x, gain, out):
    j = tl.arange(0, 32768)
    row = tl.load(x + j).to(out.dtype.element_ty)
    tl.store(out + j, row * tl.sum(row) * tl.load(gain + j))


@tilec.jit
def column_sums(x, out, size):
    total = tl.zeros((64, 64), tl.float32)
    for top in range(0, size, 64):
        total += tl.load(window(x, top, 0, 64))
    tl.store(out + tl.arange(0, 64), tl.sum(total, 0))


@tilec.jit
def centre_rows(x, out, size, SHIFT: tl.constexpr = 0):
    """With a shift, each trip reads what the one before wrote."""
    for row in range(size):
        at = row * 1024 + tl.arange(0, 1024)
        values = tl.load(x + at)
        tl.store((x + SHIFT if SHIFT else out) + at, values - tl.max(values))


@tilec.jit
def sum_pairs(x, out, size):
    total = tl.zeros((512,), tl.float32)
    for start in range(0, size, 1024):
        total += tl.sum(tl.reshape(tl.load(x + start + tl.arange(0, 1024)), (512, 2)), 1)
    tl.store(out + tl.arange(0, 512), total)


@tilec.jit
def biased(q, k, bias, out, size):
    query, best = tl.load(window(q, 0, 0, 64)), tl.zeros((64, 64), tl.float32)
    for top in range(0, size, 64):
        scores = tl.dot(query, tl.load(window(k, top, 0, 64))) + tl.load(window(bias, top, 0, 64))
        best = tl.maximum(best, scores)
    tl.store(window(out, 0, 0, 64), best)


@tilec.jit
def quantised(a, weights, c, size):
    total = tl.zeros((96, 64), tl.float32)
    for k in range(0, size, 64):
        total += tl.dot(tl.load(window(a, 0, k, size, 96)), tl.load(window(weights, 0, k, size)).to(tl.float16).T)
    tl.store(window(c, 0, 0, 64, 96), total)


@tilec.jit
def powers(x, size):
    """Each trip reads what the one before wrote."""
    for top in range(0, size, 64):
        tile = tl.load(window(x, top, 0, 64))
        tl.store(window(x, top + 64, 0, 64), tl.dot(tile, tile))


@tilec.jit
def ragged(a, scales, sizes, c, VOLATILE: tl.constexpr = False):
    """The count of trips comes from memory, and one operand is converted before its dot."""
    total = tl.zeros((64, 64), tl.float32)
    for top in range(0, tl.load(sizes + tl.program_id(0)) * 64, 64):
        scale = tl.load(window(scales, top, 0, 64), volatile=VOLATILE).to(tl.float16)
        total = tl.dot(tl.load(window(a, top, 0, 64)), scale, total)
    tl.store(window(c, tl.program_id(0) * 64, 0, 64), total)


@tilec.jit
def scaled(a, b, scales, c, size, ROWS: tl.constexpr = 64, COLUMNS: tl.constexpr = 64, SPACING: tl.constexpr = 1):
    """Each trip's dot is scaled by a vector and by a scalar."""
    rows, columns, ks = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], tl.arange(0, 64)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, size, 64):
        factor = tl.load(scales + k + rows * SPACING) * tl.load(scales + k)
        x, y = tl.load(a + rows * size + (k + ks)[None, :]), tl.load(b + (k + ks)[:, None] * size + columns)
        total += tl.dot(x, y) * factor
    tl.store(c + rows * size + columns, total)


@tilec.jit
def grouped(a, b, groups, c, size):
    """Each row of tiles has its own B."""
    top, left = tl.program_id(0) * 64, tl.program_id(1) * 64
    b += tl.load(groups + tl.program_id(0)) * size * size
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, size, 64):
        total = tl.dot(tl.load(window(a, top, k, size)), tl.load(window(b, k, left, size)), total)
    tl.store(window(c, top, left, size), total)


@tilec.jit
def nibbles(a, codes, c, size):
    k, n = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, size, 64):
        weights = tl.load(codes + (start + k) // 2 + n * size) >> (k % 2 * 4) & 15
        total += tl.dot(tl.load(window(a, 0, start, size)), weights.to(tl.float16))
    tl.store(window(c, 0, 0, 64), total)


@tilec.jit
def normalise(x):
    at = x + tl.program_id(0) * 128 + tl.arange(0, 128)
    row = tl.load(at)
    tl.store(at, row / tl.sum(row))


@tilec.jit
def normalize(x, y, out):
    at = tl.arange(0, 1024)
    left, right = tl.load(x + at), tl.load(y + at)
    mean, peak = tl.sum(left) / 1024, tl.max(left * right)
    tl.store(out + at, peak / tl.sum(tl.abs(left - mean)))


@tilec.jit
def causal(x, out):
    total = tl.zeros((64, 64), tl.float32)
    for top in range(0, (tl.program_id(0) + 1) * 64, 64):
        total += tl.dot(tl.load(window(x, top, 0, 64)), tl.load(window(x, 0, top, 64)))
    tl.store(window(out, tl.program_id(0) * 64, 0, 64), total)


@tilec.jit
def centre_blocks(x, keep, out, size, TRIPS: tl.constexpr, WIDTH: tl.constexpr = 1024):
    first = tl.program_id(0) * TRIPS * WIDTH
    for start in range(first, tl.minimum(first + TRIPS * WIDTH, size), WIDTH):
        at = start + tl.arange(0, WIDTH)
        row = tl.where(tl.load(keep + at), tl.load(x + at), 0.0)
        tl.store(out + at, row - tl.sum(row))


@tilec.jit
def square_pages(x, out, pages):
    source = tl.make_tensor_descriptor(x, [pages, 64, 64], [4096, 64, 1], [1, 64, 64])
    total = tl.zeros((64, 64), tl.float32)
    for page in range(pages):
        total = tl.dot(source.load([page, 0, 0]).reshape(64, 64), source.load([page + 1, 0, 0]).reshape(64, 64), total)
    tl.make_tensor_descriptor(out, [pages, 64, 64], [4096, 64, 1], [1, 64, 64]).store([0, 0, 0], total[None])


@tilec.jit
def flat_tiles(a, b, c, steps, tiles, COUNTS: tl.constexpr = False):
    step, tile, total = -1, -1, tl.zeros((64, 64), tl.float32)
    for _ in range(steps * tiles):
        step = tl.where(step == steps - 1, 0, step + 1)
        if step == 0:
            tile += 1
        total += tl.dot(tl.load(window(a, tile * 64, step * 64, 4096)), tl.load(window(b, step * 64, 0, 64)))
        if COUNTS:
            tl.atomic_add(c, 1.0)
        if step == steps - 1:
            tl.store(window(c, tile * 64, 0, 64), total)
            total = tl.zeros_like(total)


@tilec.jit
def sum_listed(x, rows, out, size):
    total = tl.zeros((128,), tl.float32)
    for place in range(size):
        total += tl.load(x + tl.load(rows + place) * 128 + tl.arange(0, 128))
    tl.store(out + tl.arange(0, 128), total)

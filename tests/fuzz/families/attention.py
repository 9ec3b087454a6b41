"""Loops of two chained dots: flash attention, and a variant without the softmax whose results are exact."""

from tests.fuzz.dtypes import BF16, F16, F32
from tests.fuzz.families.matmul import draw_extent

TILES = {(16, 16, 1): 1, (32, 32, 2): 1, (64, 32, 4): 3, (64, 64, 4): 6, (128, 64, 8): 3, (128, 32, 4): 1}
"""Queries, keys and warps."""
BOUND = 3


def _softmax_step(writer):
    exp = writer.choices.pick("tl.exp", "tl.exp2")
    writer.line(
        'scores = tl.where(visible, scores * scale, -float("inf"))',
        "new_peak = tl.maximum(peak, tl.max(scores, 1))",
        f"weights, fade = {exp}(scores - new_peak[:, None]), {exp}(peak - new_peak)",
        "total, peak, acc = total * fade + tl.sum(weights, 1), new_peak, acc * fade[:, None]",
    )


def attention(writer):
    choices = writer.choices
    dtype, (bm, bn, writer.num_warps) = choices.pick(F16, BF16), choices.weighted(TILES)
    depth = choices.weighted({16: 1, 32: 3, 64: 6, 96: 1, 128: 2})
    heads, group = choices.weighted({(1, 1): 4, (2, 1): 2, (2, 2): 1})
    is_causal, has_softmax = choices.chance(0.5), choices.chance(0.6)
    alignment, query_tiles = choices.weighted({0: 3, 16: 2, 1: 2}), choices.pick(1, 2, 2 if heads > 1 else 3)
    if heads > 1 and depth <= 64:
        heads = writer.many(heads, 280 // query_tiles, chance=0.4)
    queries = draw_extent(choices, bm, query_tiles, alignment)
    keys = queries if is_causal else draw_extent(choices, bn, choices.integer(1, 5), alignment)

    # A weight may round to either neighbour, and so may the result: each moves it by at most epsilon of the largest v.
    tolerance = {"atol": 2 * dtype.epsilon * BOUND} if has_softmax else {}
    for name, length in (("q", heads * queries), ("k", heads // group * keys), ("v", heads // group * keys)):
        writer.input(name, dtype, length * depth, BOUND, skewed=0.03)
    writer.output("out", choices.pick(dtype, F32), heads * queries * depth, **tolerance)
    writer.size("queries", queries)
    writer.size("keys", keys)
    writer.constexprs(D=depth, BM=bm, BN=bn)

    # Heads lie one after the other, or side by side in each row.
    interleaved = choices.chance(0.3)
    pitch = writer.size("pitch", depth * heads if interleaved else depth)
    key_pitch = writer.size("key_pitch", depth * heads // group if interleaved else depth)
    writer.line(
        f"head = tl.program_id(1){choices.pick('', '.to(tl.int64)')}",
        "rows, d = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, D)",
        f"at = head * {'D' if interleaved else 'queries * D'} + rows[:, None] * {pitch} + d[None, :]",
        f"key_base = head // {group} * {'D' if interleaved else 'keys * D'}",
        "query = tl.load(q + at, mask=rows[:, None] < queries, other=0.0)",
        "acc = tl.zeros((BM, D), tl.float32)",
    )
    if has_softmax:
        writer.argument("scale", 0.25 * depth**-0.5)
        writer.line('peak, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)')
    is_masked = alignment or choices.chance(0.4)
    with writer.block(f"for start in range(0, {'(tl.program_id(0) + 1) * BM' if is_causal else 'keys'}, BN)"):
        down = f"key_base + columns[:, None] * {key_pitch} + d[None, :]"
        down += ", mask=columns[:, None] < keys, other=0.0" if is_masked else ""
        across = f"key_base + columns[None, :] * {key_pitch} + d[:, None]"
        across += ", mask=columns[None, :] < keys, other=0.0" if is_masked else ""
        writer.line(
            "columns = start + tl.arange(0, BN)",
            f"scores = tl.dot(query, {choices.pick(f'tl.load(k + {down}).T', f'tl.load(k + {across})')})",
            f"visible = columns[None, :] {'<= rows[:, None]' if is_causal else '< keys'}",
        )
        if has_softmax:
            _softmax_step(writer)
        else:
            writer.line("weights = tl.where(visible, tl.minimum(tl.maximum(scores, -5), 9), 0)")
        operands = f"weights.to({dtype}), tl.load(v + {down})"
        writer.line(choices.pick(f"acc = tl.dot({operands}, acc)", f"acc += tl.dot({operands})"))
    writer.line(f"tl.store(out + at, {'acc / total[:, None]' if has_softmax else 'acc'}, mask=rows[:, None] < queries)")
    return query_tiles, heads

"""Attention of one new token for each sequence, over a paged cache. The keys are split among programs."""

import tilec
import tilec.language as tl
from tilec.language.extra.cuda import gdc_launch_dependents, gdc_wait
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.attention import capped
from tilec.ops.kernels.rows import LOWEST


@tilec.jit(do_not_specialize=["pages", "capacity", "window", "table_stride"])
def attend_to_pages(
    q: Value, k: Value, v: Value, table: Value, lengths: Value, parts: Value, part_lse: Value,
    log2_scale: Value, SIGN: constexpr, cap: Value, window: Value, pages: Value, capacity: Value, table_stride: Value,
    q_strides: Value, k_strides: Value, v_strides: Value, HEADS: constexpr, GROUP: constexpr, PAGE: constexpr,
    D: constexpr, EXTRA: constexpr, BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """The grid is sequences, tiles of the heads that share a key head, and splits. Strides are (page, slot, head).

    With no `v`, a key's first D elements are its value too, and it has EXTRA more.
    """
    sequence, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    key_head, members = (
        tl.program_id(1) // tl.cdiv(GROUP, BM),
        tl.program_id(1) % tl.cdiv(GROUP, BM) * BM + tl.arange(0, BM),
    )
    heads, is_head, d = key_head * GROUP + members, members < GROUP, tl.arange(0, D)[None, :]
    q += sequence * q_strides[0] + heads[:, None] * q_strides[1]
    queries = tl.load(q + d, is_head[:, None], 0.0)
    if EXTRA:
        extra = D + tl.arange(0, EXTRA)[None, :]
        extra_queries = tl.load(q + extra, is_head[:, None], 0.0)
    length = tl.minimum(tl.maximum(tl.load(lengths + sequence), 0), capacity).to(tl.int32)
    first = 0 if window is None else tl.maximum(length - window, 0)
    span = tl.cdiv(length - first // BN * BN, splits * BN) * BN
    begin = first // BN * BN + split * span

    peak, total = tl.full((BM,), LOWEST, tl.float32), tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, D), tl.float32)
    for start in range(begin, tl.minimum(begin + span, length), BN):
        tokens = start + tl.arange(0, BN)
        page = tl.load(table + sequence * table_stride + tokens // PAGE, tokens < length, -1)
        is_key = (page >= 0) & (page < pages) & (tokens >= first)
        at = k + (page * k_strides[0] + tokens % PAGE * k_strides[1] + key_head * k_strides[2])[:, None]
        keys = tl.load(at + d, is_key[:, None], 0.0)
        products = tl.dot(queries, keys.T)
        if EXTRA:
            products = tl.dot(extra_queries, tl.load(at + extra, is_key[:, None], 0.0).T, products)
        scores = tl.where(is_key[None, :], capped(products * SIGN, cap) * log2_scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total, values = new_peak, total * fade + tl.sum(weights, 1), keys
        if v is not None:
            offsets = page * v_strides[0] + tokens % PAGE * v_strides[1] + key_head * v_strides[2]
            values = tl.load(v + offsets[:, None] + d, is_key[:, None], 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])

    gdc_launch_dependents()
    rows = (sequence * HEADS + heads) * splits + split
    tl.store(parts + rows[:, None] * D + d, mixed * tl.where(total == 0, 0.0, 1 / total)[:, None], is_head[:, None])
    if part_lse is not None:
        tl.store(part_lse + rows, peak + tl.log2(total), is_head)


@tilec.jit
def merge_splits(
    parts: Value, part_lse: Value, out: Value, splits: Value, D: constexpr, MOST: constexpr, BLOCK: constexpr
) -> None:
    """Weighs each split's result by its share of the softmax's denominator."""
    gdc_wait()
    row, each, d = tl.program_id(0), tl.arange(0, MOST), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    lse = tl.load(part_lse + row * splits + each, each < splits, -float("inf"))
    shares = tl.exp2(lse - tl.maximum(tl.max(lse), LOWEST))
    results = tl.load(parts + (row * splits + each[:, None]) * D + d[None, :], each[:, None] < splits, 0.0)
    tl.store(out + row * D + d, tl.sum(results * shares[:, None], 0) / tl.maximum(tl.sum(shares), 1.0))

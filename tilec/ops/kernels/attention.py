"""Flash attention, forward, and the choice of its tiles."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import tilec
import tilec.language as tl
from tilec import cdiv
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.rows import LOWEST
from tilec.runtime.machine import Machine

LOG2_E, LN_2 = math.log2(math.e), math.log(2)
UNSPECIALIZED = ["first_batch", "query_count", "key_count", "sequences", "behind", "ahead"]


@tilec.jit(do_not_specialize=UNSPECIALIZED)
def attend(
    q: Value, k: Value, v: Value, out: Value, lse: Value, query_ends: Value, key_ends: Value, log2_scale: Value,
    SIGN: constexpr, cap: Value, first_batch: Value, group: Value, query_count: Value, key_count: Value,
    sequences: Value, behind: Value, ahead: Value, q_strides: Value, k_strides: Value, v_strides: Value,
    out_strides: Value, lse_strides: Value, CAUSAL: constexpr, RAGGED: constexpr, D: constexpr, BM: constexpr,
    BN: constexpr,
) -> None:  # fmt: skip
    """A query sees `behind` keys before its own and, if CAUSAL, `ahead` after it. RAGGED says that a tile may be cut.

    The scale comes as a sign and a positive factor, which commutes with the maximum and so fuses with the subtraction.
    Strides are (batch, head, row).
    """
    head, batch = tl.program_id(1), first_batch + tl.program_id(2)
    top, first_query, query_count, first_key, key_count = locate(
        query_ends, key_ends, sequences, query_count, key_count, BM
    )
    rows, d = top + tl.arange(0, BM)[:, None], tl.arange(0, D)[None, :]
    q = start_of(q, q_strides, batch, head, first_query)
    queries = tl.load(q + rows * q_strides[2] + d, mask=rows < query_count, other=0.0)
    k = start_of(k, k_strides, batch, head // group, first_key) + d
    v = start_of(v, v_strides, batch, head // group, first_key) + d
    lead = key_count - query_count  # The last query's own key is the last key.
    reach = lead if ahead is None else lead + ahead
    begin = 0 if behind is None else tl.maximum(top + lead - behind, 0) // BN * BN
    end = tl.minimum(top + BM + reach, key_count) if CAUSAL else key_count
    last_seen = key_count - 1 if not CAUSAL else rows + lead if ahead is None else min(rows + reach, key_count - 1)

    peak, total = tl.full((BM,), LOWEST, tl.float32), tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, D), tl.float32)
    for start in range(begin, end, BN):
        columns = start + tl.arange(0, BN)
        keys = tl.load(k + columns[:, None] * k_strides[2], mask=columns[:, None] < key_count, other=0.0)
        scores = capped(tl.dot(queries, tl.trans(keys)) * SIGN, cap)
        is_cut = start + BN > (top + reach + 1 if CAUSAL else key_count)
        if (CAUSAL or RAGGED) and (is_cut or (ahead is not None and start + BN > key_count)):
            scores = tl.where(columns[None, :] <= last_seen, scores, -float("inf"))
        if behind is not None and start < top + BM + lead - behind:
            scores = tl.where(columns[None, :] >= rows + lead - behind, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
        weights, fade = tl.exp2(scores * log2_scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        values = tl.load(v + columns[:, None] * v_strides[2], mask=columns[:, None] < key_count, other=0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])

    mixed *= tl.where(total == 0, 0.0, 1 / total)[:, None]  # A query that sees no key gives zeros.
    out = start_of(out, out_strides, batch, head, first_query)
    tl.store(out + rows * out_strides[2] + d, mixed, mask=rows < query_count)
    if lse is not None:
        lse = start_of(lse, lse_strides, batch, head, first_query)
        tl.store(lse + rows * lse_strides[2], ((peak + tl.log2(total)) * LN_2)[:, None], mask=rows < query_count)


@tilec.jit
def start_of(array: Value, strides: Value, batch: Value, head: Value, row: Value) -> Value:
    return array + batch * strides[0] + head * strides[1] + row * strides[2]


@tilec.jit
def capped(products: Value, cap: Value) -> Value:
    """`tanh(products * cap)`. The caller's scale then makes the cap of that."""
    return products if cap is None else 1 - 2 / (tl.exp2(products * (cap * 2 * LOG2_E)) + 1)


@tilec.jit
def locate(ends: Value, other_ends: Value, sequences: Value, rows: Value, other_rows: Value, TILE: constexpr) -> Value:
    """This program's first row within its sequence; where that sequence starts and its length; and the other side's.

    In a ragged batch, part `p` of the rows has the programs from `boundary(p) // TILE + p` on. Parts 1 to `sequences`
    are the sequences, and the two around them are the rows of none, which meet nothing.
    """
    tile = tl.program_id(0)
    if ends is None:
        return tile * TILE, 0, rows, 0, other_rows
    part: Value = 0
    past = sequences + 2
    while past - part > 1:
        middle = (part + past) // 2
        is_before = boundary(ends, middle, sequences, rows) // TILE + middle <= tile
        part, past = tl.where(is_before, middle, part), tl.where(is_before, past, middle)
    first, other = boundary(ends, part, sequences, rows), boundary(other_ends, part, sequences, other_rows)
    top, count = (tile - part - first // TILE) * TILE, boundary(ends, part + 1, sequences, rows) - first
    is_live = (part > 0) & (part <= sequences) & (top < count)
    other_count = tl.where(is_live, boundary(other_ends, part + 1, sequences, other_rows) - other, 0)
    return tl.maximum(top, 0), first, tl.maximum(count, 0), other, tl.maximum(other_count, 0)


@tilec.jit
def boundary(ends: Value, part: Value, sequences: Value, rows: Value) -> Value:
    given = tl.load(ends + part - 1, (part > 0) & (part <= sequences + 1), tl.where(part > 0, rows, 0))
    return tl.minimum(tl.maximum(given, 0), rows).to(tl.int32)


@dataclass(frozen=True)
class AttentionConfig:
    block_m: int
    block_n: int
    warps: int
    stages: int
    options: Mapping[str, bool] = field(default_factory=dict, hash=False)
    """Launch options, such as `persistent`."""


def choose_config(heads: int, query_count: int, head_size: int, aligned: bool, machine: Machine) -> AttentionConfig:
    """`heads` counts those of the whole batch. `aligned` says that every stride is a multiple of 16 bytes."""
    # Tall tiles read the keys half as often, but only pay if their rows exist and they reach most multiprocessors.
    is_tall = query_count > 64 and 2 * heads * cdiv(query_count, 128) > machine.multiprocessors
    if head_size > 128:
        is_roomy = machine.gpu.has_warp_roles and aligned
        return AttentionConfig(128, 64, 8, 2) if is_tall and is_roomy else AttentionConfig(64, 32, 4, 2)
    if not is_tall:
        return AttentionConfig(64, 64, 4, 3 if machine.gpu.has_tma else 2)
    if machine.gpu.has_warp_roles and aligned:
        return AttentionConfig(128, 128, 8, 2)
    return AttentionConfig(128, 64, 8, 2)

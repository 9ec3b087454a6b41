"""Flash attention, forward, and the choice of its tiles."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import tilec
import tilec.language as tl
from tilec import cdiv
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.rows import LOWEST
from tilec.runtime.machine import Machine


@tilec.jit(do_not_specialize=["first_batch", "query_count", "key_count"])
def attend(
    q: Value, k: Value, v: Value, out: Value, log2_scale: Value, SIGN: constexpr,
    first_batch: Value, group: Value, query_count: Value, key_count: Value,
    q_batch: Value, q_head: Value, q_row: Value, k_batch: Value, k_head: Value, k_row: Value,
    v_batch: Value, v_head: Value, v_row: Value, out_batch: Value, out_head: Value, out_row: Value,
    CAUSAL: constexpr, RAGGED: constexpr, D: constexpr, BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """RAGGED says that BN does not divide the keys.

    The scale comes as a sign and a positive factor, which commutes with the maximum and so fuses with the subtraction.
    """
    top, head, batch = tl.program_id(0) * BM, tl.program_id(1), first_batch + tl.program_id(2)
    rows, d = top + tl.arange(0, BM)[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + batch * q_batch + head * q_head + rows * q_row + d, mask=rows < query_count, other=0.0)
    k += batch * k_batch + head // group * k_head + d
    v += batch * v_batch + head // group * v_head + d
    lead = key_count - query_count  # Under the causal mask, the last query sees the last key.
    end = tl.minimum(top + BM + lead, key_count) if CAUSAL else key_count
    last_seen = rows + lead if CAUSAL else key_count - 1

    peak, total = tl.full((BM,), LOWEST, tl.float32), tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, D), tl.float32)
    for start in range(0, end, BN):
        columns = start + tl.arange(0, BN)
        keys = tl.load(k + columns[:, None] * k_row, mask=columns[:, None] < key_count, other=0.0)
        scores = tl.dot(queries, tl.trans(keys)) * SIGN
        if (CAUSAL or RAGGED) and start + BN > (top + lead + 1 if CAUSAL else key_count):
            scores = tl.where(columns[None, :] <= last_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
        weights, fade = tl.exp2(scores * log2_scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        values = tl.load(v + columns[:, None] * v_row, mask=columns[:, None] < key_count, other=0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None])

    mixed *= tl.where(total == 0, 0.0, 1 / total)[:, None]  # A query that sees no key gives zeros.
    tl.store(out + batch * out_batch + head * out_head + rows * out_row + d, mixed, mask=rows < query_count)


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
    if not is_tall:
        return AttentionConfig(64, 64, 4, 3 if machine.gpu.has_tma else 2)
    if machine.gpu.has_warp_roles and aligned:
        return AttentionConfig(128, 128, 8, 2)
    return AttentionConfig(128, 64, 8, 2)

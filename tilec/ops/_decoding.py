"""`paged_attention` and `latent_attention`: checks their arguments, and plans their launches."""

import functools
import math
from typing import Any, NamedTuple

from tilec import LaunchError, cdiv, dtypes, next_power_of_2
from tilec.ops import operands
from tilec.ops._attention import FARTHEST, check_head_size, score_factors
from tilec.ops.dispatch import op
from tilec.ops.kernels.decoding import attend_to_pages, merge_splits
from tilec.ops.kernels.gemm import fitting_stages
from tilec.ops.launch import CACHED_PLANS, Launch
from tilec.ops.operands import Operand, allocate, describe
from tilec.runtime.machine import Machine, machine_for

_MOST_LATENT, _MOST_EXTRA = 512, 128
_PROGRAMS_PER_MULTIPROCESSOR, _SHORTEST_SPLIT, _MOST_SPLITS = 2, 128, 256
_MERGED = 4096


class Plan(NamedTuple):
    out: Operand
    attend: Launch
    split: tuple[Operand, Operand, Launch] | None
    """If the keys are split: each part's result and log-sum-exp, and what merges them."""


@op
def paged_attention(
    q: Any, k_cache: Any, v_cache: Any, page_table: Any, lengths: Any, *, scale: float | None = None,
    window: int | None = None, softcap: float | None = None,
) -> Any:  # fmt: skip
    """One query for each sequence, (batch, heads, head size), over caches of (pages, page size, key heads, head size).

    Token `t` of sequence `s` is in page `page_table[s, t // page size]`, and `lengths[s]` tokens count.
    """
    caches = describe("k_cache", k_cache), describe("v_cache", v_cache)
    return _decode(q, k_cache, v_cache, page_table, lengths, caches, None, scale, window, softcap)


@op
def latent_attention(q: Any, cache: Any, page_table: Any, lengths: Any, *, scale: float, latent_size: int = 512) -> Any:
    """DeepSeek's: `q` is (batch, heads, size) and the cache (pages, page size, size). Every head shares its keys.

    The first `latent_size` elements of a key are also its value, so the result is (batch, heads, latent_size).
    """
    size = operands.count("latent_size", latent_size, 1)
    return _decode(q, cache, None, page_table, lengths, (describe("cache", cache), None), size, scale, None, None)


def _decode(
    q: Any, k: Any, v: Any, table: Any, lengths: Any, caches: tuple[Operand, Operand | None], latent: int | None,
    scale: float | None, window: int | None, softcap: float | None,
) -> Any:  # fmt: skip
    queries, indices = describe("q", q), (describe("page_table", table), describe("lengths", lengths))
    plan = make_plan(queries, *caches, *indices, latent, machine_for(queries.device))
    window = None if window is None else min(operands.count("window", window, 1), FARTHEST)
    factors, out = score_factors(queries.shape[-1], scale, softcap), allocate(plan.out, q)
    parts = [allocate(each, q) for each in plan.split[:2]] if plan.split else [out, None]
    plan.attend(q, k, v, table, lengths, *parts, *factors, window)
    if plan.split:
        plan.split[2](*parts, out)
    return out


@functools.lru_cache(CACHED_PLANS)
def make_plan(
    q: Operand, k: Operand, v: Operand | None, table: Operand, lengths: Operand, latent: int | None, machine: Machine
) -> Plan:
    _check(q, k, v, table, lengths, latent)
    (batch, heads, size), (pages, page_size) = q.shape, k.shape[:2]
    key_heads, width, capacity = k.shape[2] if v else 1, latent or size, min(table.shape[1] * page_size, FARTHEST)
    group = heads // key_heads
    rows = 64 if group >= 64 and machine.gpu.has_wgmma else 16
    tiles, step = key_heads * cdiv(group, rows), 64 if width <= 128 or rows == 64 else 32
    # A wide head's stages fill a multiprocessor.
    wanted = (_PROGRAMS_PER_MULTIPROCESSOR if width <= 128 else 1) * machine.multiprocessors // max(batch * tiles, 1)
    splits = max(min(wanted, capacity // _SHORTEST_SPLIT, _MOST_SPLITS), 1)
    stages = 3 if width <= 128 else min(max(fitting_stages(step * size * (4 if v else 2), machine), 2), 4)
    strides = q.strides[:2], k.strides[:3] if v else (*k.strides[:2], 0), v and v.strides[:3]
    keywords = {"HEADS": heads, "GROUP": group, "PAGE": page_size, "D": width, "EXTRA": size - width, "BM": rows}
    keywords |= {"BN": step, "num_warps": 8 if rows * width > 8192 else 4, "num_stages": stages}
    attend = Launch(attend_to_pages, (batch, tiles, splits), (pages, capacity, table.strides[0], *strides), keywords)
    out = operands.dense("out", q, q.dtype, (batch, heads, width))
    if splits == 1:
        return Plan(out, attend, None)
    parts, lse = (operands.dense("", q, dtypes.float32, (batch * heads, splits, n)) for n in (width, 1))
    most = next_power_of_2(splits)
    block = math.gcd(width, _MERGED // most)
    merge = Launch(
        merge_splits,
        (batch * heads, width // block),
        (splits,),
        {"D": width, "MOST": most, "BLOCK": block, "launch_pdl": True},
    )
    return Plan(out, attend, (parts, lse, merge))


def _check(q: Operand, k: Operand, v: Operand | None, table: Operand, lengths: Operand, latent: int | None) -> None:
    operands.check_together(operands.HALVES, q, k, v)
    operands.check_same_type(q, k, v or k)
    for operand, axes in ((q, 3), (k, 4 if v else 3), (v or k, len(k.shape))):
        operands.check_axes(operand, axes)
    batch, heads, size = q.shape
    operands.check_shape(k, (*k.shape[:-1], size))
    operands.check_shape(v, k.shape)
    for indices, axes in ((table, 2), (lengths, 1)):
        operands.check_indices(indices, axes, q)
        operands.check_shape(indices, (batch, *indices.shape[1:]))
    if k.shape[1] == 0:
        raise LaunchError(f"a page must hold at least one token, but {k}")
    if latent is None:
        check_head_size(q, size)
        if k.shape[2] == 0 or heads % k.shape[2]:
            raise LaunchError(f"the heads of 'k_cache' must divide those of 'q', but {k} and {q}")
    elif latent % 16 or size % 16 or latent > _MOST_LATENT or not 0 <= size - latent <= _MOST_EXTRA:
        limits = f"'latent_size' up to {_MOST_LATENT}, and up to {_MOST_EXTRA} more, both in multiples of 16"
        raise LaunchError(f"a key must have {limits}, but 'latent_size' is {latent} and {q}")

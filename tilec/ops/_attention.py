"""`attention` and its gradient: checks their arguments, and plans their launches."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilec import JITFunction, LaunchError, cdiv, dtypes
from tilec.ops import operands
from tilec.ops.dispatch import op
from tilec.ops.kernels.attention import LOG2_E, AttentionConfig, attend, choose_config
from tilec.ops.kernels.attention_gradient import finish_queries, key_gradient, query_gradient
from tilec.ops.launch import CACHED_PLANS, Launch, launch
from tilec.ops.operands import Operand, allocate, describe, describe_optional
from tilec.runtime.machine import Machine, machine_for

MOST_HEAD_SIZE = 256
_MOST_ON_GRID_AXIS, _FINISHED = 65_535, 2048
FARTHEST = 2**30
"""Counts of keys are cut to this, so that the kernels' sums of them fit 32 bits."""


class Mask(NamedTuple):
    """How many keys a query sees on each side of its own. None is all."""

    behind: int | None = None
    ahead: int | None = None

    @staticmethod
    def of(causal: bool, window: Any) -> "Mask":
        if isinstance(window, tuple | list) and len(window) == 2:
            sides = [None if side is None else operands.count("window", side, 0) for side in window]
        else:
            sides = [None if window is None else operands.count("window", window, 1) - 1] * 2
        behind, ahead = (side and min(side, FARTHEST) for side in sides)
        return Mask(behind, 0 if causal else ahead)


class Plan(NamedTuple):
    config: AttentionConfig
    out: Operand
    lse: Operand
    launches: tuple[Launch, ...]
    """Each takes as much of the batch as a grid can."""


@op
def attention(
    q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None, out: Any = None, window: Any = None,
    softcap: float | None = None, cu_seqlens_q: Any = None, cu_seqlens_k: Any = None, return_lse: bool = False,
    deterministic: bool = False,
) -> Any:  # fmt: skip
    """`softmax(q @ k.T * scale) @ v`, for shapes (batch, heads, length, head size).

    `k` and `v` may have fewer heads, each of which serves a run of query heads. Masks line the last query up with the
    last key, and a query that sees no key gives zeros. With cumulative lengths, shapes are (tokens, heads, head size).
    `deterministic` fixes the order of the sums in the gradient of `q`.
    """
    ends = cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    return attention_with(None, q, k, v, causal, scale, out, window, softcap, ends, return_lse)


def attention_with(
    config: AttentionConfig | None, q: Any, k: Any, v: Any, causal: bool = False, scale: float | None = None,
    out: Any = None, window: Any = None, softcap: float | None = None, ends: tuple[Any, Any] = (None, None),
    return_lse: bool = False,
) -> Any:  # fmt: skip
    """Takes a config in place of the heuristic's, for tuning and tests."""
    queries, given, mask = describe("q", q), describe_optional("out", out), Mask.of(causal, window)
    described = queries, describe("k", k), describe("v", v), given
    plan = make_plan(*described, *_describe_ends(ends), mask, machine_for(queries.device), config)
    factors = score_factors(queries.shape[-1], scale, softcap)
    if out is None:
        out = allocate(plan.out, q)
    else:
        operands.check_writable(out, q=q, k=k, v=v)
    lse = allocate(plan.lse, q) if return_lse else None
    for each in plan.launches:
        each(q, k, v, out, lse, *ends, *factors)
    return (out, lse) if return_lse else out


def score_factors(head_size: int, scale: float | None, softcap: float | None) -> tuple[float, int, float | None]:
    """The kernels' `log2_scale`, `SIGN` and `cap`."""
    scale = head_size**-0.5 if scale is None else operands.finite_number("scale", scale)
    sign = (scale > 0) - (scale < 0)
    if softcap is None:
        return abs(scale) * LOG2_E or 1.0, sign, None
    if operands.finite_number("softcap", softcap) <= 0:
        raise LaunchError(f"'softcap' must be positive, not {softcap}")
    return softcap * LOG2_E, sign, abs(scale) / softcap


def _describe_ends(ends: tuple[Any, Any]) -> tuple[Operand | None, Operand | None]:
    return describe_optional("cu_seqlens_q", ends[0]), describe_optional("cu_seqlens_k", ends[1])


@functools.lru_cache(CACHED_PLANS)
def make_plan(
    q: Operand, k: Operand, v: Operand, out: Operand | None, query_ends: Operand | None, key_ends: Operand | None,
    mask: Mask, machine: Machine, config: AttentionConfig | None,
) -> Plan:  # fmt: skip
    out = out or operands.dense("out", q, q.dtype, q.shape)
    sequences = _check(q, k, v, out, query_ends, key_ends)
    arrays = [_batched(x) for x in (q, k, v, out)]
    (batch, heads, query_count, head_size), key_count = arrays[0].shape, arrays[1].shape[2]
    lse = operands.dense("lse", q, dtypes.float32, (batch, heads, query_count)[bool(query_ends) :])
    aligned = key_count > 0 and all(operands.is_aligned(x, -1) for x in (q, k, v))
    config = config or choose_config(batch * heads, query_count, head_size, aligned, machine)
    is_causal = mask.ahead is not None
    keywords = {"CAUSAL": is_causal, "RAGGED": not is_causal and (bool(query_ends) or key_count % config.block_n > 0)}
    launches = _launches(attend, arrays[0], arrays, sequences, Mask(mask.behind, mask.ahead or None), config, keywords)
    return Plan(config, out, lse, tuple(launches))


def _batched(x: Operand) -> Operand:
    """A ragged batch is one long sequence."""
    if len(x.shape) == 4:
        return x
    return x._replace(shape=(1, x.shape[1], x.shape[0], x.shape[2]), strides=(0, x.strides[1], x.strides[0], 1))


def _launches(
    kernel: JITFunction, tiled: Operand, arrays: list[Operand], sequences: int | None, mask: Mask,
    config: AttentionConfig, keywords: dict[str, Any],
) -> Iterator[Launch]:  # fmt: skip
    """A program takes some rows of one head of `tiled`. `arrays` are q, k, v and out."""
    (batch, heads, query_count, head_size), (_, key_heads, key_count, _) = arrays[0].shape, arrays[1].shape
    if 0 in tiled.shape:
        return
    strides = *(x.strides[:3] for x in arrays), (heads * query_count, query_count, 1)
    arguments = heads // key_heads, query_count, key_count, sequences, *mask, *strides
    keywords = keywords | {"D": head_size, "BM": config.block_m, "BN": config.block_n, **config.options}
    keywords |= {"num_warps": config.warps, "num_stages": config.stages}
    rows = tiled.shape[2]
    tiles = cdiv(rows, config.block_m) if sequences is None else rows // config.block_m + sequences + 2
    for first in range(0, batch, _MOST_ON_GRID_AXIS):
        grid = tiles, tiled.shape[1], min(batch - first, _MOST_ON_GRID_AXIS)
        yield Launch(kernel, grid, (first, *arguments), keywords)


def attention_gradients(
    dout: Any, dlse: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, ends: tuple[Any, Any], mask: Mask,
    scale: float | None, softcap: float | None, deterministic: bool,
) -> tuple[Any, Any, Any]:  # fmt: skip
    """Of q, k and v. `out`, `lse` and their gradients are row-major."""
    arrays = [_batched(describe("", x)) for x in (q, k, v, out)]
    dtype, head_size = arrays[0].dtype, q.shape[-1]
    dq, dk, dv = (operands.empty(q, dtype, *x.shape) for x in (q, k, v))
    moments = tuple(operands.empty(q, dtypes.float32, *lse.shape) for _ in range(2))
    sequences = None if ends[0] is None else len(ends[0]) - 1
    # Two fp32 gradients stay in registers, so wide heads take more warps and shorter steps.
    config = AttentionConfig(64, 32, 8, 2) if head_size > 128 else AttentionConfig(64, 64, 4, 2)
    if machine_for(arrays[0].device).gpu.has_wgmma and head_size <= 128:
        config = AttentionConfig(128, 64, 8, 2)
    factors, count = score_factors(head_size, scale, softcap), math.prod(q.shape)
    deterministic |= head_size <= 64  # Two more small dots cost less than the atomics.
    dq_sums = None if deterministic else operands.empty(q, dtypes.float32, *q.shape)
    first = (k, v, out, dout, dq) if deterministic else (None, None, out, dout, dq_sums)
    for each in _launches(query_gradient, arrays[0], arrays, sequences, mask, config, {}):
        each(q, *first, lse, dlse, moments, *ends, *factors)
    for each in _launches(key_gradient, arrays[1], arrays, sequences, mask, config, {}):
        each(q, k, v, dout, dk, dv, dq_sums, moments, _batched(describe("", dk)).strides[:3], *ends, *factors)
    if not deterministic:
        launch(finish_queries, (cdiv(count, _FINISHED),), dq_sums, dq, count, *factors, BLOCK=_FINISHED)
    return dq, dk, dv


def _check(
    q: Operand, k: Operand, v: Operand, out: Operand, query_ends: Operand | None, key_ends: Operand | None
) -> int | None:
    """Gives the number of sequences in a ragged batch."""
    operands.check_together(operands.HALVES, q, k, v, out)
    operands.check_same_type(q, k, v, out)
    if key_ends and not query_ends:
        raise LaunchError("'cu_seqlens_k' needs 'cu_seqlens_q'")
    rank, axes = (3, "tokens, heads") if query_ends else (4, "batch, heads, length")
    for x in (q, k, v, out):
        if len(x.shape) != rank:
            raise LaunchError(f"attention takes ({axes}, head size), but {x}")
        operands.check_axes(x, rank)
    heads, head_size = q.shape[1], q.shape[-1]
    check_head_size(q, head_size)
    operands.check_shape(k, (*(k if query_ends else q).shape[:1], *k.shape[1:-1], head_size))
    operands.check_shape(v, k.shape)
    operands.check_output(out, q.shape)
    if heads and (k.shape[1] == 0 or heads % k.shape[1]):
        raise LaunchError(f"the heads of 'k' must divide those of 'q', but {k} and {q}")
    if heads > _MOST_ON_GRID_AXIS:
        raise LaunchError(f"there can be at most {_MOST_ON_GRID_AXIS} heads, but {q}")
    if not query_ends or not key_ends:
        return None
    for ends in (query_ends, key_ends):
        operands.check_indices(ends, 1, q)
        operands.check_shape(ends, (max(query_ends.shape[0], 1),))
    return query_ends.shape[0] - 1


def check_head_size(q: Operand, size: int) -> None:
    if size % 8 or not 0 < size <= MOST_HEAD_SIZE:
        raise LaunchError(f"the head size must be a multiple of 8, up to {MOST_HEAD_SIZE}, but {q}")

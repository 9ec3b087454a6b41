"""`attention`: checks its arguments, and plans its launches."""

import functools
import math
from typing import Any, NamedTuple

from tilec import LaunchError, cdiv
from tilec.ops import operands
from tilec.ops.kernels.attention import AttentionConfig, attend, choose_config
from tilec.ops.launch import CACHED_PLANS, Launch
from tilec.ops.operands import Operand, allocate, describe, describe_optional
from tilec.runtime.machine import Machine, machine_for

_HEAD_SIZES = (64, 96, 128)
_MOST_ON_GRID_AXIS = 65_535
_LOG2_E = math.log2(math.e)


class Plan(NamedTuple):
    config: AttentionConfig
    out: Operand
    launches: tuple[Launch, ...]
    """Each takes as much of the batch as a grid can."""


def attention(q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None, out: Any = None) -> Any:
    """`softmax(q @ k.T * scale) @ v`, for shapes (batch, heads, length, head size).

    `k` and `v` may have fewer heads, each of which serves a run of query heads. The causal mask lines the last query up
    with the last key, and a query that sees no key gives zeros. `scale` defaults to 1 / sqrt(head size).
    """
    return attention_with(None, q, k, v, causal, scale, out)


def attention_with(
    config: AttentionConfig | None,
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
) -> Any:
    """Takes a config in place of the heuristic's, for tuning and tests."""
    queries, given = describe("q", q), describe_optional("out", out)
    machine = machine_for(queries.device)
    plan = make_plan(queries, describe("k", k), describe("v", v), given, bool(causal), machine, config)
    scale = queries.shape[3] ** -0.5 if scale is None else operands.finite_number("scale", scale)
    if out is None:
        out = allocate(plan.out, q)
    else:
        operands.check_writable(out, q=q, k=k, v=v)
    for launch in plan.launches:
        launch(q, k, v, out, abs(scale) * _LOG2_E or 1.0, (scale > 0) - (scale < 0))
    return out


@functools.lru_cache(CACHED_PLANS)
def make_plan(
    q: Operand,
    k: Operand,
    v: Operand,
    out: Operand | None,
    causal: bool,
    machine: Machine,
    config: AttentionConfig | None,
) -> Plan:
    out = out or operands.dense("out", q, q.dtype, q.shape)
    _check(q, k, v, out)
    (batch, heads, query_count, head_size), key_count = q.shape, k.shape[2]
    aligned = key_count > 0 and all(operands.is_aligned(x, -1) for x in (q, k, v))
    config = config or choose_config(batch * heads, query_count, head_size, aligned, machine)
    if 0 in q.shape:
        return Plan(config, out, ())
    arguments = (heads // k.shape[1], query_count, key_count, *(step for x in (q, k, v, out) for step in x.strides[:3]))
    keywords = {"CAUSAL": causal, "RAGGED": not causal and key_count % config.block_n > 0, "D": head_size}
    keywords |= {"BM": config.block_m, "BN": config.block_n, "num_warps": config.warps, "num_stages": config.stages}
    keywords |= config.options
    tiles = cdiv(query_count, config.block_m)
    launches = (
        Launch(attend, (tiles, heads, min(batch - first, _MOST_ON_GRID_AXIS)), (first, *arguments), keywords)
        for first in range(0, batch, _MOST_ON_GRID_AXIS)
    )
    return Plan(config, out, tuple(launches))


def _check(q: Operand, k: Operand, v: Operand, out: Operand) -> None:
    operands.check_together(operands.HALVES, q, k, v, out)
    operands.check_same_type(q, k, v, out)
    for x in (q, k, v, out):
        if len(x.shape) != 4:
            raise LaunchError(f"attention takes (batch, heads, length, head size), but {x}")
        if x.strides[3] != 1 and 0 not in x.shape:
            raise LaunchError(f"the last axis of '{x.name}' must be dense, but its stride is {x.strides[3]}")
    batch, heads, _, head_size = q.shape
    if head_size not in _HEAD_SIZES:
        raise LaunchError(f"the head size must be 64, 96 or 128, but {q}")
    operands.check_shape(k, (batch, *k.shape[1:3], head_size))
    operands.check_shape(v, k.shape)
    operands.check_output(out, q.shape)
    if heads and (k.shape[1] == 0 or heads % k.shape[1]):
        raise LaunchError(f"the heads of 'k' must divide those of 'q', but {k} and {q}")
    if heads > _MOST_ON_GRID_AXIS:
        raise LaunchError(f"there can be at most {_MOST_ON_GRID_AXIS} heads, but {q}")

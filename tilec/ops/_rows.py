"""`softmax`, `layer_norm` and `rms_norm`: checks their arguments, and plans their launches."""

import functools
import math
from typing import Any, NamedTuple

from tilec import JITFunction, LaunchError, cdiv
from tilec.ops import operands
from tilec.ops.dispatch import op
from tilec.ops.kernels.leading_axes import flatten
from tilec.ops.kernels.rows import choose_config, norm_in_chunks, norm_rows, softmax_in_chunks, softmax_rows
from tilec.ops.launch import CACHED_PLANS, Launch
from tilec.ops.operands import Operand, allocate, describe, describe_optional
from tilec.runtime.machine import Machine, machine_for


class Plan(NamedTuple):
    out: Operand
    launch: Launch | None
    """None if the result is empty."""


@op
def softmax(x: Any) -> Any:
    """Along the last axis, computed in fp32."""
    rows = describe("x", x)
    plan = plan_softmax(rows, machine_for(rows.device))
    out = allocate(plan.out, x)
    if plan.launch:
        plan.launch(x, out)
    return out


@op
def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis, computed in fp32."""
    return _norm(x, weight, bias, eps, centered=True)


@op
def rms_norm(x: Any, weight: Any = None, *, eps: float = 1e-6) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last axis, computed in fp32."""
    return _norm(x, weight, None, eps, centered=False)


def _norm(x: Any, weight: Any, bias: Any, eps: float, centered: bool) -> Any:
    eps, rows = operands.finite_number("eps", eps), describe("x", x)
    if eps < 0:
        raise LaunchError(f"'eps' must not be negative, but it is {eps}")
    gain, shift = describe_optional("weight", weight), describe_optional("bias", bias)
    plan = plan_norm(rows, gain, shift, centered, machine_for(rows.device))
    out = allocate(plan.out, x)
    if plan.launch:
        plan.launch(x, out, weight, bias, eps)
    return out


@functools.lru_cache(CACHED_PLANS)
def plan_softmax(x: Operand, machine: Machine) -> Plan:
    _check(x)
    return _plan(softmax_rows, softmax_in_chunks, x, machine)


@functools.lru_cache(CACHED_PLANS)
def plan_norm(x: Operand, weight: Operand | None, bias: Operand | None, centered: bool, machine: Machine) -> Plan:
    _check(x, weight, bias)
    strides = (vector.strides[0] if vector else 0 for vector in (weight, bias))
    return _plan(norm_rows, norm_in_chunks, x, machine, *strides, CENTERED=centered)


def _check(x: Operand, *vectors: Operand | None) -> None:
    operands.check_together(operands.FLOATS, x, *vectors)
    if not x.shape:
        raise LaunchError("'x' must have at least one axis")
    for vector in vectors:
        operands.check_shape(vector, x.shape[-1:])


def _plan(whole: JITFunction, chunked: JITFunction, x: Operand, machine: Machine, *extra: int, **flags: bool) -> Plan:
    out = operands.dense("out", x, x.dtype, x.shape)
    if 0 in x.shape:
        return Plan(out, None)
    count, width = math.prod(x.shape[:-1]), x.shape[-1]
    config = choose_config(width, machine)
    strides = (*flatten(x.shape[:-1], x.strides[:-1]), x.strides[-1])
    keywords = {**flags, "BLOCK": config.block, "num_warps": config.warps}
    if width > config.block:
        return Plan(out, Launch(chunked, (count,), (*extra, width, *strides), keywords))
    grid = (cdiv(count, config.rows),)
    return Plan(out, Launch(whole, grid, (*extra, count, width, *strides), {**keywords, "ROWS": config.rows}))

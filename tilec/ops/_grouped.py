"""The dense and grouped products of `tilec.ops.fp8`: checks their arguments, and plans their launch."""

import functools
import numbers
from typing import Any, Literal, NamedTuple

from tilec import LaunchError, cdiv, dtypes
from tilec.dtypes import DType
from tilec.ops import operands
from tilec.ops.kernels.gemm import SCALE_SPAN, GemmConfig
from tilec.ops.kernels.grouped_gemm import choose_config, multiply_groups
from tilec.ops.launch import CACHED_PLANS, Launch
from tilec.ops.operands import Operand, describe
from tilec.runtime.machine import Machine, machine_for

Grouping = Literal["dense", "contiguous", "masked"]
_AXES = {"dense": ("MK", "NK"), "contiguous": ("MK", "GNK"), "masked": ("GMK", "GNK")}


class Arguments(NamedTuple):
    """Arrays, or their descriptions, in the kernel's order. bf16 operands have no scales."""

    lhs: Any
    lhs_scales: Any
    rhs: Any
    rhs_scales: Any
    out: Any
    m_indices: Any = None
    masked_m: Any = None


class Plan(NamedTuple):
    config: GemmConfig
    launch: Launch


def multiply(
    grouping: Grouping, is_scaled: bool, arrays: Arguments, expected_m: Any = 0, config: GemmConfig | None = None
) -> None:
    """Takes a config in place of the heuristic's, for tuning and tests."""
    if not isinstance(expected_m, (int, numbers.Integral)) or expected_m < 0:
        raise LaunchError(f"'expected_m' must be an integer that is not negative, not {expected_m!r}")
    is_used = (True, is_scaled, True, is_scaled, True, grouping == "contiguous", grouping == "masked")
    named = arrays._asdict()
    described = Arguments(*(describe(*item) if used else None for item, used in zip(named.items(), is_used)))
    launch = make_plan(grouping, described, int(expected_m), machine_for(described.lhs.device), config).launch
    operands.check_writable(named.pop("out"), **named)
    if 0 not in launch.grid:
        launch(*arrays)


@functools.lru_cache(CACHED_PLANS)
def make_plan(
    grouping: Grouping, described: Arguments, expected_m: int, machine: Machine, config: GemmConfig | None
) -> Plan:
    _check_types(described)
    _check_shapes(grouping, described)
    lhs, rhs, index = described.lhs, described.rhs, described.m_indices or described.masked_m
    (M, K), N, groups = lhs.shape[-2:], rhs.shape[-2], 1 if grouping == "dense" else rhs.shape[0]
    matrices, rows = (groups, min(max(expected_m, 1), M)) if grouping == "masked" else (min(groups, 1), M)
    config = config or choose_config(matrices, rows, N, lhs.dtype.itemsize, grouping == "contiguous", machine)
    launch = Launch(
        multiply_groups,
        (cdiv(rows, config.tiling.block_m), cdiv(N, config.tiling.block_n), matrices),
        (M, groups, index.strides[0] if index else 0, *(each and strides_of(each) for each in described[:5])),
        {"N": N, "K": K, **config.keywords()},
    )
    return Plan(config, launch)


def strides_of(operand: Operand) -> tuple[int, ...]:
    """As the kernels take them: a lone matrix serves every group."""
    return (0, *operand.strides)[-3:]


def check_depth(operand: Operand) -> None:
    if operand.shape[-1] == 0 or operand.shape[-1] % SCALE_SPAN:
        raise LaunchError(f"K, the last axis, must be a positive multiple of {SCALE_SPAN}, but {operand}")


def _check_types(described: Arguments) -> None:
    data = dtypes.float8e4nv if described.lhs_scales else dtypes.bfloat16
    wanted: list[DType] = [data, dtypes.float32, data, dtypes.float32, dtypes.bfloat16, dtypes.int32, dtypes.int32]
    for operand, dtype in zip(described, wanted):
        if operand and operand.dtype != dtype:
            raise LaunchError(f"'{operand.name}' must hold {dtype}, not {operand.dtype}")
    operands.check_together(wanted, *described)


def _check_shapes(grouping: Grouping, described: Arguments) -> None:
    lhs, rhs = described.lhs, described.rhs
    for operand, axes in zip((lhs, rhs), _AXES[grouping]):
        if len(operand.shape) != len(axes):
            raise LaunchError(f"the axes of '{operand.name}' must be ({', '.join(axes)}), but {operand}")
    (*_, M, K), (*groups, N, _) = lhs.shape, rhs.shape
    operands.check_shape(rhs, (*(lhs.shape[:-2] or groups), N, K))
    if described.lhs_scales:
        check_depth(lhs)
    operands.check_shape(described.lhs_scales, (*lhs.shape[:-1], K // SCALE_SPAN))
    operands.check_shape(described.rhs_scales, (*groups, cdiv(N, SCALE_SPAN), K // SCALE_SPAN))
    operands.check_output(described.out, (*lhs.shape[:-1], N))
    operands.check_shape(described.m_indices, (M,))
    operands.check_shape(described.masked_m, groups)

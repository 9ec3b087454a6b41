"""The quantisers of `tilec.ops.fp8`: checks their argument, and plans their launch."""

import functools
import math
from typing import Any, NamedTuple

from tilec import LaunchError, cdiv, dtypes
from tilec.ops import operands
from tilec.ops._grouped import check_depth, strides_of
from tilec.ops.kernels.gemm import SCALE_SPAN
from tilec.ops.kernels.quantize import quantize
from tilec.ops.launch import CACHED_PLANS, Launch
from tilec.ops.operands import Operand, allocate, allocate_transposed, describe

_ROWS_PER_PROGRAM = 32
_SCALES_IN_16_BYTES = 4


class Plan(NamedTuple):
    data: Operand
    scales: Operand
    """As allocated: those of rows are transposed and padded."""
    launch: Launch


def cast_to_fp8(x: Any, per_row: bool) -> tuple[Any, Any]:
    plan = _make_plan(describe("x", x), per_row)
    data = allocate(plan.data, x)
    scales = allocate_transposed(plan.scales, x.shape[-2], x) if per_row else allocate(plan.scales, x)
    if 0 not in plan.launch.grid:
        plan.launch(x, data, scales)
    return data, scales


@functools.lru_cache(CACHED_PLANS)
def _make_plan(x: Operand, per_row: bool) -> Plan:
    operands.check_together(operands.FLOATS, x)
    if len(x.shape) not in (2, 3):
        raise LaunchError(f"the axes of 'x' must be (rows, K) or (G, rows, K), but {x}")
    check_depth(x)
    *groups, M, K = x.shape
    height, across = _ROWS_PER_PROGRAM if per_row else SCALE_SPAN, K // SCALE_SPAN
    padded = cdiv(M, _SCALES_IN_16_BYTES) * _SCALES_IN_16_BYTES
    data = operands.dense("data", x, dtypes.float8e4nv, x.shape)
    matrix = (across, padded) if per_row else (cdiv(M, height), across)
    scales = operands.dense("scales", x, dtypes.float32, (*groups, *matrix))
    group, outer, inner = strides_of(scales)
    launch = Launch(
        quantize,
        (cdiv(M, height), across, math.prod(groups)),
        (M, strides_of(x), strides_of(data), (group, inner, outer) if per_row else (group, outer, inner)),
        {"PER_ROW": per_row, "BM": height, "num_warps": 4 if per_row else 8},
    )
    return Plan(data, scales, launch)

"""`mixture_of_experts`: checks its arguments, and launches its steps."""

import functools
import math
from typing import Any

from tilec import LaunchError, cdiv, dtypes
from tilec.ops import operands
from tilec.ops._quantize import cast_to_fp8
from tilec.ops.dispatch import op
from tilec.ops.kernels import experts as kernels
from tilec.ops.kernels.gemm import SCALE_SPAN
from tilec.ops.launch import launch
from tilec.ops.operands import Operand, describe, describe_optional, empty
from tilec.runtime.machine import machine_for

_MOST_EXPERTS, _MOST_CHOSEN, _MOST_TILES = 1024, 64, 65_535
_SCANNED, _MIXED = 8192, 1024
_HEIGHTS = 16, 64, 128, 144
_ROWS_AS_SLOW_AS_WEIGHTS = 96
"""A tile takes about this many rows longer than its height, to read its weights. Timed on an H100."""


@op
def mixture_of_experts(x: Any, gate_up: Any, down: Any, experts: Any, shares: Any) -> Any:
    """For each token, the sum over its `experts` of `share * (silu(x @ gate.T) * (x @ up.T)) @ down.T`.

    `x` is (tokens, width), `gate_up` (experts, 2 * hidden, width) with the gate first, and `down` (experts, width,
    hidden). The last two are (tokens, chosen). Weights in fp8 are pairs from `fp8.per_block_cast_to_fp8`.
    """
    first, second = (
        tuple(each) if isinstance(each, tuple | list) and len(each) == 2 else (each, None) for each in (gate_up, down)
    )
    rows, chosen = describe("x", x), describe("experts", experts)
    weights = [
        (describe(name, data), describe_optional(f"{name}[1]", scales))
        for name, (data, scales) in (("gate_up", first), ("down", second))
    ]
    count, width, inner = _check(rows, weights, chosen, describe("shares", shares))
    (tokens, top), is_fp8 = chosen.shape, first[1] is not None
    choices = tokens * top
    gpu = machine_for(rows.device).gpu
    block_m = _tile_height(choices / count, _HEIGHTS if gpu.has_wgmma and not is_fp8 else _HEIGHTS[:-1])
    if (tiles := min(choices // block_m + count, choices)) > _MOST_TILES:
        raise LaunchError(f"there can be about {_MOST_TILES * block_m:,} choices of an expert at most, but {chosen}")
    counts, order, owners = (empty(x, dtypes.int32, size) for size in (count, tiles * block_m, tiles))
    scan = {"BLOCK": _SCANNED, "num_warps": 16}
    launch(kernels.count_choices, (count,), experts, counts, choices, **scan)
    following = functools.partial(launch, EXPERTS=count, launch_pdl=True)
    following(kernels.sort_choices, (count,), experts, counts, order, owners, choices, tiles, BM=block_m, **scan)

    tile = {"BM": block_m, "BK": SCALE_SPAN if is_fp8 else 64, "num_warps": 8 if block_m > 64 else 4}
    # Tiles that are not empty all take as long, so a fixed order deals them evenly.
    tile |= {"num_stages": 4 if gpu.has_wgmma else 2, "persistent": True}
    block_n = 64 if is_fp8 else 128  # fp8 needs one more accumulator.
    hidden, results = empty(x, rows.dtype, tiles * block_m, inner), empty(x, rows.dtype, choices, width)
    arguments = _as_input(x, is_fp8), _with_strides(first), owners, order, hidden
    following(
        kernels.gate_and_up, (cdiv(inner, block_n), tiles), *arguments, TOP=top, N=inner, K=width, BN=block_n, **tile
    )
    factors, grid = (_as_input(hidden, is_fp8), _with_strides(second)), (cdiv(width, 2 * block_n), tiles)
    following(kernels.down, grid, *factors, owners, order, results, N=width, K=inner, BN=2 * block_n, **tile)
    out = empty(x, rows.dtype, tokens, width)
    following(kernels.mix, (tokens, cdiv(width, _MIXED)), results, experts, shares, out, TOP=top, N=width, BLOCK=_MIXED)
    return out


def _tile_height(mean: float, heights: tuple[int, ...]) -> int:
    """The cheapest on average, if experts are chosen at random. An expert's last tile costs as much as a full one."""
    loads = [max(round(mean + deviations * math.sqrt(mean)), 1) for deviations in (-1.5, -0.5, 0.5, 1.5)]
    return min(heights, key=lambda each: sum(cdiv(load, each) for load in loads) * (each + _ROWS_AS_SLOW_AS_WEIGHTS))


def _as_input(x: Any, is_fp8: bool) -> tuple[Any, ...]:
    return _with_strides(cast_to_fp8(x, True) if is_fp8 else (x, None))


def _with_strides(pair: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(part for x in pair for part in (x, None if x is None else describe("", x).strides))


def _check(
    x: Operand, weights: list[tuple[Operand, Operand | None]], experts: Operand, shares: Operand
) -> tuple[int, int, int]:
    """Gives the experts, the width and the hidden size."""
    (gate_up, scales), (down, _) = weights
    operands.check_together(operands.HALVES, x)
    operands.check_together(operands.FLOATS, x, shares)
    operands.check_indices(experts, 2, x)
    for operand, axes in ((x, 2), (gate_up, 3), (down, 3), (shares, 2)):
        operands.check_axes(operand, axes)
    (tokens, width), (count, _, inner) = x.shape, down.shape
    operands.check_shape(gate_up, (count, 2 * inner, width))
    operands.check_shape(down, (count, width, inner))
    for each in (experts, shares):
        operands.check_shape(each, (tokens, top := experts.shape[1]))
        if tokens > 1 and top and each.strides[0] != top:
            raise LaunchError(f"'{each.name}' must be row-major, but its strides are {each.strides}")
    if not (0 < count <= _MOST_EXPERTS and width and inner and 0 < top <= _MOST_CHOSEN):
        raise LaunchError(
            f"there must be 1 to {_MOST_EXPERTS} experts and 1 to {_MOST_CHOSEN} chosen, but {down} and {experts}"
        )
    if scales and (width % SCALE_SPAN or inner % SCALE_SPAN):
        raise LaunchError(f"in fp8, the width and the hidden size must be multiples of {SCALE_SPAN}, but {down}")
    for data, own in weights:
        if bool(own) != bool(scales):
            raise LaunchError("'gate_up' and 'down' must both be pairs of fp8 data and scales, or neither")
        for operand, dtype in (
            (data, dtypes.float8e4nv if own else x.dtype),
            *([(own, dtypes.float32)] if own else ()),
        ):
            operands.check_together((dtype,), operand)
            operands.check_together((dtype, x.dtype), x, operand)
        operands.check_shape(own, (count, *(n // SCALE_SPAN for n in data.shape[1:])))
    return count, width, inner

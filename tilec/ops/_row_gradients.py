"""Launches the gradients of softmax and the norms. Every array is row-major, and has passed the forward op's checks."""

import math
from typing import Any

from tilec import cdiv, dtypes
from tilec.ops.kernels import row_gradients as kernels
from tilec.ops.kernels.rows import choose_config
from tilec.ops.launch import launch
from tilec.ops.operands import describe, empty
from tilec.runtime.machine import machine_for

_WIDEST_WITH_SUMS, _CHUNK = 8192, 4096
"""A program holds four fp32 tiles of a row, so a wider one goes in chunks."""
_SUMMED_ROWS, _SUMMED_COLUMNS, _ROWS_IN_ONE_PASS = 32, 64, 1024


def softmax_gradient(dy: Any, y: Any) -> Any:
    rows = describe("y", y)
    dx, count, width = empty(y, rows.dtype, *rows.shape), math.prod(rows.shape[:-1]), rows.shape[-1]
    if count and width:
        config = choose_config(width, machine_for(rows.device))
        tile = {"WHOLE": width <= config.block, "ROWS": config.rows, "BLOCK": config.block, "num_warps": config.warps}
        launch(kernels.softmax_gradient, (cdiv(count, config.rows),), y, dy, dx, count, width, **tile)
    return dx


def norm_gradients(dy: Any, x: Any, weight: Any, bias: Any, eps: float, centered: bool) -> list[Any]:
    """Of x, and of whichever of the weight and the bias are given."""
    rows = describe("x", x)
    dx, count, width = empty(x, rows.dtype, *rows.shape), math.prod(rows.shape[:-1]), rows.shape[-1]
    machine, moments = machine_for(rows.device), None
    config = choose_config(max(width, 1) if width <= _WIDEST_WITH_SUMS else _CHUNK, machine)
    if width > config.block:
        moments = empty(x, dtypes.float32, count, 4)
        arguments = x, dy, weight, moments, count, width
        launch(kernels.norm_moments, (count,), *arguments, CENTERED=centered, BLOCK=_CHUNK, num_warps=8)
    warps, across = max(config.rows * config.block // 512, 1), cdiv(width, config.block)
    # Sums for a bias take registers, so fewer small blocks are resident.
    down = max(
        min(
            cdiv(count, config.rows),
            cdiv(machine.multiprocessors * (12 if centered and warps < 8 else 16), warps * max(across, 1)),
        ),
        1,
    )
    partial = [None if vector is None else empty(x, dtypes.float32, down, width) for vector in (weight, bias)]
    tile = {"CENTERED": centered, "ROWS": config.rows, "BLOCK": config.block, "num_warps": warps}
    launch(kernels.norm_gradient, (down, across), x, dy, weight, moments, dx, *partial, eps, count, width, **tile)
    return [dx, *(sum_rows(sums, vector) for sums, vector in zip(partial, (weight, bias)) if vector is not None)]


def sum_rows(x: Any, like: Any) -> Any:
    """Over all axes but the last, in a fixed order. The result is like the vector `like`."""
    count, width = math.prod(x.shape[:-1]), x.shape[-1]
    parts = min(cdiv(count, _ROWS_IN_ONE_PASS), _SUMMED_ROWS) if count > _ROWS_IN_ONE_PASS else 1
    out = empty(x, dtypes.float32, parts, width) if parts > 1 else empty(x, describe("", like).dtype, width)
    grid = cdiv(width, _SUMMED_COLUMNS), parts
    launch(kernels.sum_rows, grid, x, out, count, width, ROWS=_SUMMED_ROWS, BLOCK=_SUMMED_COLUMNS)
    return sum_rows(out, like) if parts > 1 else out

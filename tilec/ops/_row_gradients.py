"""Launches the gradients of softmax and the norms. Every array is row-major, and has passed the forward op's checks."""

import functools
import math
from typing import Any

from tilec import cdiv, dtypes
from tilec.dtypes import DType
from tilec.ops.kernels import row_gradients as kernels
from tilec.ops.kernels.rows import choose_config
from tilec.ops.launch import CACHED_PLANS, launch, resident_programs
from tilec.ops.operands import describe, empty
from tilec.runtime.machine import Machine, machine_for

_WIDEST_IN_BLOCK, _CHUNK = 8192, 4096
"""A program holds four fp32 tiles of a row. A wider one is spread over a cluster, or else goes in chunks."""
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
    vectors = tuple(None if vector is None else describe("", vector).dtype for vector in (weight, bias))
    keywords, resident = _plan(
        rows.dtype, describe("", dy).dtype, vectors, width, centered, machine_for(rows.device), rows.device
    )
    moments, across = None, cdiv(width, keywords["BLOCK"])
    if across > 1:
        moments = empty(x, dtypes.float32, count, 4)
        arguments = x, dy, weight, moments, count, width
        launch(kernels.norm_moments, (count,), *arguments, CENTERED=centered, BLOCK=_CHUNK, num_warps=8)
    down = max(min(cdiv(count, keywords["ROWS"]), resident // max(across, 1)), 1)
    partial = [vector and empty(x, dtypes.float32, down, width) for vector in vectors]
    launch(kernels.norm_gradient, (down, across), x, dy, weight, moments, dx, *partial, eps, count, width, **keywords)
    return [dx, *(sum_rows(sums, vector) for sums, vector in zip(partial, (weight, bias)) if vector is not None)]


@functools.lru_cache(CACHED_PLANS)
def _plan(
    x: DType,
    dy: DType,
    vectors: tuple[DType | None, ...],
    width: int,
    centered: bool,
    machine: Machine,
    device: int | None,
) -> tuple[dict[str, Any], int]:
    """The keywords of `norm_gradient`, and how many of its programs run at once. More would leave a second wave."""
    config = choose_config(max(width, 1), machine)
    if width > config.block or (width > _WIDEST_IN_BLOCK and not machine.gpu.has_clusters):
        config = choose_config(_CHUNK, machine)
    size = config.rows * config.block
    keywords: dict[str, Any] = {"CENTERED": centered, "ROWS": config.rows, "BLOCK": config.block}
    keywords |= {
        "num_warps": min(size, _WIDEST_IN_BLOCK) // 512,
        "planning": "given" if size <= _WIDEST_IN_BLOCK else "model",
    }
    moments, partial = dtypes.float32 if width > config.block else None, (each and dtypes.float32 for each in vectors)
    arguments = x, dy, vectors[0], moments, x, *partial, 0.0, 0, width
    return keywords, resident_programs(kernels.norm_gradient, machine, device, *arguments, **keywords)


def sum_rows(x: Any, like: Any) -> Any:
    """Over all axes but the last, in a fixed order. The result is like the vector `like`."""
    count, width = math.prod(x.shape[:-1]), x.shape[-1]
    parts = min(cdiv(count, _ROWS_IN_ONE_PASS), _SUMMED_ROWS) if count > _ROWS_IN_ONE_PASS else 1
    out = empty(x, dtypes.float32, parts, width) if parts > 1 else empty(x, describe("", like).dtype, width)
    grid = cdiv(width, _SUMMED_COLUMNS), parts
    launch(kernels.sum_rows, grid, x, out, count, width, ROWS=_SUMMED_ROWS, BLOCK=_SUMMED_COLUMNS)
    return sum_rows(out, like) if parts > 1 else out

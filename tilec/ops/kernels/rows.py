"""Softmax and the norms, along rows. One form holds whole rows in a tile; the other reads a long row twice."""

from dataclasses import dataclass

import tilec
import tilec.language as tl
from tilec import next_power_of_2
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.leading_axes import offset_of
from tilec.runtime.machine import Machine

LOWEST = -3.4028234663852886e38
"""Of fp32. As the start of a running maximum, it keeps -inf from being subtracted from itself."""


@tilec.jit
def softmax_rows(
    x: Value, out: Value, count: Value, width: Value, x_row: Value, x_axes: Value, x_column: Value,
    ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < width)
    x += offset_of(rows, x_row, x_axes) + columns * x_column
    values = tl.load(x, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 1, keep_dims=True))
    tl.store(out + rows * width + columns, weights * (1 / tl.sum(weights, 1, keep_dims=True)), mask=inside)


@tilec.jit
def softmax_in_chunks(
    x: Value, out: Value, width: Value, x_row: Value, x_axes: Value, x_column: Value, BLOCK: constexpr
) -> None:
    x += offset_of(tl.program_id(0), x_row, x_axes)
    out += tl.program_id(0) * width
    peak, total = tl.cast(LOWEST, tl.float32), 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns * x_column, mask=columns < width, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(values))
        peak, total = new_peak, total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak))
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns * x_column, mask=columns < width).to(tl.float32)
        tl.store(out + columns, tl.exp(values - peak) * (1 / total), mask=columns < width)


@tilec.jit
def norm_rows(
    x: Value, out: Value, weight: Value, bias: Value, eps: Value, weight_stride: Value, bias_stride: Value,
    count: Value, width: Value, x_row: Value, x_axes: Value, x_column: Value,
    CENTERED: constexpr, ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Layer norm if CENTERED, else RMS norm."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < width)
    x += offset_of(rows, x_row, x_axes) + columns * x_column
    values = tl.load(x, mask=inside, other=0.0).to(tl.float32)
    if CENTERED:
        values = tl.where(columns < width, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    values = scale_and_shift(values, weight, bias, weight_stride, bias_stride, columns, width)
    tl.store(out + rows * width + columns, values, mask=inside)


@tilec.jit
def norm_in_chunks(
    x: Value, out: Value, weight: Value, bias: Value, eps: Value, weight_stride: Value, bias_stride: Value,
    width: Value, x_row: Value, x_axes: Value, x_column: Value, CENTERED: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    x += offset_of(tl.program_id(0), x_row, x_axes)
    out += tl.program_id(0) * width
    mean, squares = 0.0, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns * x_column, mask=columns < width, other=0.0).to(tl.float32)
        if CENTERED:
            # Squares are taken about each chunk's own mean and then merged, so that a large mean cancels nothing.
            length = tl.minimum(width - start, BLOCK)
            chunk_mean, share = tl.sum(values) / length, length / (start + length)
            values = tl.where(columns < width, values - chunk_mean, 0.0)
            gap = chunk_mean - mean
            mean, squares = mean + gap * share, squares + gap * share * start * gap
        squares += tl.sum(values * values)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + columns * x_column, mask=columns < width).to(tl.float32)
        values = (values - mean) * tl.rsqrt(squares / width + eps)
        values = scale_and_shift(values, weight, bias, weight_stride, bias_stride, columns, width)
        tl.store(out + columns, values, mask=columns < width)


@tilec.jit
def scale_and_shift(
    values: Value, weight: Value, bias: Value, weight_stride: Value, bias_stride: Value, columns: Value, width: Value
) -> Value:
    if weight is not None:
        values *= tl.load(weight + columns * weight_stride, mask=columns < width).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns * bias_stride, mask=columns < width).to(tl.float32)
    return values


@dataclass(frozen=True)
class RowConfig:
    rows: int
    block: int
    """Columns in a tile. A wider row goes in chunks."""
    warps: int


_WIDEST_IN_CLUSTER = 131_072
_WIDEST_IN_BLOCK = 16_384
_CHUNK = 8192
_SMALLEST_TILE = 1024
_VALUES_PER_WARP = 512


def choose_config(width: int, machine: Machine) -> RowConfig:
    if width > (_WIDEST_IN_CLUSTER if machine.gpu.has_clusters else _WIDEST_IN_BLOCK):
        return RowConfig(1, _CHUNK, 16)
    block = next_power_of_2(width)
    rows = max(_SMALLEST_TILE // block, 1)
    return RowConfig(rows, block, min(rows * block // _VALUES_PER_WARP, 8))

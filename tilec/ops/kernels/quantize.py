"""Rounds to e4m3, with a scale for each 128 columns of a row, or of 128 rows."""

import tilec
import tilec.language as tl
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.grouped_gemm import at


@tilec.jit
def quantize(
    x: Value, data: Value, scales: Value, M: Value, x_strides: Value, data_strides: Value, scale_strides: Value,
    PER_ROW: constexpr, BM: constexpr,
) -> None:  # fmt: skip
    """The grid is tiles down, tiles across, and groups. Strides are (group, row, column)."""
    down, across, group = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    rows, columns = down * BM + tl.arange(0, BM)[:, None], across * 128 + tl.arange(0, 128)[None, :]
    tile = tl.load(at(x, x_strides, group, rows, columns), rows < M, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(tile), 1, keep_dims=True) if PER_ROW else tl.max(tl.abs(tile)), 1e-4)
    if PER_ROW:
        tl.store(at(scales, scale_strides, group, rows, across), tl.div_rn(largest, 448.0), rows < M)
    else:
        tl.store(at(scales, scale_strides, group, down, across), tl.div_rn(largest, 448.0))
    tl.store(at(data, data_strides, group, rows, columns), tile * tl.div_rn(448.0, largest), rows < M)

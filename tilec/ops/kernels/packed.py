"""Weights of 4 or 8 bits, with a scale for each group along K. Two 4-bit ones share a byte, the earlier one low."""

import tilec
import tilec.language as tl
from tilec.language.extra.cuda import gdc_launch_dependents
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.matmul import finish


@tilec.jit
def pack(
    weights: Value, packed: Value, scales: Value, N: Value, K: Value, row: Value, column: Value,
    BITS: constexpr, GROUP: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    """A weight is stored as the nearest multiple of its group's scale, plus half the range."""
    rows, group = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    ks, HALF = group * GROUP + tl.arange(0, GROUP)[None, :], 1 << (BITS - 1)
    values = tl.load(weights + rows * row + ks * column, rows < N, 0.0).to(tl.float32)
    scale = (tl.max(tl.abs(values), 1, keep_dims=True) / (HALF - 1)).to(scales.dtype.element_ty)
    tl.store(scales + rows * (K // GROUP) + group, scale, rows < N)
    steps = tl.floor(values / tl.where(scale == 0, 1.0, scale.to(tl.float32)) + 0.5)
    codes = (tl.clamp(steps, -HALF, HALF - 1) + HALF).to(tl.uint8)
    if BITS == 4:
        low, high = tl.split(tl.reshape(codes, ROWS, GROUP // 2, 2))
        codes = low | high << 4
    bytes_ = group * codes.shape[1] + tl.arange(0, codes.shape[1])[None, :]
    tl.store(packed + rows * (K // 8 * BITS) + bytes_, codes, rows < N)


@tilec.jit
def multiply_packed(
    a: Value, packed: Value, scales: Value, out: Value, bias: Value, M: Value, N: Value, K: Value, span: Value,
    a_row: Value, packed_row: Value, scales_row: Value,
    BITS: constexpr, GROUP: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """The grid is tiles across, tiles down, and splits of K, each of which has a matrix of its own in `out`."""
    rows, columns = tl.program_id(1) * BM + tl.arange(0, BM)[:, None], tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    first, total = tl.program_id(2) * span, tl.zeros((BM, BN), tl.float32)
    for start in range(first, tl.minimum(first + span, K), BK):
        ks = tl.multiple_of(start, BK) + tl.arange(0, BK)
        inputs = tl.load(a + rows * a_row + ks[None, :], rows < M, 0.0)
        codes = tl.load(packed + columns * packed_row + ks[:, None] // (8 // BITS), columns < N, 0)
        if BITS == 4:
            codes = codes >> (tl.arange(0, BK)[:, None] % 2 * 4) & 15
        scale = tl.load(scales + columns * scales_row + start // GROUP, columns < N, 0.0)
        weights = codes.to(inputs.dtype) - (1 << (BITS - 1))
        if BM <= 16:  # The product then has fewer elements to scale than the weights.
            total += tl.dot(inputs, weights) * scale.to(tl.float32)
        else:
            total += tl.dot(inputs, (weights * scale).to(inputs.dtype))
    gdc_launch_dependents()
    out += (tl.program_id(2) * M + rows) * N + columns
    tl.store(out, finish(total, bias, 1, None, columns, N), (rows < M) & (columns < N))

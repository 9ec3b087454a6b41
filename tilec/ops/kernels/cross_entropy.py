"""Cross entropy of logits against class indices. Each pass reads the logits once."""

import tilec
import tilec.language as tl
from tilec.language.extra.cuda import gdc_wait
from tilec.ops.kernels.annotations import Value, constexpr
from tilec.ops.kernels.attention import LOG2_E
from tilec.ops.kernels.rows import LOWEST

_RUN = 8
"""Neighbours that one thread loads. Each run has a maximum of its own, so threads meet only after the loop."""


@tilec.jit(do_not_specialize=["ignored"])
def row_losses(
    logits: Value, targets: Value, losses: Value, lse: Value, ignored: Value, classes: Value, stride: Value,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """A target that is no class, and is not ignored, gives NaN."""
    row = tl.program_id(0)
    logits, target = logits + row * stride, tl.load(targets + row)
    chosen = tl.load(logits + target, (target >= 0) & (target < classes), float("nan")).to(tl.float32)
    peaks, totals = tl.full((BLOCK // _RUN,), LOWEST, tl.float32), tl.zeros((BLOCK // _RUN,), tl.float32)
    for start in range(0, classes, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < classes, -float("inf")).to(tl.float32)
        runs = tl.reshape(values, BLOCK // _RUN, _RUN)
        new_peaks = tl.maximum(peaks, tl.max(runs, 1))
        fade, weights = tl.exp2((peaks - new_peaks) * LOG2_E), tl.exp2((runs - new_peaks[:, None]) * LOG2_E)
        peaks, totals = new_peaks, totals * fade + tl.sum(weights, 1)
    peak = tl.max(peaks)
    total = tl.sum(totals * tl.exp(peaks - peak))
    tl.store(lse + 2 * row, peak)  # Kept apart, since a large peak would swallow the logarithm.
    tl.store(lse + 2 * row + 1, tl.log(total))
    tl.store(losses + row, tl.where(target == ignored, 0.0, peak - chosen + tl.log(total)))


@tilec.jit(do_not_specialize=["ignored", "rows"])
def total_loss(
    losses: Value, targets: Value, out: Value, divisor: Value, ignored: Value, rows: Value, MEAN: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    gdc_wait()
    sums, counted = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, rows, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(losses + at, at < rows, 0.0)
        counted += (at < rows) & (tl.load(targets + at, at < rows) != ignored)
    count = tl.maximum(tl.sum(counted), 1) if MEAN else 1
    tl.store(divisor, count)
    tl.store(out, tl.sum(sums) / count)


@tilec.jit(do_not_specialize=["ignored"])
def logit_gradient(
    logits: Value, targets: Value, lse: Value, dloss: Value, divisor: Value, out: Value, ignored: Value,
    classes: Value, stride: Value, BLOCK: constexpr,
) -> None:  # fmt: skip
    """With a `divisor`, the loss was one number. Else each row has its own."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    factor = tl.load(dloss + row) if divisor is None else tl.load(dloss) / tl.load(divisor)
    target = tl.load(targets + row)
    values = tl.load(logits + row * stride + columns, (columns < classes) & (target != ignored), 0.0).to(tl.float32)
    slopes = (tl.exp(values - tl.load(lse + 2 * row) - tl.load(lse + 2 * row + 1)) - (columns == target)) * factor
    tl.store(out + row * classes + columns, tl.where(target == ignored, 0.0, slopes), columns < classes)

"""`cross_entropy` and its gradient: checks their arguments, and launches them."""

from typing import Any

from tilec import LaunchError, cdiv, dtypes, next_power_of_2
from tilec.ops import operands
from tilec.ops.dispatch import op
from tilec.ops.kernels.cross_entropy import logit_gradient, row_losses, total_loss
from tilec.ops.launch import launch
from tilec.ops.operands import describe, empty

_CHUNK, _MANY_ROWS = 4096, 32768


@op
def cross_entropy(logits: Any, targets: Any, *, ignore_index: int = -100, reduction: str = "mean") -> Any:
    """Of (rows, classes) against (rows,) class indices, in fp32. `reduction` is "mean", "sum" or "none"."""
    return losses_and_sums(logits, targets, ignore_index, reduction)[0]


def losses_and_sums(logits: Any, targets: Any, ignore_index: int, reduction: str) -> tuple[Any, Any, Any]:
    """The loss, each row's log-sum-exp as a peak and the rest, and what a reduced loss was divided by."""
    x, indices = describe("logits", logits), describe("targets", targets)
    operands.check_together(operands.FLOATS, x)
    operands.check_axes(x, 2)
    operands.check_indices(indices, 1, x)
    operands.check_shape(indices, x.shape[:1])
    if reduction not in ("mean", "sum", "none"):
        raise LaunchError(f"'reduction' must be 'mean', 'sum' or 'none', not {reduction!r}")
    (rows, classes), ignored = x.shape, operands.count("ignore_index", ignore_index, -(2**63))
    losses, lse, divisor = (empty(logits, dtypes.float32, n) for n in (rows, 2 * rows, int(reduction != "none")))
    tile = _tile(classes, _CHUNK if classes <= 2 * _CHUNK else 2 * _CHUNK)
    launch(row_losses, (rows,), logits, targets, losses, lse, ignored, classes, x.strides[0], **tile)
    if reduction == "none":
        return losses, lse, divisor
    out = empty(logits, dtypes.float32)
    tile = {"BLOCK": _CHUNK if rows <= 2 * _CHUNK else _MANY_ROWS, "num_warps": 8, "launch_pdl": True}
    launch(total_loss, (1,), losses, targets, out, divisor, ignored, rows, MEAN=reduction == "mean", **tile)
    return out, lse, divisor


def cross_entropy_gradient(dloss: Any, logits: Any, targets: Any, lse: Any, divisor: Any, ignore_index: int) -> Any:
    x = describe("logits", logits)
    (rows, classes), out = x.shape, empty(logits, x.dtype, *x.shape)
    arguments = logits, targets, lse, dloss, divisor if len(divisor) else None, out, ignore_index, classes, x.strides[0]
    launch(logit_gradient, (rows, cdiv(classes, _CHUNK)), *arguments, **_tile(classes))
    return out


def _tile(classes: int, most: int = _CHUNK) -> dict[str, int]:
    block = min(next_power_of_2(max(classes, 8)), most)
    return {"BLOCK": block, "num_warps": max(block // 1024, 1)}

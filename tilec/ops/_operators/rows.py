"""Softmax, the norms and cross entropy, as operators."""

from typing import Any

import torch

from tilec.ops import _cross_entropy, _row_gradients, _rows
from tilec.ops._operators.registration import define, dense, like, operators, plain, route


def _norm_backward(dy: Any, given: tuple[Any, ...], eps: float, centered: bool) -> list[Any]:
    found = iter(operators.norm_backward(dy, *given, eps, centered))
    return [None if each is None else next(found) for each in given]


define(
    "softmax(Tensor x) -> Tensor",
    plain(_rows.softmax),
    like,
    lambda needed, gradients, x, y: [operators.softmax_backward(*gradients, y)],
    saves_output=True,
)
define(
    "softmax_backward(Tensor dy, Tensor y) -> Tensor",
    lambda *both: _row_gradients.softmax_gradient(*dense(*both)),
    like,
)
define(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    lambda x, weight, bias, eps: plain(_rows.layer_norm)(x, weight, bias, eps=eps),
    like,
    lambda needed, gradients, *inputs: _norm_backward(gradients[0], inputs[:3], inputs[3], True),
)
define(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor",
    lambda x, weight, eps: plain(_rows.rms_norm)(x, weight, eps=eps),
    like,
    lambda needed, gradients, x, weight, eps: _norm_backward(gradients[0], (x, weight, None), eps, False),
)
define(
    "norm_backward(Tensor dy, Tensor x, Tensor? weight, Tensor? bias, float eps, bool centered) -> Tensor[]",
    lambda *given: _row_gradients.norm_gradients(*dense(*given[:4]), *given[4:]),
    lambda dy, *given: [like(x) for x in given[:3] if x is not None],
)
define(
    "cross_entropy(Tensor logits, Tensor targets, int ignore_index, str reduction) -> (Tensor, Tensor, Tensor)",
    _cross_entropy.losses_and_sums,
    lambda logits, targets, ignored, reduction: tuple(
        logits.new_empty(shape, dtype=torch.float32)
        for shape in (logits.shape[: reduction == "none"], 2 * logits.shape[0], (int(reduction != "none"),))
    ),
    lambda needed, gradients, logits, targets, ignored, reduction, loss, lse, divisor: [
        operators.cross_entropy_backward(gradients[0], logits, targets, lse, divisor, ignored)
    ],
    saves_output=True,
)
define(
    "cross_entropy_backward(Tensor dloss, Tensor logits, Tensor targets, Tensor lse, Tensor divisor, int ignore_index)"
    " -> Tensor",
    lambda dloss, *rest: _cross_entropy.cross_entropy_gradient(dloss.contiguous(), *rest),
    lambda dloss, logits, *_: like(logits),
)


@route
def softmax(x: Any) -> Any:
    return operators.softmax(x)


@route
def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Any:
    return operators.layer_norm(x, weight, bias, eps)


@route
def rms_norm(x: Any, weight: Any = None, *, eps: float = 1e-6) -> Any:
    return operators.rms_norm(x, weight, eps)


@route
def cross_entropy(logits: Any, targets: Any, *, ignore_index: int = -100, reduction: str = "mean") -> Any:
    return operators.cross_entropy(logits, targets, ignore_index, reduction)[0]

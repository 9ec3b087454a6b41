"""The operators that NumPy lacks. They take its arrays too, so a function that uses them is its own reference."""

from typing import Any

import numpy as np

from tilec.superopt.arithmetics import ACTIVATIONS
from tilec.superopt.tensor import Tensor, apply


def _activation(op: str, x: Any) -> Any:
    return apply(op, x) if isinstance(x, Tensor) else ACTIVATIONS[op](x)


def relu(x: Any) -> Any:
    return _activation("relu", x)


def silu(x: Any) -> Any:
    return _activation("silu", x)


def gelu(x: Any) -> Any:
    """The exact form, by the error function."""
    return _activation("gelu", x)


def softmax(x: Any, axis: int = -1) -> Any:
    weights = np.exp(x - np.max(x, axis, keepdims=True))
    return weights / np.sum(weights, axis, keepdims=True)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    """Along the last axis."""
    normalised = x / np.sqrt(np.mean(np.square(x), -1, keepdims=True) + eps)
    return normalised if weight is None else normalised * weight

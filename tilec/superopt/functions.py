"""The operators that NumPy lacks. They take its arrays too, so a function that uses them is its own reference."""

import math
from typing import Any

import numpy as np

from tilec.superopt.tensor import Tensor, apply

_erf = np.vectorize(math.erf, otypes=[float])


def relu(x: Any) -> Any:
    return apply("relu", x) if isinstance(x, Tensor) else np.maximum(x, 0)


def silu(x: Any) -> Any:
    return apply("silu", x) if isinstance(x, Tensor) else x * np.exp(-np.logaddexp(0, -x))


def gelu(x: Any) -> Any:
    """The exact form, by the error function."""
    return apply("gelu", x) if isinstance(x, Tensor) else (x / 2 * (1 + _erf(x / math.sqrt(2)))).astype(x.dtype)


def softmax(x: Any, axis: int = -1) -> Any:
    weights = np.exp(x - np.max(x, axis, keepdims=True))
    return weights / np.sum(weights, axis, keepdims=True)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    """Along the last axis."""
    normalised = x / np.sqrt(np.mean(np.square(x), -1, keepdims=True) + eps)
    return normalised if weight is None else normalised * weight

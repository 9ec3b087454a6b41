"""What the functions of NumPy and PyTorch mean to the tracer, by their names."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilec.superopt import functions
from tilec.superopt.tensor import FUNCTIONS, METHODS, Tensor, apply, as_tensor, matmul, unsupported


def _unary(op: str) -> Callable[..., Any]:
    def call(x: Any, inplace: bool = False, approximate: str = "none") -> Tensor:
        if inplace or approximate != "none":
            unsupported(f"{op} in place" if inplace else f"an approximate {op}")
        return apply(op, x)

    return call


def _binary(op: str) -> Callable[..., Any]:
    return lambda x, y: apply(op, x, y)


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *args, **keywords: getattr(as_tensor(x), name)(*args, **keywords)


def _maximum(x: Any, y: Any) -> Tensor:
    for zero, other in ((x, y), (y, x)):
        if isinstance(zero, numbers.Real) and zero == 0:
            return apply("relu", other)
    unsupported("'maximum', except with 0")


def _softmax(x: Any, dim: int | None, dtype: Any = None, *, _stacklevel: int = 0) -> Any:
    if dim is None:
        unsupported("softmax with no 'dim'")
    return functions.softmax(x, dim) if dtype is None else unsupported("'dtype' in softmax")


def _rms_norm(x: Any, normalized_shape: Sequence[Any], weight: Any = None, eps: float | None = None) -> Any:
    if not isinstance(normalized_shape, Sequence) or len(normalized_shape) != 1:
        unsupported("rms_norm over any shape but x.shape[-1:]")
    return functions.rms_norm(x, weight, float(np.finfo(np.float32).eps) if eps is None else eps)


def _linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    product = matmul(x, as_tensor(weight).T)
    return product if bias is None else product + bias


FUNCTIONS |= {
    **{op: _unary(op) for op in ("exp", "square", "sqrt", "silu", "gelu", "relu")},
    **{op: _binary(op) for op in ("add", "subtract", "multiply", "divide")},
    **{name: _method(name) for name in METHODS},
    "sub": _binary("subtract"),
    "mul": _binary("multiply"),
    "div": _binary("divide"),
    "power": _method("pow"),
    **dict.fromkeys(("neg", "negative"), _method("__neg__")),
    **dict.fromkeys(("matmul", "mm", "bmm"), matmul),
    "maximum": _maximum,
    "linear": _linear,
    "softmax": _softmax,
    "rms_norm": _rms_norm,
}

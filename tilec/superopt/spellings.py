"""What the functions of NumPy and PyTorch mean to the tracer, by their names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilec.superopt import functions
from tilec.superopt.tensor import Tensor, apply, as_tensor, matmul, unsupported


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


def _softmax(x: Any, dim: int, _stacklevel: int = 0, dtype: Any = None) -> Any:
    return functions.softmax(x, dim) if dtype is None else unsupported("'dtype' in softmax")


def _rms_norm(x: Any, normalized_shape: Sequence[Any], weight: Any = None, eps: float | None = None) -> Any:
    if len(normalized_shape) != 1:
        unsupported("rms_norm over several axes")
    return functions.rms_norm(x, weight, float(np.finfo(np.float32).eps) if eps is None else eps)


def _linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    product = matmul(x, as_tensor(weight).T)
    return product if bias is None else product + bias


_METHODS = ("sum", "mean", "max", "amax", "rsqrt", "pow", "swapaxes", "transpose", "permute")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: _unary(op) for op in ("exp", "square", "sqrt", "silu", "gelu", "relu")},
    **{op: _binary(op) for op in ("add", "subtract", "multiply", "divide")},
    **{name: _method(name) for name in _METHODS},
    "sub": _binary("subtract"),
    "mul": _binary("multiply"),
    "div": _binary("divide"),
    "power": _method("pow"),
    **dict.fromkeys(("neg", "negative"), _method("__neg__")),
    **dict.fromkeys(("matmul", "mm", "bmm"), matmul),
    "linear": _linear,
    "softmax": _softmax,
    "rms_norm": _rms_norm,
}

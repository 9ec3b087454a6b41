"""Turns a kernel of the real Triton's, and its arguments, into what tilec launches."""

from types import FunctionType
from typing import Any

import tilec
from tilec.compat import ragged
from tilec.frontend.from_triton import FromTriton, is_a

_JIT_SETTINGS = "do_not_specialize", "do_not_specialize_on_alignment", "debug"


class Translator(FromTriton):
    def __call__(self, value: Any) -> Any:
        if is_a(value, "Autotuner", "Heuristics"):
            return self(value.fn)
        if is_a(value, "TensorDescriptor"):
            return tilec.TensorDescriptor(value.base, value.shape, value.strides, value.block_shape, value.padding)
        if is_a(value, "JITFunction", "InterpretedFunction") and value.fn.__module__ == "triton.tools.ragged_tma":
            return getattr(ragged, value.fn.__name__, None) or super().__call__(value)
        return super().__call__(value)

    def _decorated(self, copy: FunctionType, wrapped: Any) -> Any:
        given = getattr(wrapped, "kwargs", None) or vars(wrapped)
        return tilec.jit(**{name: given.get(name) for name in _JIT_SETTINGS})(copy)

"""`triton.compile`, and the other ways in which programs compile without arrays."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilec import dtypes
from tilec.backend.compiler import CompiledKernel
from tilec.errors import Error
from tilec.runtime.jit import JITFunction


@dataclass
class ASTSource:
    fn: JITFunction
    signature: Mapping[str, str]
    constexprs: Mapping[Any, Any] | None = None
    attrs: Any = None
    """Not read. A launch of the compiled kernel finds its arguments' alignment itself."""


def compile(src: ASTSource, target: Any = None, options: Mapping[str, Any] | None = None) -> CompiledKernel:
    """Compiles for aligned arrays, and for integers of which nothing is known."""
    if not isinstance(src, ASTSource):
        raise Error("tilec compiles an ASTSource, and none of Triton's IR")
    names = src.fn.arg_names
    given = {key if isinstance(key, str) else names[key[0]]: value for key, value in (src.constexprs or {}).items()}
    examples = {name: _example(name, kind) for name, kind in src.signature.items() if name not in given}
    return src.fn.warmup(**examples, **given, **options or {}, **{"arch": target.arch} if target else {})


def _example(name: str, kind: str) -> Any:
    try:
        dtype = dtypes.from_name(kind.replace("*k", "*"))
    except ValueError as error:
        raise Error(f"the signature of '{name}': {error}") from None
    if dtype.is_ptr():
        return dtype.element_ty
    return 1.0 if dtype.is_floating() else dtype.is_bool() or dtype.get_int_max_value() // (2 - dtype.is_int_signed())


@dataclass
class MockTensor:
    """Stands for an array in `warmup`."""

    dtype: Any
    shape: list[int] = field(default_factory=lambda: [1])

    @staticmethod
    def wrap_dtype(value: Any) -> Any:
        return MockTensor(value) if (type(value).__module__, type(value).__name__) == ("torch", "dtype") else value

    def data_ptr(self) -> int:
        return 0


class AsyncCompileMode(contextlib.nullcontext[None]):
    """Kernels inside it are compiled at once, so the executor is not used and there are no futures."""

    def __init__(self, executor: Any, *, ignore_errors: bool = False) -> None:
        super().__init__()

"""How the language's functions reach the compiler. The frontend supplies an `Emitter` while it reads a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from tilec.dtypes import DType
from tilec.errors import CompilationError
from tilec.language.values import Operand, Shape, describe, keep_digits, literal_type, tensor
from tilec.options import Options


class Emitter(Protocol):
    options: Options

    def constant(self, number: float, dtype: DType) -> tensor:
        """A known scalar. Floats round to the type, and integers wrap."""

    def emit(
        self, name: str, operands: Sequence[tensor], results: Sequence[tuple[DType, Shape]], /, **attributes: Any
    ) -> list[tensor]:
        """Adds one op to the IR, unless its result is known already."""

    def call(self, function: Any, /, *arguments: Any) -> Any:
        """Calls a function as a kernel would."""

    def fold(
        self, name: str, tiles: Sequence[tensor], function: Callable[..., Any], shape: Shape, /, **attributes: Any
    ) -> list[tensor]:
        """Adds a reduction or a scan by a scalar function of (left..., right...), whose results have this shape."""

    def map(self, function: Callable[..., Any], tiles: Sequence[tensor]) -> list[tensor]:
        """Applies a scalar function to each element of tiles that have one shape."""


CURRENT: ContextVar[Emitter | None] = ContextVar("emitter", default=None)


def emitter() -> Emitter:
    current = CURRENT.get()
    if current is None:
        raise CompilationError("the functions of tilec.language work only inside a kernel, decorated with @tilec.jit")
    return current


def to_tensor(x: Operand) -> tensor:
    """A Python number as a scalar of its own type: bool, the first of int32, uint32, int64 and uint64, or fp32."""
    if isinstance(x, tensor):
        return x
    if isinstance(x, int | float):
        return keep_digits(emitter().constant(x, literal_type(x)), x)
    raise CompilationError(f"expected a tile or a number, not {describe(x)}")


def emit(
    name: str, operands: Sequence[tensor], dtype: DType | None = None, shape: Shape | None = None, /, **attributes: Any
) -> tensor:
    """An op with one result, which is like the first operand unless `dtype` or `shape` is given."""
    result = (dtype or operands[0].dtype, operands[0].shape if shape is None else shape)
    return emitter().emit(name, operands, [result], **attributes)[0]

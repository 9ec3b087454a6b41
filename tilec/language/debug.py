"""Printing and assertions, at compile time and at run time."""

from typing import Any

from tilec.errors import CompilationError, StaticAssertionError
from tilec.language.casts import truth
from tilec.language.emitter import emitter, to_tensor
from tilec.language.memory import mask_of
from tilec.language.values import Operand, constant_of, describe


def static_print(*values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False) -> None:
    """Prints while the kernel is compiled. A run-time value shows as its type and shape."""
    print(*values, sep=sep, end=end, file=file, flush=flush)


def static_assert(cond: Any, msg: str = "") -> None:
    """Stops the compilation unless a constant condition holds."""
    if not constant_of(cond, "the condition of tl.static_assert"):
        raise StaticAssertionError(f"static assertion failed: {msg}" if msg else "static assertion failed")


def device_print(prefix: str, *args: Operand, hex: bool = False) -> None:
    """Prints each element of the arguments at run time, after the program id, its index and `prefix`."""
    if not isinstance(prefix, str):
        raise CompilationError(f"the first argument of a run-time print must be a string, not {describe(prefix)}")
    values = [to_tensor(arg) for arg in args]
    is_one_shape = len({value.shape for value in values} - {()}) <= 1
    for group in [values] if is_one_shape else [[value] for value in values]:
        unsigned = tuple(position for position, value in enumerate(group) if value.dtype.is_int_unsigned())
        emitter().emit("tile.print", group, [], prefix=prefix, hex=bool(hex), unsigned=unsigned)


def expect_zero(x: Operand, mask: Operand) -> Operand:
    """Gives `x`. Under `debug=True`, asserts that it is zero wherever `mask` holds."""
    if emitter().options.debug:
        device_assert(x == 0, "a value that was expected to be zero is not", mask)
    return x


def device_assert(cond: Operand, msg: str = "", mask: Operand | None = None) -> None:
    """Under `debug=True`, ends the kernel with `msg` unless the condition holds wherever `mask` does."""
    if emitter().options.debug:
        holds = truth(cond) if mask is None else truth(cond) | ~mask_of(mask)
        emitter().emit("tile.assert", [holds], [], message=str(msg))

"""Printing and assertions, at compile time and at run time."""

import re
from typing import Any

from tilec.errors import CompilationError, StaticAssertionError
from tilec.language.casts import truth
from tilec.language.emitter import emitter, to_tensor
from tilec.language.memory import mask_of
from tilec.language.values import Operand, constant_of, describe, tensor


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
    _emit_prints([to_tensor(arg) for arg in args], str(prefix), hex)


def _emit_prints(values: list[tensor], prefix: str, hex: bool, template: str = "") -> None:
    is_one_shape = len({value.shape for value in values} - {()}) <= 1
    groups = [values] if is_one_shape else [[value] for value in values]
    for group in groups:
        unsigned = tuple(position for position, value in enumerate(group) if value.dtype.is_int_unsigned())
        filled = {"template": template} if group is groups[-1] else {"continued": True}
        settings = filled if template else {}
        emitter().emit("tile.print", group, [], prefix=prefix, hex=bool(hex), unsigned=unsigned, **settings)


class Formatted(str):
    """An f-string with run-time values. As a string it shows their types; `print` shows the values."""

    parts: tuple[str | tuple[tensor, str], ...]
    """Text, and values with their format specifications."""


def formatted(text: str, *parts: str | tuple[tensor, str]) -> str:
    flat = tuple(each for part in parts for each in getattr(part, "parts", [part]))
    if all(isinstance(part, str) for part in flat):
        return text
    result = Formatted(text)
    result.parts = flat
    return result


def as_printed(value: Any, spec: str = "", is_item: bool = False) -> str:
    if isinstance(value, tensor) and value.known is None:
        return formatted(repr(value), (value, spec))
    if type(value) is tuple:
        items = [each for item in value for each in (", ", as_printed(item, is_item=True))][1:]
        return formatted(str(value), "(", *items, "," * (len(value) == 1), ")")
    return repr(value) if is_item else value if isinstance(value, str) else str(value)


def python_print(*args: Any, sep: str = " ", end: str = "\n", flush: bool = False, hex: bool = False) -> None:
    """Python's `print`. A GPU prints the text as `device_print` prints a prefix, and then the values."""
    if hex:
        return device_print(*args, hex=True)
    pieces = [each for arg in args for each in (sep, as_printed(arg))][1:]
    parts = [part for piece in pieces for part in getattr(piece, "parts", [piece])]
    fields = [
        f"{{:{x[1]}}}" if isinstance(x, tuple) else x.replace("{", "{{").replace("}", "}}") for x in (*parts, end)
    ]
    prefix = "".join("{}" if isinstance(part, tuple) else part for part in parts)
    values = [part[0] for part in parts if isinstance(part, tuple)]
    return _emit_prints(values, re.sub(r"(\s*\{\})+$", "", prefix), False, "".join(fields))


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

"""The text of a signature, such as `*fp16:16, i32, BLOCK=64`: reading it, and writing it."""

import ast
import functools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import lark

from tilec import dtypes
from tilec.errors import Error
from tilec.signature import Constant, Description, Descriptor, Pointer, Scalar
from tilec.text import mistake_at, syntax_mistake

MAX_TEXT_LENGTH = 16384
MAX_DEPTH = 16
MAX_NUMBER_LENGTH = 64

_GRAMMAR = r"""
signature: (argument ("," argument)* ","?)?
argument: [NAME "="] value
?value: "*" NAME [":" COUNT]             -> pointer
      | NAME ":" COUNT                   -> scalar
      | NAME                             -> name
      | (NUMBER | STRING)                -> literal
      | "(" (value ("," value)* ","?)? ")" -> items
NAME: /[^\W\d][\w.]*/
COUNT: /[0-9]+/
NUMBER: /[-+]?(0[xX][0-9a-fA-F]+|([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?)/
STRING: /"[^"]*"|'[^']*'/
%ignore /[\s\ufeff]+/
"""
_TERMINAL_NAMES = {
    "NAME": "a name",
    "STAR": "'*'",
    "NUMBER": "a value",
    "COUNT": "a number",
    "COMMA": "','",
    "RPAR": "')'",
    "$END": "the end",
}
_KEYWORDS = {"None": None, "True": True, "False": False, "inf": float("inf"), "nan": float("nan")}


class Entry(NamedTuple):
    name: str | None
    value: Any
    position: int


def mistake(signature: str, position: int, cause: str) -> Error:
    return Error(mistake_at(signature, position, "signature", cause))


def read_signature(signature: str, namespace: Mapping[str, Any]) -> list[Entry]:
    """Names that are not types are looked up in `namespace`."""
    entries = []
    for argument in _parse(signature).children:
        name, value = argument.children
        entries.append(Entry(name and str(name), _evaluate(signature, value, namespace), argument.meta.start_pos))
    return entries


def format_signature(arguments: Mapping[str, Description]) -> str:
    return ", ".join(f"{name}={_format(description)}" for name, description in arguments.items())


def _format(description: Description) -> str:
    if isinstance(description, Constant):
        value = description.value
        return str(value) if isinstance(value, dtypes.DType) else getattr(value, "__name__", None) or repr(value)
    if isinstance(description, Scalar) and description.is_one:
        return f"{description.dtype}:1"
    if isinstance(description, Pointer | Scalar):
        divisibility = f":{description.divisibility}" * (description.divisibility > 1)
        return f"{'*' * isinstance(description, Pointer)}{description.dtype}{divisibility}"
    if isinstance(description, Descriptor):
        return f"<descriptor of {_format(description.base)} in blocks of {description.block_shape}>"
    return f"({', '.join(map(_format, description.items))})"


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, start="signature", parser="lalr", propagate_positions=True)


def _parse(signature: str) -> Any:
    if len(signature) > MAX_TEXT_LENGTH:
        raise mistake(signature, MAX_TEXT_LENGTH, f"a signature has at most {MAX_TEXT_LENGTH} characters")
    try:
        return _parser().parse(signature)
    except lark.UnexpectedInput as error:
        position, cause = syntax_mistake(signature, error, _TERMINAL_NAMES)
        is_open_string = isinstance(error, lark.UnexpectedCharacters) and error.char in "'\""
        raise mistake(signature, position, "this string has no end" if is_open_string else cause) from None


def _evaluate(signature: str, tree: Any, namespace: Mapping[str, Any], depth: int = 0) -> Any:
    if tree.data == "items":
        if depth == MAX_DEPTH:
            raise mistake(signature, tree.meta.start_pos, f"tuples are nested at most {MAX_DEPTH} deep")
        return tuple(_evaluate(signature, item, namespace, depth + 1) for item in tree.children)
    first = tree.children[0]
    try:
        if tree.data == "literal":
            return _literal(first)
        if tree.data == "name":
            return _look_up(str(first), namespace)
        return _typed(str(first), tree.children[1], is_pointer=tree.data == "pointer")
    except ValueError as error:
        raise mistake(signature, first.start_pos, str(error)) from None


def _literal(token: lark.Token) -> Any:
    if token.type == "NUMBER" and len(token) > MAX_NUMBER_LENGTH:
        raise ValueError(f"a number has at most {MAX_NUMBER_LENGTH} characters")
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape keeps its backslash.
            return ast.literal_eval(str(token))
    except SyntaxError as error:
        raise ValueError(error.msg) from None


def _typed(name: str, count: str | None, is_pointer: bool) -> Pointer | Scalar:
    dtype = dtypes.from_name(name)
    if count not in (None, "1", "2", "4", "8", "16"):
        raise ValueError(f"the number after '{name}:' must be 1, 2, 4, 8 or 16")
    divisibility = int(count or 1)
    if is_pointer:
        return Pointer(dtype, max(divisibility, dtype.itemsize))
    if not dtype.is_int():
        raise ValueError(f"{name} is not an integer, so it has no divisibility")
    return Scalar(dtype, divisibility, is_one=divisibility == 1)


def _look_up(name: str, namespace: Mapping[str, Any]) -> Any:
    first, *attributes = name.split(".")
    if name in _KEYWORDS:
        return _KEYWORDS[name]
    try:
        return dtypes.from_name(name)
    except ValueError:
        try:
            return functools.reduce(getattr, attributes, namespace[first])
        except Exception:  # An attribute of the user's object may raise anything.
            raise ValueError(f"{name!r} is neither a type, such as fp32 or i64, nor a name in the file") from None

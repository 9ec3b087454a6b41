"""The text form of a layout, `(4,(2,3)):(1,(4,8))`: printing and parsing its nested tuples."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

from tilec.errors import LayoutError
from tilec.text import mistake_at, syntax_mistake

if TYPE_CHECKING:
    from lark import Lark, Token, Tree

IntTuple: TypeAlias = "int | tuple[IntTuple, ...]"

MAX_DEPTH = 16
MAX_TEXT_LENGTH = 4096
MAX_DIGITS = 19

# CuTe prints a compile-time integer as `_4`; accepting that lets its output be pasted in.
_GRAMMAR = r"""
    expression: layout | call ("o" layout)?
    call: NAME "(" _argument ("," _argument)* ")"
    _argument: NAME | INTEGER | NEGATIVE | QUOTED
    layout: _item (":" _item)?
    _item: INTEGER | group
    group: LPAR _item ("," _item)* ","? ")"
    LPAR: "("
    INTEGER: /_?[0-9]+/
    NEGATIVE: /-[0-9]+/
    NAME: /[A-Za-z][A-Za-z0-9_]*/
    QUOTED: /'[a-z0-9]*'|"[a-z0-9]*"/
    %ignore /[\s\ufeff]+/
"""
_TERMINAL_NAMES = {
    "INTEGER": "a non-negative integer",
    "NAME": "a name",
    "LPAR": "'('",
    "RPAR": "')'",
    "COMMA": "','",
    "COLON": "':'",
    "O": "'o'",
    "$END": "the end",
}


def format_tuple(tree: IntTuple) -> str:
    """A nested tuple with no spaces and no trailing commas."""
    return str(tree) if isinstance(tree, int) else f"({','.join(map(format_tuple, tree))})"


def parse_tree(text: str, rule: str) -> Tree[Token]:
    """Of a "layout", or of an "expression", which may also be an atom or have a swizzle."""
    from lark import UnexpectedInput

    if len(text) > MAX_TEXT_LENGTH:
        cause = f"a layout's text has at most {MAX_TEXT_LENGTH} characters, and this has {len(text)}"
        raise _error_at(text, MAX_TEXT_LENGTH, cause)
    try:
        return _parser(rule).parse(text)
    except UnexpectedInput as error:
        raise _error_at(text, *syntax_mistake(text, error, _TERMINAL_NAMES)) from None


def shape_and_stride(text: str, layout: Tree[Token]) -> tuple[IntTuple, IntTuple | None]:
    """The two sides of `shape:stride`, nested alike; the stride is None where the text gives none."""
    shape, *stride = layout.children
    shape_tuple = _read(text, shape, like=None)
    return shape_tuple, _read(text, stride[0], like=shape_tuple) if stride else None


@contextmanager
def blaming(text: str, node: Token | Tree[Token]) -> Iterator[None]:
    """Gives a `LayoutError` the place of `node`."""
    try:
        yield
    except LayoutError as error:
        raise _error_at(text, _start(node), error.message) from None


@cache
def _parser(rule: str) -> Lark:
    # Importing lark takes tens of milliseconds, which a launch from the cache should not pay.
    from lark import Lark

    return Lark(_GRAMMAR, start=rule, parser="lalr", lexer="basic")


def _read(text: str, node: Token | Tree[Token], like: IntTuple | None, depth: int = 0) -> IntTuple:
    """Read a shape, or a stride that must be nested `like` its shape."""
    if isinstance(node, str):
        digits = node.lstrip("_")
        if len(digits) > MAX_DIGITS:
            raise _error_at(text, _start(node), f"an integer has at most {MAX_DIGITS} digits")
        if like is None and int(digits) == 0:
            raise _error_at(text, _start(node), "an extent must be at least 1")
        if isinstance(like, tuple):
            raise _error_at(text, _start(node), f"expected a stride nested like the shape {format_tuple(like)}")
        return int(digits)
    children = node.children[1:]
    if depth == MAX_DEPTH:
        raise _error_at(text, _start(node), f"a layout is nested at most {MAX_DEPTH} deep")
    if like is None:
        return tuple(_read(text, child, None, depth + 1) for child in children)
    if isinstance(like, int) or len(like) != len(children):
        raise _error_at(text, _start(node), f"expected a stride nested like the shape {format_tuple(like)}")
    return tuple(_read(text, child, part, depth + 1) for child, part in zip(children, like, strict=True))


def _start(node: Token | Tree[Token]) -> int:
    return (node.start_pos or 0) if isinstance(node, str) else _start(node.children[0])


def _error_at(text: str, position: int, cause: str) -> LayoutError:
    return LayoutError(mistake_at(text, position, "layout", cause))

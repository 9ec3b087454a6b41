"""Reads what `tilec layout` takes: a layout, a swizzled one, or a call that names an atom."""

import inspect
from collections.abc import Callable
from typing import Any

from tilec.errors import LayoutError
from tilec.layout.atoms import CopyAtom, MmaAtom, cp_async_atom, ldmatrix_atom, mma_sync_atom, stmatrix_atom, wgmma_atom
from tilec.layout.core import Layout
from tilec.layout.notation import MAX_DIGITS, blaming, parse_tree, shape_and_stride
from tilec.layout.swizzle import Swizzle, SwizzledLayout

_CALLABLE: tuple[Callable[..., Any], ...] = (
    Swizzle, mma_sync_atom, wgmma_atom, ldmatrix_atom, stmatrix_atom, cp_async_atom,
)  # fmt: skip
_FUNCTIONS = {function.__name__: function for function in _CALLABLE}
_KINDS = {int: "an integer", bool: "True or False", str: "the name of a type"}


def read_expression(text: str) -> Layout | SwizzledLayout | MmaAtom | CopyAtom:
    """Such as `(4,8):(1,4)`, `Swizzle(3,3,3) o (8,64):(64,1)` or `wgmma_atom(bf16, 64)`."""
    trees: list[Any] = parse_tree(text, "expression").children
    parts: list[Any] = [_layout(text, tree) if tree.data == "layout" else _call(text, tree) for tree in trees]
    first, *rest = parts
    with blaming(text, trees[0]):
        if isinstance(first, Swizzle) != bool(rest):
            raise LayoutError("a swizzle, and nothing else, goes before a layout: Swizzle(3,3,3) o (8,64):(64,1)")
    return SwizzledLayout(first, rest[0]) if rest else first


def _layout(text: str, tree: Any) -> Layout:
    shape, stride = shape_and_stride(text, tree)
    with blaming(text, tree):
        return Layout(shape, stride)


def _call(text: str, tree: Any) -> Any:
    name, *tokens = tree.children
    with blaming(text, name):
        if name not in _FUNCTIONS:
            raise LayoutError(f"{name} is none of {', '.join(_FUNCTIONS)}")
        signature = inspect.signature(_FUNCTIONS[name])
        try:
            given = signature.bind(*tokens).arguments
        except TypeError as error:
            raise LayoutError(f"{name}({', '.join(signature.parameters)}): {error}") from None
    arguments = []
    for parameter, token in given.items():
        with blaming(text, token):
            arguments.append(_argument(token, signature.parameters[parameter]))
    with blaming(text, name):
        return _FUNCTIONS[name](*arguments)


def _argument(token: Any, parameter: inspect.Parameter) -> int | bool | str:
    value: int | bool | str = token.strip("'\"")
    if token.type in ("INTEGER", "NEGATIVE"):
        if len(token) > MAX_DIGITS:
            raise LayoutError(f"an integer has at most {MAX_DIGITS} digits")
        value = int(token.lstrip("_"))
    elif token in ("True", "False"):
        value = token == "True"
    if type(value) is not parameter.annotation:
        raise LayoutError(f"{parameter.name} must be {_KINDS[parameter.annotation]}")
    return value

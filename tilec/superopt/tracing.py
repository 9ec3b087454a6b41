"""Runs a function on stand-ins for its arrays, and names the axes of what it computes."""

import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tilec.errors import CompilationError, SourceLocation
from tilec.superopt import spellings  # noqa: F401  It teaches tensors the functions of NumPy and PyTorch.
from tilec.superopt.program import RESULT, SYMBOLS, Program
from tilec.superopt.tensor import Dimension, Tensor
from tilec.superopt.terms import Term, View, views_in

PLAIN_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
"""Only such names reach generated source."""
_RESERVED = re.compile(rf"{RESULT}|(arg|tmp|partial)\d\w*")
Indices = tuple[str | None, ...]


def parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(fn)
        signature.bind(*range(count))
    except (TypeError, ValueError) as error:
        raise CompilationError(f"cannot call the function with {count} arrays: {error}", _place(fn)) from None
    given = [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = (given + [""] * count)[:count]
    return [n if PLAIN_NAME.fullmatch(n) and not _RESERVED.fullmatch(n) else f"arg{i}" for i, n in enumerate(names)]


def trace(fn: Callable[..., Any], shapes: Sequence[Sequence[int]]) -> Program:
    names = parameter_names(fn, len(shapes))
    inputs = [Tensor("load", tuple(map(Dimension, shape)), detail=name) for name, shape in zip(names, shapes)]
    result = fn(*inputs)
    if not isinstance(result, Tensor):
        raise CompilationError(f"the function must return one tensor, not a {type(result).__name__}", _place(fn))

    dimensions = [dimension for tensor in inputs for dimension in tensor._dimensions if dimension]
    units = {dimension.root for dimension in dimensions if dimension.is_broadcast}
    roots = list(dict.fromkeys(dimension.root for dimension in dimensions if dimension.root not in units))
    if len(roots) > len(SYMBOLS):
        raise CompilationError(
            f"the function has {len(roots)} free extents, and {len(SYMBOLS)} is the most", _place(fn)
        )
    symbols = dict(zip(roots, SYMBOLS))

    def symbol_of(dimension: Dimension | None) -> str | None:
        return symbols.get(dimension.root) if dimension else None

    indices: Indices = ()
    for dimension in result._dimensions:
        indices += (_unused(symbol, indices) if (symbol := symbol_of(dimension)) else None,)
    try:
        targets = [_Naming(symbol_of, avoided).term(result, indices, ()) for avoided in ((), indices)]
    except RecursionError:
        raise CompilationError("the function is too long to search; optimize its layers singly", _place(fn)) from None
    if not views_in(targets[0]):
        raise CompilationError("the function's result does not depend on its arrays", _place(fn))
    name = getattr(fn, "__name__", "")
    return Program(
        name if PLAIN_NAME.fullmatch(name) else "function",
        tuple(View(tensor._detail, tuple(map(symbol_of, tensor._dimensions))) for tensor in inputs),
        View(RESULT, indices),
        tuple(dict.fromkeys(targets)),
        {symbol: each.example for each in dimensions if each.is_fixed and (symbol := symbol_of(each))},
    )


class _Naming:
    """Names axes from the result down, so an array that is used in two roles, as in `x @ x.T`, gets two views.

    A reduction reuses a name where it can, since only reads with the same names share a tile. If it reuses one of the
    result's, blocks cannot divide that axis among them, so the search also tries a naming that avoids those.
    """

    def __init__(self, symbol_of: Callable[[Dimension | None], str | None], avoided: Indices) -> None:
        self._symbol_of, self._avoided = symbol_of, avoided
        self._terms: dict[tuple[int, Indices, tuple[str, ...]], Term] = {}

    def term(self, tensor: Tensor, indices: Indices, enclosing: tuple[str, ...]) -> Term:
        """`enclosing` holds the axes of the reductions around it, from the innermost."""
        indices = tuple(axis if self._symbol_of(each) else None for axis, each in zip(indices, tensor._dimensions))
        key = id(tensor), indices, enclosing
        if key not in self._terms:
            self._terms[key] = self._new_term(tensor, indices, enclosing)
        return self._terms[key]

    def _new_term(self, tensor: Tensor, indices: Indices, enclosing: tuple[str, ...]) -> Term:
        op = tensor._op
        if op in ("load", "constant"):
            return Term(op, detail=View(tensor._detail, indices) if op == "load" else tensor._detail)
        symbol, axis = self._symbol_of(tensor._detail), None
        if op == "extent":
            return Term(op, detail=symbol) if symbol else Term("constant", detail=1.0)
        if symbol:
            reusable = (each for each in enclosing if each[0] == symbol and each not in indices)
            axis = next(reusable, None) or _unused(symbol, (*indices, *self._avoided))
            enclosing = tuple(dict.fromkeys((axis, *enclosing)))
        args = [
            self.term(operand, tuple(axis if place is None else indices[place] for place in places), enclosing)
            for operand, places in zip(tensor._operands, tensor._places)
        ]
        if not axis and op in ("view", "sum", "max"):
            return args[0]
        return Term("multiply" if op == "matmul" and not axis else op, *args, detail=axis)


def _unused(symbol: str, taken: Indices) -> str:
    return next(axis for copy in itertools.count() if (axis := f"{symbol}{copy or ''}") not in taken)


def _place(fn: Callable[..., Any]) -> SourceLocation | None:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return SourceLocation(code.co_filename, code.co_firstlineno) if code else None

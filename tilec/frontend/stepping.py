"""What a kernel with a `breakpoint()` tells the debugger: each statement, and what its variables hold there."""

import ast
import dataclasses
from collections.abc import Iterator
from typing import Any

from tilec.errors import CompilationError
from tilec.frontend.emission import Emission
from tilec.frontend.scope import Scope, Undefined
from tilec.language.values import Aggregate, tensor


class WantsSteps(CompilationError):
    """Asks for the kernel to be read again, with its statements marked."""


class Steps:
    def __init__(self, emission: Emission) -> None:
        self._emission = emission
        self._calls: dict[Scope, int] = {}
        self._shown: tuple[Any, dict[str, Any]] = None, {}
        """The layer of the last statement, and its variables. The next one in that layer reports only changes."""

    def mark(self, scope: Scope, node: ast.stmt) -> None:
        emission, function = self._emission, scope.function
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        is_implied = (node.lineno, node.col_offset) == (function.tree.lineno, function.tree.col_offset)  # The `return`.
        if emission.scalar_role or is_docstring or is_implied:
            return
        names = dict.fromkeys(name for layer in scope.layers for name in layer if name.isidentifier())
        variables = {name: scope[name] for name in names if not isinstance(scope[name], Undefined)}
        shown = self._shown[1] if self._shown[0] is scope.layers[-1] else {}
        for name, value in variables.items():
            for path, part in _parts(name, value) if shown.get(name, self) is not value else ():
                if isinstance(part, tensor):
                    emission.emit("tile.watch", [part], [], path=path, unsigned=part.dtype.is_int_unsigned())
                else:
                    emission.emit("tile.watch", [], [], path=path, text=repr(part))
        self._shown = scope.layers[-1], variables
        place = {"function": function.__name__, "first_line": function.fn.__code__.co_firstlineno}
        call = self._calls.setdefault(scope, len(self._calls))
        emission.emit("tile.line", [], [], **place, call=call, depth=scope.depth, variables=" ".join(variables))


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Aggregate) and dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        items = (
            list(zip(getattr(value, "_fields", map(str, range(len(value)))), value)) if isinstance(value, tuple) else []
        )
    yield path, () if items else value
    for key, item in items:
        yield from _parts(f"{path}.{key}", item)

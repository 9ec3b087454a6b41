"""A function's variables while it is read, and how Python's names resolve."""

import ast
import builtins
import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mlir import ir

from tilec.errors import CompilationError, SourceLocation
from tilec.ir.locations import to_mlir
from tilec.language.constants import constexpr, unwrap
from tilec.language.dependencies import MISSING, cell_value
from tilec.language.function import TileFunction

Node = ast.expr | ast.stmt


@dataclass(frozen=True)
class Undefined:
    """What a variable holds where reading it is a mistake. The reason follows the variable's name."""

    reason: str
    place: SourceLocation | None = None
    """Where the mistake is, if not at the read."""
    loop: ast.stmt | None = None
    """A loop that surely runs and assigns it, and that could have kept the value."""


class ReadAfterLoop(CompilationError):
    """Asks for the kernel to be read again, with this loop keeping what it assigns. Few kernels need that."""

    loop: ast.stmt


UNASSIGNED = Undefined("is read before it is assigned")


def suggestion(name: str, candidates: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(name, sorted(each for each in candidates if each[:1] not in "_$"), n=1)
    return f"; did you mean `{prefix}{close[0]}`?" if close else ""


class Scope:
    """One inlined call. Each branch or loop body being read adds a layer, which holds what it has assigned."""

    def __init__(self, function: TileFunction, variables: dict[str, Any], caller: "Position | None") -> None:
        self.function = function
        self.layers = [variables]
        self.caller = caller
        self.depth: int = caller.scope.depth + 1 if caller else 0
        self.locations: dict[Node, ir.Location] = {}

    def __getitem__(self, name: str) -> Any:
        for layer in reversed(self.layers):
            if name in layer:
                return layer[name]
        return UNASSIGNED

    def __setitem__(self, name: str, value: Any) -> None:
        self.layers[-1][name] = value

    def read(self, name: str) -> Any:
        value = self[name]
        if value is UNASSIGNED:
            value = self._read_outer(name)
        if isinstance(value, Undefined):
            if value.loop is None:
                raise CompilationError(f"`{name}` {value.reason}", value.place)
            error = ReadAfterLoop(f"`{name}` {value.reason}")
            error.loop = value.loop
            raise error
        return value

    def _read_outer(self, name: str) -> Any:
        fn = self.function.fn
        code = fn.__code__
        if name in self.function.local_names:
            # Unlike Python, Triton lets a local start from the global constexpr of the same name.
            shadowed = fn.__globals__.get(name)
            return shadowed.value if isinstance(shadowed, constexpr) else UNASSIGNED
        if name in code.co_freevars:
            value = cell_value((fn.__closure__ or ())[code.co_freevars.index(name)])
        else:
            value = fn.__globals__.get(name, vars(builtins).get(name, MISSING))
        if value is MISSING:
            known = [*(key for layer in self.layers for key in layer), *fn.__globals__, *code.co_freevars]
            raise CompilationError(f"`{name}` is not defined{suggestion(name, known)}")
        return unwrap(value)


@dataclass(frozen=True, slots=True)
class Position:
    """The node being read, in one inlined call."""

    scope: Scope
    node: Node

    def source(self) -> SourceLocation:
        return self.scope.function.locate(self.node, self.scope.caller.source() if self.scope.caller else None)

    def location(self) -> ir.Location:
        scope = self.scope
        if self.node not in scope.locations:
            here = to_mlir(scope.function.locate(self.node))
            scope.locations[self.node] = ir.Location.callsite(here, [scope.caller.location()]) if scope.caller else here
        return scope.locations[self.node]

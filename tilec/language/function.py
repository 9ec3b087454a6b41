"""A function written in the tile language: its text and its parameters."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

from tilec.errors import CompilationError, SourceLocation
from tilec.language import source

EDITS: dict[str, object] = {"latest": None}
"""Changes whenever text that was read is replaced, so one watch serves for all of a kernel's helpers."""


def is_constexpr(annotation: object) -> bool:
    """Whether an annotation, evaluated or still text, says `tl.constexpr`."""
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", None) or str(annotation)
    return re.search(r"\bconstexpr\b", text) is not None


class TileFunction:
    """A kernel or a helper. Its file's text is taken now, so a later edit of the file changes nothing."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        plain = inspect.unwrap(fn.fn if isinstance(fn, TileFunction) else fn)
        if not isinstance(plain, FunctionType) or plain.__code__.co_name == "<lambda>":
            raise CompilationError(f"a kernel must be a function defined with `def`, not {fn!r}")
        self.fn = plain
        self.original = plain
        """Where the globals that it names live. `fn` may be a copy, with Triton's objects turned into tilec's."""
        self.__name__, self.__qualname__ = plain.__name__, plain.__qualname__
        self.__doc__, self.__module__ = plain.__doc__, plain.__module__
        self.file = plain.__code__.co_filename
        self.lines = source.file_lines(plain)
        self._replacement: str | None = None
        self.signature = inspect.signature(plain)
        named = [p for p in self.signature.parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.arg_names = [parameter.name for parameter in named]
        self.constexpr_names = frozenset(parameter.name for parameter in named if is_constexpr(parameter.annotation))
        if isinstance(fn, TileFunction) and fn._replacement is not None:
            self._unsafe_update_src(fn._replacement)

    def __repr__(self) -> str:
        return f"<tile function {self.__module__}.{self.__qualname__}>"

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        if self._replacement is None:
            return source.definition(self.fn, self.lines)
        return source.sole_definition(self.file, self.lines, list(self.signature.parameters))

    @functools.cached_property
    def src(self) -> str:
        """The text from `def` on."""
        if self._replacement is not None:
            return self._replacement
        return "".join(self.lines[self.tree.lineno - 1 : self.tree.end_lineno])

    @property
    def local_names(self) -> Collection[str]:
        return source.local_names(self.fn.__code__ if self._replacement is None else source.code_of(self.tree))

    def _unsafe_update_src(self, new_src: str) -> None:
        """Triton's name. Gives it another `def`, which sees the same outer names. `fn` and the signature stay."""
        if new_src == self._replacement:
            return
        self.file, self.lines = source.register(self.__name__, textwrap.dedent(new_src))
        self._replacement = new_src
        vars(self).pop("src", None)
        if vars(self).pop("tree", None):
            EDITS["latest"] = object()

    def locate(self, node: ast.expr | ast.stmt, caller: SourceLocation | None = None) -> SourceLocation:
        return source.span(self.file, self.lines, node, caller)

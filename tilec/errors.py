"""Everything tilec raises, and the source locations that its messages point to."""

from __future__ import annotations

import linecache
from dataclasses import dataclass
from typing import Any, TypeVar

from tilec.text import printable, underlined


@dataclass(frozen=True)
class SourceLocation:
    """A span in a user's file. Lines and columns count from 1; `caller` is the call that led here."""

    file: str
    line: int
    column: int = 1
    end_column: int = 0
    caller: SourceLocation | None = None

    def __str__(self) -> str:
        return f"{printable(self.file)}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The source line with a caret under the span, or nothing if Python cannot supply the text."""
        text = linecache.getline(self.file, self.line).rstrip()
        if not text:
            return ""
        start = len(text[: self.column - 1].expandtabs())
        end = len(text[: max(self.end_column - 1, 0)].expandtabs())
        shown = text.expandtabs()
        indent = min(len(shown) - len(shown.lstrip()), start)
        return underlined(shown[indent:], start - indent, end - start)

    def explain(self, message: str) -> str:
        lines = [f"{self}: {message}{self.excerpt()}"]
        caller = self.caller
        while caller:
            lines.append(f"{caller}: called from here{caller.excerpt()}")
            caller = caller.caller
        return "\n".join(lines)


class Error(Exception):
    """The base of every error that tilec raises."""

    def __init__(self, message: str, location: SourceLocation | None = None) -> None:
        super().__init__(location.explain(message) if location else message)
        self.message = message
        self.location = location


class CompilationError(Error):
    """A kernel, or IR given as text, is not a valid program."""

    @property
    def error_message(self) -> str:
        """Triton's name for `message`."""
        return self.message


class StaticAssertionError(CompilationError):
    """A `tl.static_assert` does not hold. The autotuner skips a config that causes one."""


class InternalError(CompilationError):
    """A fault in tilec itself, not in the user's kernel."""


class OutOfResources(Error):
    """A kernel needs more shared memory, registers or threads than the GPU has."""

    def __init__(
        self, message: Any = "", location: Any = None, name: str | None = None, required: Any = None, limit: Any = None
    ) -> None:
        """It also takes Triton's `required, limit, name`, since programs raise it to have a tuner skip a config."""
        if name is not None:
            required, limit = message if required is None else required, location if limit is None else limit
            message, location = f"out of {name}: {required} are needed, and the limit is {limit}", None
        super().__init__(message, location)
        self.name, self.required, self.limit = name, required, limit


class LaunchError(Error):
    """The arguments, the grid or the device do not allow a launch."""


class KernelFault(LaunchError):
    """A running kernel did something illegal."""


class LayoutError(Error, ValueError):
    """A layout is malformed, or outside the domain of an operation."""


_Kept = TypeVar("_Kept", bound=BaseException)


def detached(error: _Kept) -> _Kept:
    """For an error that is kept. Its frames would hold a launch's tensors until the garbage collector ran."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error

"""Finds the text of a Python function, and its syntax tree."""

import ast
import functools
import inspect
import linecache
import sys
import warnings
from types import FunctionType

from tilec.errors import CompilationError, SourceLocation


def _missing(fn: FunctionType) -> CompilationError:
    return CompilationError(
        f"Python cannot supply the source of {fn.__name__}, defined in {fn.__code__.co_filename}. "
        "Define kernels with `def` in a file or a notebook; for exec, enter the text in `linecache.cache` first"
    )


def file_lines(fn: FunctionType) -> list[str]:
    """The whole file or notebook cell that defines `fn`, as it is now."""
    file = fn.__code__.co_filename
    linecache.checkcache(file)
    if lines := linecache.getlines(file, fn.__globals__):
        return lines
    if file == "<string>" and sys.argv[:1] == ["-c"] and fn.__globals__.get("__name__") == "__main__":
        return sys.orig_argv[-len(sys.argv)].splitlines(keepends=True)
    try:
        return inspect.findsource(fn)[0]
    except (OSError, TypeError, IndexError):
        raise _missing(fn) from None


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them when it compiled the file.
        pending: list[ast.AST] = [ast.parse(text)]
    found = {}
    while pending:
        node = pending.pop()
        pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
        if isinstance(node, ast.FunctionDef):
            found[node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno] = node
    return found


def definition(fn: FunctionType, lines: list[str]) -> ast.FunctionDef:
    """The whole file is parsed, so that indentation needs no repair and positions are the file's own."""
    try:
        return _definitions("".join(lines).removeprefix("\ufeff"))[fn.__code__.co_name, fn.__code__.co_firstlineno]
    except (SyntaxError, KeyError):
        raise _missing(fn) from None


def span(file: str, lines: list[str], node: ast.expr | ast.stmt, caller: SourceLocation | None) -> SourceLocation:
    """Where a node's first line is. Python counts columns in bytes; people count characters."""
    text = lines[node.lineno - 1].rstrip().encode()
    end = node.end_col_offset if node.end_lineno == node.lineno else len(text)
    first, last = (len(text[:offset].decode(errors="ignore")) + 1 for offset in (node.col_offset, end))
    return SourceLocation(file, node.lineno, first, last, caller)

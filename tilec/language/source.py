"""Finds the text of a Python function, and its syntax tree."""

import ast
import functools
import hashlib
import inspect
import io
import linecache
import sys
import warnings
from types import CodeType, FunctionType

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


def register(name: str, text: str) -> tuple[str, list[str]]:
    """A file name and lines for text that is in no file, so that errors can quote it. Any process gives the same."""
    file = f"<{name} {hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}>"
    lines = io.StringIO(text, newline=None).readlines()
    linecache.cache[file] = len(text), None, lines, file
    return file, lines


def sole_definition(file: str, lines: list[str], parameters: list[str]) -> ast.FunctionDef:
    """Of text that replaces a function with these parameters."""
    try:
        body = ast.parse("".join(lines)).body
        if len(body) != 1 or not isinstance(tree := body[0], ast.FunctionDef):
            raise CompilationError("a kernel's new text must be one `def`", SourceLocation(file, 1))
        code = code_of(tree)
    except SyntaxError as error:
        raise CompilationError(error.msg, SourceLocation(file, error.lineno or 1, error.offset or 1)) from None
    if list(inspect.signature(FunctionType(code, {})).parameters) != parameters:
        message = f"a kernel's new text must keep its parameters: ({', '.join(parameters)})"
        raise CompilationError(message, span(file, lines, tree, None))
    return tree


@functools.lru_cache(maxsize=256)
def code_of(tree: ast.FunctionDef) -> CodeType:
    """Nothing is run: neither the decorators nor the defaults."""
    module = compile(ast.Module([tree], []), "<kernel>", "exec", dont_inherit=True)
    return next(code for code in module.co_consts if isinstance(code, CodeType) and code.co_name == tree.name)


def local_names(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames + code.co_cellvars


def span(file: str, lines: list[str], node: ast.expr | ast.stmt, caller: SourceLocation | None) -> SourceLocation:
    """Where a node's first line is. Python counts columns in bytes; people count characters."""
    text = lines[node.lineno - 1].rstrip().encode()
    end = node.end_col_offset if node.end_lineno == node.lineno else len(text)
    first, last = (len(text[:offset].decode(errors="ignore")) + 1 for offset in (node.col_offset, end))
    return SourceLocation(file, node.lineno, first, last, caller)

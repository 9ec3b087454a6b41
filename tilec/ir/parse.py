"""Reads IR from text. MLIR's parser recurses without a limit, so the text is measured before it gets there."""

import linecache
import os
import re
from dataclasses import dataclass, replace

from mlir import ir

from tilec.errors import CompilationError, SourceLocation
from tilec.ir.locations import from_mlir
from tilec.ir.traverse import walk

MAX_NESTING = 200
"""Of brackets of every kind, with aliases written out."""
MAX_CHARACTERS = 2**26
"""Of the text, and of any one alias written out."""

_UNNAMED = "-"  # What MLIR calls a text that it was handed as a string.
_TOKEN = re.compile(
    r"""
    "(?:[^"\\\n]|\\.)*+" | //[^\n]* | ->
    | (?P<open>[(\[{<]) | (?P<close>[)\]}>]) | (?P<newline>\n)
    | (?P<alias>[#!][\w$.-]+)(?P<defines>(?:\s|//[^\n]*)*+=(?:\s|//[^\n]*)*+)?
    | (?P<affine>\baffine_(?:map|set)\b)
    """,
    re.VERBOSE,
)


@dataclass
class _Alias:
    depth: int = 0
    characters: int = 1


def parse_module(text: str, filename: str = "<IR text>") -> ir.Module:
    """Needs an `ir_scope()`. Ops without a location get their place in the text. Follow it with `verify`."""
    if len(text) > MAX_CHARACTERS:
        raise CompilationError(f"{filename} has more than {MAX_CHARACTERS} characters")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if not os.path.isfile(filename):
        linecache.cache[filename] = (len(text), None, text.split("\n"), filename)  # For the excerpt in messages.
    _check_limits(text, filename)
    try:
        module = ir.Module.parse(text)
    except ir.MLIRError as error:
        raise located_error(error, filename) from None
    for op in (module.operation, *walk(module.operation)):
        at = op.location
        if at.is_a_file() and at.filename == _UNNAMED:
            op.location = ir.Location.file(filename, max(at.start_line, 1), max(at.start_col, 1))
    return module


def located_error(error: ir.MLIRError, filename: str = _UNNAMED) -> CompilationError:
    """MLIR's first diagnostic, as tilec's error."""
    if not error.error_diagnostics:
        return CompilationError(str(error))
    first = error.error_diagnostics[0]
    where = from_mlir(first.location)
    return CompilationError(first.message, replace(where, file=filename) if where and where.file == _UNNAMED else where)


def _check_limits(text: str, filename: str) -> None:
    def refuse(message: str, position: int) -> CompilationError:
        line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
        return CompilationError(message, SourceLocation(filename, line, column))

    if binary := re.search("[\0\ud800-\udfff]", text):
        raise refuse("this is not UTF-8 text", binary.start())
    aliases: dict[str, _Alias] = {}
    defining, depth, end = _Alias(), 0, 0
    for token in _TOKEN.finditer(text):
        kind, reach = token.lastgroup, depth
        defining.characters, end = defining.characters + token.end() - end, token.end()
        if kind == "open":
            reach = depth = depth + 1
        elif kind == "close":
            depth = max(depth - 1, 0)
        elif kind == "affine":
            raise refuse("tilec does not support affine maps and sets", token.start())
        elif kind == "defines" and depth == 0:
            defining = aliases[token["alias"]] = _Alias()
        elif kind == "newline" and depth == 0:
            defining = _Alias()
        elif used := aliases.get(token["alias"]):
            reach += used.depth
            defining.characters += used.characters
        if reach > MAX_NESTING:
            raise refuse(f"brackets nest more than {MAX_NESTING} deep", token.start())
        if defining.characters > MAX_CHARACTERS:
            raise refuse(f"aliases expand to more than {MAX_CHARACTERS} characters", token.start())
        defining.depth = max(defining.depth, reach)

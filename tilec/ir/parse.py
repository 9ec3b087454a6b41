"""Reads IR from text. MLIR's parser recurses without a limit, so the text is measured before it gets there."""

import linecache
import os
import re
from dataclasses import dataclass, replace

from mlir import ir

from tilec.errors import CompilationError, SourceLocation
from tilec.ir.locations import from_mlir
from tilec.ir.traverse import walk
from tilec.text import abridged, line_and_column

MAX_NESTING = 200
"""Of brackets of every kind, with aliases written out."""
MAX_CHARACTERS = 2**26
"""Of the text, and of any one alias written out."""
MAX_WORD = 1024
"""The characters of a name, a number or a shape. MLIR takes quadratic time or worse over the last two."""
MAX_RESULT_NUMBER = 2**16
"""Of a use such as `%pair#1`, for which MLIR makes room before it has seen the definition."""

_UNNAMED = "-"  # What MLIR calls a text that it was handed as a string.
_TOKEN = re.compile(
    r"""
    (?P<string>"(?:[^"\\\n]|\\.)*+") | //[^\n]* | ->
    | (?P<open>[(\[{<]) | (?P<close>[)\]}>]) | (?P<newline>\n)
    | (?P<alias>[#!][\w$.-]+)(?P<defines>(?:\s|//[^\n]*)*+=(?:\s|//[^\n]*)*+)?
    | (?P<affine>\baffine_(?:map|set)\b)
    """,
    re.VERBOSE,
)
_LONG_WORD = re.compile(rf"\b\w{{{MAX_WORD + 1}}}")
_RESULT_NUMBER = re.compile("#([0-9]+)")
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|.)")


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
    module = _parse(text, filename)
    for op in (module.operation, *walk(module.operation)):
        at = op.location
        if at.is_a_file() and at.filename == _UNNAMED:
            op.location = ir.Location.file(filename, max(at.start_line, 1), max(at.start_col, 1))
    if from_mlir(module.operation.location) is None:  # As tilec prints it. A fault in its attributes needs a line.
        start = re.search(r"^module\b", text, re.MULTILINE)
        module.operation.location = ir.Location.file(filename, *line_and_column(text, start.start() if start else 0))
    return module


def _parse(text: str, filename: str) -> ir.Module:
    """MLIR can report an error and still give a module. The bindings then end the process, if they took the report."""
    faults: list[CompilationError] = []

    def take(diagnostic: ir.Diagnostic) -> bool:
        if diagnostic.severity == ir.DiagnosticSeverity.ERROR:
            faults.append(_located(diagnostic, filename))
        return True

    context = ir.Context.current
    handler, context.emit_error_diagnostics = context.attach_diagnostic_handler(take), True
    try:
        module = ir.Module.parse(text)
    except ir.MLIRError as error:
        faults.append(CompilationError(str(error), SourceLocation(filename, 1)))
    finally:
        context.emit_error_diagnostics = False
        handler.detach()
    if faults:
        raise faults[0]
    return module


def located_error(error: ir.MLIRError) -> CompilationError:
    """MLIR's first diagnostic, as tilec's error."""
    return _located(error.error_diagnostics[0], _UNNAMED) if error.error_diagnostics else CompilationError(str(error))


def _located(diagnostic: ir.Diagnostic | ir.DiagnosticInfo, filename: str) -> CompilationError:
    where = from_mlir(diagnostic.location)
    where = replace(where, file=filename) if where and where.file == _UNNAMED else where
    return CompilationError(abridged(diagnostic.message), where)


def _check_limits(text: str, filename: str) -> None:
    def refuse(message: str, position: int) -> CompilationError:
        return CompilationError(message, SourceLocation(filename, *line_and_column(text, position)))

    if binary := re.search("[\0\ud800-\udfff]", text):
        raise refuse("this is not UTF-8 text", binary.start())
    if long_word := _LONG_WORD.search(text):
        raise refuse(f"a name, a number or a shape has at most {MAX_WORD} characters", long_word.start())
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
        elif kind == "string" and not _is_utf8(token[0]):
            raise refuse("the escapes in this string are not UTF-8", token.start())
        elif token["alias"] and (number := _RESULT_NUMBER.match(token[0])) and int(number[1]) >= MAX_RESULT_NUMBER:
            raise refuse(f"a result's number must be below {MAX_RESULT_NUMBER}", token.start())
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


def _is_utf8(string: str) -> bool:
    """The bindings end the process when a diagnostic names a file that is not."""
    if "\\" not in string:
        return True
    content = _ESCAPE.sub(lambda escape: bytes.fromhex(escape[1].decode()) if escape[1][1:] else b" ", string.encode())
    return content.decode(errors="ignore").encode() == content

"""Reads IR from text. MLIR's parser recurses without a limit, so the text is measured before it gets there."""

import linecache
import os
import re
from dataclasses import dataclass

from mlir import ir

from tilec.errors import CompilationError, SourceLocation
from tilec.ir.declare import attribute
from tilec.ir.locations import from_mlir
from tilec.ir.migrate import migrate, with_current_names
from tilec.ir.names import arguments_of, name_in, renamed, unescaped
from tilec.ir.syntax import STRING, UNNAMED, Expansion
from tilec.ir.traverse import blocks_of, walk
from tilec.text import abridged, line_and_column

MAX_NESTING = 200
"""Of brackets of every kind, with aliases written out."""
MAX_CHARACTERS = 2**26
"""Of the text, and of any one alias written out."""
MAX_WORD = 1024
"""The characters of a name, a number or a shape. MLIR takes quadratic time or worse over the last two."""
MAX_AFFINE = 4096
"""The characters of an affine map or set, in which each operator is a level of recursion."""
MAX_RESULT_NUMBER = 2**16
"""Of a use such as `%pair#1`, for which MLIR makes room before it has seen the definition."""

_TOKEN = re.compile(
    rf"""
    (?P<string>{STRING}) | //[^\n]* | -> | >=
    | (?P<open>[(\[{{<]) | (?P<close>[)\]}}>]) | (?P<newline>\n)
    | (?P<alias>[#!][\w$.-]+)(?P<defines>(?:\s|//[^\n]*)*+=(?:\s|//[^\n]*)*+)?
    | (?P<affine>\baffine_(?:map|set)\b(?=(?>->|>=|//[^\n]*|[^>]){{{MAX_AFFINE}}}))
    """,
    re.VERBOSE,
)
_LONG_WORD = re.compile(rf"\b\w{{{MAX_WORD + 1}}}")
_LINE_NUMBER = re.compile(r"(?:\s|//.*)*+:(?:\s|//.*)*+\d")
_RESULT_NUMBER = re.compile("#([0-9]+)")
_ESCAPE = re.compile(rb"\\([0-9a-fA-F]{2}|.)")


@dataclass
class _Alias:
    depth: int = 0
    characters: int = 1


def parse_module(text: str, filename: str = "<IR text>") -> ir.Module:
    """Needs an `ir_scope()`. Ops without a location get their place and names in the text. Follow it with `verify`."""
    if len(text) > MAX_CHARACTERS:
        raise CompilationError(f"{filename} has more than {MAX_CHARACTERS} characters")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if not os.path.isfile(filename):
        linecache.cache[filename] = (len(text), None, text.split("\n"), filename)  # For the excerpt in messages.
    _check_limits(text, filename)
    expansion = Expansion(with_current_names(text))
    module = _parse(expansion, filename)
    _locate_and_name(module, expansion, filename, keeps_names="tile." in text)
    if from_mlir(module.operation.location) is None:  # As tilec prints it. A fault in its attributes needs a line.
        start = re.search(r"^module\b", text, re.MULTILINE)
        module.operation.location = ir.Location.file(filename, *line_and_column(text, start.start() if start else 0))
    return migrate(module)


def _locate_and_name(module: ir.Module, expansion: Expansion, filename: str, keeps_names: bool) -> None:
    def position(at: ir.Location) -> int | None:
        return expansion.position(at.start_line, at.start_col) if at.is_a_file() and at.filename == UNNAMED else None

    def location(start: int, name: str) -> ir.Location:
        return renamed(ir.Location.file(filename, *expansion.line_and_column(start)), name * keeps_names)

    for op in (module.operation, *walk(module.operation)):
        if (start := position(op.location)) is not None:
            names = expansion.result_names(start)
            op.location = location(start, ".".join(names) * any(names))
        for argument in arguments_of(op):
            if (start := position(argument.location)) is not None:
                argument.set_location(location(start, expansion.argument_name(start)))
        if expansion.is_short and "tile.kernel" in op.attributes and op.name == "func.func" and blocks_of(op):
            _name_parameters(op)


def _name_parameters(kernel: ir.Operation) -> None:
    """The printer leaves out a `tile.name` that only repeats the value's name."""
    parameters = blocks_of(kernel)[0].arguments
    facts = []
    for parameter, entries in zip(parameters, attribute(kernel, "arg_attrs", [()] * len(parameters))):
        named = {"tile.name": ir.StringAttr.get(unescaped(name))} if (name := name_in(parameter.location)) else {}
        facts.append(ir.DictAttr.get(named | {entry.name: entry.attr for entry in entries}))
    kernel.attributes["arg_attrs"] = ir.ArrayAttr.get(facts)


def _parse(expansion: Expansion, filename: str) -> ir.Module:
    """MLIR can report an error and still give a module. The bindings then end the process, if they took the report."""
    faults: list[CompilationError] = []

    def take(diagnostic: ir.Diagnostic) -> bool:
        if diagnostic.severity == ir.DiagnosticSeverity.ERROR:
            where = from_mlir(diagnostic.location)
            if where and where.file == UNNAMED:
                where = SourceLocation(
                    filename, *expansion.line_and_column(expansion.position(where.line, where.column))
                )
            faults.append(CompilationError(abridged(diagnostic.message), where))
        return True

    context = ir.Context.current
    handler, context.emit_error_diagnostics = context.attach_diagnostic_handler(take), True
    try:
        module = ir.Module.parse(expansion.text)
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
    if not (found := error.error_diagnostics):
        return CompilationError(str(error))
    return CompilationError(abridged(found[0].message), from_mlir(found[0].location))


def _check_limits(text: str, filename: str) -> None:
    def refuse(message: str, position: int) -> CompilationError:
        return CompilationError(message, SourceLocation(filename, *line_and_column(text, position)))

    if binary := re.search("[\0\ud800-\udfff]", text):
        raise refuse("this is not UTF-8 text", binary.start())
    if long_word := _LONG_WORD.search(text):
        raise refuse(f"a name, a number or a shape has at most {MAX_WORD} characters", long_word.start())
    aliases: dict[str, _Alias] = {}
    is_tile_ir = "tile." in text  # Other dialects keep bytes in strings.
    defining, depth, end = _Alias(), 0, 0
    for token in _TOKEN.finditer(text):
        kind, reach = token.lastgroup, depth
        defining.characters, end = defining.characters + token.end() - end, token.end()
        if kind == "open":
            reach = depth = depth + 1
        elif kind == "close":
            depth = max(depth - 1, 0)
        elif kind == "affine":
            raise refuse(f"an affine map or set has at most {MAX_AFFINE} characters", token.start())
        elif kind == "string" and not _is_utf8(token[0]) and (is_tile_ir or _LINE_NUMBER.match(text, end)):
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

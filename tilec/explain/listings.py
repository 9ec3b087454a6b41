"""Each stage's text, with the places in the source that each of its lines came from."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from mlir import ir

from tilec.errors import SourceLocation
from tilec.ir.locations import source_location
from tilec.ir.parse import parse_module
from tilec.ir.printer import readable
from tilec.ir.traverse import walk

Place: TypeAlias = tuple[str, int]
"""A file's absolute path, and a line."""

_LLVM_NODE = re.compile(r"^!(\d+) = (?:distinct )?!DI\w+\((.*)\)$", re.MULTILINE)
_LLVM_FIELD = re.compile(r'(\w+): !?("[^"]*"|\d+)')
_PTX_FILE = re.compile(r'^\s*\.file\s+(\d+) "(.*)"$', re.MULTILINE)
_PTX_LOC = re.compile(r"\s*\.loc\s+(\d+) (\d+)")
_PADDING = re.compile(r"[\s\\]")
_SASS_PLACE = re.compile(r'\s*//## File "(.*)", line (\d+)')


class Line(NamedTuple):
    text: str
    places: tuple[Place, ...] = ()
    """The innermost first, and then the calls that led there."""


def places_of(location: SourceLocation | None) -> tuple[Place, ...]:
    return (_place(location.file, location.line), *places_of(location.caller)) if location else ()


def _place(file: str, line: int | str) -> Place:
    return os.path.abspath(file), int(line)


def mlir_lines(module: ir.Module) -> list[Line]:
    """Printed without locations. Parsing that text again tells on which line each op stands."""
    text = readable(module)
    printed = parse_module(text)
    places: dict[int, tuple[Place, ...]] = {}
    for op, twin in zip(walk(module.operation), walk(printed.operation), strict=True):
        if at := source_location(twin):
            places.setdefault(at.line, places_of(source_location(op)))
    return [Line(line, places.get(number, ())) for number, line in enumerate(text.rstrip().split("\n"), 1)]


def llvm_lines(text: str) -> list[Line]:
    """Without the debug metadata, which the places stand for."""
    nodes = {number: dict(_LLVM_FIELD.findall(fields)) for number, fields in _LLVM_NODE.findall(text)}

    def places(number: str | None) -> Iterator[Place]:
        while node := nodes.get(number or ""):
            scope = node if "file" in node else nodes.get(node.get("scope", ""), {})
            if "file" in scope and node.get("line", "0") != "0":
                folder, name = (_llvm_string(nodes[scope["file"]][key]) for key in ("directory", "filename"))
                yield _place(os.path.join(folder, name), node["line"])
            number = node.get("inlinedAt")

    lines = []
    for line in text.rstrip().split("\n"):
        if tagged := re.fullmatch(r"(.*?),? !dbg !(\d+)(.*)", line):
            lines.append(Line(tagged[1] + tagged[3], tuple(places(tagged[2]))))
        elif not _LLVM_NODE.match(line):
            lines.append(Line(line))
    return lines


def _llvm_string(quoted: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        return b"\\" if escape[1] == b"\\" else bytes([int(escape[1], 16)])

    return os.fsdecode(re.sub(rb"\\(\\|[0-9A-F]{2})", byte, quoted[1:-1].encode()))


def _ptx_string(escaped: str) -> str:
    """Bytes outside ASCII come in octal."""
    return os.fsdecode(escaped.encode().decode("unicode_escape").encode("latin-1"))


def ptx_lines(text: str) -> list[Line]:
    """Without the `.loc` directives and the labels that only they need."""
    files = {number: _ptx_string(name) for number, name in _PTX_FILE.findall(text)}
    lines = []
    current: tuple[Place, ...] = ()
    for line in text.rstrip().split("\n"):
        if loc := _PTX_LOC.match(line):
            current = (_place(files[loc[1]], loc[2]),) if loc[2] != "0" else ()
        elif not re.match(r"\$L__(tmp|func_begin|func_end)\d+:|\s*// (begin|end) inline asm", line):
            current = () if line.startswith("}") else current
            is_code = line.startswith(("\t", " ")) and line.strip()
            lines.append(Line(line.expandtabs(4), current if is_code else ()))
    return lines


def sass_lines(text: str, ptx: str) -> list[Line]:
    """Of what `nvdisasm` prints with line information, which comes as comments before each run of instructions."""
    # It pads file names with spaces, so they are matched with those in the PTX by their other characters.
    files = {_PADDING.sub("", name): _ptx_string(name) for _, name in _PTX_FILE.findall(ptx)}
    lines: list[Line] = []
    current: tuple[Place, ...] = ()
    for line in text.strip("\n").split("\n"):
        if comment := _SASS_PLACE.match(line):
            current = (_place(files.get(_PADDING.sub("", comment[1]), comment[1]), comment[2]),)
        elif instruction := re.match(r"\s*(/\*[0-9a-f]{4,}\*/)\s+(@\S+)?\s*(.*)", line):
            lines.append(Line(f"{instruction[1]} {instruction[2] or '':>6} {instruction[3]}", current))
        else:
            lines.append(Line(line.expandtabs(8)))
    return lines


def with_callers(lines: list[Line], earlier: list[Line]) -> list[Line]:
    """PTX and SASS name only the innermost line. This adds the calls that all its uses in `earlier` came through."""
    common: dict[Place, tuple[Place, ...]] = {}
    for places in {line.places for line in earlier if line.places}:
        common[places[0]] = tuple(place for place in common.get(places[0], places) if place in places)
    return [Line(text, common.get(places[0], places) if places else ()) for text, places in lines]

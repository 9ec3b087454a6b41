"""Spells out what `printer.py` shortens, so that MLIR can parse it. Ops from IRDL have only the generic syntax.

%y = tile.splat %x : f32 -> tensor<8xf32>       as people read and write it
%y = "tile.splat"(%x) : (f32) -> tensor<8xf32>  as MLIR does
"""

import bisect
import itertools
import re
from collections.abc import Iterator

from tilec.ir.declare import DECLARATIONS, segment_sizes
from tilec.ir.names import escaped

STRING = r'"(?:[^"\\\n]|\\.)*+"?'
"""One that is never closed runs to the end of its line, so that no quote inside it starts another search."""
UNNAMED = "-"
"""What MLIR calls a text that it was handed as a string."""
Edit = tuple[int, int, str]
"""The start and the end of some text, and what replaces it."""


def _bracketed(left: str, right: str, depth: int = 12) -> str:
    inside = f"|{_bracketed(left, right, depth - 1)}" if depth else ""
    return rf"\{left}(?:[^{left}{right}]++{inside})*+\{right}"


_VALUE = r"%[\w$.\x80-\U0010ffff-]++"
_DICTIONARY = _bracketed("{", "}")
_TYPE = rf"(?:[!a-z][\w$.-]*?(?=->|[^\w$.-]|\Z)(?:{_bracketed('<', '>')})?+|{_bracketed('(', ')', 1)})"
_RESULTS = re.compile(rf"{_VALUE}(?:\s*:\s*\d+)?(?:\s*,\s*{_VALUE}(?:\s*:\s*\d+)?)*+(\s*=\s*)?")
_OP = re.compile(
    rf"""(?<![\w$.#!@%^-]) (?P<name>tile\.\w++) (?!\s*=)
    (?P<operands>\s*(?>{_VALUE}(?:\#\d+)? (?:\s*,\s*{_VALUE}(?:\#\d+)?)*) (?!\s*(?:=|:\s*\d)))?
    (?:\s*(?P<attributes>{_DICTIONARY}))?
    (?P<colon>\s*:\s* (?:(?P<types>{_TYPE}(?:\s*,\s*{_TYPE})*+) (?P<arrow>\s*->)?)?)?""",
    re.VERBOSE,
)
_TRAILER = re.compile(rf"\}}\s*attributes\s*({_DICTIONARY})(?=\s*(?:loc\([^()]*\)\s*)?(?:#|\{{-#|\Z))")


class Expansion:
    """`text` is for MLIR. Positions are offsets into the text that was given."""

    def __init__(self, given: str) -> None:
        # With strings and comments blanked out, no pattern can match inside one.
        self._code = code = re.sub(rf"{STRING}|//.*", _blanked, given)
        self._results = {found.end(): found[0] for found in _RESULTS.finditer(code) if found[1]}
        self._located_names = set(re.findall(r'loc\("([\w$]+)"\(', given))
        ops = [op for op in _OP.finditer(code) if op["name"] in DECLARATIONS]
        self.is_short = bool(ops) or '"tile.' not in given
        """False for text whose tile ops are all in the generic form."""
        edits = [edit for op in ops for edit in self._generic(op)] + list(_module_edits(code))
        if not code.isascii():
            edits += [(name.start() + 1, name.end(), escaped(name[0][1:])) for name in _non_ascii_names(code)]
        self._edits = [(0, 0, ""), *sorted(edits, key=lambda edit: edit[:2])]
        ends = [start for start, _, _ in self._edits[1:]] + [len(given)]
        pieces = [new + given[end:following] for (_, end, new), following in zip(self._edits, ends)]
        self._starts = [0, *itertools.accumulate(map(len, pieces))][:-1]
        self.text = "".join(pieces)
        self._lines, self._given_lines = _line_starts(self.text), _line_starts(given)

    def position(self, line: int, byte_column: int) -> int:
        """Of a place that MLIR names in `text`."""
        offset, length = self._lines[min(max(line, 1), len(self._lines)) - 1], max(byte_column - 1, 0)
        offset += len(self.text[offset : offset + length].encode()[:length].decode(errors="ignore"))
        index = bisect.bisect_right(self._starts, offset) - 1
        start, end, new = self._edits[index]
        beyond = offset - self._starts[index] - len(new)
        return start if beyond < 0 else end + beyond

    def line_and_column(self, position: int) -> tuple[int, int]:
        line = bisect.bisect_right(self._given_lines, position)
        return line, position - self._given_lines[line - 1] + 1

    def result_names(self, position: int) -> list[str]:
        """Of the op there. A number is no name."""
        groups = re.findall(rf"({_VALUE})(?:\s*:\s*(\d{{1,5}}))?", self._results.get(position, ""))
        return [_name(name) for name, count in groups for _ in range(int(count or 1))]

    def argument_name(self, position: int) -> str:
        """MLIR prints no location for a loop's argument, only its name, with a suffix if that was in use."""
        name = _name(found[0]) if (found := re.compile(_VALUE).match(self._code, position)) else ""
        stem = re.sub(r"_\d+$", "", name)
        return stem if stem in self._located_names and name not in self._located_names else name

    def _generic(self, op: re.Match[str]) -> Iterator[Edit]:
        def insert(position: int, text: str) -> Edit:
            return position, position, text

        operands, results = (op["operands"] or "").count("%"), len(self.result_names(op.start()))
        yield *op.span("name"), f'"{op["name"]}"('
        yield insert(end := max(op.end("name"), op.end("operands")), ")")
        if sizes := ", ".join(
            f"{key} = {value}" for key, value in segment_sizes(op["name"], operands, results).items()
        ):
            if op["attributes"]:
                yield insert(op.start("attributes") + 1, sizes + "," * bool(op["attributes"][1:-1].strip()))
            else:
                yield insert(end, f" {{{sizes}}}")
        if not (op["colon"] or operands or results):
            yield insert(op.end(), " : () -> ()")
        elif op["types"] and not operands and not op["arrow"]:
            yield insert(op.start("types"), "() -> ")
        elif op["types"] and not op["types"].startswith("("):
            yield insert(op.start("types"), "(")
            yield insert(op.end("types"), ")" if op["arrow"] else ") -> ()")


def _module_edits(code: str) -> Iterator[Edit]:
    """In the generic form, a module's attributes follow its body. Strings side by side there are one string."""
    if (trailer := _TRAILER.search(code)) and (start := re.search(r"\bmodule\s*\{", code)):
        yield *start.span(), '"builtin.module"() ({'
        yield trailer.start(), trailer.start(1), "}) "
        yield from ((*gap.span(), "") for gap in re.compile(r'"\s+"').finditer(code, *trailer.span(1)))
        yield trailer.end(), trailer.end(), " : () -> ()"


def _blanked(token: re.Match[str]) -> str:
    length = len(token[0])
    return f'"{"_" * (length - 2)}"'[:length] if token[0][0] == '"' else " " * length


def _non_ascii_names(code: str) -> list[re.Match[str]]:
    return [name for name in re.finditer(_VALUE, code) if not name[0].isascii()]


def _name(value: str) -> str:
    return "" if value[1] in "0123456789" else escaped(value[1:])


def _line_starts(text: str) -> list[int]:
    return [0, *(newline.end() for newline in re.finditer("\n", text))]

"""Prints IR for people: MLIR's own text, with the source's names and less punctuation. `syntax.py` undoes it."""

import itertools
import re
from collections.abc import Callable

from mlir import ir

from tilec.ir.names import name_uniquely, unescaped
from tilec.ir.syntax import STRING, UNNAMED
from tilec.ir.traverse import blocks_of, ops_in

_WIDTH = 120
_GENERIC_OP = re.compile(r'^( *(?:%\S+ = )?)"(tile\.\w+)"\((.*?)\)( \{.*\})? : \((.*)\) -> (.*?)( loc\(.*)?$', re.M)
_HEADER = re.compile(r"^module attributes (\{.*\}) \{\n((?s:.+))^\}(?=( loc\(.*)?$)", re.M)
_SIGNATURE = re.compile(r"^(  \w+\.func [^(\n]*)(\(%.*\{)$", re.M)


def readable(module: ir.Module, *, locations: bool = False) -> str:
    """Text that `parse_module` reads back. A module with nothing of tilec's prints as in `mlir-opt`."""
    if "tile." not in (text := str(module.operation.get_asm(enable_debug_info=locations, assume_verified=True))):
        return text
    copy = module.operation.clone(ip=False).operation
    copy.location = ir.Location.unknown()
    for function in ops_in(blocks_of(copy)[0]):
        if function.location.is_a_file() and function.location.filename == UNNAMED:
            function.location = copy.location  # The lowering has parsed it from a text of its own.
        name_uniquely(function)
    text = copy.get_asm(enable_debug_info=locations, use_name_loc_as_prefix=True, assume_verified=True)
    aliases: dict[str, str] = {}

    def alias(layout: re.Match[str]) -> str:
        count = sum(name.startswith(f"#{layout['kind']}") for name in aliases.values())
        return aliases.setdefault(layout[0], f"#{layout['kind']}{count}")

    text = _outside_strings(r"#tile\.(?P<kind>registers|shared)<[^<>\n]*>", alias, text)
    text = _GENERIC_OP.sub(_short_op, text)
    text = _outside_strings(r"%(?P<names>[\w$.-]+)(?:#(?P<index>\d+)|:(?P<count>\d+))?", _value_names, text)
    text = _outside_strings(r"(?P<number>= -?\d+) : i64(?=[,}])", lambda integer: integer["number"], text)
    text = re.sub(STRING, lambda string: re.sub(r"\\\\|(?:\\[89A-F][0-9A-F])+|\\22|\\0A", _as_typed, string[0]), text)
    text = _SIGNATURE.sub(lambda line: line[1] + _laid_out(line[2], "  ", len(line[1])), text)
    text = _HEADER.sub(_attributes_last, text)
    return "".join(f"{name} = {layout}\n" for layout, name in aliases.items()) + text


def _outside_strings(pattern: str, replace: Callable[[re.Match[str]], str], text: str) -> str:
    return re.sub(f"{pattern}|{STRING}", lambda found: found[0] if found[0][0] == '"' else replace(found), text)


def _short_op(generic: re.Match[str]) -> str:
    start, name, operands, attributes, inputs, outputs, location = generic.groups("")
    sizes = r"\w+SegmentSizes = array<[^>]*>"
    attributes = _outside_strings(rf", {sizes}|(?<=\{{)(?:{sizes}(?:, )?)+", lambda _: "", attributes).removesuffix(
        " {}"
    )
    types = " -> ".join(side for side in (inputs, outputs) if side not in ("", "()"))
    return f"{start}{name}{operands and ' '}{operands}{attributes}{types and ' : '}{types}{location}"


def _value_names(token: re.Match[str]) -> str:
    """`%a.b:2` becomes `%a, %b`, and `%a.b#1` becomes `%b`."""
    names = unescaped(token["names"]).split(".")
    if len(names) > 1 and token["index"]:
        return f"%{names[int(token['index'])]}"
    return "%" + ", %".join(names) if len(names) > 1 and token["count"] else unescaped(token[0])


def _as_typed(escapes: re.Match[str]) -> str:
    if plain := {"\\\\": "\\\\", "\\22": '\\"', "\\0A": "\\n"}.get(escapes[0]):
        return plain
    letters = bytes.fromhex(escapes[0].replace("\\", "")).decode(errors="surrogateescape")
    return letters if letters.isprintable() else escapes[0]


def _attributes_last(module: re.Match[str]) -> str:
    if len(module[0].partition("\n")[0]) <= _WIDTH:
        return module[0]
    return f"module {{\n{module[2]}}} attributes {_laid_out(module[1], '', _WIDTH, splits_strings=True)}"


def _laid_out(text: str, indent: str, column: int, splits_strings: bool = False) -> str:
    """If it is too long, with each entry of its first bracket on a line of its own, or its string in pieces."""
    if column + len(text) <= _WIDTH:
        return text
    inner, depth, cuts = indent + "    ", 0, list[int]()
    if splits_strings and (string := re.fullmatch(rf"([\w.]+ = )?({STRING})", text)):
        pieces = re.findall(r".{1,96}$|.{1,96} |\S+ ?", string[2][1:-1])
        return (string[1] or "") + f"\n{inner}".join(f'"{piece}"' for piece in pieces or [""])
    for token in re.finditer(rf"{STRING}|->|[(\[{{<,>}}\])]", text):
        depth += (token[0] in "([{<") - (token[0] in ")]}>")
        if depth == 1 and (token[0] == "," or (token[0] in "([{" and not cuts)):
            cuts.append(token.end())
        elif depth == 0 and cuts and token[0] in ")]}":
            entries = [text[start : end - 1].strip() for start, end in itertools.pairwise([*cuts, token.end()])]
            lines = [inner + _laid_out(entry, inner, len(inner), splits_strings) for entry in entries]
            return text[: cuts[0]] + "\n" + ",\n".join(lines) + f"\n{indent}{text[token.start() :]}"
        elif depth == 0:
            cuts = []
    return text

"""The source's names for values. A name is part of a location, so it goes wherever a pass copies the location.

An op with several results has their names joined by dots. MLIR's names are ASCII, so `é` is kept as `$e9$`.
"""

import itertools
import re
from collections.abc import Iterator

from mlir import ir

from tilec.ir.declare import attribute
from tilec.ir.traverse import blocks_of, sources_of, walk

_MLIR_CONSTANT = re.compile(r"(c-?\d+_i\d+|cst|true|false)(_\d+)*")
_PLACEHOLDER = re.compile(r"(arg\d+|value|)(_\d+)*")


def escaped(name: str) -> str:
    name = re.sub(r"[^\0-\x7f]", lambda letter: f"${ord(letter[0]):x}$", name)
    return re.sub(r"[^\w$-]", "_", name.replace("]", ""))


def unescaped(name: str) -> str:
    def letter(escape: re.Match[str]) -> str:
        found = chr(int(escape[1], 16))
        return found if f"_{found}".isidentifier() and not found.isascii() else escape[0]

    return re.sub(r"\$([0-9a-f]{2,5})\$", letter, name)


def name_in(location: ir.Location) -> str:
    if location.is_a_callsite():
        return name_in(location.callee)
    if location.is_a_fused():
        return next(filter(None, map(name_in, location.locations)), "")
    return str(location.name_str) if location.is_a_name() else ""


def renamed(location: ir.Location, name: str) -> ir.Location:
    """The name goes inside any calls, since MLIR's line tables miss a call that is inside a name."""
    if location.is_a_callsite():
        return ir.Location.callsite(renamed(location.callee, name), [location.caller])
    if location.is_a_name():
        return renamed(location.child_loc, name)
    if location.is_a_fused():
        location = ir.Location.fused([renamed(part, "") for part in location.locations])
    return ir.Location.name(name, location) if name else location


def result_names(op: ir.Operation) -> list[str]:
    """Empty strings where there are none, or where a pass has changed the number of results."""
    names, count = name_in(op.location).split("."), len(op.results)
    return names if len(names) == count else [""] * count


def set_name(value: ir.Value, name: str) -> None:
    if isinstance(op := value.owner, ir.Block):
        ir.BlockArgument(value).set_location(renamed(value.location, name))
    else:
        names = result_names(op)
        names[ir.OpResult(value).result_number] = name
        op.operation.location = renamed(op.location, ".".join(names))


def name_uniquely(function: ir.Operation) -> None:
    """For printing: leaves each value a name that no other has, or none if it is to have a number."""
    ops = [function, *walk(function)]
    names = _given_names(ops)
    parameters = blocks_of(function)[0].arguments if "tile.kernel" in function.attributes and ops[1:] else ()
    facts = [{entry.name: entry.attr for entry in entries} for entries in attribute(function, "arg_attrs", ())]
    for parameter, known in zip(parameters, facts):
        if isinstance(given := known.get("tile.name"), ir.StringAttr):
            names[parameter] = escaped(given.value)
    _follow_control_flow(names)
    state = ir.AsmState(function, use_local_scope=True)
    for value in [value for value, name in names.items() if not name]:
        names[value] = re.sub(r"^%\d*|(_\d+)?(#\d+)?$", "", value.get_name(state))  # Such as `c0_i32`.
    for op in ops:
        if any(names[result] for result in op.results):
            names.update((result, names[result] or "value") for result in op.results)
    _add_suffixes(names)
    for op in ops:
        if len(op.results):
            op.location = renamed(op.location, ".".join(names[result] for result in op.results).strip("."))
        for argument in arguments_of(op):
            set_name(argument, names[argument])
    for parameter, known in zip(parameters, facts):
        if known.get("tile.name") == ir.StringAttr.get(unescaped(names[parameter])):
            del known["tile.name"]
    if parameters and facts:
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(known) for known in facts])


def arguments_of(op: ir.Operation) -> list[ir.BlockArgument]:
    return [argument for block in blocks_of(op) for argument in block.arguments]


def _given_names(ops: list[ir.Operation]) -> dict[ir.Value, str]:
    """Where a pass has made several kinds of op out of one, they share its location, and the last has its value."""
    last = {op.location.attr: op.name for op in ops if len(op.results)}
    found: dict[ir.Value, str] = {}
    for op in ops:
        names, arguments = result_names(op), {each: name_in(each.location) for each in arguments_of(op)}
        if op.name in ("scf.for", "scf.while") and names:
            carried = list(arguments.values())[-len(names) :]
            names = [name or ("" if _PLACEHOLDER.fullmatch(inner) else inner) for name, inner in zip(names, carried)]
        elif names and (last[op.location.attr] != op.name or _is_mlirs_own(op, names[0])):
            names = [""] * len(names)
        found.update((value, escaped(name)) for value, name in (*zip(op.results, names), *arguments.items()))
    return found


def _is_mlirs_own(op: ir.Operation, name: str) -> bool:
    return op.name == "arith.constant" and bool(_MLIR_CONSTANT.fullmatch(name))


def _follow_control_flow(names: dict[ir.Value, str]) -> None:
    """What a loop or a branch passes on keeps its name."""
    sources = {value: found for value, name in names.items() if not name and (found := sources_of(value))}
    while found_names := {
        value: names[source]
        for value in sources
        for source in sources[value]
        if not names[value] and not _PLACEHOLDER.fullmatch(names.get(source, ""))
    }:
        names.update(found_names)


def _add_suffixes(names: dict[ir.Value, str]) -> None:
    reserved, suffixes = set(names.values()), dict[str, Iterator[int]]()
    for value, name in names.items():
        if name in suffixes:
            names[value] = next(new for number in suffixes[name] if (new := f"{name}_{number}") not in reserved)
        elif name:
            suffixes[name] = itertools.count(1)

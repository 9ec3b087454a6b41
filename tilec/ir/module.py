"""A module holds one kernel, its combiners, the options it is compiled under, and the remarks made so far."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlir import ir

from tilec.errors import CompilationError, SourceLocation
from tilec.ir import builder
from tilec.ir.declare import attribute, from_attribute, set_attribute, to_attribute
from tilec.ir.locations import source_location
from tilec.options import Options

FORMAT_VERSION = 1
_DEFAULTS = dataclasses.asdict(Options())


class Parameter(NamedTuple):
    name: str
    type: ir.Type
    divisibility: int = 1
    """A power of two that divides the integer, or the pointer's address in bytes."""


def new_module(options: Options) -> ir.Module:
    module = ir.Module.create()
    set_attribute(module.operation, "tile.version", FORMAT_VERSION)
    set_options(module, options)
    return module


def set_options(module: ir.Module, options: Options) -> None:
    changed = {name: value for name, value in dataclasses.asdict(options).items() if value != _DEFAULTS[name]}
    stored = {name: to_attribute(value) for name, value in changed.items()}
    module.operation.attributes["tile.options"] = ir.DictAttr.get(stored)


def options_of(module: ir.Module) -> Options:
    stored = attribute(module.operation, "tile.options", ())
    given = {entry.name: from_attribute(entry.attr) for entry in stored}
    if unknown := sorted(given.keys() - _DEFAULTS.keys()):
        raise CompilationError(f"unknown option {unknown[0]!r} in tile.options", source_location(module.operation))
    return Options(**given)


def add_function(module: ir.Module, name: str, inputs: Sequence[ir.Type], outputs: Sequence[ir.Type]) -> ir.Operation:
    """A private function with an empty body, for the caller to fill and end with `func.return`."""
    signature = ir.TypeAttr.get(ir.FunctionType.get(list(inputs), list(outputs)))
    with ir.InsertionPoint(module.body):
        function = builder.create(
            "func.func", (), (), 1, sym_name=name, function_type=signature, sym_visibility="private"
        )
    function.regions[0].blocks.append(*inputs)
    return function


def add_kernel(module: ir.Module, name: str, parameters: Sequence[Parameter]) -> ir.Operation:
    kernel = add_function(module, name, [parameter.type for parameter in parameters], [])
    del kernel.attributes["sym_visibility"]
    kernel.attributes["tile.kernel"] = ir.UnitAttr.get()
    described = [
        {"tile.name": p.name} | ({"tile.divisibility": p.divisibility} if p.divisibility > 1 else {})
        for p in parameters
    ]
    dictionaries = [ir.DictAttr.get({key: to_attribute(item) for key, item in entry.items()}) for entry in described]
    kernel.attributes["arg_attrs"] = ir.ArrayAttr.get(dictionaries)
    return kernel


def kernel_of(module: ir.Module) -> ir.Operation:
    kernels = [op.operation for op in module.body if "tile.kernel" in op.attributes]
    if len(kernels) != 1:
        message = f"a module must hold one function marked tile.kernel, and this one holds {len(kernels)}"
        hint = "" if kernels else ". A pass on tile IR must come before lower-to-nvvm, which leaves none"
        raise CompilationError(message + hint, source_location(module.operation))
    return kernels[0]


def function_named(module: ir.Module, name: str) -> ir.Operation:
    return next(op.operation for op in module.body if attribute(op, "sym_name") == name)


def parameters_of(kernel: ir.Operation) -> list[Parameter]:
    arguments = kernel.regions[0].blocks[0].arguments
    described = attribute(kernel, "arg_attrs", [()] * len(arguments))
    parameters = []
    for index, (argument, entries) in enumerate(zip(arguments, described, strict=True)):
        facts = {entry.name: from_attribute(entry.attr) for entry in entries}
        parameters.append(
            Parameter(facts.get("tile.name", f"arg{index}"), argument.type, facts.get("tile.divisibility", 1))
        )
    return parameters


def recorded(module: ir.Module, name: str) -> list[Any]:
    """A list of JSON values that passes keep on the module."""
    return [json.loads(entry.value) for entry in attribute(module.operation, name, ())]


def record(module: ir.Module, name: str, entry: Any) -> int:
    """Adds to such a list unless the entry is there, and gives its index."""
    entries, new = list(attribute(module.operation, name, ())), ir.StringAttr.get(json.dumps(entry))
    if new not in entries:
        entries.append(new)
        module.operation.attributes[name] = ir.ArrayAttr.get(entries)
    return entries.index(new)


def remark(module: ir.Module, op: ir.Operation, message: str) -> None:
    """Tells the user what became of an op, or why it missed a faster path."""
    where = source_location(op) or SourceLocation("<unknown>", 0)
    record(module, "tile.remarks", [where.file, where.line, where.column, message])


def remarks_of(module: ir.Module) -> list[str]:
    """As `file:line:column: message`, in the order of the source."""
    entries = sorted(recorded(module, "tile.remarks"), key=lambda entry: entry[:3])
    return [f"{file}:{line}:{column}: {message}" for file, line, column, message in entries]

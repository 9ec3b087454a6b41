"""A module holds one kernel, its combiners, the options it is compiled under, and the remarks made so far."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlir import ir

from tilec.errors import CompilationError, SourceLocation
from tilec.ir import builder
from tilec.ir.context import per_context
from tilec.ir.declare import attribute, plain_data, set_attribute, to_attribute, typed
from tilec.ir.locations import source_location
from tilec.ir.upstream import Function
from tilec.options import Options

FORMAT_VERSION = 2
VERSION, OPTIONS, REMARKS, HISTORY = "tile.version", "tile.options", "tile.remarks", "tile.passes"
_DEFAULTS = dataclasses.asdict(Options())


class Parameter(NamedTuple):
    name: str
    type: ir.Type
    divisibility: int = 1
    """A power of two that divides the integer, or the pointer's address in bytes."""


def new_module(options: Options) -> ir.Module:
    module = ir.Module.create()
    set_attribute(module.operation, VERSION, FORMAT_VERSION)
    set_options(module, options)
    return module


def set_options(module: ir.Module, options: Options) -> None:
    changed = {name: value for name, value in vars(options).items() if value != _DEFAULTS[name]}
    if attribute(module.operation, OPTIONS) is None or options != options_of(module):
        set_attribute(module.operation, OPTIONS, changed)


def options_of(module: ir.Module) -> Options:
    try:
        return _options(attribute(module.operation, OPTIONS))
    except KeyError as unknown:
        raise CompilationError(f"unknown option {unknown} in {OPTIONS}", source_location(module.operation)) from None


@per_context
def _options(stored: ir.Attribute | None) -> Options:
    given = plain_data(stored) or {}
    for name in given:
        _DEFAULTS[name]
    return Options(**given)


def history_of(module: ir.Module) -> list[str]:
    """The passes that it has been through."""
    return str(attribute(module.operation, HISTORY, "")).split()


def add_function(module: ir.Module, name: str, inputs: Sequence[ir.Type], outputs: Sequence[ir.Type]) -> Function:
    """A private function with an empty body, for the caller to fill and end with `func.return`."""
    signature = ir.TypeAttr.get(ir.FunctionType.get(list(inputs), list(outputs)))
    with ir.InsertionPoint(module.body):
        function = builder.create(
            Function.name, (), (), 1, sym_name=name, function_type=signature, sym_visibility="private"
        )
    assert isinstance(function, Function)
    function.regions[0].blocks.append(*inputs)
    return function


def add_kernel(module: ir.Module, name: str, parameters: Sequence[Parameter]) -> Function:
    kernel = add_function(module, name, [parameter.type for parameter in parameters], [])
    del kernel.attributes["sym_visibility"]
    kernel.attributes["tile.kernel"] = ir.UnitAttr.get()
    described = [
        {"tile.name": p.name} | ({"tile.divisibility": p.divisibility} if p.divisibility > 1 else {})
        for p in parameters
    ]
    set_attribute(kernel, "arg_attrs", described)
    return kernel


def functions_of(module: ir.Module) -> list[Function]:
    return [op for op in map(typed, module.body) if isinstance(op, Function)]


def kernel_of(module: ir.Module) -> Function:
    kernels = [function for function in functions_of(module) if "tile.kernel" in function.attributes]
    if len(kernels) != 1:
        message = f"a module must hold one function marked tile.kernel, and this one holds {len(kernels)}"
        hint = "" if kernels else ". A pass on tile IR must come before lower-to-nvvm, which leaves none"
        raise CompilationError(message + hint, source_location(module.operation))
    return kernels[0]


def function_named(module: ir.Module, name: str) -> Function:
    return next(function for function in functions_of(module) if attribute(function, "sym_name") == name)


def parameters_of(kernel: Function) -> list[Parameter]:
    arguments = kernel.body.arguments
    described = plain_data(attribute(kernel, "arg_attrs")) or [{}] * len(arguments)
    return [
        Parameter(facts.get("tile.name", f"arg{index}"), argument.type, facts.get("tile.divisibility", 1))
        for index, (argument, facts) in enumerate(zip(arguments, described, strict=True))
    ]


def recorded(module: ir.Module, name: str) -> list[Any]:
    """A list that passes keep on the module."""
    return list(plain_data(attribute(module.operation, name, ())))


def record(module: ir.Module, name: str, entry: Any) -> int:
    """Adds to such a list unless the entry is there, and gives its index. No analysis depends on what is added."""
    entries, new = list(attribute(module.operation, name, ())), to_attribute(entry)
    if new not in entries:
        entries.append(new)
        set_fact(module, name, ir.ArrayAttr.get(entries))
    return entries.index(new)


def set_fact(module: ir.Module, name: str, value: Any) -> None:
    """Sets an attribute of the module that no analysis depends on."""
    module.operation.attributes[name] = to_attribute(value)


def remark(module: ir.Module, op: ir.Operation, message: str) -> None:
    """Tells the user what became of an op, or why it missed a faster path."""
    where = source_location(op) or SourceLocation("<unknown>", 0)
    record(module, REMARKS, [where.file, where.line, where.column, message])


def remarks_of(module: ir.Module) -> list[str]:
    """As `file:line:column: message`, in the order of the source."""
    entries = sorted(recorded(module, REMARKS), key=lambda entry: entry[:3])
    return [f"{file}:{line}:{column}: {message}" for file, line, column, message in entries]

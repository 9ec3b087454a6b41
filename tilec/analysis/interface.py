"""What a launch must know of a kernel's parameters. Lowering loses that, so it leaves a copy on the module."""

from typing import NamedTuple

from mlir import ir

from tilec.analysis.memory import written_parameters
from tilec.errors import CompilationError
from tilec.ir.declare import attribute, plain_data
from tilec.ir.hardware import INTERFACE
from tilec.ir.module import kernel_of, parameters_of
from tilec.ir.types import element_name, is_pointer, pointee_of
from tilec.ir.verify import is_lowered


class Entry(NamedTuple):
    name: str
    element: str
    """MLIR's name for the scalar's type, or for that of what a pointer points to."""
    is_pointer: bool
    divisibility: int
    is_written: bool


def interface_of(module: ir.Module) -> list[Entry]:
    if is_lowered(module):
        try:
            return [Entry(*fields) for fields in plain_data(attribute(module.operation, INTERFACE))]
        except (TypeError, ValueError):
            raise CompilationError(f"lowered IR needs the {INTERFACE} that lower-to-nvvm gave it") from None
    written = written_parameters(module)
    return [
        Entry(name, element_name(pointee_of(kind) if is_pointer(kind) else kind), is_pointer(kind), step, i in written)
        for i, (name, kind, step) in enumerate(parameters_of(kernel_of(module)))
    ]

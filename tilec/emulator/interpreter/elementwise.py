"""Constants, program ids, and the ops that work on each element alone."""

import numpy as np
from mlir import ir

from tilec.emulator.interpreter.program import Meaning, function_of, meaning_of
from tilec.emulator.libdevice import LIBDEVICE
from tilec.errors import CompilationError
from tilec.ir.declare import from_attribute
from tilec.ir.locations import source_location
from tilec.ir.ops import AddPtr, Extern, NumPrograms, ProgramId, PtrCast
from tilec.ir.semantics import Operator, numpy_dtype, operator_of
from tilec.ir.types import bytes_of, pointee_of, shape_of
from tilec.ir.upstream import Arithmetic, Constant

function_of(Arithmetic)(operator_of)


@function_of(Constant)
def _constant(op: Constant) -> Operator:
    literal = op.attributes["value"]
    number = from_attribute(literal.get_splat_value() if isinstance(literal, ir.DenseElementsAttr) else literal)
    constant = np.broadcast_to(np.array(number).astype(numpy_dtype(op.result)), shape_of(op.result))
    return lambda: constant


@meaning_of(ProgramId)
def _program_id(op: ProgramId) -> Meaning:
    axis = op.axis
    return lambda program: (np.array(program.id[axis], np.int32),)


@meaning_of(NumPrograms)
def _num_programs(op: NumPrograms) -> Meaning:
    axis = op.axis
    return lambda program: (np.array(program.grid[axis], np.int32),)


@function_of(AddPtr)
def _addptr(op: AddPtr) -> Operator:
    size = np.int64(bytes_of(pointee_of(op.result)))
    return lambda pointer, offset: np.asarray(pointer + offset * size)


@function_of(PtrCast)
def _ptr_cast(op: PtrCast) -> Operator:
    return lambda source: source


@function_of(Extern)
def _extern(op: Extern) -> Operator:
    symbol, dtype = op.symbol, numpy_dtype(op.result)
    if symbol not in LIBDEVICE:
        raise CompilationError(f"{symbol} runs only on a GPU: the emulators do not have it", source_location(op))
    function = LIBDEVICE[symbol]
    return lambda *operands: np.asarray(function(*operands), dtype)

"""Constants, program ids, and the ops that work on each element alone."""

import numpy as np
from mlir import ir

from tilec.emulator.interpreter.program import Meaning, function_of, meaning_of
from tilec.emulator.libdevice import LIBDEVICE
from tilec.errors import CompilationError
from tilec.ir.declare import attribute, from_attribute
from tilec.ir.locations import source_location
from tilec.ir.semantics import SUPPORTED, Operator, numpy_dtype, operator_of
from tilec.ir.types import bytes_of, pointee_of, shape_of

function_of(*SUPPORTED)(operator_of)


@function_of("arith.constant")
def _constant(op: ir.Operation) -> Operator:
    literal = op.attributes["value"]
    number = from_attribute(literal.get_splat_value() if isinstance(literal, ir.DenseElementsAttr) else literal)
    constant = np.broadcast_to(np.array(number).astype(numpy_dtype(op.result)), shape_of(op.result))
    return lambda: constant


@meaning_of("tile.program_id")
def _program_id(op: ir.Operation) -> Meaning:
    axis = attribute(op, "axis")
    return lambda program: (np.array(program.id[axis], np.int32),)


@meaning_of("tile.num_programs")
def _num_programs(op: ir.Operation) -> Meaning:
    axis = attribute(op, "axis")
    return lambda program: (np.array(program.grid[axis], np.int32),)


@function_of("tile.addptr")
def _addptr(op: ir.Operation) -> Operator:
    size = np.int64(bytes_of(pointee_of(op.result)))
    return lambda pointer, offset: np.asarray(pointer + offset * size)


@function_of("tile.ptr_cast")
def _ptr_cast(op: ir.Operation) -> Operator:
    return lambda source: source


@function_of("tile.extern")
def _extern(op: ir.Operation) -> Operator:
    symbol, dtype = attribute(op, "symbol"), numpy_dtype(op.result)
    if symbol not in LIBDEVICE:
        raise CompilationError(f"{symbol} runs only on a GPU: the emulators do not have it", source_location(op))
    function = LIBDEVICE[symbol]
    return lambda *operands: np.asarray(function(*operands), dtype)

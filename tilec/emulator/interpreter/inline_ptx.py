"""Inline PTX, through the simulator's evaluator. Each pack of elements stands where a thread would."""

import re
import time
from typing import Any, cast

import numpy as np
from mlir import ir

from tilec.emulator.interpreter.program import Meaning, Program, meaning_of
from tilec.errors import CompilationError
from tilec.ir.declare import to_attribute
from tilec.ir.locations import source_location
from tilec.ir.ops import InlinePtx
from tilec.ir.semantics import Array, Dtype, numpy_dtype
from tilec.ir.types import named, shape_of, size_of

_READS_CLOCK = re.compile(r"\s*mov\.[usb]64\s+\$0,\s*%globaltimer;\s*")
_THREAD_REGISTER = re.compile(r"%n?(tid|laneid|warpid|ctaid|clusterid|smid|lanemask)")


def _registers_for(dtype: Dtype, pack: int) -> list[Dtype]:
    word = np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)
    return [word] * -(-pack * dtype.itemsize // word.itemsize)


def _to_registers(tile: Array, pack: int, lanes: int) -> list[Array]:
    words = _registers_for(tile.dtype, pack)
    packed = np.zeros((lanes, len(words)), words[0])
    packed.view(tile.dtype)[:, :pack] = np.resize(tile, (lanes, pack))
    return list(packed.T.copy())


def _from_registers(registers: list[Array], dtype: Dtype, pack: int, lanes: int) -> Array:
    packed = np.stack([np.broadcast_to(register, lanes) for register in registers], axis=1)
    elements = packed.view(np.uint8) != 0 if dtype == np.bool_ else packed.view(dtype)
    return np.asarray(elements[:, :pack].reshape(-1))


@meaning_of(InlinePtx)
def _inline_ptx(op: InlinePtx) -> Meaning:
    text, pack, shape = op.text, op.pack, shape_of(op.outputs[0])
    if _READS_CLOCK.fullmatch(text):
        return lambda program, *tiles: [np.full(shape, time.time_ns())]

    # Few kernels need the simulator, and it is slow to import.
    from tilec.emulator.simulator.builder import Builder
    from tilec.emulator.simulator.instructions.synchronisation import fence_programs
    from tilec.emulator.simulator.op import Op
    from tilec.emulator.simulator.ptx import translate_inline_asm
    from tilec.emulator.simulator.values import Unsupported, parse_type

    size, dtypes = size_of(op.outputs[0]), [numpy_dtype(result) for result in op.outputs]
    lanes, builder = -(-size // pack), Builder()
    inputs = [builder.launch_input(word) for x in op.inputs for word in _registers_for(numpy_dtype(x), pack)]
    words = [f"i{8 * word.itemsize}" for dtype in dtypes for word in _registers_for(dtype, pack)]
    struct = f"!llvm.struct<({', '.join(words)})>"
    attributes = {"asm_string": to_attribute(text), "constraints": to_attribute(op.constraints)}
    call = ir.Operation.create("llvm.inline_asm", [named(struct)], [], attributes, ip=False)
    try:
        outputs = translate_inline_asm(builder, Op(cast(Any, None), call, [(x,) for x in inputs], [parse_type(struct)]))
        if set(builder.program.steps) - {fence_programs} or _THREAD_REGISTER.search(text):
            raise Unsupported("PTX that uses memory or threads; use the sim or cuda backend")
    except Unsupported as unsupported:
        raise CompilationError(f"the interpreter cannot run {unsupported}", source_location(op)) from None
    initial, steps = builder.program.registers, builder.program.prologue
    is_fence, where = bool(builder.program.steps), source_location(op)

    def run(program: Program, *tiles: Array) -> list[Array]:
        if is_fence and program.order:
            program.order.fence(where)
        registers = list(initial)
        for slot, contents in zip(inputs, [x for tile in tiles for x in _to_registers(tile, pack, lanes)]):
            registers[slot] = contents
        for step in steps:
            step(None, registers)
        left = (registers[slot] for slot in outputs)
        groups = [[next(left) for _ in _registers_for(dtype, pack)] for dtype in dtypes]
        return [_from_registers(*group, pack, lanes)[:size].reshape(shape) for group in zip(groups, dtypes)]

    return run

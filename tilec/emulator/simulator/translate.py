"""Walks a module once, and turns its kernel into a `Program` by the rule for each op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from mlir import ir

from tilec.emulator.simulator import ptx
from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.hardware.addresses import STRING_SHIFT, STRING_WINDOW
from tilec.emulator.simulator.instructions import (
    aggregates,
    arithmetic,
    async_copies,
    calls,
    control_flow,
    loads_and_stores,
    special_registers,
    synchronisation,
    tensor_cores,
    warp_collectives,
)
from tilec.emulator.simulator.op import Op, Rule
from tilec.emulator.simulator.program import Program
from tilec.emulator.simulator.values import Unsupported, Value, ValueType, parse_type
from tilec.errors import KernelFault, LaunchError
from tilec.ir.context import ir_scope
from tilec.ir.locations import from_mlir

RULES: dict[str, Rule] = {
    **aggregates.RULES,
    **arithmetic.RULES,
    **async_copies.RULES,
    **calls.RULES,
    **control_flow.RULES,
    **loads_and_stores.RULES,
    **special_registers.RULES,
    **synchronisation.RULES,
    **tensor_cores.RULES,
    **warp_collectives.RULES,
    "llvm.inline_asm": ptx.translate_inline_asm,
}

_TERMINATORS = ("scf.yield", "scf.condition", "llvm.return")
_REGISTERS_PER_BLOCK = 65_536


def translate(nvvm_text: str) -> Program:
    with ir_scope():
        try:
            module = ir.Module.parse(nvvm_text)
        except ir.MLIRError as error:
            raise LaunchError(f"the simulator cannot read this module: {error}") from None
        translator = Translator()
        try:
            return translator.module(module)
        except Unsupported as unsupported:
            location = from_mlir(translator.builder.location)
            raise KernelFault(f"the simulator cannot run {unsupported}", location) from None


def _items(sequence: Any) -> list[Any]:
    # Iterating over one of MLIR's lists ends in a C++ exception, which costs more than the rest of an op's translation.
    return [sequence[index] for index in range(len(sequence))]


class Translator:
    def __init__(self) -> None:
        self.builder = Builder()
        self._values: dict[ir.Value, Value] = {}
        self._types: dict[ir.Type, ValueType] = {}

    def value_type(self, mlir_type: ir.Type) -> ValueType:
        found = self._types.get(mlir_type)
        if found is None:
            found = self._types[mlir_type] = parse_type(str(mlir_type))
        return found

    def module(self, module: ir.Module) -> Program:
        program = self.builder.program
        ops = [Op(self, view.operation, [], []) for view in module.body.operations]
        for op in ops:
            if op.raw.name == "llvm.mlir.global" and op.has("value"):
                value = op.raw.attributes["value"]
                if isinstance(value, ir.StringAttr):
                    self.builder.symbols[op.get("sym_name")] = STRING_WINDOW + (len(program.strings) << STRING_SHIFT)
                    program.strings.append(value.value_bytes)
        kernels = [op for op in ops if op.has("nvvm.kernel")]
        if len(kernels) != 1:
            raise LaunchError(f"the simulator needs a module with one kernel, and this has {len(kernels)}")
        self._kernel(kernels[0])
        return program

    def _kernel(self, kernel: Op) -> None:
        b, program = self.builder, self.builder.program
        b.location = kernel.raw.location
        shape = kernel.integers("nvvm.reqntid") if kernel.has("nvvm.reqntid") else [0]
        program.threads = shape[0]
        if math.prod(shape) != program.threads or program.threads not in range(32, 1025, 32):
            raise Unsupported("a kernel unless its nvvm.reqntid is 1 to 32 whole warps, along x")
        if kernel.has("nvvm.cluster_dim"):
            x, y, z, *_ = *kernel.integers("nvvm.cluster_dim"), 1, 1
            program.cluster = x, y, z
            if x * y * z > 16:
                raise Unsupported("a cluster of more than 16 blocks")
        fair_share = _REGISTERS_PER_BLOCK // (program.threads * kernel.get("nvvm.minctasm", 1))
        program.registers_per_thread = min(fair_share, kernel.get("nvvm.maxnreg", 256)) // 8 * 8

        for argument in _items(kernel.raw.regions[0].blocks[0].arguments):
            value_type = self.value_type(argument.type)
            slot = b.launch_input(value_type.element)
            program.parameters.append((slot, value_type))
            if str(argument.type).startswith("!llvm.ptr"):
                program.pointers.roots.append(slot)
        self.region(kernel, 0, [(slot,) for slot, _ in program.parameters])
        # A step for the end of the kernel, so that a fault there has a line.
        b.emit(lambda batch, r: None)

    def region(self, parent: Op, index: int, arguments: Sequence[Value] = ()) -> list[Value]:
        """Translates one of an op's regions, and returns the operands of its terminator."""
        b, values = self.builder, self._values
        blocks = parent.raw.regions[index].blocks
        if len(blocks) > 1:
            raise Unsupported("branches between blocks: control flow must be scf")
        if len(blocks) == 0:
            return []
        values.update(zip(_items(blocks[0].arguments), arguments, strict=True))
        outer_location = b.location
        for view in blocks[0].operations:
            raw = view.operation
            name, b.location = raw.name, raw.location
            operands = [values[operand] for operand in _items(raw.operands)]
            if name in _TERMINATORS:
                break
            if name not in RULES:
                raise Unsupported(f"the op {name}")
            results = _items(raw.results)
            op = Op(self, raw, operands, [self.value_type(result.type) for result in results])
            slots = RULES[name](b, op) or ()
            if len(results) == 1:
                values[results[0]] = slots
            else:
                values.update(zip(results, control_flow.regroup(slots, op.types), strict=True))
        b.location = outer_location
        return operands

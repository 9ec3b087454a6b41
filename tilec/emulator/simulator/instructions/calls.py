"""Calls: LLVM's intrinsics by name, libdevice, `vprintf`, and the ways in which a kernel stops itself."""

from __future__ import annotations

import re
import sys

import numpy as np

from tilec.emulator.libdevice import LIBDEVICE
from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.hardware.addresses import STRING_SHIFT, STRING_WINDOW
from tilec.emulator.simulator.instructions import numerics
from tilec.emulator.simulator.instructions.address_spaces import local_cells
from tilec.emulator.simulator.instructions.aggregates import reinterpret
from tilec.emulator.simulator.instructions.arithmetic import elementwise, to_signed, to_unsigned
from tilec.emulator.simulator.op import Op, Rule
from tilec.emulator.simulator.program import Registers
from tilec.emulator.simulator.values import (
    E4M3,
    E5M2,
    F16,
    F64,
    I32,
    SIGNED,
    DType,
    Fault,
    Unsupported,
    Value,
    unsigned,
)
from tilec.emulator.simulator.warp_batch import WarpBatch

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(hh|h|ll|l|z|)([diuxXocfFeEgGsp%])")


def _from_fp8_pair(dtype: DType) -> Rule:
    return lambda b, op: tuple(b.pure(lambda x: x.astype(F16), F16, x) for x in reinterpret(b, op.operands[0], dtype))


_INTRINSICS: dict[str, Rule] = {
    "llvm.nvvm.f2tf32.rna": elementwise(numerics.round_to_tf32),
    "llvm.nvvm.ff.to.e4m3x2.rn": elementwise(numerics.fp8_pair(E4M3)),
    "llvm.nvvm.ff.to.e5m2x2.rn": elementwise(numerics.fp8_pair(E5M2)),
    "llvm.nvvm.e4m3x2.to.f16x2.rn": _from_fp8_pair(E4M3),
    "llvm.nvvm.e5m2x2.to.f16x2.rn": _from_fp8_pair(E5M2),
    "llvm.nvvm.prmt": elementwise(numerics.permute_bytes),
    "llvm.fptosi.sat": to_signed,
    "llvm.fptoui.sat": to_unsigned,
}


def _call_intrinsic(b: Builder, op: Op) -> Value | None:
    name = op.get("intrin")
    match = re.fullmatch(r"llvm\.nvvm\.(\w+)\.(?:approx|full|rn)(\.ftz)?(\.\w+)?", name)
    if match and match[1] in numerics.APPROXIMATIONS:
        function = numerics.APPROXIMATIONS[match[1]]
        return elementwise(numerics.flushing(function) if match[2] else function)(b, op)
    # The name of an overloaded intrinsic may end in its types.
    rule = _INTRINSICS.get(re.sub(r"(\.(v\d+)?(i|b?f)\d+)+$", "", name))
    if rule is None:
        raise Unsupported(f"the intrinsic {name}")
    return rule(b, op)


def _string(batch: WarpBatch, address: int) -> str:
    index, offset = divmod(address - STRING_WINDOW, 1 << STRING_SHIFT)
    strings = batch.block.launch.program.strings
    if not 0 <= index < len(strings):
        raise Fault(f"the address {address:#x} is not that of a string constant")
    return strings[index][offset:].partition(b"\0")[0].decode(errors="replace")


def _format(batch: WarpBatch, lane: int, template: str, cursor: int) -> str:
    """C's printf. The arguments lie in the lane's local memory from `cursor` on, each aligned to its size."""

    def convert(match: re.Match[str]) -> str:
        nonlocal cursor
        flags, length, kind = match.groups()
        if kind == "%":
            return "%"
        size = 8 if kind in "fFeEgGsp" or length in ("l", "ll", "z") else 4
        cursor += -cursor % size
        cells, index = local_cells(batch, [lane], np.array([cursor]), size)
        cursor += size
        value = cells[index[0]].view(F64 if kind in "fFeEgG" else SIGNED[size])
        if kind in "sp":
            return f"%{flags}s" % (_string(batch, int(value)) if kind == "s" else hex(unsigned(value)))
        return str(f"%{flags}{kind}" % (unsigned(value) if kind in "uxXo" else value).item())

    return _CONVERSION.sub(convert, template)


def _print(b: Builder, op: Op) -> Value:
    template, arguments = op.slots

    def step(batch: WarpBatch, r: Registers) -> None:
        templates, buffers = batch.spread(r[template]), batch.spread(r[arguments])
        for lane in np.arange(batch.size)[batch.select()].tolist():
            sys.stdout.write(_format(batch, lane, _string(batch, int(templates[lane])), int(buffers[lane])))

    b.emit(step)
    return (b.integer(0, I32),)


def _fail_assertion(b: Builder, op: Op) -> None:
    message = op.slots[0]

    def step(batch: WarpBatch, r: Registers) -> None:
        warp, address = next(iter(batch.requests(r[message])))
        raise Fault(f"device assertion failed: {_string(batch, address)}", warp)

    b.emit(step)


def trap(b: Builder) -> None:
    def step(batch: WarpBatch, r: Registers) -> None:
        raise Fault("the kernel trapped")

    b.emit(step)


_FUNCTIONS: dict[str, Rule] = {"vprintf": _print, "__assertfail": _fail_assertion}


def _call(b: Builder, op: Op) -> Value | None:
    callee = op.get("callee")
    if callee in _FUNCTIONS:
        return _FUNCTIONS[callee](b, op)
    if callee not in LIBDEVICE:
        raise Unsupported(f"a call to @{callee}")
    function, dtype = LIBDEVICE[callee], op.type.element
    return elementwise(lambda *x: np.asarray(function(*x)).astype(dtype, copy=False)[()])(b, op)


RULES: dict[str, Rule] = {
    "llvm.call": _call,
    "llvm.call_intrinsic": _call_intrinsic,
    "llvm.intr.trap": lambda b, op: trap(b),
}

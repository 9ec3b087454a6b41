"""The registers of one piece of inline PTX. They are untyped bits, which each instruction reads as its own type."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.instructions import numerics, special_registers
from tilec.emulator.simulator.instructions.aggregates import reinterpret
from tilec.emulator.simulator.instructions.loads_and_stores import offset_by
from tilec.emulator.simulator.instructions.tensor_cores import pass_through
from tilec.emulator.simulator.op import Op
from tilec.emulator.simulator.ptx.parser import Address, Operand, Statement
from tilec.emulator.simulator.values import (
    BF16,
    F16,
    F32,
    F64,
    I1,
    I64,
    SIGNED,
    DType,
    Slot,
    Unsupported,
    Value,
    wrapped,
)

TYPES: dict[str, DType] = {
    **{f"{kind}{8 * size}": dtype for kind in "bsu" for size, dtype in SIGNED.items()},
    "pred": I1,
    "f16": F16,
    "bf16": BF16,
    "f32": F32,
    "f64": F64,
    "f16x2": F16,
    "bf16x2": BF16,
}
"""For a packed pair, the type of one element."""


def type_names(statement: Statement) -> list[str]:
    return [part for part in statement.parts if part in TYPES]


def names(operand: Operand) -> tuple[str, ...]:
    """The registers of a vector operand, or the one of a scalar."""
    if isinstance(operand, Address):
        raise ValueError(operand)
    return operand if isinstance(operand, tuple) else (operand,)


class Scope:
    def __init__(self, b: Builder, op: Op) -> None:
        self.b = b
        constraints = [c.strip() for c in op.get("constraints").split(",") if c.strip() and "~" not in c]
        count = sum(constraint[0] == "=" for constraint in constraints)
        self._output_types = op.type.members if count > 1 and op.types else op.types
        self._registers: dict[str, Value] = {}
        if len(self._output_types) != count or len(constraints) - count != len(op.operands):
            raise Unsupported(f"inline PTX whose constraints `{','.join(constraints)}` do not match its operands")
        for number, (constraint, operand) in enumerate(zip(constraints[count:], op.operands), count):
            self._registers[f"${number}"] = operand
            if constraint.isdigit():
                self._registers[f"${constraint}"] = operand
        self._untouched = set(self._registers)
        self._written: dict[str, Value] = {}

    def outputs(self) -> Value:
        registers = [f"${number}" for number in range(len(self._output_types))]
        tied = [name for name in registers if name in self._untouched]
        if tied:
            passed = iter(pass_through(self.b, tuple(slot for name in tied for slot in self._registers[name])))
            self._registers.update({name: tuple(next(passed) for _ in self._registers[name]) for name in tied})
        return tuple(
            slot
            for name, value_type in zip(registers, self._output_types)
            for slot in self.read_packed(name, value_type.element, len(value_type.leaves))
        )

    def accumulators(self, operand: Operand, dtype: DType) -> Value:
        """The operand's registers as they are, so that those in flight are not read. Unset ones hold garbage."""
        unset = (self.b.integer(-1, dtype),)
        return tuple(slot for name in names(operand) for slot in self._registers.get(name, unset))

    def is_predicate(self, operand: Operand) -> bool:
        return operand in self._registers and self.b.dtypes[self._registers[str(operand)][0]] == I1

    def _lookup(self, name: str) -> Value:
        special = name.removeprefix("%").replace("_", ".")
        if name in self._registers:
            return self._registers[name]
        if name.startswith("%") and special in special_registers.NAMES:
            return (special_registers.read_special_register(self.b, special),)
        raise Unsupported(f"the value of {name}")

    def _literal(self, text: str, dtype: DType) -> Slot | None:
        if match := re.fullmatch(r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})", text):
            value = wrapped(int(match[1] or match[2], 16), F32 if match[1] else F64)
            return self.b.constant(value.view(dtype) if dtype.kind == "i" else value.astype(dtype))
        if re.fullmatch(r"-?(0[xX][\da-fA-F]+|0[bB][01]+|\d+)U?", text) and dtype.kind in "ib":
            return self.b.integer(int(text.rstrip("U"), 8 if re.fullmatch(r"0\d+", text) else 0), dtype)
        if re.fullmatch(r"-?\d+\.?\d*([eE][-+]?\d+)?", text):
            return self.b.constant(np.float64(text).astype(dtype))
        return None

    def read_packed(self, operand: Operand, dtype: DType, count: int) -> Value:
        """One register as `count` elements. A wider register is cut, and a narrower one filled with zeros."""
        b, (name,) = self.b, names(operand)
        if name.startswith("!"):
            return (b.pure(operator.invert, I1, self.read(name[1:], I1)),)
        bits = dtype if count == 1 else SIGNED[dtype.itemsize * count]
        literal = None if name in self._registers else self._literal(name, bits)
        value = self._lookup(name) if literal is None else (literal,)
        source = b.dtypes[value[0]]
        if source.itemsize * len(value) != dtype.itemsize * count or (source == I1) != (dtype == I1):
            (whole,) = value if source == I1 else reinterpret(b, value, SIGNED[source.itemsize * len(value)])
            if dtype == I1:
                return (b.pure(lambda x: x != 0, I1, whole),)
            value = (b.pure(partial(numerics.zero_extend, dtype=SIGNED[bits.itemsize]), SIGNED[bits.itemsize], whole),)
        return reinterpret(b, value, dtype)

    def read(self, operand: Operand, dtype: DType) -> Slot:
        return self.read_packed(operand, dtype, 1)[0]

    def read_all(self, operand: Operand, dtype: DType) -> Value:
        return tuple(self.read(name, dtype) for name in names(operand))

    def constant(self, operand: Operand) -> int:
        (name,) = names(operand)
        known = self.b.known(self._registers[name][0] if name in self._registers else self.read(name, I64))
        if known is None:
            raise Unsupported(f"the value of {name}, which must be a constant")
        return int(known)

    def address(self, operand: Operand) -> Slot:
        if not isinstance(operand, Address):
            raise ValueError(operand)
        return offset_by(self.b, self.read(operand.base, I64), operand.offset)

    def write(self, operand: Operand, *value: Slot) -> None:
        """Sets one register, when the statement ends."""
        (name,) = names(operand)
        self._written[name] = value

    def end_statement(self, guard: Slot | None) -> None:
        """Lanes in which the statement's guard is false keep what their registers held."""
        for name, value in self._written.items():
            if guard is not None and name in self._registers:
                dtype = self.b.dtypes[value[0]]
                before = self.read_packed(name, dtype, len(value))
                value = tuple(self.b.pure(numerics.select, dtype, guard, *pair) for pair in zip(value, before))
            self._registers[name] = value
            self._untouched.discard(name)
        self._written.clear()

    def write_all(self, operand: Operand, value: Value) -> None:
        """Deals the elements out evenly to the registers of a vector operand."""
        targets = names(operand)
        share = len(value) // len(targets)
        for index, name in enumerate(targets):
            self.write(name, *value[index * share : (index + 1) * share])

    def write_extended(self, operand: Operand, slot: Slot, type_name: str) -> None:
        """Sets a register that may be wider than the type, as `ld` and `cvt` may."""
        if type_name in ("s8", "s16"):
            slot = self.b.pure(partial(numerics.sign_extend, dtype=I64), I64, slot)
        self.write(operand, slot)


Handler: TypeAlias = Callable[[Scope, Statement], None]

"""An MLIR operation as a translation rule sees it: operands as registers, and attributes as Python values."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.values import Slot, Value, ValueType


class Translating(Protocol):
    """What a rule may ask of the translator."""

    def value_type(self, mlir_type: Any) -> ValueType: ...

    def region(self, parent: Op, index: int, arguments: Sequence[Value] = ()) -> list[Value]: ...


class Op:
    __slots__ = ("operands", "raw", "translator", "types")

    def __init__(self, translator: Translating, raw: Any, operands: list[Value], types: list[ValueType]) -> None:
        self.translator = translator
        self.raw = raw
        self.operands = operands
        self.types = types

    @property
    def type(self) -> ValueType:
        return self.types[0]

    @property
    def slots(self) -> list[Slot]:
        """The registers of all the operands, in order."""
        return [slot for operand in self.operands for slot in operand]

    def operand_type(self, index: int) -> ValueType:
        return self.translator.value_type(self.raw.operands[index].type)

    def segments(self) -> list[list[Slot]]:
        """The scalar operands of an op with several optional groups, group by group."""
        slots = iter(self.slots)
        return [[next(slots) for _ in range(size)] for size in self.integers("operandSegmentSizes")]

    def has(self, name: str) -> bool:
        return name in self.raw.attributes

    def get(self, name: str, default: Any = None) -> Any:
        """The value of an integer, boolean, string, symbol or type attribute."""
        attributes = self.raw.attributes
        return attributes[name].value if name in attributes else default

    def integers(self, name: str) -> list[int]:
        array = self.raw.attributes[name]
        return [array[index] for index in range(len(array))]

    def text(self, name: str) -> str:
        return str(self.raw.attributes[name])

    def keyword(self, name: str, default: str = "") -> str:
        """The case of a dialect's enum attribute: `idx` for `#nvvm<shfl_kind idx>`."""
        return re.split(r"[< ]", self.text(name))[-1].rstrip(">") if self.has(name) else default


Rule: TypeAlias = Callable[[Builder, Op], Value | None]
"""Emits an op's steps, and returns the registers of its results, one after another."""


def ignore(b: Builder, op: Op) -> None:
    """The rule for a hint, which changes no result."""

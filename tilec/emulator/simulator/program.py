"""A translated kernel: a flat list of steps, which are closures over numbered registers."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tilec.emulator.simulator.aliasing import PointerFlow
from tilec.emulator.simulator.values import Lanes, Slot, ValueType
from tilec.errors import SourceLocation
from tilec.ir.context import ir_scope
from tilec.ir.locations import from_mlir

Registers: TypeAlias = list[Lanes]


class Pause(enum.Enum):
    YIELD = "other warps may run"
    SPIN = "this batch is polling: other warps and other blocks must run"
    EXIT = "the kernel has ended"


@dataclass
class Blocked:
    """The step cannot finish for these warps, and will be tried again."""

    reasons: dict[int, str]


Outcome: TypeAlias = int | Pause | Blocked | None
"""What a step returns: nothing to go on, the number of the step to jump to, or a reason to stop."""


@dataclass
class Program:
    threads: int = 0
    cluster: tuple[int, int, int] = (1, 1, 1)
    registers_per_thread: int = 0
    parameters: list[tuple[Slot, ValueType]] = field(default_factory=list)
    thread_index: Slot = 0
    registers: Registers = field(default_factory=list)
    """Constants, and a zero of the right type in every other register."""
    prologue: list[Callable[[Any, Registers], None]] = field(default_factory=list)
    """Arithmetic on parameters and the thread index: run once a launch, not once a block or a trip."""
    steps: list[Callable[[Any, Registers], Outcome]] = field(default_factory=list)
    """Each is called with the `WarpBatch` that runs it."""
    locations: list[Any] = field(default_factory=list)
    strings: list[bytes] = field(default_factory=list)
    local_bytes: int = 0
    pointers: PointerFlow = field(default_factory=PointerFlow)
    _source_locations: dict[int, SourceLocation | None] = field(default_factory=dict)

    def location(self, pc: int) -> SourceLocation | None:
        if pc not in self._source_locations:
            with ir_scope():
                self._source_locations[pc] = from_mlir(self.locations[pc])
        return self._source_locations[pc]

    def place(self, pc: int) -> str:
        return str(self.location(pc) or "an unknown line")


class Label:
    """A position among the steps, which may be used before it is placed."""

    __slots__ = ("pc",)
    pc: int

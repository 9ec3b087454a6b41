"""What the translation rules add a program's registers and steps with."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tilec.emulator.simulator.aliasing import Use
from tilec.emulator.simulator.program import Label, Outcome, Program, Registers
from tilec.emulator.simulator.values import I1, I64, DType, Lanes, Slot, wrapped
from tilec.emulator.simulator.warp_batch import WarpBatch

Step = Callable[[WarpBatch, Registers], Outcome]


class Builder:
    def __init__(self) -> None:
        self.program = Program()
        self.dtypes: list[DType] = []
        self.location: Any = None
        self.symbols: dict[str, int] = {}
        """The address of each string global."""
        self._constants: dict[tuple[DType, bytes], Slot] = {}
        self._known: set[Slot] = set()
        self._invariant: set[Slot] = set()
        self._zeros: dict[DType, Lanes] = {}
        self.true = self.integer(1, I1)
        self.program.thread_index = self.launch_input(np.dtype(np.int32))

    def register(self, dtype: DType) -> Slot:
        if dtype not in self._zeros:
            self._zeros[dtype] = dtype.type(0)
        self.dtypes.append(dtype)
        self.program.registers.append(self._zeros[dtype])
        return len(self.dtypes) - 1

    def registers(self, dtypes: Iterable[DType]) -> tuple[Slot, ...]:
        return tuple(map(self.register, dtypes))

    def launch_input(self, dtype: DType) -> Slot:
        slot = self.register(dtype)
        self._invariant.add(slot)
        return slot

    def constant(self, scalar: Lanes) -> Slot:
        key = (scalar.dtype, scalar.tobytes())
        if key not in self._constants:
            slot = self._constants[key] = self.launch_input(scalar.dtype)
            self.program.registers[slot] = scalar
            self._known.add(slot)
        return self._constants[key]

    def integer(self, value: int, dtype: DType = I64) -> Slot:
        return self.constant(wrapped(value, dtype))

    def known(self, slot: Slot) -> Lanes | None:
        """The register's value, if it is a constant."""
        return self.program.registers[slot] if slot in self._known else None

    def pure(self, function: Callable[..., Lanes], dtype: DType, *sources: Slot) -> Slot:
        """A register that holds `function(*sources)`. It must accept garbage, since it runs on inactive lanes too."""
        if self._known.issuperset(sources):
            return self.constant(np.asarray(function(*(self.program.registers[slot] for slot in sources)))[()])
        result = self.register(dtype)
        if dtype == I64:
            self.program.pointers.derive(result, sources)
        step = _pure_step(function, result, sources)
        if self._invariant.issuperset(sources):
            self._invariant.add(result)
            self.program.prologue.append(step)
        else:
            self.emit(step)
        return result

    def emit(self, step: Step) -> None:
        self.program.steps.append(step)
        self.program.locations.append(self.location)

    def note_global_access(self, address: Slot, use: Use) -> None:
        self.program.pointers.access(address, use, str(self.location) if use == "write" else "")

    def place(self, label: Label) -> None:
        label.pc = len(self.program.steps)


def _pure_step(
    function: Callable[..., Lanes], result: Slot, sources: Sequence[Slot]
) -> Callable[[Any, Registers], None]:
    # Most of a run is spent in these closures, so the common arities avoid building an argument list.
    if len(sources) == 1:
        (a,) = sources

        def step(batch: Any, r: Registers) -> None:
            r[result] = function(r[a])
    elif len(sources) == 2:
        a, b = sources

        def step(batch: Any, r: Registers) -> None:
            r[result] = function(r[a], r[b])
    else:

        def step(batch: Any, r: Registers) -> None:
            r[result] = function(*[r[slot] for slot in sources])

    return step

"""Some warps of one block that run in lockstep, so that one NumPy call serves them all.

Lockstep is one legal schedule, and races are found from happens-before rather than from timing, so a block runs as a
single batch of warps for as long as it can. A batch splits when only some of its warps can go on.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilec.emulator.simulator.block import Block
from tilec.emulator.simulator.hardware.clocks import PLAIN, agent
from tilec.emulator.simulator.hardware.shared_memory import Access, make_stamps
from tilec.emulator.simulator.program import Blocked, Label, Pause, Registers
from tilec.emulator.simulator.values import Array, Fault, InFlight, Lanes, Product
from tilec.emulator.spin_loops import Strand
from tilec.errors import SourceLocation

Mask: TypeAlias = Any
"""`EVERYBODY`, `NOBODY`, or a boolean array that holds both values."""
Selection: TypeAlias = Any
"""An index that picks some lanes out of a full register."""

EVERYBODY, NOBODY = np.True_, np.False_
_ALL_LANES = slice(None)


class Frame(NamedTuple):
    """An open `if` or loop."""

    outer: Mask
    deferred: Mask
    """The lanes that will take the else branch."""
    resume: Label
    """Where to go on when no lane is left in the region."""


def narrow(mask: Mask, condition: Lanes) -> Mask:
    """The lanes of the mask in which the condition holds: the same object if that is all of them."""
    if not condition.ndim:
        return mask if condition else NOBODY
    both = condition if mask is EVERYBODY else mask & condition
    count = np.count_nonzero(both)
    if count == 0:
        return NOBODY
    return mask if count == (both.size if mask is EVERYBODY else np.count_nonzero(mask)) else both


class WarpBatch:
    """Warps are numbered through the whole cluster, and threads within their block."""

    def __init__(self, block: Block, warps: Array, registers: Registers) -> None:
        self.block = block
        self.warps = warps
        self.registers = registers
        self.size = 32 * len(warps)
        self.lane_warps = warps.repeat(32)
        self.lane_ids = np.arange(self.size) % 32
        self.threads = (self.lane_warps - block.first_warp) * 32 + self.lane_ids
        self.active: Mask = EVERYBODY
        self.frames: list[Frame] = []
        self.pc = 0
        self.advanced = False
        """Whether the last `run` finished any step."""
        self.strand = Strand()

    def run(self) -> Pause | Blocked:
        steps, registers = self.block.launch.program.steps, self.registers
        self.advanced = False
        while True:
            start = self.pc
            for self.pc in range(start, len(steps)):
                outcome = steps[self.pc](self, registers)
                if outcome is not None:
                    break
            else:
                self.pc, self.advanced = len(steps) - 1, True
                return Pause.EXIT
            if isinstance(outcome, Blocked):
                self.advanced |= self.pc != start
                return outcome
            self.advanced = True
            if isinstance(outcome, Pause):
                self.pc += 1
                return outcome
            self.pc = outcome

    def select(self, condition: Lanes = EVERYBODY) -> Selection | None:
        """The active lanes in which the condition holds, or None if there are none."""
        mask = narrow(self.active, condition)
        return _ALL_LANES if mask is EVERYBODY else None if mask is NOBODY else mask.nonzero()[0]

    def spread(self, value: Lanes) -> Array:
        """The register with one entry for each lane."""
        return value if value.ndim else np.full(self.size, value)

    def scatter(self, lanes: Selection, values: Array, others: Lanes = 0) -> Array:
        """A register that holds `values` in the selected lanes."""
        if lanes is _ALL_LANES:
            return values
        result = np.full(self.size, others, values.dtype)
        result[lanes] = values
        return result

    def requests(self, *values: Lanes) -> Counter[tuple[int, ...]]:
        """How many active lanes there are for each distinct (warp, *values), the values being integers."""
        if self.active is EVERYBODY and not any(value.ndim for value in values):
            return Counter({(warp, *map(int, values)): 32 for warp in self.warps.tolist()})
        lanes = self.select()
        return Counter(zip(*(self.spread(value)[lanes].tolist() for value in (self.lane_warps, *values))))

    def active_warps(self) -> Array:
        """The warps that have any active lane."""
        return self.warps if self.active is EVERYBODY else self.warps[self.active.reshape(-1, 32).any(axis=1)]

    def whole_warps(self, instruction: str) -> Array:
        """The active warps, for an instruction that all 32 lanes of a warp must run together."""
        if self.active is EVERYBODY:
            return self.warps
        counts = self.active.reshape(-1, 32).sum(axis=1)
        for warp, count in zip(self.warps.tolist(), counts.tolist(), strict=True):
            if count % 32:
                raise Fault(f"{instruction} needs a whole warp, but only {count} of its lanes are here", warp)
        return self.warps.compress(counts > 0)

    def per_warp(self, value: Lanes, what: str) -> list[int]:
        """An integer operand's value in each active warp, whose lanes must agree. The warps must be whole."""
        if not value.ndim:
            return [int(value)] * len(self.active_warps())
        rows = value[self.select()].reshape(-1, 32)
        differs = (rows != rows[:, :1]).any(axis=1)
        if differs.any():
            raise Fault(f"{what} differs between the lanes of a warp", self.active_warps()[differs.argmax()])
        return list(rows[:, 0].tolist())

    def access(self, lanes: Selection, kind: int = PLAIN, *, atomic: bool = False) -> Access:
        """Identifies a shared-memory access that the selected lanes make at the current step."""
        warps, lane_ids = self.lane_warps[lanes], self.lane_ids[lanes]
        agents = agent(warps, kind)
        stamps = make_stamps(agents, self.block.clocks.current[agents], lane_ids, self.pc, atomic=atomic)
        return Access(stamps, warps, lane_ids)

    def location(self) -> SourceLocation | None:
        return self.block.launch.program.location(self.pc)

    def subset(self, chosen: Array) -> WarpBatch:
        """A new batch that carries on for some of these warps, chosen by a boolean array."""
        lanes = chosen.repeat(32)
        cut: dict[int, Any] = {}

        def cut_mask(mask: Mask) -> Mask:
            if id(mask) not in cut:
                cut[id(mask)] = narrow(EVERYBODY, mask[lanes]) if mask.ndim else mask
            return cut[id(mask)]

        def cut_register(value: Lanes) -> Lanes:
            if type(value) is not InFlight:
                return value[lanes] if value.ndim else value
            if id(value.product) not in cut:
                cut[id(value.product)] = Product(value.product.values[:, lanes], value.product.epochs[lanes])
            return InFlight(cut[id(value.product)], value.row)

        batch = WarpBatch(self.block, self.warps[chosen], list(map(cut_register, self.registers)))
        batch.frames = [Frame(cut_mask(outer), cut_mask(deferred), resume) for outer, deferred, resume in self.frames]
        batch.active = cut_mask(self.active)
        batch.pc = batch.frames[-1].resume.pc if batch.active is NOBODY else self.pc
        return batch

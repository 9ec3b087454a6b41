"""Counts of memory traffic for each source line: bank conflicts in shared memory, sectors in global memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import astuple, dataclass

import numpy as np

from tilec.emulator.simulator.program import Program
from tilec.emulator.simulator.values import Array

_BANKS = 32
_SECTOR_BYTES = 32


@dataclass
class Counts:
    """A request is one instruction of one warp."""

    shared_requests: int = 0
    bank_conflicts: int = 0
    """Passes over the banks beyond the fewest that accesses of this width need."""
    global_requests: int = 0
    global_sectors: int = 0

    def __add__(self, other: Counts) -> Counts:
        return Counts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Profile:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._steps: dict[int, Counts] = defaultdict(Counts)

    @property
    def lines(self) -> dict[tuple[str, int], Counts]:
        """The counts for each (file, line) that touches memory."""
        lines: dict[tuple[str, int], Counts] = defaultdict(Counts)
        for pc, counts in self._steps.items():
            location = self._program.location(pc)
            lines[(location.file, location.line) if location else ("unknown", 0)] += counts
        return dict(sorted(lines.items()))

    @property
    def total(self) -> Counts:
        return sum(self._steps.values(), Counts())

    def __str__(self) -> str:
        rows = ["shared requests  bank conflicts  global requests  global sectors  line"]
        for (file, line), counts in self.lines.items():
            rows.append("{:15}  {:14}  {:15}  {:14}  {}:{}".format(*astuple(counts), file, line))
        return "\n".join(rows)

    def count_shared(self, pc: int, threads: Array, addresses: Array, size: int) -> None:
        # The banks serve 128 bytes a pass, so wide accesses go a half or a quarter of a warp at a time.
        # A wide access is aligned, so its first bank decides whom it collides with.
        groups = threads // min(32, 128 // size)
        group_words = np.unique(groups << 32 | addresses // 4)
        group_banks, depths = np.unique((group_words >> 32) * _BANKS + group_words % _BANKS, return_counts=True)
        _, starts = np.unique(group_banks // _BANKS, return_index=True)
        self._steps[pc].shared_requests += len(np.unique(threads // 32))
        self._steps[pc].bank_conflicts += int((np.maximum.reduceat(depths, starts) - 1).sum())

    def count_global(self, pc: int, threads: Array, addresses: Array) -> None:
        self._steps[pc].global_requests += len(np.unique(threads // 32))
        self._steps[pc].global_sectors += len(np.unique(addresses // _SECTOR_BYTES * 32 + threads // 32))

"""How the warps of a block share a matrix product, and the layouts that follow from it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Final, Literal

from tilec.layout.atoms import MmaAtom, mma_sync_atom, wgmma_atom
from tilec.layout.core import Layout
from tilec.layout.registers import Mode, RegisterLayout
from tilec.targets import REGISTERS_PER_BLOCK, WARP_SIZE, WGMMA_COLUMNS

WGMMA: Final = "wgmma"
MMA_SYNC: Final = "mma.sync"
FMA: Final = "fma"
PTX_OPERANDS = {
    "f16": "f16",
    "bf16": "bf16",
    "f32": "tf32",
    "f64": "f64",
    "i8": "s8",
    "f8E4M3FN": "e4m3",
    "f8E5M2": "e5m2",
}
FMA_RUN = 4
REGISTERS_BESIDE_WGMMA = 30


def wgmma_width(columns: int, threads: int = WARP_SIZE) -> int | None:
    """The n of the instructions that cover these columns. If there are several, each must start on a panel.

    `ptxas` can spill between two instructions, but each must fit the registers that a block of `threads` leaves it.
    """
    most = min(2 * (REGISTERS_PER_BLOCK // threads - REGISTERS_BESIDE_WGMMA), WGMMA_COLUMNS)
    return (
        columns if columns <= most else next((n for n in (256, 192, 128, 64) if n <= most and columns % n == 0), None)
    )


def _thread_modes(fragment: Layout, rows: int, row_axis: int = 0) -> list[Mode]:
    """An atom counts down the columns of its operand."""
    return [
        Mode(extent, row_axis, stride) if stride < rows else Mode(extent, 1 - row_axis, stride // rows)
        for extent, stride in fragment[0].flat_modes
    ]


@dataclass(frozen=True)
class Tiling:
    """`grid` counts the units (warpgroups, warps, or threads for fma) along m and n. Any others repeat their work."""

    unit: Literal["wgmma", "mma.sync", "fma"]
    element: str
    shape: tuple[int, int, int]
    grid: tuple[int, int]
    threads: int
    k_run: int = 0
    """If not zero, k is reordered alike in both operands, so that each thread holds runs of this many elements."""

    @cached_property
    def atom(self) -> MmaAtom:
        if self.unit == WGMMA:
            return wgmma_atom(PTX_OPERANDS[self.element], wgmma_width(self.shape[1] // self.grid[1], self.threads) or 0)
        return mma_sync_atom(PTX_OPERANDS[self.element])

    @property
    def depth(self) -> int:
        """How much of k one step takes."""
        return FMA_RUN if self.unit == FMA else 4 * self.k_run or self.atom.shape[2]

    def _along_k(self, modes: list[Mode], k_axis: int) -> list[Mode]:
        return [mode._replace(stride=self.k_run) if self.k_run and mode.axis == k_axis else mode for mode in modes]

    def _layout(self, shape: tuple[int, int], inner: list[Mode], kept_axes: tuple[int, ...]) -> RegisterLayout:
        (m, n, _), (down, across) = self.shape, self.grid
        if self.unit == FMA:
            outer = [Mode(across, 1, math.gcd(FMA_RUN, n // across)), Mode(down, 0, 1)]
        else:
            rows, columns, _ = self.atom.shape
            outer = [Mode(down, 0, rows), Mode(across, 1, n // across if self.unit == WGMMA else columns)]
        modes = inner + [mode if mode.axis in kept_axes else Mode(mode.extent) for mode in outer]
        used = math.prod(mode.extent for mode in modes)
        assert self.threads % used == 0 and self.threads % WARP_SIZE == 0 and m % down == 0
        return RegisterLayout(shape, [*modes, Mode(self.threads // used)])

    @cached_property
    def accumulator(self) -> RegisterLayout:
        inner = [] if self.unit == FMA else _thread_modes(self.atom.c, self.atom.shape[0])
        return self._layout(self.shape[:2], inner, (0, 1))

    def a(self, depth: int) -> RegisterLayout:
        """Of the first `depth` columns of A, in registers."""
        inner = [] if self.unit == FMA or self.atom.a is None else _thread_modes(self.atom.a, self.atom.shape[0])
        return self._layout((self.shape[0], depth), self._along_k(inner, 1), (0,))

    def b(self, depth: int) -> RegisterLayout:
        inner = [] if self.unit == FMA or self.atom.b is None else _thread_modes(self.atom.b, self.atom.shape[1], 1)
        return self._layout((depth, self.shape[1]), self._along_k(inner, 0), (1,))

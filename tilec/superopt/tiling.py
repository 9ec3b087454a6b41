"""Sizes for a kernel's parallel dimensions, and the tiles that follow from them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tilec import cdiv, next_power_of_2
from tilec.dtypes import DType
from tilec.ops.operands import Operand
from tilec.runtime.machine import Machine
from tilec.superopt.lowering import SPLIT, Kernel
from tilec.superopt.program import Extents
from tilec.superopt.terms import Stage, Term, extent_symbol, spanned
from tilec.targets import WARP_SIZE

_MOST_DEFERRED_REGISTERS = 32


class Sizes(NamedTuple):
    spans: tuple[int, ...]
    """How much of each grid axis a block has, in the order of their names."""
    splits: int = 1
    trips: int = 1
    warps: int = 4
    stages: int = 1
    transposed: bool = False
    """Whether each dot is computed as its transpose, which gives a product with few rows to wgmma."""


class Setting(NamedTuple):
    """What a kernel is to run on."""

    extents: Extents
    arrays: Mapping[str, Operand]
    dtype: DType
    """That of a dot's operands."""
    machine: Machine


class Dot(NamedTuple):
    left: Term
    right: Term
    rows: str
    columns: str


class Tiling:
    """An axis whose tile has extent 1 is no dimension of it: its index is a scalar."""

    def __init__(self, kernel: Kernel, sizes: Sizes, setting: Setting) -> None:
        self.kernel, self.sizes, self.setting = kernel, sizes, setting
        self.extents = {axis: setting.extents[extent_symbol(axis)] for axis in kernel.axes}
        self.spans = self.extents | dict(zip(sorted(kernel.grid), sizes.spans))
        self.steps = {}
        for axis in kernel.split:
            self.spans[axis] = next_power_of_2(cdiv(self.extents[axis], sizes.splits))
        for axis in kernel.loop:
            share = cdiv(self.extents[axis], sizes.splits if axis in kernel.split else 1)
            self.steps[axis] = next_power_of_2(cdiv(share, sizes.trips))
            if axis in kernel.split:
                self.spans[axis] = self.steps[axis] * sizes.trips
        self.grid = {axis: cdiv(self.extents[axis], self.spans[axis]) for axis in sorted(kernel.grid)}
        """The size of each grid dimension."""
        if kernel.split:
            self.grid = {SPLIT: sizes.splits, **self.grid}
        self.blocks = math.prod(self.grid.values())
        self.threads = sizes.warps * WARP_SIZE
        self._in_loop = self.spans | self.steps

    def lengths(self, stage: Stage) -> dict[str, int]:
        return self._in_loop if stage == Stage.LOOP else self.spans

    def elements(self, term: Term) -> int:
        return math.prod(map(self.lengths(term.stage).__getitem__, term.axes))

    def is_ragged(self, axis: str, stage: Stage) -> bool:
        """Whether tiles reach past its end."""
        is_stepped = stage == Stage.LOOP and axis in self.steps
        reach = self.steps[axis] * self.sizes.trips if is_stepped else self.spans[axis]
        return reach * (self.sizes.splits if axis in self.kernel.split else self.grid.get(axis, 1)) > self.extents[axis]

    def dot(self, term: Term) -> Dot | None:
        """None unless it is a matmul of two matrices."""
        lengths = self.lengths(term.stage)
        if term.op != "matmul" or lengths[term.detail] == 1:
            return None
        first, second = ([a for a in arg.axes if lengths[a] > 1 and a != term.detail] for arg in term.args)
        if len(first) != 1 or len(second) != 1 or first == second:
            return None
        if (first < second) == self.sizes.transposed:
            return Dot(term.args[1], term.args[0], second[0], first[0])
        return Dot(term.args[0], term.args[1], first[0], second[0])

    def is_deferred(self, term: Term) -> bool:
        """Whether a sum waits until after the loop, so that no trip has to exchange values among threads."""
        return (
            (term.op == "sum" or (term.op == "matmul" and not self.dot(term)))
            and self.sizes.trips > 1
            and [user.op for user in self.kernel.users[term]] == ["accumulate"]
            and math.prod(map(self._in_loop.__getitem__, spanned(term))) <= _MOST_DEFERRED_REGISTERS * self.threads
        )

    def __str__(self) -> str:
        sizes = self.sizes
        parts = [" ".join(f"{axis}={self.spans[axis]}" for axis in sorted(self.kernel.grid))]
        parts += [f"{sizes.splits} splits"] * bool(self.kernel.split)
        parts += [f"{axis}={sizes.trips}x{step} in the loop" for axis, step in sorted(self.steps.items())] * (
            sizes.trips > 1
        )
        parts += [f"{sizes.warps} warps", *[f"{sizes.stages} stages"] * (sizes.stages > 1)]
        return ", ".join(filter(None, [*parts, "transposed" * sizes.transposed]))

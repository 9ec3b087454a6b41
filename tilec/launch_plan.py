"""What a launch must know about a compiled kernel. Plain data: using it needs neither MLIR nor LLVM."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

Grid: TypeAlias = tuple[int, int, int]
Formula: TypeAlias = int | Sequence[Any]
"""An integer, `("argument", index)`, or `(operator, formula, formula)`."""

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "mul": operator.mul,
    "div": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "min": min,
    "max": max,
}
MAX_MAP_EXTENT = 2**31 - 1
_MAX_MAP_STRIDE = 2**40
_MAX_TILE_SPAN = 2**30
"""In bytes. A box slides back by up to a tile, and the slide has a range."""


def evaluate(formula: Formula, arguments: Sequence[Any]) -> int:
    if isinstance(formula, int):
        return formula
    if formula[0] == "argument":
        return int(arguments[formula[1]])
    return _OPERATORS[formula[0]](evaluate(formula[1], arguments), evaluate(formula[2], arguments))


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`, innermost dimension first. Strides are bytes, from dimension 1 on."""

    address: int
    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int

    @property
    def is_encodable(self) -> bool:
        return (
            self.address > 0
            and self.address % 16 == 0
            and all(0 < extent <= MAX_MAP_EXTENT for extent in self.extents)
            and all(0 < stride < _MAX_MAP_STRIDE and stride % 16 == 0 for stride in self.strides)
            and self.extents[1] * self.strides[0] < _MAX_TILE_SPAN
        )


@dataclass(frozen=True)
class TensorMapPlan:
    """A tensor map as a function of the kernel's arguments."""

    address: Formula
    element_bytes: int
    extents: Sequence[Formula]
    strides: Sequence[Formula]
    box: Sequence[int]
    swizzle: int

    def bind(self, arguments: Sequence[Any]) -> TensorMap:
        extents = tuple(min(evaluate(extent, arguments), MAX_MAP_EXTENT) for extent in self.extents)
        strides = tuple(evaluate(stride, arguments) for stride in self.strides)
        address = evaluate(self.address, arguments)
        return TensorMap(address, self.element_bytes, extents, strides, tuple(self.box), self.swizzle)


@dataclass(frozen=True)
class LaunchPlan:
    """The entry point takes the kernel's arguments, then its tensor maps, then, if persistent, the grid as 3 x i32."""

    name: str
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    """Blocks in a cluster, along x."""
    blocks_per_program: int = 1
    persistent: bool = False
    grid_rank: int = 3
    """A persistent kernel takes the grid's later axes to have extent 1."""
    tensor_maps: Sequence[TensorMapPlan] = ()
    not_negative: Sequence[int] = ()
    """The arguments that were assumed so."""

    def refused_feature(self, arguments: Sequence[Any], grid: Grid) -> str | None:
        """The option to turn off, and compile again without, if this variant cannot serve the launch."""
        if any(arguments[index] < 0 for index in self.not_negative):
            return "natural_arguments"
        try:
            if not all(plan.bind(arguments).is_encodable for plan in self.tensor_maps):
                return "tma"
        except ZeroDivisionError:
            return "tma"
        if self.persistent and (math.prod(grid) >= 2**30 or math.prod(grid[self.grid_rank :]) > 1):
            return "persistent"
        if self.persistent and math.prod(grid) % self.cluster:
            return "multicast"
        return None

    def extra_parameters(self, arguments: Sequence[Any], grid: Grid) -> list[TensorMap | int]:
        return [*(plan.bind(arguments) for plan in self.tensor_maps), *(grid if self.persistent else ())]

    def blocks(self, grid: Grid, resident_blocks: int) -> Grid:
        """The grid of blocks that runs a grid of programs, on a device that holds `resident_blocks` at once."""
        if self.persistent:
            return min(math.prod(grid), max(resident_blocks // self.cluster, 1) * self.cluster), 1, 1
        return grid[0] * self.blocks_per_program, grid[1], grid[2]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> LaunchPlan:
        fields = json.loads(text)
        return LaunchPlan(**{**fields, "tensor_maps": [TensorMapPlan(**plan) for plan in fields["tensor_maps"]]})

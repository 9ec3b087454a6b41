"""What a launch must know about a compiled kernel. Plain data: using it needs neither MLIR nor LLVM."""

from __future__ import annotations

import functools
import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

Grid: TypeAlias = tuple[int, int, int]
Formula: TypeAlias = int | Sequence[Any]
"""An integer, `("argument", index)`, `("program", axis)`, `("programs", axis)` or `(operator, formula, formula)`.

Operators do not wrap. `("signed", x, bits)` is `x` as a signed integer of that width holds it.
"""

_LEAVES = ("argument", "program", "programs")
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "mul": operator.mul,
    "div": lambda a, b: abs(a) // abs(b) * (1 - 2 * ((a < 0) != (b < 0))),
    "min": lambda a, b: (a + b - abs(a - b)) // 2,
    "max": lambda a, b: (a + b + abs(a - b)) // 2,
    "signed": lambda a, bits: a - (((a >> (bits - 1)) + 1) >> 1 << bits),
}
_FITS_INT64 = 2**61
"""With room for the sums inside `min` and `max`."""
MAX_GRID = 2**31 - 1, 65535, 65535
MOST_CHECKED_PROGRAMS = 2**22
MAX_PERSISTENT_PROGRAMS = 2**30
MAX_MAP_EXTENT = 2**31 - 1
MAX_MAP_STRIDE = 2**40
MAX_TILE_SPAN = 2**30
"""In bytes. A box slides back by up to a tile, and the slide has a range."""


def combined(name: str, left: Formula, right: Formula) -> Formula:
    """The formula `(name, left, right)`, folded where that is easy."""
    if isinstance(left, int) and isinstance(right, int):
        return int(_OPERATORS[name](left, right))
    return left if right == {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(name) else (name, left, right)


def size_of_formula(formula: Formula) -> int:
    return 1 if isinstance(formula, int) or formula[0] in _LEAVES else 1 + sum(map(size_of_formula, formula[1:]))


def evaluate(
    formula: Formula, arguments: Sequence[Any] | Mapping[int, int], programs: Sequence[Any] = (), grid: Grid = (1, 1, 1)
) -> Any:
    """An integer, or an array of them if the ids in `programs` are arrays."""
    if isinstance(formula, int):
        return formula
    if formula[0] == "argument":
        return int(arguments[formula[1]])
    if formula[0] in _LEAVES:
        return (programs if formula[0] == "program" else grid)[formula[1]]
    return _OPERATORS[formula[0]](*(evaluate(operand, arguments, programs, grid) for operand in formula[1:]))


def leaves(formulas: Sequence[Formula], kind: str) -> set[int]:
    nested = [formula for formula in formulas if not isinstance(formula, int)]
    return set().union(*({formula[1]} if formula[0] == kind else leaves(formula[1:], kind) for formula in nested))


def _bounds(formula: Formula, arguments: Sequence[Any] | Mapping[int, int], grid: Grid) -> tuple[int, int]:
    """No program's value is outside these. They spare most launches a look at every program."""
    if isinstance(formula, int) or formula[0] in ("argument", "programs"):
        return (value := evaluate(formula, arguments, grid=grid)), value
    if formula[0] == "program":
        return 0, grid[formula[1]] - 1
    left, right = _bounds(formula[1], arguments, grid), _bounds(formula[2], arguments, grid)
    if formula[0] == "signed":
        half, (low, high) = 1 << (right[0] - 1), (_OPERATORS["signed"](end, right[0]) for end in left)
        return (low, high) if high - low == left[1] - left[0] else (-half, half - 1)
    if formula[0] == "and" or (formula[0] == "div" and right[0] <= 0 <= right[1]):
        largest = 2 * max(map(abs, (*left, *right))) + 1
        return -largest, largest
    corners = [_OPERATORS[formula[0]](a, b) for a in left for b in right]
    return min(corners), max(corners)


def _may_divide_by_zero(formula: Formula, arguments: Sequence[Any], grid: Grid) -> bool:
    if isinstance(formula, int) or formula[0] in _LEAVES:
        return False
    if formula[0] == "div" and math.prod(_bounds(formula[2], arguments, grid)) <= 0:
        return True
    return any(_may_divide_by_zero(part, arguments, grid) for part in formula[1:])


def _fits_int64(formula: Formula, arguments: Mapping[int, int], grid: Grid) -> bool:
    parts = () if isinstance(formula, int) or formula[0] in _LEAVES else formula[1:]
    is_small = max(map(abs, _bounds(formula, arguments, grid))) < _FITS_INT64
    return is_small and all(_fits_int64(part, arguments, grid) for part in parts)


@functools.lru_cache(maxsize=1024)
def _never_negative(formula_json: str, arguments: tuple[tuple[int, int], ...], grid: Grid) -> bool:
    """Looks at every program."""
    formula, values = json.loads(formula_json), dict(arguments)
    read = leaves([formula], "program")
    extents = [extent if axis in read else 1 for axis, extent in enumerate(grid)]
    if math.prod(extents) > MOST_CHECKED_PROGRAMS:
        return False
    kind = np.int64 if _fits_int64(formula, values, grid) else object
    programs = [ids.astype(kind) for ids in np.indices(extents, sparse=True)]
    try:
        with np.errstate(all="raise"):
            return bool(np.all(evaluate(formula, values, programs, grid) >= 0))
    except ArithmeticError:
        return False


def is_mappable(address: int) -> bool:
    return address > 0 and address % 16 == 0


@dataclass(frozen=True)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`, innermost dimension first. Strides are bytes, from dimension 1 on."""

    address: int
    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    summed: str = ""
    """The type of its elements, if TMA adds to them. Otherwise only their width matters."""

    @property
    def is_encodable(self) -> bool:
        return (
            is_mappable(self.address)
            and all(0 < extent <= MAX_MAP_EXTENT for extent in self.extents)
            and all(0 < stride < MAX_MAP_STRIDE and stride % 16 == 0 for stride in self.strides)
            and math.prod((*self.extents[1:2], *self.strides[:1])) < MAX_TILE_SPAN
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
    summed: str = ""

    def bind(self, arguments: Sequence[Any]) -> TensorMap:
        extents = tuple(min(evaluate(extent, arguments), MAX_MAP_EXTENT) for extent in self.extents)
        strides = tuple(evaluate(stride, arguments) for stride in self.strides)
        address = evaluate(self.address, arguments)
        return TensorMap(address, self.element_bytes, extents, strides, tuple(self.box), self.swizzle, self.summed)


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
    not_negative: Sequence[Formula] = ()
    """What the compiler assumed to be so, in every program."""
    programs_per_block: int = 1
    """If more than one, each warp runs a program. The kernel takes the grid as a persistent one does."""
    budget: str = "fixed"
    """How its PTX's budget of registers may move after `ptxas` has run: "looser"; "near", which also allows one block
    more if nothing then spills; "next", which does so where a block is a large share, and lets a second one spill a
    little; or in "any" way."""
    follows_grid: bool = False
    """Whether its code may differ with the option `few_programs`."""

    def has_mappable_addresses(self, arguments: Sequence[Any]) -> bool:
        try:
            return all(is_mappable(evaluate(plan.address, arguments)) for plan in self.tensor_maps)
        except ZeroDivisionError:
            return False

    @property
    def size_arguments(self) -> set[int]:
        """The positions of those that it depends on, other than through its tensor maps' addresses."""
        sizes = [size for plan in self.tensor_maps for size in (*plan.extents, *plan.strides)]
        return leaves([*sizes, *self.not_negative], "argument")

    def assumptions_hold(self, arguments: Sequence[Any], grid: Grid) -> bool:
        for formula in self.not_negative:
            if _bounds(formula, arguments, grid)[0] < 0 or _may_divide_by_zero(formula, arguments, grid):
                read = tuple([(index, arguments[index]) for index in sorted(leaves([formula], "argument"))])
                if not _never_negative(json.dumps(formula), read, grid):
                    return False
        return True

    def refused_feature(self, arguments: Sequence[Any], grid: Grid) -> str | None:
        """The option to turn off, and compile again without, if this variant cannot serve the launch."""
        if not self.assumptions_hold(arguments, grid):
            return "natural_arguments"
        try:
            if not all(plan.bind(arguments).is_encodable for plan in self.tensor_maps):
                return "tma"
        except ZeroDivisionError:
            return "tma"
        if self.persistent and (math.prod(grid) >= MAX_PERSISTENT_PROGRAMS or math.prod(grid[self.grid_rank :]) > 1):
            return "persistent"
        if (math.prod(grid) if self.persistent else grid[0] * self.blocks_per_program) % self.cluster:
            return "multicast"
        return None

    def extra_parameters(self, arguments: Sequence[Any], grid: Grid) -> list[TensorMap | int]:
        return [*(plan.bind(arguments) for plan in self.tensor_maps), *(grid if self.persistent else ())]

    def blocks(self, grid: Grid, resident_blocks: int) -> Grid:
        """The grid of blocks that runs a grid of programs, on a device that holds `resident_blocks` at once."""
        if self.programs_per_block > 1:
            return -(-math.prod(grid) // self.programs_per_block), 1, 1
        if self.persistent:
            return min(math.prod(grid), max(resident_blocks // self.cluster, 1) * self.cluster), 1, 1
        return grid[0] * self.blocks_per_program, grid[1], grid[2]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> LaunchPlan:
        return LaunchPlan.from_fields(json.loads(text))

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> LaunchPlan:
        return LaunchPlan(**{**fields, "tensor_maps": [TensorMapPlan(**plan) for plan in fields["tensor_maps"]]})

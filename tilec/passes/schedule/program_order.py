"""The order in which a persistent kernel's blocks take its programs. Any order gives the same results.

Where one load follows only the grid's first axis and another follows the second, as a matmul's do, consecutive programs
form a rectangular *patch* and share operands in L2.

Where programs loop for longer along one axis, as under a causal mask, they are dealt in *rounds* of one for each block,
and every other round goes backwards. That evens out the blocks' work only where length changes steadily from one
program to the next. So the programs are sorted by length within *bands* of a few heads, which L2 can hold. Bands rise
and fall in turn, and the last one ends with its shortest programs.
"""

from functools import partial, reduce

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import Copy, TmaLoad
from tilec.ir.ops import ProgramId
from tilec.ir.rewrite import BackwardSlice
from tilec.ir.traverse import applies, is_elementwise, walk
from tilec.ir.types import bits_of
from tilec.ir.upstream import For, Function, Loop

_PATCH_HEIGHT = 16
_ROUNDS_IN_A_BAND = 4
"""With fewer, the turns between bands leave the blocks uneven. With more, a band's operands outgrow L2."""
_FEWEST_SHARING = 4
"""Fewer programs that read the same keys would be bound by memory, if L2 cannot keep those for the next round."""

add, subtract, multiply = (partial(builder.arith, name) for name in ("addi", "subi", "muli"))


class ProgramOrder:
    def __init__(self, kernel: Op, trips: BackwardSlice, may_balance: bool) -> None:
        """`trips` is what decides how often the kernel's dots run."""
        uneven_axes = sorted(axes_in(trips)) if may_balance else []
        self._slopes = {axis: _direction(slopes_along(axis, trips)) for axis in uneven_axes}
        followed = [axes_in(BackwardSlice([op])) - {2} for op in walk(kernel, TmaLoad, Copy)]
        self._in_patches = {0} in followed and any(1 in axes for axes in followed)

    def position(self, index: ir.Value, blocks: ir.Value, total: ir.Value, grid: list[ir.Value]) -> list[ir.Value]:
        """It does not read the block's id, as `multicast` reuses it for the other block."""
        if not self._slopes:
            return _position(index, grid, self._in_patches)
        to_go = _from_the_end(index, blocks, total)
        # Along the last axis, programs are sorted as they are.
        sloped = [axis for axis in range(len(grid) - 1) if self._slopes.get(axis)]
        position = _in_bands(to_go, blocks, total, grid, sloped[0]) if sloped else _position(to_go, grid)
        return [mirrored(at, grid[axis]) if self._slopes.get(axis) == -1 else at for axis, at in enumerate(position)]


def product(extents: list[ir.Value]) -> ir.Value:
    return reduce(multiply, extents)


def axes_in(needed: BackwardSlice) -> set[int]:
    return {op.axis for op in needed.ops if isinstance(op, ProgramId)}


def innermost_loops(trips: BackwardSlice) -> list[Op]:
    """An outer loop is more likely a stride over the grid, which gives each program as much."""
    return [op for op in _in_order(trips) if isinstance(op, Loop) and trips.ops.isdisjoint(walk(op, Loop))]


def slopes_along(axis: int, trips: BackwardSlice) -> list[int | None]:
    """For each innermost loop, the sign with which the id enters its trips. None if it does not, loads aside."""
    signs: dict[ir.Value, int] = {}
    for op in _in_order(trips):
        if isinstance(op, ProgramId) and op.axis == axis:
            signs[op.result] = 1
        elif is_elementwise(op) and bits_of(op.results[0]) > 1 and not signs.keys().isdisjoint(op.operands):
            terms = [signs.get(operand, 0) for operand in op.operands]
            signs[op.results[0]] = _sign(terms[0] - terms[1] if applies(op, "subi") else sum(terms))
    return [signs.get(loop.stop) if isinstance(loop, For) else 0 for loop in innermost_loops(trips)]


def _in_order(needed: BackwardSlice) -> list[Op]:
    kernel = next(op for op in needed.ops if isinstance(op, Function))
    return [op for op in walk(kernel) if op in needed.ops]


def _direction(slopes: list[int | None]) -> int:
    """-1 if later programs seem to loop for less long, 0 if for just as long, or else 1."""
    known = [slope for slope in slopes if slope is not None]
    return 0 if not known else -1 if sum(known) < 0 else 1


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)


def split(index: ir.Value, extent: ir.Value) -> tuple[ir.Value, ir.Value]:
    return builder.arith("divui", index, extent), builder.arith("remui", index, extent)


def parts(count: ir.Value, size: ir.Value) -> ir.Value:
    """Rounds up, and cannot overflow."""
    return add(builder.arith("divui", subtract(count, 1), size), 1)


def mirrored(index: ir.Value, extent: ir.Value) -> ir.Value:
    return subtract(subtract(extent, 1), index)


def _mirrored_if_odd(count: ir.Value, index: ir.Value, extent: ir.Value) -> ir.Value:
    return builder.select(builder.compare("ne", builder.arith("andi", count, 1), 0), mirrored(index, extent), index)


def _from_the_end(index: ir.Value, blocks: ir.Value, total: ir.Value) -> ir.Value:
    """How many programs come after this one in serpentine order. The last round may be short, so it goes forwards."""
    round_, block = split(index, blocks)
    rounds_to_go = mirrored(round_, parts(total, blocks))
    return mirrored(add(subtract(index, block), _mirrored_if_odd(rounds_to_go, block, blocks)), total)


def _in_bands(index: ir.Value, blocks: ir.Value, total: ir.Value, grid: list[ir.Value], axis: int) -> list[ir.Value]:
    """A *head* is a place on all the other axes."""
    others = grid[:axis] + grid[axis + 1 :]
    heads = product(others)
    # Of one head's programs, only one in `_ROUNDS_IN_A_BAND` run at once, and they alone share its loads.
    is_banded = builder.compare("sge", grid[axis], _FEWEST_SHARING * _ROUNDS_IN_A_BAND)
    width = builder.select(is_banded, parts(heads, parts(total, multiply(blocks, _ROUNDS_IN_A_BAND))), 1)
    band, index = split(index, multiply(width, grid[axis]))
    first = multiply(band, width)
    rank, head = split(index, builder.arith("minui", subtract(heads, first), width))
    position = _position(add(first, head), others)
    rank = _mirrored_if_odd(builder.select(is_banded, band, 0), rank, grid[axis])
    return [*position[:axis], rank, *position[axis:]]


def _position(index: ir.Value, grid: list[ir.Value], in_patches: bool = False) -> list[ir.Value]:
    if len(grid) == 1:
        return [index]
    if len(grid) == 3 or not in_patches:
        last, index = split(index, product(grid[:-1]))
        return [*_position(index, grid[:-1], in_patches), last]
    band, index = split(index, multiply(grid[1], _PATCH_HEIGHT))
    top = multiply(band, _PATCH_HEIGHT)
    y, x = split(index, builder.arith("minui", subtract(grid[0], top), _PATCH_HEIGHT))
    return [add(top, x), y]

"""Ends a launch with its shortest programs, where they loop for longer along one axis, as under a causal mask.

    %id = tile.program_id {axis = 0}  ->  %block = tile.program_id {axis = 0}
                                          %id = scf.if %is_in_last_band { by falling length } else { %block }

The hardware starts blocks in the order of their ids, as room comes free. That keeps it full until the last ones, but a
long program that starts then runs on alone. So the last *band* of heads is sorted by length. A *head* is a place on the
axes after the uneven one. Earlier heads keep their order, and their programs still share operands in L2.
"""

from collections.abc import Callable
from functools import partial, reduce

from mlir import ir

from tilec.analysis.memory import Memory
from tilec.analysis.strategy import control_around, has_own_schedule, why_one_block_each
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import AnyMma
from tilec.ir.hardware import PERSISTENT, PLANNED_BLOCKS, blocks_per_program
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Assert, GridDependency, Load, NumPrograms, ProgramId
from tilec.ir.rewrite import BackwardSlice, ValueMap, clone, replace, sweep
from tilec.ir.traverse import ancestors, is_pure, ops_in, walk
from tilec.ir.upstream import For, Function, Loop
from tilec.passes.registry import tile_pass
from tilec.passes.schedule.program_order import (
    add,
    axes_in,
    innermost_loops,
    mirrored,
    multiply,
    parts,
    product,
    slopes_along,
    split,
    subtract,
)

_ROUNDS_IN_THE_BAND = 2
"""Times the blocks that run at once. By simulation, the launch then ends within 6% of perfect balance."""


@tile_pass
def start_longest_first(module: ir.Module) -> None:
    """Sort the last programs of a kernel that is not persistent by their length."""
    kernel = kernel_of(module)
    if PERSISTENT in module.operation.attributes or blocks_per_program(module) > 1 or has_own_schedule(kernel):
        return
    trips = control_around(walk(kernel, AnyMma), Loop)
    if not (axes := sorted(axes_in(trips))) or why_one_block_each(module):
        return
    slopes = {axis: sum(slope or 0 for slope in slopes_along(axis, trips)) for axis in axes}
    axis, loops = next(filter(slopes.get, axes), axes[0]), innermost_loops(trips)
    lengths = set() if slopes[axis] else _ops_for_lengths(module, kernel, loops)
    if not slopes[axis] and not lengths:
        if any(isinstance(op, Load) for op in trips.ops):
            remark(module, kernel, "programs start in the grid's order, as it is not known which are longest")
        return
    ids = walk(kernel, ProgramId)
    band = _ROUNDS_IN_THE_BAND * options_of(module).gpu.multiprocessors * attribute(module.operation, PLANNED_BLOCKS, 1)
    with ir.InsertionPoint.at_block_begin(kernel.body), kernel.location:
        grid = [NumPrograms(each).result for each in range(1 + max(op.axis for op in ids))]
        if lengths:
            first, last = (_length(kernel.body, lengths, _corner(grid, axis, end), {}) for end in (False, True))
            is_uneven, rises = builder.compare("ne", last, first), builder.compare("sgt", last, first)
        else:
            is_uneven, rises = builder.constant(1, "i1"), builder.constant(slopes[axis] > 0, "i1")
        position = _sorted_in_last_band(grid, axis, band, is_uneven, rises)
    for id_ in ids:
        replace(id_, [position[id_.axis]])
    remark(module, kernel, f"the last programs start longest first, along axis {axis}")
    sweep(kernel)


def _ops_for_lengths(module: ir.Module, kernel: Function, loops: list[Op]) -> set[Op]:
    """Those that load and compute the loops' bounds, if any program could repeat them for any other, and agree."""
    needed, memory = BackwardSlice(loops), cached(Memory, module)
    ops, nest = needed.ops - {kernel}, {op for loop in loops for op in (loop, *ancestors(loop)) if isinstance(op, For)}
    loads = {op for op in ops if isinstance(op, Load) and not op.volatile and not memory.clobberers(op, kernel)}
    is_carried = any(value in needed.values for loop in nest for value in (*loop.carried, *loop.results))
    is_guarded = walk(kernel, GridDependency, Assert)
    return ops if loads and not is_carried and not is_guarded and all(map(is_pure, ops - loads - nest)) else set()


def _corner(grid: list[ir.Value], axis: int, is_last: bool) -> list[ir.Value]:
    """The first or the last program of the last head."""
    return [subtract(n, 1) if is_last or each != axis else builder.constant(0) for each, n in enumerate(grid)]


def _length(block: ir.Block, ops: set[Op], position: list[ir.Value], values: ValueMap) -> ir.Value:
    """The trips that the program at a position makes. Of an outer loop, only the first counts."""
    total = builder.constant(0)
    for op in [op for op in ops_in(block) if op in ops]:
        if isinstance(op, ProgramId):
            values[op.result] = position[op.axis]
        elif not isinstance(op, For):
            clone(op, values)
        elif ops.isdisjoint(walk(op, For)):
            total = add(total, builder.resize(values.get(op.stop, op.stop), total.type))
        else:
            start, stop = (values.get(bound, bound) for bound in (op.start, op.stop))
            inner = partial(_length, op.body, ops, position, values | {op.index: start})
            total = add(total, _or_zero(builder.compare("slt", start, stop), inner))
    return total


def _or_zero(condition: ir.Value, compute: Callable[[], ir.Value]) -> ir.Value:
    zero = builder.constant(0)
    return builder.if_else(condition, lambda: [compute()], lambda: [zero], [zero.type]).result


def _sorted_in_last_band(
    grid: list[ir.Value], axis: int, band: int, is_uneven: ir.Value, rises: ir.Value
) -> list[ir.Value]:
    """Where this block works. The band has at least `band` programs, or all of them. Counts are unsigned."""
    given = [ProgramId(each).result for each in range(len(grid))]
    place, extent, outer = given[axis], grid[axis], grid[axis + 1 :]
    if not outer:
        return [*given[:axis], builder.select(rises, mirrored(place, extent), place)]
    heads = product(outer)
    head = given[-1] if len(outer) == 1 else add(given[1], multiply(given[2], grid[1]))
    width = builder.arith("minui", reduce(parts, grid[: axis + 1], builder.constant(band)), heads)
    first = subtract(heads, width)

    def by_length() -> list[ir.Value]:
        rank, within = split(add(multiply(subtract(head, first), extent), place), width)
        moved = add(first, within)
        others = [moved] if len(outer) == 1 else split(moved, grid[1])[::-1]
        return [builder.select(rises, mirrored(rank, extent), rank), *others]

    is_sorted = builder.arith("andi", is_uneven, builder.compare("uge", head, first))
    branch = builder.if_else(is_sorted, by_length, lambda: given[axis:], [each.type for each in given[axis:]])
    return [*given[:axis], *branch.results]

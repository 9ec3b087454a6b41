"""Launches only as many blocks as the GPU holds at once, and has each loop over programs.

    %id = tile.program_id {axis = 0}  ->  %first = tile.block_id
    body                                  %blocks = tile.num_blocks
                                          scf.for %id = %first to %programs step %blocks { body } {tile.programs = true}

The compiler chooses the order of programs. Where one load follows only the grid's first axis and another follows the
second, as a matmul's do, consecutive programs form a rectangular patch and share operands in L2. Where later programs
loop for longer, as under a causal mask, they go first, in serpentine order so that the blocks finish together.

Where the plan puts several programs in a block, each warp counts as a block here, and the launch starts enough for all.
"""

from functools import partial, reduce

from mlir import ir

from tilec.analysis.strategy import control_around, rings_for_producer, why_one_block_each
from tilec.ir import builder
from tilec.ir.declare import Op, set_attribute
from tilec.ir.gpu_ops import AnyMma, BlockId, Copy, NumBlocks, Ring, TmaLoad
from tilec.ir.hardware import GRID_RANK, PERSISTENT, PROGRAMS, blocks_per_program, programs_per_block
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Load, NumPrograms, ProgramId
from tilec.ir.rewrite import BackwardSlice, replace, sweep
from tilec.ir.traverse import ops_in, terminator, walk
from tilec.ir.upstream import Loop
from tilec.passes.registry import Invariant, tile_pass

_PATCH_HEIGHT = 16


def _not_yet_packed(module: ir.Module) -> Op | None:
    return (
        kernel_of(module) if programs_per_block(module) > 1 and PERSISTENT not in module.operation.attributes else None
    )


@tile_pass(ensures=Invariant("a program id for each warp of a block that holds several", _not_yet_packed))
def make_persistent(module: ir.Module) -> None:
    """Loop over program ids in as many blocks as run at once."""
    kernel, wanted = kernel_of(module), options_of(module).persistent
    wanted = True if programs_per_block(module) > 1 else wanted
    if wanted is False or blocks_per_program(module) > 1 or not (wanted or rings_for_producer(module)):
        return
    trips = control_around(walk(kernel, AnyMma), Loop)
    if reason := _why_not(module, trips, bool(wanted)):
        remark(module, kernel, f"not persistent, as {reason}")
        return
    uneven_axes = _axes(trips) if programs_per_block(module) == 1 else set()
    followed = [_axes(BackwardSlice([op])) - {2} for op in walk(kernel, TmaLoad, Copy)]
    in_patches = {0} in followed and any(1 in axes for axes in followed) and not uneven_axes
    body = kernel.body
    ops, ids = [op for op in ops_in(body)[:-1] if not isinstance(op, Ring)], walk(kernel, ProgramId)
    rank = 1 + max((op.axis for op in ids), default=0)
    with ir.InsertionPoint(terminator(body)), kernel.location:
        grid = [NumPrograms(axis).result for axis in range(rank)]
        total = _product(grid)
        block, blocks = BlockId().result, NumBlocks().result
        loop = builder.for_loop(block, total, blocks, [], lambda _: [])
    set_attribute(loop, PROGRAMS, True)
    set_attribute(module.operation, PERSISTENT, True)
    set_attribute(module.operation, GRID_RANK, rank)
    with builder.before(end := terminator(loop.body)):
        index = loop.index
        position = _position(_serpentine(index, blocks, total) if uneven_axes else index, grid, in_patches)
        for axis in uneven_axes:
            position[axis] = builder.arith("subi", builder.arith("subi", grid[axis], 1), position[axis])
    for op in ops:
        op.move_before(end)
    for id_ in ids:
        replace(id_, [position[id_.axis]])
    if programs_per_block(module) == 1:
        remark(module, kernel, "persistent")
    sweep(kernel)


def _axes(needed: BackwardSlice) -> set[int]:
    return {op.axis for op in needed.ops if isinstance(op, ProgramId)}


def _why_not(module: ir.Module, trips: BackwardSlice, is_forced: bool) -> str | None:
    if reason := why_one_block_each(module):
        return reason
    if any(isinstance(op, Load) for op in trips.ops) and not is_forced:
        return "the length of its loops comes from memory, so the hardware balances them better"
    return None


def _serpentine(index: ir.Value, blocks: ir.Value, total: ir.Value) -> ir.Value:
    """Reverses every other round. It does not read the block's id, as `multicast` reuses it for the other block."""
    turn, block = _split(index, blocks)
    end = builder.arith("addi", builder.arith("subi", index, block), blocks)
    is_odd = builder.compare("ne", builder.arith("andi", turn, 1), 0)
    backwards = builder.arith("subi", builder.arith("subi", end, 1), block)
    return builder.select(builder.arith("andi", is_odd, builder.compare("sle", end, total)), backwards, index)


def _product(extents: list[ir.Value]) -> ir.Value:
    return reduce(partial(builder.arith, "muli"), extents)


def _split(index: ir.Value, extent: ir.Value) -> tuple[ir.Value, ir.Value]:
    return builder.arith("divui", index, extent), builder.arith("remui", index, extent)


def _position(index: ir.Value, grid: list[ir.Value], in_patches: bool) -> list[ir.Value]:
    if len(grid) == 1:
        return [index]
    if len(grid) == 3 or not in_patches:
        last, index = _split(index, _product(grid[:-1]))
        return [*_position(index, grid[:-1], in_patches), last]
    band, index = _split(index, builder.arith("muli", grid[1], _PATCH_HEIGHT))
    top = builder.arith("muli", band, _PATCH_HEIGHT)
    y, x = _split(index, builder.arith("minui", builder.arith("subi", grid[0], top), _PATCH_HEIGHT))
    return [builder.arith("addi", top, x), y]

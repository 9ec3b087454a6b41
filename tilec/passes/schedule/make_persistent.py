"""Launches only as many blocks as the GPU holds at once, and has each loop over programs.

    %id = tile.program_id {axis = 0}  ->  %first = tile.block_id
    body                                  %blocks = tile.num_blocks
                                          scf.for %id = %first to %programs step %blocks { body } {tile.programs = true}

`program_order.py` chooses the order of programs.

Where the plan puts several programs in a block, each warp counts as a block here, and the launch starts enough for all.
"""

from mlir import ir

from tilec.analysis.room import spare_bytes
from tilec.analysis.strategy import control_around, rings_for_producer, why_one_block_each
from tilec.ir import builder
from tilec.ir.declare import Op, set_attribute
from tilec.ir.gpu_ops import AnyMma, BlockId, NumBlocks, Ring
from tilec.ir.hardware import GRID_RANK, PERSISTENT, PROGRAMS, blocks_per_program, programs_per_block
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Load, NumPrograms, ProgramId
from tilec.ir.rewrite import BackwardSlice, replace, sweep
from tilec.ir.traverse import ops_in, terminator, walk
from tilec.ir.upstream import Loop
from tilec.passes.registry import Invariant, tile_pass
from tilec.passes.schedule.program_order import ProgramOrder, product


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
    order = ProgramOrder(kernel, trips, may_balance=programs_per_block(module) == 1)
    body = kernel.body
    ops, ids = [op for op in ops_in(body)[:-1] if not isinstance(op, Ring)], walk(kernel, ProgramId)
    rank = 1 + max((op.axis for op in ids), default=0)
    with ir.InsertionPoint(terminator(body)), kernel.location:
        grid = [NumPrograms(axis).result for axis in range(rank)]
        total = product(grid)
        block, blocks = BlockId().result, NumBlocks().result
        loop = builder.for_loop(block, total, blocks, [], lambda _: [])
    set_attribute(loop, PROGRAMS, True)
    set_attribute(module.operation, PERSISTENT, True)
    set_attribute(module.operation, GRID_RANK, rank)
    with builder.before(end := terminator(loop.body)):
        position = order.position(loop.index, blocks, total, grid)
    for op in ops:
        op.move_before(end)
    for id_ in ids:
        replace(id_, [position[id_.axis]])
    if programs_per_block(module) == 1:
        remark(module, kernel, "persistent")
    sweep(kernel)


def _why_not(module: ir.Module, trips: BackwardSlice, is_forced: bool) -> str | None:
    if reason := why_one_block_each(module):
        return reason
    if any(isinstance(op, Load) for op in trips.ops) and not is_forced:
        return "the length of its loops comes from memory, so the hardware balances them better"
    if programs_per_block(module) == 1 and spare_bytes(module, rings_for_producer(module), is_persistent=True) < 0:
        return "shared memory has no room for the next program's loads beside this one's buffers"
    return None

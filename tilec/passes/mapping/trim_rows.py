"""Keeps the rows of a cluster in few registers, so that more blocks share a multiprocessor and hide its latency.

    %wide = arith.extf %row        ->  %wide = arith.extf %row
    %sum = tile.reduce %wide           %sum = tile.reduce %wide
    %y = arith.mulf %wide, %scale      %again = arith.extf %row {tile.rematerialized = 1}
                                       %y = arith.mulf %again, %scale

Only the 16-bit row is live across a reduction. Later loads start before the reductions, if there is room. Then `ptxas`
is told how many blocks should fit.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import Op, set_attribute
from tilec.ir.hardware import REMATERIALIZED, RESIDENT_BLOCKS, blocks_per_program
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import Load, Reduce
from tilec.ir.rewrite import BackwardSlice, ValueMap, clone, has_effect
from tilec.ir.traverse import applies, in_order, is_pure, ops_in, producer, uses, walk
from tilec.ir.types import bits_of, is_tile, size_of
from tilec.ir.upstream import Control, Function
from tilec.passes.registry import tile_pass
from tilec.targets import REGISTERS_PER_BLOCK, WARP_SIZE

_MOST_REMATERIALIZED = 3
_WORKING_REGISTERS = 16
_MOST_BLOCKS = 5


@tile_pass(only_if=lambda gpu: gpu.has_clusters)
def trim_rows(module: ir.Module) -> None:
    """Fit several blocks of a row's cluster on a multiprocessor."""
    kernel, options, blocks = kernel_of(module), options_of(module), blocks_per_program(module)
    reductions = walk(kernel, Reduce)
    if blocks == 1 or not reductions or walk(kernel, Control):
        return
    rows = _rows(kernel)
    if all(_rematerialization(row, rows) for row in _live_across(reductions[-1], rows)):
        for number, reduction in enumerate(reductions, 1):
            rows = _rows(kernel)
            for row in _live_across(reduction, rows):
                _recompute_after(reduction, number, row, _rematerialization(row, rows))
    rows, threads = _rows(kernel), options.num_warps * WARP_SIZE
    late = [load for load in walk(kernel, Load) if reductions[-1].is_before_in_block(load)]
    bits = max(_bits(_live_across(op, rows)) for op in reductions) + _bits([load.result for load in late])
    resident = REGISTERS_PER_BLOCK // (bits // (32 * blocks) + _WORKING_REGISTERS * threads)
    if resident > 1 and options.maxnreg is None:
        set_attribute(module.operation, RESIDENT_BLOCKS, min(resident, _MOST_BLOCKS))
        for load in late:
            _move_up(load, reductions[0])


def _bits(rows: list[ir.Value]) -> int:
    return sum(size_of(row) * bits_of(row) for row in rows if is_tile(row))


def _move_up(load: Op, point: Op) -> None:
    between = [op for op in ops_in(load.block) if not op.is_before_in_block(point) and op.is_before_in_block(load)]
    needed = BackwardSlice(values=list(load.operands)).ops
    address = [op for op in between if op in needed]
    if point not in needed and all(map(is_pure, address)) and not any(map(has_effect, between)):
        for op in (*address, load):
            op.move_before(point)


def _rows(kernel: Function) -> dict[ir.Value, Op]:
    """The tiles that take registers, with their ops: what is loaded, and what is made from that."""
    rows: dict[ir.Value, Op] = {}
    for op in ops_in(kernel.body):
        if isinstance(op, Load) or any(operand in rows for operand in op.operands):
            rows.update((result, op) for result in op.results if is_tile(result) and size_of(result) > 1)
    return rows


def _live_across(point: Op, rows: dict[ir.Value, Op]) -> list[ir.Value]:
    earlier = (row for row, op in rows.items() if op.is_before_in_block(point))
    return [row for row in earlier if any(point.is_before_in_block(user) for user, _ in uses(row))]


def _rematerialization(row: ir.Value, rows: dict[ir.Value, Op]) -> list[Op]:
    """The few cheap ops that make a row from one narrow load; nothing if there are none."""
    steps: list[Op] = []
    while len(steps) < _MOST_REMATERIALIZED:
        steps.insert(0, op := rows[row])
        sources = [operand for operand in op.operands if operand in rows]
        if applies(op, "extf") and bits_of(sources[0]) == 16 and producer(sources[0], Load):
            return steps
        if not applies(op, "subf", "select") or len(sources) != 1:
            break
        row = sources[0]
    return []


def _recompute_after(point: Op, number: int, row: ir.Value, steps: list[Op]) -> None:
    if not steps:
        return
    later = [(user, index) for user, index in uses(row) if point.is_before_in_block(user)]
    mapping: ValueMap = {}
    with builder.before(in_order(user for user, _ in later)[0]):
        widening, *_ = [clone(op, mapping) for op in steps]
    set_attribute(widening, REMATERIALIZED, number)
    for user, index in later:
        user.set_operand(index, mapping[row])

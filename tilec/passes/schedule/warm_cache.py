"""On a grid of few programs, brings into L2 what a loop's loads will read some trips later.

    scf.for %k { tile.load at(%k) }  ->  scf.for %k { tile.prefetch at(%k + 2); tile.load at(%k) }

A prefetch takes no registers and gives no value, so it serves loads that cannot start early, such as those of an array
that the loop updates in place. With many programs, others hide the wait already, and it only adds requests.
"""

import math
from typing import cast

from mlir import ir

from tilec.analysis.shared_memory import SMALLEST_ASYNC_BYTES
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma, ConvertLayout, Copy, Prefetch, Ring, TmaLoad
from tilec.ir.hardware import FOLLOWS_GRID, PROGRAMS, blocks_per_program, most_trips, storage_of, threads_of
from tilec.ir.module import kernel_of, options_of, remark, set_fact
from tilec.ir.ops import Load
from tilec.ir.rewrite import ValueMap, clone
from tilec.ir.traverse import ancestors, blocks_of, is_defined_in, is_pure, ops_in, owner_of, producer, walk
from tilec.ir.types import bytes_of, element_of, has_layout, is_tile, pointee_of, shape_of, size_of, tile_type
from tilec.ir.upstream import For, If, Loop
from tilec.layout.registers import RegisterLayout, placed
from tilec.passes.registry import tile_pass
from tilec.targets import LINE_BYTES, SECTOR_BYTES

_FARTHEST = 4
"""In trips. The first so many are not prefetched."""


@tile_pass(needs=["assign-layouts"])
def warm_cache(module: ir.Module) -> None:
    """Prefetch into L2 for later trips, where few programs leave memory idle."""
    if blocks_per_program(module) > 1:  # Few programs are then many blocks.
        return
    kernel, options, chosen = kernel_of(module), options_of(module), dict[For, list[Load | Copy]]()
    waiting = {op: loop for op in walk(kernel, Load, Copy) if (loop := _loop_of(op)) and _is_waited_for(op)}
    if waiting or (walk(kernel, Loop) and not walk(kernel, AnyMma)):
        set_fact(module, FOLLOWS_GRID, True)
    for op, loop in waiting.items() if options.few_programs else ():
        if _is_in_a_pipeline(op):
            continue
        if reason := _why_not(module, op, loop):
            remark(module, op, f"load: not brought into L2 early, as {reason}")
        elif loop.index in _behind([_formula(op.pointer)], loop):
            chosen.setdefault(loop, []).append(op)
    rates = options.gpu.per_cycle
    for loop, loads in chosen.items():
        size = sum(size_of(op.pointer) * bytes_of(pointee_of(op.pointer)) for op in loads)
        trips = min(math.ceil(rates.busy_load_latency * rates.dram_bytes / size), _FARTHEST)
        trips = min(trips, max((most_trips(loop) or _FARTHEST**2) // _FARTHEST, 1))
        with builder.before(ops_in(loop.body)[0]):
            later = builder.arith("addi", loop.index, builder.arith("muli", loop.step, trips))
            values, is_inside = {loop.index: later}, builder.compare("slt", later, loop.stop)
            for op in loads:
                remark(module, op, "load: brought into L2 during earlier trips")
                _prefetch(module, op, loop, values, is_inside)


def _loop_of(op: Op) -> For | None:
    """The innermost, if it is the program's own and may have a next trip."""
    loop = next((outer for outer in ancestors(op) if isinstance(outer, Loop)), None)
    repeats = isinstance(loop, For) and PROGRAMS not in loop.attributes and most_trips(loop) not in (0, 1)
    return cast(For, loop) if repeats else None


def _is_in_a_pipeline(op: Load | Copy) -> bool:
    return isinstance(op, Copy) and isinstance(ring := storage_of(op.buffer), Ring) and ring.slots > 1


def _is_waited_for(op: Load | Copy) -> bool:
    """Not a load that polls, nor a copy that runs ahead by itself or only stands in for TMA."""
    if isinstance(op, Load):
        return not op.volatile
    runs_ahead = _is_in_a_pipeline(op) and op.vector * bytes_of(op.buffer) >= SMALLEST_ASYNC_BYTES
    return not runs_ahead and not (isinstance(op.parent, If) and walk(op.parent, TmaLoad))


def _formula(tile: ir.Value) -> ir.Value:
    conversion = producer(tile, ConvertLayout)
    return conversion.source if conversion else tile


def _branches(op: Op, loop: For) -> list[tuple[ir.Value, bool]]:
    """The conditions under which a trip reaches the op, each with the value that it must have."""
    nested = zip((op, *ancestors(op)), ancestors(op), strict=False)
    inside = [(inner, outer) for inner, outer in nested if isinstance(outer, If) and loop in ancestors(outer)]
    return [(outer.condition, inner.block == blocks_of(outer)[0]) for inner, outer in inside]


def _inputs(op: Load | Copy, loop: For) -> list[ir.Value]:
    return [_formula(op.pointer), _formula(op.mask), *(condition for condition, _ in _branches(op, loop))]


def _behind(values: list[ir.Value], loop: For) -> set[ir.Value]:
    """These values, and those of the loop that they are computed from."""
    found: set[ir.Value] = set()
    while values:
        if (value := values.pop()) not in found and (is_defined_in(value, loop) or has_layout(value)):
            found.add(value)
            values += op.operands if (op := producer(value)) and is_pure(op) else ()
    return found


def _why_not(module: ir.Module, op: Load | Copy, loop: For) -> str | None:
    needed = _behind(_inputs(op, loop), loop) - {loop.index}
    if any(has_layout(value) or not is_pure(owner_of(value)) for value in needed):
        return "its address or its mask is loaded or carried"
    is_scattered = op.contiguous * bytes_of(pointee_of(op.pointer)) < SECTOR_BYTES
    return "its elements lie apart" if is_scattered and size_of(op.pointer) > threads_of(module, op) else None


def _prefetch(module: ir.Module, op: Load | Copy, loop: For, values: ValueMap, is_inside: ir.Value) -> None:
    needed = _behind(_inputs(op, loop), loop) - values.keys()
    for maker in [each for each in walk(loop) if needed.intersection(each.results)]:
        clone(maker, values)
    pointer, mask, *conditions = (values.get(value, value) for value in _inputs(op, loop))
    with op.location:
        for condition, (_, holds) in zip(conditions, _branches(op, loop), strict=True):
            is_inside = builder.arith("andi", is_inside, condition if holds else builder.arith("xori", condition, 1))
        if not is_tile(pointer):
            Prefetch(pointer, builder.arith("andi", mask, is_inside))
            return
        shape, axis = shape_of(pointer), op.along
        mask = builder.arith("andi", mask, builder.splat(is_inside, shape))
        run = math.gcd(LINE_BYTES // bytes_of(pointee_of(pointer)), op.contiguous, shape[axis])
        lines = RegisterLayout.blocked(placed(shape, axis, shape[axis] // run), threads_of(module, op), axis)
        layout = lines.stretched(shape, axis, run)
        pointer, mask = (ConvertLayout(x, tile_type(shape, element_of(x), layout)).result for x in (pointer, mask))
        Prefetch(pointer, mask, run=run, along=axis)

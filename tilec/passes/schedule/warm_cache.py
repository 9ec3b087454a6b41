"""On a grid of few programs, brings into L2 what a loop's loads will read some trips later.

    scf.for %k { tile.load at(%k) }  ->  scf.for %k { tile.prefetch at(%k + 2); tile.load at(%k) }

A prefetch takes no registers and gives no value, so it serves loads that cannot start early, such as those of an array
that the loop updates in place. With many programs, others hide the wait already, and it only adds requests.
"""

import math

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import ConvertLayout, Copy, Prefetch, Ring, TmaLoad
from tilec.ir.hardware import PROGRAMS, most_trips, storage_of, threads_of
from tilec.ir.module import kernel_of, options_of, remark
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
    options, chosen = options_of(module), dict[For, list[Load | Copy]]()
    for op in walk(kernel_of(module), Load, Copy) if options.few_programs else ():
        loop = next((outer for outer in ancestors(op) if isinstance(outer, Loop)), None)
        if not isinstance(loop, For) or PROGRAMS in loop.attributes or most_trips(loop) in (0, 1) or _is_served(op):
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
                remark(module, op, f"load: brought into L2 {trips} trip{'s' * (trips > 1)} early")
                _prefetch(module, op, loop, values, is_inside)


def _is_served(op: Load | Copy) -> bool:
    """Whether a ring prefetches it, or it only stands in for TMA."""
    if isinstance(op, Load):
        return op.volatile
    is_pipelined = isinstance(ring := storage_of(op.buffer), Ring) and ring.slots > 1
    return is_pipelined or (isinstance(op.parent, If) and bool(walk(op.parent, TmaLoad)))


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

"""Unrolls a consumer's loop whose dot has a zero accumulator, and starts each dot a trip early.

    scf.for { %p = tile.mma; scale %p }  ->  scf.for { %p0 = tile.mma; %p1 = tile.mma; scale %p0; %p2 = tile.mma; ... }

In `total += dot(a, b) * scale`, the next dot needs nothing of this trip, so it can overlap this trip's arithmetic, in a
second set of registers. ptxas serialises a result that is in flight across a back edge, hence the unrolling.
"""

from mlir import ir

from tilec.analysis.strategy import fits_in_registers
from tilec.ir import builder
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import AnyMma, RingWait, ToShared
from tilec.ir.hardware import SPARE_REGISTERS, consumer_role, is_specialized, is_wgmma, threads_of
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.rewrite import BackwardSlice, ValueMap, clone, erase, replace, sweep
from tilec.ir.traverse import constant_of, counts_trips, is_pure, is_zero, ops_in, terminator, walk
from tilec.ir.types import is_buffer, size_of
from tilec.ir.upstream import For, Loop
from tilec.passes.registry import tile_pass

_UNROLLED_TRIPS = 4


@tile_pass(only_if=lambda gpu: gpu.has_wgmma)
def interleave_dots(module: ir.Module) -> None:
    """Overlap the arithmetic on one trip's dot with the next trip's dot."""
    kernel = kernel_of(module)
    consumer = consumer_role(kernel)
    if consumer is None or options_of(module).overlap is False:
        return
    has_changed = False
    for loop in [loop for loop in walk(consumer.branch, For) if not walk(loop, Loop)]:
        if not (head := _head(loop)):
            continue
        if not _has_registers(module, loop, head[-1].result):
            remark(module, head[-1], "dot: not started a trip early, as the registers cannot hold a second result")
        else:
            remark(module, head[-1], "dot: started before the arithmetic of the trip before")
            with builder.before(loop):
                _unroll(loop, head)
            has_changed = True
    if has_changed:
        sweep(kernel)


def _has_registers(module: ir.Module, loop: For, product: ir.Value) -> bool:
    if (spare := attribute(module.operation, SPARE_REGISTERS)) is None:
        return fits_in_registers(module, loop, [product] * 2)
    return bool(size_of(product) <= spare * threads_of(module, loop))


def _head(loop: For) -> list[Op] | None:
    """The backward slice of the loop's only dot, ending in the dot, if all of it can run a trip early."""
    dots, trips = walk(loop, AnyMma), constant_of(loop.stop)
    if len(dots) != 1 or not counts_trips(loop) or not is_wgmma(dot := dots[0]) or dot.block != loop.body:
        return None
    if not is_buffer(dot.a) or not is_zero(dot.accumulator) or (trips is not None and trips < _UNROLLED_TRIPS):
        return None
    rings = [wait.ring for wait in walk(loop, RingWait)]
    if len(rings) != 1 or not is_specialized(rings[0]) or rings[0].slots < 2:
        return None
    needed = BackwardSlice([dot])
    head = [op for op in ops_in(dot.block) if op in needed.ops]
    is_carried = any(argument in needed.values for argument in loop.carried)
    is_movable = all(isinstance(op, RingWait) or (is_pure(op) and not isinstance(op, ToShared)) for op in head[:-1])
    return head if is_movable and not is_carried else None


def _unroll(loop: For, head: list[Op]) -> None:
    """Puts an unrolled loop before this one, which keeps the trips that are left over."""
    body, (zero, trips, one, *initial) = loop.body, loop.operands
    tail = [op for op in ops_in(body)[:-1] if op not in head]

    def start(trip: ir.Value) -> ValueMap:
        mapping: ValueMap = {loop.index: trip}
        for op in head:
            clone(op, mapping)
        return mapping

    def finish(mapping: ValueMap, state: list[ir.Value]) -> list[ir.Value]:
        mapping.update(zip(loop.carried, state, strict=True))
        for op in tail:
            clone(op, mapping)
        return [mapping.get(value, value) for value in terminator(body).operands]

    def unrolled(index: ir.Value, *carried: ir.Value) -> list[ir.Value]:
        first = builder.arith("muli", index, _UNROLLED_TRIPS)
        started, state = start(first), list(carried)
        for later in range(1, _UNROLLED_TRIPS):
            earlier, started = started, start(builder.arith("addi", first, later))
            state = finish(earlier, state)
        return finish(started, state)

    rounds = builder.arith("divsi", builder.arith("maxsi", trips, 0), _UNROLLED_TRIPS)
    results = builder.for_loop(zero, rounds, one, initial, unrolled).results
    if (count := constant_of(trips)) is not None and count % _UNROLLED_TRIPS == 0:
        replace(loop, results)
        erase(loop)
        return
    loop.start = builder.arith("muli", rounds, _UNROLLED_TRIPS)
    for index, result in enumerate(results):
        loop.set_initial(index, result)

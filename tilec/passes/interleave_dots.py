"""Unrolls a consumer's loop whose dot starts afresh on every trip, and starts each dot a trip early.

In `total += dot(a, b) * scale`, the next dot needs nothing of this trip, so it can run under this trip's arithmetic, in
a second set of registers. ptxas serialises a result that is in flight across a back edge, hence the unrolling.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.hardware import CONSUMER, is_specialized, is_wgmma, role_named
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.rewrite import Liveness, ValueMap, clone, erase, replace, sweep
from tilec.ir.traverse import body_of, constant_of, is_pure, is_zero, ops_in, owner_of, terminator, walk
from tilec.ir.types import is_buffer
from tilec.passes.analysis.strategy import fits_in_registers
from tilec.passes.registry import tile_pass

_UNROLLED_TRIPS = 4


@tile_pass
def interleave_dots(module: ir.Module) -> None:
    """Overlap the arithmetic on one trip's dot with the next trip's dot."""
    kernel = kernel_of(module)
    consumer = role_named(kernel, CONSUMER)
    if consumer is None or options_of(module).overlap is False:
        return
    has_changed = False
    for loop in [loop for loop in walk(consumer, "scf.for") if not walk(loop, "scf.for", "scf.while")]:
        if (head := _head(loop)) and fits_in_registers(module, loop, [head[-1].result] * 2):
            remark(module, head[-1], "dot: started before the arithmetic of the trip before")
            with builder.before(loop):
                _unroll(loop, head)
            has_changed = True
    if has_changed:
        sweep(kernel)


def _head(loop: ir.Operation) -> list[ir.Operation] | None:
    """The loop's only dot, after what it needs, if those can run a trip early."""
    dots, trips = walk(loop, "tile.mma"), constant_of(loop.operands[1])
    if len(dots) != 1 or not is_wgmma(dot := dots[0]) or dot.block != body_of(loop):
        return None
    if (
        not is_buffer(dot.operands[0])
        or not is_zero(dot.operands[2])
        or (trips is not None and trips < _UNROLLED_TRIPS)
    ):
        return None
    rings = [owner_of(wait.operands[0]) for wait in walk(loop, "tile.ring_wait")]
    if len(rings) != 1 or not is_specialized(rings[0]) or attribute(rings[0], "slots") < 2:
        return None
    needed = Liveness([dot])
    head = [op for op in ops_in(dot.block) if op in needed.ops]
    is_carried = any(argument in needed.values for argument in list(dot.block.arguments)[1:])
    is_movable = all(op.name == "tile.ring_wait" or (is_pure(op) and op.name != "tile.to_shared") for op in head[:-1])
    return head if is_movable and not is_carried else None


def _unroll(loop: ir.Operation, head: list[ir.Operation]) -> None:
    """The loop is left with the trips that remain. `normalize-loops` has made it count from zero."""
    body, (zero, trips, one, *initial) = body_of(loop), loop.operands
    tail = [op for op in ops_in(body)[:-1] if op not in head]

    def start(trip: ir.Value) -> ValueMap:
        mapping: ValueMap = {body.arguments[0]: trip}
        for op in head:
            clone(op, mapping)
        return mapping

    def finish(mapping: ValueMap, state: list[ir.Value]) -> list[ir.Value]:
        mapping.update(zip(list(body.arguments)[1:], state, strict=True))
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
    loop.operands[0] = builder.arith("muli", rounds, _UNROLLED_TRIPS)
    for index, result in enumerate(results):
        loop.operands[3 + index] = result

"""Software pipelining: fills the rings of a loop `slots - 1` trips ahead of their readers, in the same warps.

    scf.for %k { fill(%k); read(%k) }  ->  scf.for %k = %c0 to %c2 { fill(%k) }
                                           scf.for %k { read(%k); fill(%k + 2) }

The backward slice of the filling is copied: once into a prologue, and once into the body for a later trip. Carried
values that it needs get a second copy that runs ahead. Trips past the end fill nothing.
"""

from collections.abc import Sequence
from typing import TypeGuard

from mlir import ir

from tilec.analysis.memory import Memory
from tilec.analysis.run_ahead import fillers_of, why_not_ahead
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op, Trait
from tilec.ir.gpu_ops import Ring, RingBuffer, RingPublish, RingRelease, RingWait, Transposed
from tilec.ir.hardware import is_specialized, is_wgmma
from tilec.ir.module import kernel_of, remark
from tilec.ir.rewrite import BackwardSlice, add_carried, clone, has_effect, sweep
from tilec.ir.traverse import ancestor_in, constant_of, counts_trips, ops_in, terminator, users, walk
from tilec.ir.upstream import For
from tilec.passes.registry import tile_pass


@tile_pass
def pipeline(module: ir.Module) -> None:
    """Prefetch the rings of each loop that no producer warps fill."""
    kernel = kernel_of(module)
    loops: dict[For, list[Ring]] = {}
    for publish in walk(kernel, RingPublish):
        ring, loop = publish.ring, publish.parent
        if ring.slots > 1 and not is_specialized(ring) and not ring.explicit and _may_prefetch(loop, module, ring):
            loops.setdefault(loop, []).append(ring)
    order = walk(kernel, For)
    unwanted: set[Op] = set()
    for loop in sorted(loops, key=order.index, reverse=True):
        fillers = [op for ring in loops[loop] for op in fillers_of(ring) if ancestor_in(loop.body, op)]
        for op in fillers:
            if op.has(Trait.FILLS_BUFFER):
                remark(module, op, f"load: prefetched through {loops[loop][0].slots} stages")
        unwanted.update(fillers, _prefetch(loop, loops[loop], fillers))
    if loops:
        sweep(kernel, lambda op: has_effect(op) and op not in unwanted)


def _may_prefetch(loop: Op, module: ir.Module, ring: Ring) -> TypeGuard[For]:
    """Asked again, since a pass may have removed the loop for which `assign-rings` allowed it."""
    if not isinstance(loop, For) or not counts_trips(loop):
        return False
    fillers = [op for op in fillers_of(ring) if ancestor_in(loop.body, op)]
    return not why_not_ahead(cached(Memory, module), fillers, loop)


def _fill_point(body: ir.Block, rings: list[Ring]) -> Op:
    """The op before which the body fills: as early as the slots of the trip before are sure to be free."""
    ops, handles = ops_in(body), [ring.result for ring in rings]
    if sum(isinstance(op, RingRelease) and op.handle in handles for op in ops) < len(handles):
        return ops[-1]
    index = next(i for i, op in enumerate(ops) if isinstance(op, RingWait) and op.handle in handles) + 1
    while isinstance(ops[index], RingBuffer | Transposed) or is_wgmma(ops[index]):
        index += 1
    return ops[index]


def _prefetch(loop: For, rings: list[Ring], fillers: list[Op]) -> list[Op]:
    """Gives the ops that were copied only because they share a branch with what the filling needs."""
    needed, slots, count = BackwardSlice(fillers), rings[0].slots, constant_of(loop.stop)
    distance = slots if count == slots else slots - 1  # With a slot for every trip, none is refilled.
    carried = [i for i, argument in enumerate(loop.carried) if argument in needed.values]
    loop, state = add_carried(loop, [loop.initial[i] for i in carried])
    body = loop.body
    ops = [op for op in ops_in(body)[:-1] if op in needed.ops]
    arguments = [loop.index, *(loop.carried[i] for i in carried)]
    following = [terminator(body).operands[i] for i in carried]
    counted = [ring.result for ring in rings if ring.signal == "groups"]
    start, trips, step = loop.start, loop.stop, loop.step

    def fill(trip: ir.Value, *state: ir.Value) -> Sequence[ir.Value]:
        def advance() -> list[ir.Value]:
            mapping = dict(zip(arguments, (trip, *state), strict=True))
            for op in ops:
                pairs = zip(walk(clone(op, mapping)), walk(op), strict=True)
                unwanted.extend(copy for copy, original in pairs if original not in needed.ops)
            return [mapping.get(value, value) for value in following]

        def idle() -> Sequence[ir.Value]:
            for ring in counted:
                RingPublish(ring, empty=True)
            return state

        is_inside = builder.compare("slt", trip, trips)
        return list(builder.if_else(is_inside, advance, idle, [value.type for value in state]).results)

    unwanted: list[Op] = []
    point = _fill_point(body, rings)
    for index, ring in enumerate(counted):
        wait = next(op for op in users(ring) if isinstance(op, RingWait))
        whole_trips = distance - 1 if wait.is_before_in_block(point) else distance
        wait.pending = whole_trips * len(counted) + len(counted) - 1 - index
    with builder.before(loop):
        ahead = builder.constant(distance, trips.type)
        prologue = builder.for_loop(start, ahead, step, [loop.initial[i] for i in carried], fill)
    with ir.InsertionPoint(point), loop.location:
        advanced = fill(builder.arith("addi", loop.index, ahead), *state)
    for index, (first, value) in enumerate(
        zip(prologue.results, advanced, strict=True), len(loop.results) - len(state)
    ):
        loop.set_initial(index, first)
        terminator(body).set_operand(index, value)
    return unwanted

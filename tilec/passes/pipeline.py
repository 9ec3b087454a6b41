"""Fills the rings of a loop `slots - 1` trips ahead of their readers, in the same warps.

The filling, and whatever it needs of the loop's body, is copied: once into a short loop before, and once into the body
for a later trip. Carried values that it needs get a second copy that runs ahead. Trips past the end fill nothing.
"""

from collections.abc import Sequence

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.hardware import is_specialized, is_wgmma
from tilec.ir.module import kernel_of, remark
from tilec.ir.rewrite import Liveness, add_carried, clone, has_effect, sweep
from tilec.ir.traverse import ancestor_in, body_of, ops_in, producer, terminator, users, walk
from tilec.passes.analysis.run_ahead import FILLS, fillers_of
from tilec.passes.registry import tile_pass


@tile_pass
def pipeline(module: ir.Module) -> None:
    """Prefetch the rings of each loop that no producer warps fill."""
    kernel = kernel_of(module)
    loops: dict[ir.Operation, list[ir.Operation]] = {}
    for publish in walk(kernel, "tile.ring_publish"):
        ring = producer(publish.operands[0])
        if ring and attribute(ring, "slots") > 1 and not is_specialized(ring) and not attribute(ring, "explicit"):
            loops.setdefault(publish.parent.operation, []).append(ring)
    order = walk(kernel, "scf.for")
    unwanted: set[ir.Operation] = set()
    for loop in sorted(loops, key=order.index, reverse=True):
        fillers = [op for ring in loops[loop] for op in fillers_of(ring) if ancestor_in(body_of(loop), op)]
        for op in fillers:
            if op.name in FILLS:
                remark(module, op, f"load: prefetched through {attribute(loops[loop][0], 'slots')} stages")
        unwanted.update(fillers, _prefetch(loop, loops[loop], fillers))
    if loops:
        sweep(kernel, lambda op: has_effect(op) and op not in unwanted)


def _fill_point(body: ir.Block, rings: list[ir.Operation]) -> ir.Operation:
    """The op before which the body fills: as early as the slots of the trip before are sure to be free."""
    ops, handles = ops_in(body), [ring.result for ring in rings]
    if sum(op.name == "tile.ring_release" and op.operands[0] in handles for op in ops) < len(handles):
        return ops[-1]
    index = next(i for i, op in enumerate(ops) if op.name == "tile.ring_wait" and op.operands[0] in handles) + 1
    while ops[index].name in ("tile.ring_buffer", "tile.transposed") or is_wgmma(ops[index]):
        index += 1
    return ops[index]


def _prefetch(loop: ir.Operation, rings: list[ir.Operation], fillers: list[ir.Operation]) -> list[ir.Operation]:
    """Gives the ops that were copied only because they share a branch with what the filling needs."""
    needed, distance = Liveness(fillers), attribute(rings[0], "slots") - 1
    carried = [i for i, argument in enumerate(list(body_of(loop).arguments)[1:]) if argument in needed.values]
    loop, state = add_carried(loop, [loop.operands[3 + i] for i in carried])
    body = body_of(loop)
    ops = [op for op in ops_in(body)[:-1] if op in needed.ops]
    arguments = [body.arguments[0], *(body.arguments[1 + i] for i in carried)]
    following = [terminator(body).operands[i] for i in carried]
    counted = [ring.result for ring in rings if attribute(ring, "signal") == "groups"]
    start, trips, step = list(loop.operands)[:3]

    def fill(trip: ir.Value, *state: ir.Value) -> Sequence[ir.Value]:
        def advance() -> list[ir.Value]:
            mapping = dict(zip(arguments, (trip, *state), strict=True))
            for op in ops:
                twins = zip(walk(clone(op, mapping)), walk(op), strict=True)
                unwanted.extend(copy for copy, original in twins if original not in needed.ops)
            return [mapping.get(value, value) for value in following]

        def idle() -> Sequence[ir.Value]:
            for ring in counted:
                builder.create("tile.ring_publish", [ring], empty=True)
            return state

        is_inside = builder.compare("slt", trip, trips)
        return list(builder.if_else(is_inside, advance, idle, [value.type for value in state]).results)

    unwanted: list[ir.Operation] = []
    point = _fill_point(body, rings)
    for index, ring in enumerate(counted):
        wait = next(op for op in users(ring) if op.name == "tile.ring_wait")
        whole_trips = distance - 1 if wait.is_before_in_block(point) else distance
        set_attribute(wait, "pending", whole_trips * len(counted) + len(counted) - 1 - index)
    with builder.before(loop):
        ahead = builder.constant(distance, trips.type)
        prologue = builder.for_loop(start, ahead, step, [loop.operands[3 + i] for i in carried], fill)
    with ir.InsertionPoint(point), loop.location:
        advanced = fill(builder.arith("addi", body.arguments[0], ahead), *state)
    for index, (first, value) in enumerate(
        zip(prologue.results, advanced, strict=True), len(loop.results) - len(state)
    ):
        loop.operands[3 + index], terminator(body).operands[index] = first, value
    return unwanted

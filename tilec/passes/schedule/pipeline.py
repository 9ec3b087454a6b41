"""Software pipelining: fills the rings of a loop `slots - 1` trips ahead of their readers, in the same warps.

    scf.for %k { fill(%k); read(%k) }  ->  scf.for %k = %c0 to %c2 { fill(%k) }
                                           scf.for %k { read(%k); fill(%k + 2) }

This pass finds the distance and the place, and `expander.py` writes them out. Trips past the end fill nothing.
"""

from typing import TypeGuard

from mlir import ir

from tilec.analysis.memory import Memory
from tilec.analysis.run_ahead import fillers_of, why_not_ahead
from tilec.ir.cache import cached
from tilec.ir.declare import Op, Trait
from tilec.ir.gpu_ops import Ring, RingBuffer, RingPublish, RingRelease, RingWait, Transposed
from tilec.ir.hardware import is_specialized, is_wgmma
from tilec.ir.module import kernel_of, remark
from tilec.ir.rewrite import has_effect, sweep
from tilec.ir.traverse import ancestor_in, constant_of, counts_trips, ops_in, users, walk
from tilec.ir.upstream import For
from tilec.passes.registry import tile_pass
from tilec.passes.schedule.expander import run_ahead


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
        unwanted.update(_prefetch(loop, loops[loop], fillers))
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
    """Gives the ops to drop."""
    slots, point = rings[0].slots, _fill_point(loop.body, rings)
    distance = slots if constant_of(loop.stop) == slots else slots - 1  # With a slot for every trip, none is refilled.
    counted = [ring.result for ring in rings if ring.signal == "groups"]
    for index, ring in enumerate(counted):
        wait = next(op for op in users(ring) if isinstance(op, RingWait))
        whole_trips = distance - 1 if wait.is_before_in_block(point) else distance
        wait.pending = whole_trips * len(counted) + len(counted) - 1 - index
    place = ops_in(loop.body).index(point)
    return run_ahead(loop, fillers, distance, place, lambda: [RingPublish(ring, empty=True) for ring in counted])

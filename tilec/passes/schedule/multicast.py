"""Pairs blocks in clusters, so that a tile which both want is read from L2 once.

    tile.tma_load %a, %false, %x, ...  ->  %partner = arith.xori %program, %c1
                                           %same = arith.cmpi eq, %x, %partner_x
                                           tile.tma_load %a, %same, %x, ...

The two run neighbouring programs in step. Each producer also computes its partner's coordinates; where they agree with
its own, it loads half of the tile for both. So the pass need not know how program ids map to tiles.
"""

from functools import reduce

from mlir import ir

from tilec.analysis.strategy import control_around, program_loop
from tilec.ir import builder
from tilec.ir.declare import set_attribute
from tilec.ir.gpu_ops import Ring, RingPublish, TmaLoad
from tilec.ir.hardware import MULTICAST, producer_role, storage_of
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.rewrite import BackwardSlice, ValueMap, clone
from tilec.ir.traverse import sources_of, users, walk
from tilec.ir.types import shared_layout_of
from tilec.ir.upstream import Control
from tilec.passes.registry import tile_pass


@tile_pass(only_if=lambda gpu: gpu.has_tma and gpu.has_clusters)
def multicast(module: ir.Module) -> None:
    """Share TMA loads between two blocks of a cluster."""
    kernel, wanted = kernel_of(module), options_of(module).multicast
    producer = producer_role(kernel)
    loop = program_loop(producer) if producer else None
    if loop is None or wanted is False:
        return
    program = loop.index
    if program in control_around(walk(loop, RingPublish), Control).values:
        remark(module, kernel, "no multicast, as programs differ in how often they load")
        return
    loads = [load for load in walk(loop, TmaLoad) if _may_share(load, program)]
    if not loads:
        return
    with ir.InsertionPoint.at_block_begin(loop.body), loop.location:
        needed = BackwardSlice(values=[coordinate for load in loads for coordinate in load.coordinates]).ops
        partner: ValueMap = {program: builder.arith("xori", program, 1)}
    for op in walk(loop):
        if op in needed and not isinstance(op, Control) and any(operand in partner for operand in op.operands):
            with builder.after(op):
                clone(op, partner)
    for load in loads:
        with builder.before(load):
            agree = (builder.compare("eq", mine, partner.get(mine, mine)) for mine in load.coordinates)
            load.is_shared = reduce(lambda a, b: builder.arith("andi", a, b), agree)
        remark(module, load, "load: multicast when two neighbouring programs want the same tile")
    set_attribute(module.operation, MULTICAST, True)


def _may_share(load: TmaLoad, program: ir.Value) -> bool:
    ring = storage_of(load.buffer)
    if not isinstance(ring, Ring) or shared_layout_of(load.buffer).is_vector:
        return False
    # Under a branch of its own, the partner's threads may be copying the tile instead.
    is_always_by_tma = any(isinstance(op, RingPublish) and op.block == load.block for op in users(ring.result))
    if ring.explicit or ring.slots == 1 or not is_always_by_tma:
        return False
    needed = BackwardSlice(values=load.coordinates)
    # Only straight-line code is cloned for the partner, so its coordinates cannot pass through control flow.
    passed_on = [value for value in needed.values if sources_of(value)]
    return program not in BackwardSlice(values=passed_on).values

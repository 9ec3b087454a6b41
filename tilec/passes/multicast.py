"""Pairs blocks in clusters, so that a tile which both want is read from L2 once.

The two run neighbouring programs in step. Each producer also works out its partner's coordinates; where they agree
with its own, it loads half of the tile for both. So it needs no knowledge of how program ids map to tiles.
"""

from functools import reduce

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.hardware import MULTICAST, PRODUCER, accessors, role_named, storage_of
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.rewrite import Liveness, ValueMap, clone
from tilec.ir.traverse import body_of, sources_of, walk
from tilec.ir.types import shared_layout_of
from tilec.passes.analysis.strategy import control_around, program_loop
from tilec.passes.registry import tile_pass


@tile_pass
def multicast(module: ir.Module) -> None:
    """Share TMA loads between two blocks of a cluster."""
    kernel, wanted = kernel_of(module), options_of(module).multicast
    producer = role_named(kernel, PRODUCER)
    loop = program_loop(producer) if producer else None
    if loop is None or wanted is False:
        return
    program = body_of(loop).arguments[0]
    if program in control_around(walk(loop, "tile.ring_publish"), "scf.for", "scf.while", "scf.if").values:
        remark(module, kernel, "no multicast, as programs differ in how often they load")
        return
    loads = [load for load in walk(loop, "tile.tma_load") if _may_share(load, program)]
    if not loads:
        return
    with ir.InsertionPoint.at_block_begin(body_of(loop)), loop.location:
        needed = Liveness(values=[coordinate for load in loads for coordinate in list(load.operands)[2:]]).ops
        partner: ValueMap = {program: builder.arith("xori", program, 1)}
    for op in walk(loop):
        if op in needed and not len(op.regions) and any(operand in partner for operand in op.operands):
            with builder.after(op):
                clone(op, partner)
    for load in loads:
        with builder.before(load):
            agree = (builder.compare("eq", mine, partner.get(mine, mine)) for mine in list(load.operands)[2:])
            load.operands[1] = reduce(lambda a, b: builder.arith("andi", a, b), agree)
        remark(module, load, "load: multicast when two neighbouring programs want the same tile")
    set_attribute(module.operation, MULTICAST, True)


def _may_share(load: ir.Operation, program: ir.Value) -> bool:
    ring = storage_of(load.operands[0])
    if shared_layout_of(load.operands[0]).is_vector:
        return False
    if (
        attribute(ring, "explicit")
        or attribute(ring, "slots") == 1
        or any(op.name == "tile.copy" for op in accessors(ring.result))
    ):
        return False
    needed = Liveness(values=list(load.operands)[2:])
    # The partner's coordinates come from a copy of straight-line code.
    passed_on = [value for value in needed.values if sources_of(value)]
    return program not in Liveness(values=passed_on).values

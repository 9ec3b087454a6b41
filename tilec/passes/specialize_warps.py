"""Splits a kernel in two: producer warps that only fill rings, and consumers that do everything else.

Each gets a copy of the body, less what it does not need. If the consumer is one warpgroup and the kernel persistent,
there are two consumers, which take programs in turn, so that one multiplies while the other finishes its tile.
"""

from mlir import ir

from tilec.ir import builder, hardware
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.hardware import CONSUMER, PRODUCER
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.rewrite import ValueMap, clone, has_effect, sweep
from tilec.ir.traverse import ancestor_in, body_of, ops_in, terminator, walk
from tilec.ir.types import named
from tilec.passes.analysis.run_ahead import fillers_of
from tilec.passes.analysis.strategy import (
    has_room_for_producer,
    is_better_as_two_blocks,
    program_loop,
    rings_for_producer,
)
from tilec.passes.registry import tile_pass
from tilec.target import WARPGROUP_WARPS


@tile_pass
def specialize_warps(module: ir.Module) -> None:
    """Move the filling of rings to warps of its own."""
    kernel, options = kernel_of(module), options_of(module)
    if is_better_as_two_blocks(module):
        set_attribute(module.operation, hardware.RESIDENT_BLOCKS, 2)
        remark(module, kernel, "no producer warps, as two blocks fit a multiprocessor without them")
    if not (rings := rings_for_producer(module)):
        return
    for ring in rings:
        set_attribute(ring, "signal", "mbarriers")
    producer, consumer = split_in_two(module)
    fillers = {op for ring in rings for op in fillers_of(ring)}
    sweep(producer, lambda op: op in fillers or (op.name, attribute(op, "action")) == ("tile.grid_dependency", "wait"))
    fillers = {op for ring in rings for op in fillers_of(ring)}
    sweep(consumer, lambda op: has_effect(op) and op not in fillers)
    loop = program_loop(consumer)
    may_alternate = loop is not None and len(rings) == len(walk(kernel, "tile.ring")) and options.num_warps <= 8
    if (
        loop
        and may_alternate
        and has_room_for_producer(module, consumers=2)
        and (options.ping_pong or (options.ping_pong is None and options.num_warps == WARPGROUP_WARPS))
    ):
        set_attribute(consumer, hardware.COPIES, 2)
        _take_turns(loop)
        remark(module, kernel, "two consumers take turns")


def split_in_two(module: ir.Module) -> tuple[ir.Operation, ir.Operation]:
    """A producer and a consumer, each with all of the kernel's body but its rings."""
    kernel = kernel_of(module)
    ops = [op for op in ops_in(body_of(kernel))[:-1] if op.name != "tile.ring"]
    with ir.InsertionPoint(terminator(body_of(kernel))), kernel.location:
        producer, consumer = _role(PRODUCER, WARPGROUP_WARPS), _role(CONSUMER, options_of(module).num_warps)
    mapping: ValueMap = {}
    for op in ops:
        with ir.InsertionPoint(terminator(body_of(producer))):
            clone(op, mapping)
    for op in ops:
        op.move_before(terminator(body_of(consumer)))
    return producer, consumer


def _role(name: str, warps: int) -> ir.Operation:
    role = builder.create("scf.execute_region", (), (), 1, **{hardware.ROLE: name, hardware.WARPS: warps})
    with ir.InsertionPoint(role.regions[0].blocks.append()):
        builder.create("scf.yield")
    return role


def _take_turns(loop: ir.Operation) -> None:
    body, (first, total, step) = body_of(loop), loop.operands
    readers = [ancestor_in(body, op) for op in walk(loop, "tile.ring_wait")]
    assert readers[0] is not None and readers[-1] is not None
    with builder.before(loop):
        mine = builder.arith("muli", builder.value("tile.consumer_id", [], named("i32")), step)
        loop.operands[0], loop.operands[2] = builder.arith("addi", first, mine), builder.arith("muli", step, 2)
    with builder.before(readers[0]):
        builder.create("tile.take_turn", [builder.compare("ne", body.arguments[0], first)])
        has_next = builder.compare("slt", builder.arith("addi", body.arguments[0], step), total)
    with builder.after(readers[-1]):
        builder.create("tile.pass_turn", [has_next])

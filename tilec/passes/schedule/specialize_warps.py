"""Splits a kernel in two: producer warps that only fill rings, and consumers that do everything else.

    scf.for { fill; multiply }  ->  %0 = tile.role {role = "producer", warps = 4}
                                    scf.if %0 { scf.for { fill } }
                                    %1 = tile.role {role = "consumer", warps = 8}
                                    scf.if %1 { scf.for { multiply } }

Each gets a copy of the body, less what it does not need. If the consumer is one warpgroup and the kernel persistent,
two consumers take programs in turn (ping-pong), so that one multiplies while the other runs its epilogue.
"""

from typing import Literal

from mlir import ir

from tilec.analysis.room import PRODUCER_SLOTS
from tilec.analysis.run_ahead import fillers_of
from tilec.analysis.shared_memory import owned_bytes
from tilec.analysis.strategy import (
    has_own_schedule,
    has_room_for_producer,
    program_loop,
    rings_for_producer,
    why_no_producer,
)
from tilec.ir import builder
from tilec.ir.gpu_ops import AnyMma, ConsumerId, PassTurn, Ring, RingWait, Role, TakeTurn, ToShared
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import GridDependency
from tilec.ir.rewrite import ValueMap, clone, has_effect, sweep
from tilec.ir.traverse import ancestor_in, ops_in, owner_of, terminator, walk
from tilec.ir.upstream import For, Loop
from tilec.passes.registry import tile_pass
from tilec.targets import WARPGROUP_WARPS

_ONE_CONSUMER = "one consumer, as shared memory has no room for the buffers of two"


@tile_pass(only_if=lambda gpu: gpu.has_warp_roles)
def specialize_warps(module: ir.Module) -> None:
    """Move the filling of rings to warps of its own."""
    kernel, options = kernel_of(module), options_of(module)
    if not (rings := rings_for_producer(module)):
        has_loop_of_dots = any(walk(loop, AnyMma) for loop in walk(kernel, Loop))
        if has_loop_of_dots and not has_own_schedule(kernel) and (reason := why_no_producer(module)):
            remark(module, kernel, f"no producer warps, as {reason}")
        return
    for ring in rings:
        ring.signal = "mbarriers"
    producer, consumer = split_in_two(module)
    fillers = {op for ring in rings for op in fillers_of(ring)}
    sweep(producer.branch, lambda op: op in fillers or (isinstance(op, GridDependency) and op.action == "wait"))
    fillers = {op for ring in rings for op in fillers_of(ring)}
    sweep(consumer.branch, lambda op: has_effect(op) and op not in fillers)
    loop = program_loop(consumer)
    may_alternate = loop is not None and len(rings) == len(walk(kernel, Ring)) and options.num_warps <= 8
    if (
        loop
        and may_alternate
        and has_room_for_producer(module, consumers=2)
        and (options.ping_pong or (options.ping_pong is None and options.num_warps == WARPGROUP_WARPS))
    ):
        if not options.ping_pong and _least_bytes_for_two(module) > options.shared_bytes:
            remark(module, kernel, _ONE_CONSUMER)
            return
        consumer.copies = 2
        _take_turns(loop)
        remark(module, kernel, "two consumers take turns")


def _least_bytes_for_two(module: ir.Module) -> int:
    """Consumers that take turns are never in step, so none of their buffers can share bytes."""
    kernel = kernel_of(module)
    rings = sum(min(ring.slots, PRODUCER_SLOTS) * ring.slot_bytes for ring in walk(kernel, Ring))
    return rings + 2 * sum(owned_bytes(module, op) for op in walk(kernel, ToShared))


def split_in_two(module: ir.Module) -> tuple[Role, Role]:
    """A producer and a consumer, each with all of the kernel's body but its rings."""
    kernel = kernel_of(module)
    ops = [op for op in ops_in(kernel.body)[:-1] if not isinstance(op, Ring)]
    with ir.InsertionPoint(terminator(kernel.body)), kernel.location:
        producer, consumer = _role("producer", WARPGROUP_WARPS), _role("consumer", options_of(module).num_warps)
    mapping: ValueMap = {}
    with ir.InsertionPoint(terminator(producer.branch.body)):
        for op in ops:
            clone(op, mapping)
    for op in ops:
        op.move_before(terminator(consumer.branch.body))
    return producer, consumer


def _role(name: Literal["producer", "consumer"], warps: int) -> Role:
    role = Role(name, warps)
    builder.if_else(role.result, list)
    return role


def _take_turns(loop: For) -> None:
    body, (first, total, step) = loop.body, loop.operands
    readers = [ancestor_in(body, op) for op in walk(loop, RingWait)]
    assert readers[0] is not None and readers[-1] is not None
    with builder.before(loop):
        mine = builder.arith("muli", ConsumerId().result, step)
        loop.start, loop.step = builder.arith("addi", first, mine), builder.arith("muli", step, 2)
    with builder.before(readers[0]):
        TakeTurn(builder.compare("ne", loop.index, first))
        has_next = builder.compare("slt", builder.arith("addi", loop.index, step), total)
    with builder.after(readers[-1]):
        PassTurn(has_next)


def stop_taking_turns(module: ir.Module, consumer: Role) -> None:
    """Leaves every program to one consumer. The scratch of two is known only once tiles have layouts."""
    kernel, loop = kernel_of(module), program_loop(consumer)
    assert loop is not None
    remark(module, kernel, _ONE_CONSUMER)
    consumer.copies = 1
    loop.start, loop.step = owner_of(loop.start).operands[0], owner_of(loop.step).operands[0]
    sweep(kernel, lambda op: has_effect(op) and not isinstance(op, TakeTurn | PassTurn))

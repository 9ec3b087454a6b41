"""Splits a kernel that asks `is_producer` into a copy for each answer.

    %p = tile.is_producer                 ->  %0 = tile.role {role = "producer", warps = 4}
    scf.if %p { fill } else { multiply }      scf.if %0 { fill }
                                              %1 = tile.role {role = "consumer", warps = 8}
                                              scf.if %1 { multiply }

Code outside such a branch goes to the consumer, and keeps its order with what the producer reads. A *gate*, which is a
ring whose slot carries no data, holds one role back until the other has got as far.
"""

from mlir import ir

from tilec.analysis.memory import Memory
from tilec.analysis.run_ahead import fillers_of, is_filler
from tilec.analysis.shared_memory import BUFFER_ALIGNMENT
from tilec.analysis.strategy import MOST_CONSUMER_WARPS, has_room_for_producer
from tilec.errors import CompilationError
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op, Trait, attribute, remove_attribute, set_attribute
from tilec.ir.gpu_ops import IsProducer, Ring, RingAcquire, RingPublish, RingRelease, RingWait
from tilec.ir.hardware import consumer_role, producer_role
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of
from tilec.ir.ops import AnyAtomic, GridDependency, Load
from tilec.ir.rewrite import BackwardSlice, has_effect, replace, sweep
from tilec.ir.traverse import ancestor_in, ancestors, following, ops_in, producer, walk
from tilec.ir.upstream import Function, If, Loop
from tilec.passes.canonical.simplify import simplify
from tilec.passes.invariants import none_left
from tilec.passes.registry import tile_pass
from tilec.passes.schedule.specialize_warps import split_in_two
from tilec.targets import WARPGROUP_WARPS

_ORIGIN = "tile.origin"
"""Numbers the ops with effects, so that the two copies of each can be told from other ops on the same line."""


@tile_pass(ensures=none_left(IsProducer), only_if=lambda gpu: gpu.has_warp_roles)
def assign_roles(module: ir.Module) -> None:
    """Give the producer what the kernel says that it does."""
    kernel, warps = kernel_of(module), options_of(module).num_warps
    if not (questions := walk(kernel, IsProducer)):
        return
    if warps % WARPGROUP_WARPS or warps > MOST_CONSUMER_WARPS or not has_room_for_producer(module):
        message = f"a producer needs 4, 8, 12 or 16 other warps, with registers for their wgmmas; num_warps is {warps}"
        raise CompilationError(message, source_location(questions[0]))
    _keep_program_order(module)
    for number, op in enumerate(filter(has_effect, walk(kernel))):
        set_attribute(op, _ORIGIN, number)
    roles = split_in_two(module)
    for role in roles:
        for question in walk(role.branch, IsProducer):
            with builder.before(question):
                replace(question, [builder.constant(role.role == "producer", "i1")])
    simplify(module)
    if (filler := producer_role(kernel)) and (consumer := consumer_role(kernel)):
        _keep_only_filling(kernel, filler.branch, consumer.branch)
    for op in walk(kernel):
        remove_attribute(op, _ORIGIN)


def _is_common(op: Op) -> bool:
    """Whether it stands outside every branch on `is_producer`."""
    return not any(isinstance(needed, IsProducer) for needed in BackwardSlice(ancestors(op)).ops)


def _keep_program_order(module: ir.Module) -> None:
    kernel, memory = kernel_of(module), cached(Memory, module)
    needed = BackwardSlice(op for op in walk(kernel) if is_filler(op) and not _is_common(op)).ops
    after_writes: dict[Op, Op] = {}
    after_reads: dict[Op, Op] = {}
    before_writes: dict[Op, Op] = {}
    for read in (op for op in walk(kernel, Load, Trait.FILLS_BUFFER) if op in needed):
        for write in filter(_is_common, memory.clobberers(read, kernel)):
            block = next(op.block for op in (write, *ancestors(write)) if ancestor_in(op.block, read))
            reader, writer = ancestor_in(block, read), ancestor_in(block, write)
            assert reader is not None and writer is not None
            repeats = any(isinstance(op, Loop) for op in ancestors(writer))
            if repeats or writer.is_before_in_block(reader):
                after_writes[following(writer)] = following(writer)
            # A fill reads its source until the slot is waited for, and that wait is the kernel's to place.
            if not isinstance(read, Load) or not (repeats or reader.is_before_in_block(writer)):
                continue
            if _is_common(read):
                after_reads[following(reader)] = following(reader)
                continue
            # The producer signals early and the consumer waits late, as it may have to free slots in between.
            done = _past_read(reader, read) if reader.is_before_in_block(writer) else ops_in(block)[0]
            if done not in before_writes or writer.is_before_in_block(before_writes[done]):
                before_writes[done] = writer
    _add_gate(kernel, after_writes, holds_producer=True)
    _add_gate(kernel, after_reads, holds_producer=False)
    for done, writer in before_writes.items():
        _add_gate(kernel, {done: writer}, holds_producer=False)


def _past_read(reader: Op, read: Op) -> Op:
    """The first op after `read` that the producer reaches just as often as it does `reader`, which holds `read`."""
    if isinstance(reader, If) and producer(reader.condition, IsProducer):
        return following(ancestor_in(reader.body, read) or reader)
    return following(reader)


def _add_gate(kernel: Function, places: dict[Op, Op], holds_producer: bool) -> None:
    """The producer passes it before each key of `places`, and the consumer before the key's value.

    The consumer waits for a slot to be published. The producer waits for one to be free, as the first is at once.
    """
    if not places:
        return

    def fill() -> None:
        RingAcquire(ring)
        RingPublish(ring)

    def empty() -> None:
        RingWait(ring)
        RingRelease(ring)

    with ir.InsertionPoint.at_block_begin(kernel.body), next(iter(places)).location:
        ring, is_producer = Ring(1, BUFFER_ALIGNMENT, "mbarriers", explicit=True).result, IsProducer().result
        if holds_producer:
            builder.if_else(is_producer, fill)
    for producers, consumers in places.items():
        with builder.before(producers):
            builder.if_else(is_producer, fill)
        with builder.before(consumers):
            builder.if_else(is_producer, list, empty)


def _keep_only_filling(kernel: Op, producer: Op, consumer: Op) -> None:
    """What both roles would do is the consumer's alone."""
    in_consumer = {attribute(op, _ORIGIN) for op in walk(consumer)}
    own = [op for op in walk(producer) if has_effect(op) and attribute(op, _ORIGIN) not in in_consumer]
    waits = walk(producer, GridDependency)
    for op in own:
        if not is_filler(op):
            raise CompilationError("a producer can only fill rings", source_location(op))
    sweep(producer, {*own, *waits}.__contains__)
    for op in walk(producer, AnyAtomic):
        message = "the producer needs this atomic's result, and cannot repeat it; store the result and load it again"
        raise CompilationError(message, source_location(op))
    for ring in walk(kernel, Ring):
        if len({op in set(own) for op in fillers_of(ring)}) > 1:
            raise CompilationError(
                "a ring is filled by the producer or by the other warps, not both", source_location(ring)
            )

"""Splits a kernel that asks `is_producer` into a copy for each answer.

What stands outside such a branch is the consumer's, and keeps its order with what the producer reads. A *gate* holds
one role back until the other has got as far: it is a ring whose slot carries nothing.
"""

from mlir import ir

from tilec.errors import CompilationError
from tilec.ir import builder
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.hardware import CONSUMER, PRODUCER
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of
from tilec.ir.rewrite import Liveness, has_effect, replace, sweep
from tilec.ir.traverse import ancestor_in, ancestors, body_of, following, walk
from tilec.ir.types import named
from tilec.passes.analysis.memory import ATOMICS, Memory
from tilec.passes.analysis.run_ahead import FILLS, fillers_of
from tilec.passes.analysis.shared_memory import BUFFER_ALIGNMENT
from tilec.passes.analysis.strategy import MOST_CONSUMER_WARPS, depends_on, has_room_for_producer
from tilec.passes.registry import tile_pass
from tilec.passes.simplify import simplify
from tilec.passes.specialize_warps import split_in_two
from tilec.target import WARPGROUP_WARPS

_FILLING = ("tile.ring_acquire", "tile.ring_publish", *FILLS)
_ORIGIN = "tile.origin"
"""Numbers the ops with effects, so that the two copies of each can be told from other ops on the same line."""


@tile_pass
def assign_roles(module: ir.Module) -> None:
    """Give the producer what the kernel says that it does."""
    kernel, warps = kernel_of(module), options_of(module).num_warps
    if not (questions := walk(kernel, "tile.is_producer")):
        return
    if warps % WARPGROUP_WARPS or warps > MOST_CONSUMER_WARPS or not has_room_for_producer(module):
        message = f"a producer needs 4, 8, 12 or 16 other warps, with registers for their wgmmas; num_warps is {warps}"
        raise CompilationError(message, source_location(questions[0]))
    _keep_program_order(module)
    for number, op in enumerate(filter(has_effect, walk(kernel))):
        set_attribute(op, _ORIGIN, number)
    roles = dict(zip((PRODUCER, CONSUMER), split_in_two(module), strict=True))
    for name, role in roles.items():
        for question in walk(role, "tile.is_producer"):
            with builder.before(question):
                replace(question, [builder.constant(name == PRODUCER, "i1")])
    simplify(module)
    _keep_only_filling(kernel, *roles.values())
    for op in walk(kernel):
        if _ORIGIN in op.attributes:
            del op.attributes[_ORIGIN]


def _is_common(op: ir.Operation) -> bool:
    """Whether it stands outside every branch on `is_producer`."""
    return not depends_on(Liveness(ancestors(op)), "tile.is_producer")


def _keep_program_order(module: ir.Module) -> None:
    kernel, memory = kernel_of(module), Memory(module)
    needed = Liveness(op for op in walk(kernel, *_FILLING) if not _is_common(op)).ops
    after_writes: dict[ir.Operation, None] = {}
    after_reads: dict[ir.Operation, None] = {}
    for read in (op for op in walk(kernel, "tile.load", *FILLS) if op in needed):
        for write in filter(_is_common, memory.clobberers(read, kernel)):
            block = next(op.block for op in (write, *ancestors(write)) if ancestor_in(op.block, read))
            reader, writer = ancestor_in(block, read), ancestor_in(block, write)
            assert reader is not None and writer is not None
            repeats = any(op.name in ("scf.for", "scf.while") for op in ancestors(writer))
            if repeats or writer.is_before_in_block(reader):
                after_writes[writer] = None
            # A fill reads its source until the slot is waited for, and that wait is the kernel's to place.
            if read.name == "tile.load" and _is_common(read) and (repeats or reader.is_before_in_block(writer)):
                after_reads[reader] = None
    _add_gates(kernel, list(after_writes), holds_producer=True)
    _add_gates(kernel, list(after_reads), holds_producer=False)


def _add_gates(kernel: ir.Operation, places: list[ir.Operation], holds_producer: bool) -> None:
    """The consumer waits for a slot to be published. The producer waits for one to be free, as the first is at once."""
    if not places:
        return

    def fill() -> None:
        builder.value("tile.ring_acquire", [ring], named("i32"))
        builder.create("tile.ring_publish", [ring])

    def empty() -> None:
        builder.value("tile.ring_wait", [ring], named("i32"))
        builder.create("tile.ring_release", [ring])

    with ir.InsertionPoint.at_block_begin(body_of(kernel)), places[0].location:
        sizes = {"slots": 1, "slot_bytes": BUFFER_ALIGNMENT}
        ring = builder.value("tile.ring", [], named("!tile.ring_handle"), **sizes, signal="mbarriers", explicit=True)
        is_producer = builder.value("tile.is_producer", [], named("i1"))
        if holds_producer:
            builder.if_else(is_producer, fill)
    for place in places:
        with ir.InsertionPoint(following(place)), place.location:
            builder.if_else(is_producer, fill, empty)


def _keep_only_filling(kernel: ir.Operation, producer: ir.Operation, consumer: ir.Operation) -> None:
    """What both roles would do is the consumer's alone."""
    in_consumer = {attribute(op, _ORIGIN) for op in walk(consumer)}
    own = [op for op in walk(producer) if has_effect(op) and attribute(op, _ORIGIN) not in in_consumer]
    waits = walk(producer, "tile.grid_dependency")
    for op in own:
        if op.name not in _FILLING:
            raise CompilationError("a producer can only fill rings", source_location(op))
    sweep(producer, {*own, *waits}.__contains__)
    for op in walk(producer, *ATOMICS):
        message = "the producer needs this atomic's result, and cannot repeat it; store the result and load it again"
        raise CompilationError(message, source_location(op))
    for ring in walk(kernel, "tile.ring"):
        if len({op in set(own) for op in fillers_of(ring)}) > 1:
            raise CompilationError(
                "a ring is filled by the producer or by the other warps, not both", source_location(ring)
            )

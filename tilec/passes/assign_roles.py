"""Splits a kernel that asks `is_producer` into a copy for each answer."""

from mlir import ir

from tilec.errors import CompilationError
from tilec.ir import builder
from tilec.ir.hardware import CONSUMER, PRODUCER
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of
from tilec.ir.rewrite import has_effect, replace, sweep
from tilec.ir.traverse import walk
from tilec.passes.analysis.run_ahead import FILLS, fillers_of
from tilec.passes.analysis.strategy import MOST_CONSUMER_WARPS, has_room_for_producer
from tilec.passes.registry import tile_pass
from tilec.passes.simplify import simplify
from tilec.passes.specialize_warps import split_in_two
from tilec.target import WARPGROUP_WARPS

_FILLING = ("tile.ring_acquire", "tile.ring_publish", *FILLS)


@tile_pass
def assign_roles(module: ir.Module) -> None:
    """Give the producer what the kernel says that it does."""
    kernel, warps = kernel_of(module), options_of(module).num_warps
    if not (questions := walk(kernel, "tile.is_producer")):
        return
    if warps % WARPGROUP_WARPS or warps > MOST_CONSUMER_WARPS or not has_room_for_producer(module):
        message = f"a producer needs 4, 8, 12 or 16 other warps, with registers for their wgmmas; num_warps is {warps}"
        raise CompilationError(message, source_location(questions[0]))
    roles = dict(zip((PRODUCER, CONSUMER), split_in_two(module), strict=True))
    for name, role in roles.items():
        for question in walk(role, "tile.is_producer"):
            with builder.before(question):
                replace(question, [builder.constant(name == PRODUCER, "i1")])
    simplify(module)
    _keep_only_filling(kernel, *roles.values())


def _keep_only_filling(kernel: ir.Operation, producer: ir.Operation, consumer: ir.Operation) -> None:
    """What both roles would do is the consumer's alone."""
    in_consumer = {op.location for op in walk(consumer) if has_effect(op)}
    for op in walk(producer):
        if has_effect(op) and op.name not in _FILLING and op.location not in in_consumer:
            raise CompilationError("a producer can only fill rings", source_location(op))
    own = [op for op in walk(producer, *_FILLING) if op.location not in in_consumer]
    waits = walk(producer, "tile.grid_dependency")
    sweep(producer, {*own, *waits}.__contains__)
    for ring in walk(kernel, "tile.ring"):
        if len({op in set(own) for op in fillers_of(ring)}) > 1:
            raise CompilationError(
                "a ring is filled by the producer or by the other warps, not both", source_location(ring)
            )

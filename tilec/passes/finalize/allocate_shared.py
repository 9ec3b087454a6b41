"""Places buffers in shared memory, so that those which are never live together share bytes.

    %0 = tile.ring {slots = 3, ...}  ->  %0 = tile.ring {slots = 6, tile.mbarriers = 229376, tile.offset = 0, ...}
                                         } attributes {tile.shared_bytes = 229472, ...}

Where a block has a multiprocessor to itself, its producer's rings grow into whatever is left. Where the buffers do not
fit, those rings shrink. If that cannot be enough, two consumers become one, and then scratch runs in rounds.
"""

from collections.abc import Sequence

from mlir import ir

from tilec.analysis.occupancy import occupancy
from tilec.analysis.placement import Buffer, alternating, buffers_of, place, share_staging
from tilec.analysis.room import PRODUCER_SLOTS, fits_at_fewest_slots, limit_of, refusal
from tilec.analysis.run_ahead import fillers_of
from tilec.analysis.shared_memory import VECTOR_ALIGNMENT, aligned, owned_bytes, scratch_bytes
from tilec.errors import OutOfResources
from tilec.ir import hardware
from tilec.ir.declare import Op, Trait, attribute, set_attribute
from tilec.ir.gpu_ops import Ring, TmaStore
from tilec.ir.hardware import is_specialized
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.traverse import walk
from tilec.options import MAX_STAGES
from tilec.passes.finalize.rounds import can_shrink, shrink
from tilec.passes.registry import Invariant, tile_pass
from tilec.passes.schedule.specialize_warps import stop_taking_turns
from tilec.targets import WARP_SIZE, WARPGROUP_WARPS
from tilec.targets.rates import FREE_SHARED_BYTES

_DEEPEST_RING = 8


def _misplaced(module: ir.Module) -> Op | None:
    placed: list[tuple[int, int, Buffer]] = []
    for buffer in buffers_of(module):
        start = attribute(buffer.op, hardware.OFFSET, -1)
        end = start + owned_bytes(module, buffer.op) + attribute(buffer.op, hardware.COPY_STRIDE, 0)
        overlapping = [(low, other) for low, high, other in placed if low < end and start < high]
        others = (other for low, other in overlapping if low != start or not share_staging(module, buffer.op, other.op))
        if start < 0 or any(map(buffer.is_live_with, others)):
            return buffer.op
        placed.append((start, end, buffer))
    return None if hardware.SHARED_BYTES in module.operation.attributes else kernel_of(module)


@tile_pass(needs=["assign-layouts"], ensures=Invariant("a place of its own for every buffer", _misplaced))
def allocate_shared(module: ir.Module) -> None:
    """Give every buffer an offset in shared memory."""
    kernel, limit = kernel_of(module), limit_of(module)
    consumer = hardware.consumer_role(kernel)
    if consumer and consumer.copies > 1 and not fits_at_fewest_slots(module, buffers_of(module)):
        stop_taking_turns(module, consumer)
    buffers, stores = buffers_of(module), walk(kernel, TmaStore)
    prefetched = [ring for ring in walk(kernel, Ring) if ring.slots > 1 and is_specialized(ring)]
    resizable = [ring for ring in prefetched if not ring.explicit]

    def fits() -> bool:
        return place(module, buffers).bytes <= limit

    def step(owners: Sequence[Op], name: str, change: int, low: int, high: int) -> bool:
        movable = [op for op in owners if low <= attribute(op, name) + change <= high]
        for op in movable:
            set_attribute(op, name, attribute(op, name) + change)
        return bool(movable)

    def grow(owners: Sequence[Op], name: str, high: int) -> None:
        while owners and max(attribute(op, name) for op in owners) < high and step(owners, name, 1, 1, high):
            if not fits():
                step(owners, name, -1, 1, high)
                break

    while not fits() and step(resizable, "slots", -1, PRODUCER_SLOTS, MAX_STAGES):
        pass
    while not fits() and (largest := _worth_shrinking(module, buffers, limit)):
        remark(module, largest, "shared memory has no room for the whole tile, so it is taken in rounds")
        shrink(largest)
        buffers = buffers_of(module)
    if not fits():
        raise _too_much(module, buffers)
    is_persistent = attribute(module.operation, hardware.PERSISTENT, False)
    if is_persistent or _takes_every_register(kernel):
        grow(resizable, "slots", 4)
    if is_persistent:
        grow(stores, "buffers", 2)
        grow(resizable, "slots", _DEEPEST_RING)
    grow(stores, "buffers", 4 if prefetched else 2)
    alignment = VECTOR_ALIGNMENT if hardware.programs_per_block(module) > 1 else 1
    placement = place(module, buffers)
    roomy = place(module, alternating(buffers))
    if roomy.bytes <= max(placement.bytes, _free_bytes(module)):
        placement = roomy
    for op, name, value in placement.attributes:
        set_attribute(op, name, value)
    set_attribute(module.operation, hardware.SHARED_BYTES, aligned(placement.bytes, alignment))
    for ring in resizable:
        for op in fillers_of(ring):
            if op.has(Trait.FILLS_BUFFER):
                remark(module, op, f"load: prefetched by producer warps through {ring.slots} stages")


def _worth_shrinking(module: ir.Module, buffers: list[Buffer], limit: int) -> Op | None:
    """The largest scratch that lies past the limit and can shrink, provided that the other buffers fit."""
    flexible = [buffer.op for buffer in buffers if can_shrink(buffer.op)]
    others, placement = [buffer for buffer in buffers if buffer.op not in flexible], place(module, buffers)
    ends = {op: at + owned_bytes(module, op) for op, name, at in placement.attributes if name == hardware.OFFSET}
    excess, top = placement.bytes - limit, max(ends.values())
    outside = [op for op in flexible if ends[op] > top - excess]
    return max(outside or flexible, key=scratch_bytes, default=None) if place(module, others).bytes <= limit else None


def _free_bytes(module: ir.Module) -> int:
    """What a program can have at no cost in resident blocks, and with enough of L1 left for their loads."""
    options, programs = options_of(module), hardware.programs_per_block(module)
    blocks = occupancy(options, threads=options.num_warps * programs * WARP_SIZE, registers=1, shared_bytes=0).blocks
    return min(FREE_SHARED_BYTES // blocks, options.shared_bytes) // programs


def _takes_every_register(kernel: Op) -> bool:
    """From two warpgroups of consumers on, the roles share out all of a multiprocessor's."""
    consumer = hardware.consumer_role(kernel)
    return consumer is not None and consumer.warps * consumer.copies > WARPGROUP_WARPS


def _too_much(module: ir.Module, buffers: list[Buffer]) -> OutOfResources:
    largest = max((buffer.op for buffer in buffers), key=lambda op: owned_bytes(module, op))
    stages = largest.slots if isinstance(largest, Ring) else 1
    return refusal(module, place(module, buffers).bytes, largest, owned_bytes(module, largest) // stages, stages)

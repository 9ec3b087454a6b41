"""Places buffers in shared memory, so that those which are never live together share bytes.

    %0 = tile.ring {slots = 3, ...}  ->  %0 = tile.ring {slots = 6, tile.mbarriers = 229376, tile.offset = 0, ...}
                                         } attributes {tile.shared_bytes = 229472, ...}

A persistent kernel has a multiprocessor to itself, so its producer's rings grow into whatever is left.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from tilec.analysis.run_ahead import fillers_of
from tilec.analysis.shared_memory import (
    BUFFER_ALIGNMENT,
    MBARRIER_BYTES,
    TURN_BYTES,
    VECTOR_ALIGNMENT,
    aligned,
    owned_bytes,
)
from tilec.errors import OutOfResources
from tilec.ir import hardware
from tilec.ir.declare import Op, Trait, attribute, set_attribute
from tilec.ir.gpu_ops import Ring, TakeTurn, TmaStore, ToShared
from tilec.ir.hardware import accessors, blocks_per_program, is_specialized, role_of
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Reduce
from tilec.ir.traverse import ancestor_in, ancestors, users, walk
from tilec.ir.upstream import Loop
from tilec.layout.shared import CHUNK_BYTES
from tilec.passes.registry import Invariant, tile_pass

_DEEPEST_RING = 8
_TOO_SMALL_TO_SHARE = 128
_SWIZZLED = Ring, ToShared, TmaStore


@dataclass
class _Buffer:
    op: Op
    first: int
    last: int
    copies: int

    def is_live_with(self, other: "_Buffer") -> bool:
        return other.first <= self.last and self.first <= other.last


def _buffers(module: ir.Module) -> list[_Buffer]:
    position = {op: index for index, op in enumerate(walk(kernel_of(module)))}
    return [_lifetime(module, op, position) for op in position if owned_bytes(module, op)]


def _misplaced(module: ir.Module) -> Op | None:
    placed: list[tuple[int, int, _Buffer]] = []
    for buffer in _buffers(module):
        start = attribute(buffer.op, hardware.OFFSET, -1)
        end = start + owned_bytes(module, buffer.op) + attribute(buffer.op, hardware.COPY_STRIDE, 0)
        if start < 0 or any(buffer.is_live_with(other) and low < end and start < high for low, high, other in placed):
            return buffer.op
        placed.append((start, end, buffer))
    return None if hardware.SHARED_BYTES in module.operation.attributes else kernel_of(module)


@tile_pass(needs=["assign-layouts"], ensures=Invariant("a place of its own for every buffer", _misplaced))
def allocate_shared(module: ir.Module) -> None:
    """Give every buffer an offset in shared memory."""
    kernel, limit = kernel_of(module), options_of(module).shared_bytes
    buffers, stores = _buffers(module), walk(kernel, TmaStore)
    prefetched = [ring for ring in walk(kernel, Ring) if ring.slots > 1 and is_specialized(ring)]
    resizable = [ring for ring in prefetched if not ring.explicit]

    def fits() -> bool:
        return _place(module, buffers) <= limit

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

    # Rings shrink to make room for the compiler's own buffers, but rings that are too large alone are an error.
    if sum(owned_bytes(module, ring) for ring in resizable) <= limit:
        while not fits() and step(resizable, "slots", -1, 2, _DEEPEST_RING * 4):
            pass
    if not fits():
        raise _too_much(module, buffers, limit)
    if attribute(module.operation, hardware.PERSISTENT, False):
        grow(resizable, "slots", 4)
        grow(stores, "buffers", 2)
        grow(resizable, "slots", _DEEPEST_RING)
    grow(stores, "buffers", 4 if prefetched else 2)
    alignment = VECTOR_ALIGNMENT if hardware.programs_per_block(module) > 1 else 1
    set_attribute(module.operation, hardware.SHARED_BYTES, aligned(_place(module, buffers), alignment))
    for ring in resizable:
        for op in fillers_of(ring):
            if op.has(Trait.FILLS_BUFFER):
                remark(module, op, f"load: prefetched by producer warps through {ring.slots} stages")


def _lifetime(module: ir.Module, op: Op, position: dict[Op, int]) -> _Buffer:
    role = role_of(users(op.result)[0] if isinstance(op, Ring) else op)
    copies = 1 if isinstance(op, Ring) or role is None else role.copies
    is_concurrent = role is not None and (copies > 1 or role.role == "producer")
    if isinstance(op, Ring):
        # TMA's writes are not ordered after threads' writes, so a ring with mbarriers is live from the start.
        is_concurrent = attribute(module.operation, hardware.PERSISTENT, False) and is_specialized(op)
        is_concurrent = is_concurrent or op.explicit
        from_start = op.signal == "mbarriers"
        touching = [*[op] * from_start, *accessors(op.result)]
    else:
        touching = [op, *(accessors(op.result) if isinstance(op, ToShared) else ())]
    # Sharing a few bytes would cost a barrier.
    if is_concurrent or blocks_per_program(module) > 1 or owned_bytes(module, op) <= _TOO_SMALL_TO_SHARE:
        return _Buffer(op, 0, len(position), copies)
    if isinstance(op, TmaStore):
        loops = [outer for outer in ancestors(op) if isinstance(outer, Loop)]
        return _Buffer(op, position[loops[-1] if loops else op], len(position), copies)
    # In the innermost block that holds every use: a use within a loop then lasts the whole loop.
    blocks = (outer.block for outer in (touching[0], *ancestors(touching[0])))
    block = next(block for block in blocks if all(ancestor_in(block, use) for use in touching))
    outermost = sorted({outer for use in touching if (outer := ancestor_in(block, use))}, key=position.__getitem__)
    return _Buffer(op, position[outermost[0]], position[[outermost[-1], *walk(outermost[-1])][-1]], copies)


def _place(module: ir.Module, buffers: list[_Buffer]) -> int:
    """First fit, largest first, with the mbarriers last. Gives the bytes in all."""
    placed: list[tuple[int, int, _Buffer]] = []
    sizes = {buffer.op: owned_bytes(module, buffer.op) for buffer in buffers}
    for buffer in sorted(buffers, key=lambda buffer: (not isinstance(buffer.op, _SWIZZLED), -sizes[buffer.op])):
        alignment = BUFFER_ALIGNMENT if isinstance(buffer.op, _SWIZZLED) else CHUNK_BYTES
        stride = aligned(sizes[buffer.op], alignment)
        offset, size = 0, stride * buffer.copies
        for start, end, other in sorted(placed, key=lambda entry: entry[0]):
            if buffer.is_live_with(other) and start < offset + size and offset < end:
                offset = aligned(end, alignment)
        placed.append((offset, offset + size, buffer))
        set_attribute(buffer.op, hardware.OFFSET, offset)
        if buffer.copies > 1:
            set_attribute(buffer.op, hardware.COPY_STRIDE, stride)
    total = max((end for _, end, _ in placed), default=0)
    takes_turns = bool(walk(kernel_of(module), TakeTurn))
    for op in sizes:
        if isinstance(op, Ring) and op.signal == "mbarriers":
            set_attribute(op, hardware.MBARRIERS, total)
            total += 2 * op.slots * MBARRIER_BYTES + TURN_BYTES * takes_turns
        elif isinstance(op, Reduce) and blocks_per_program(module) > 1:
            set_attribute(op, hardware.MBARRIERS, total)
            total += MBARRIER_BYTES
    return total


def _too_much(module: ir.Module, buffers: list[_Buffer], limit: int) -> OutOfResources:
    largest = max((buffer.op for buffer in buffers), key=lambda op: owned_bytes(module, op))
    if isinstance(largest, Ring) and (slots := largest.slots) > 1:
        cause = f"{slots} stages of {largest.slot_bytes:,} bytes; lower num_stages or shrink the tiles"
    else:
        cause = f"{owned_bytes(module, largest):,} bytes; shrink the tiles"
    needed = f"the kernel needs {_place(module, buffers):,} bytes of shared memory, and a block has {limit:,}"
    return OutOfResources(f"{needed}. The largest buffer is here, with {cause}", source_location(largest))

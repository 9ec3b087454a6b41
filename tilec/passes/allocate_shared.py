"""Places buffers in shared memory, so that those which are never live together share bytes.

A persistent kernel has a multiprocessor to itself, so its producer's rings grow into whatever is left.
"""

from dataclasses import dataclass

from mlir import ir

from tilec.errors import OutOfResources
from tilec.ir import hardware
from tilec.ir.declare import attribute, set_attribute
from tilec.ir.hardware import accessors, blocks_per_program, is_specialized, role_of
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.traverse import ancestor_in, ancestors, users, walk
from tilec.layout.shared import CHUNK_BYTES
from tilec.passes.analysis.run_ahead import FILLS, fillers_of
from tilec.passes.analysis.shared_memory import BUFFER_ALIGNMENT, MBARRIER_BYTES, TURN_BYTES, aligned, owned_bytes
from tilec.passes.registry import tile_pass

_DEEPEST_RING = 8
_TOO_SMALL_TO_SHARE = 128
_SWIZZLED = ("tile.ring", "tile.to_shared", "tile.tma_store")


@dataclass
class _Buffer:
    op: ir.Operation
    first: int
    last: int
    copies: int


@tile_pass
def allocate_shared(module: ir.Module) -> None:
    """Give every buffer an offset in shared memory."""
    kernel, limit = kernel_of(module), options_of(module).shared_bytes
    ops = walk(kernel)
    position = {op: index for index, op in enumerate(ops)}
    buffers = [_lifetime(module, op, position) for op in ops if owned_bytes(module, op)]
    rings = [op for op in ops if op.name == "tile.ring"]
    prefetched = [ring for ring in rings if attribute(ring, "slots") > 1 and is_specialized(ring)]
    elastic = [ring for ring in prefetched if not attribute(ring, "explicit")]
    stores = [op for op in ops if op.name == "tile.tma_store"]

    def fits() -> bool:
        return _place(module, buffers) <= limit

    def step(owners: list[ir.Operation], name: str, change: int, low: int, high: int) -> bool:
        movable = [op for op in owners if low <= attribute(op, name) + change <= high]
        for op in movable:
            set_attribute(op, name, attribute(op, name) + change)
        return bool(movable)

    def grow(owners: list[ir.Operation], name: str, high: int) -> None:
        while owners and max(attribute(op, name) for op in owners) < high and step(owners, name, 1, 1, high):
            if not fits():
                step(owners, name, -1, 1, high)
                break

    # Only what the compiler added may cost the user stages.
    if sum(owned_bytes(module, ring) for ring in elastic) <= limit:
        while not fits() and step(elastic, "slots", -1, 2, _DEEPEST_RING * 4):
            pass
    if not fits():
        raise _too_much(module, buffers, limit)
    if attribute(module.operation, hardware.PERSISTENT, False):
        grow(elastic, "slots", 4)
        grow(stores, "buffers", 2)
        grow(elastic, "slots", _DEEPEST_RING)
    grow(stores, "buffers", 4 if prefetched else 2)
    set_attribute(module.operation, hardware.SHARED_BYTES, _place(module, buffers))
    for ring in elastic:
        for op in fillers_of(ring):
            if op.name in FILLS:
                remark(module, op, f"load: prefetched by producer warps through {attribute(ring, 'slots')} stages")


def _lifetime(module: ir.Module, op: ir.Operation, position: dict[ir.Operation, int]) -> _Buffer:
    role = role_of(users(op.result)[0] if op.name == "tile.ring" else op)
    copies = 1 if op.name == "tile.ring" or role is None else attribute(role, hardware.COPIES, 1)
    is_concurrent = role is not None and (copies > 1 or attribute(role, hardware.ROLE) == hardware.PRODUCER)
    if op.name == "tile.ring":
        # The copy engine writes unordered with what threads wrote, so its bytes have no earlier owner.
        is_concurrent = attribute(module.operation, hardware.PERSISTENT, False) and is_specialized(op)
        is_concurrent = is_concurrent or attribute(op, "explicit")
        from_start = attribute(op, "signal") == "mbarriers"
        touching = [op] * from_start + accessors(op.result)
    else:
        touching = [op, *(accessors(op.result) if op.name == "tile.to_shared" else ())]
    # Sharing a few bytes would cost a barrier.
    if is_concurrent or blocks_per_program(module) > 1 or owned_bytes(module, op) <= _TOO_SMALL_TO_SHARE:
        return _Buffer(op, 0, len(position), copies)
    if op.name == "tile.tma_store":
        loops = [outer for outer in ancestors(op) if outer.name in ("scf.for", "scf.while")]
        return _Buffer(op, position[loops[-1] if loops else op], len(position), copies)
    # In the innermost block that holds every use: a use within a loop then lasts the whole loop.
    blocks = (outer.block for outer in (touching[0], *ancestors(touching[0])))
    block = next(block for block in blocks if all(ancestor_in(block, use) for use in touching))
    outermost = sorted({ancestor_in(block, use) for use in touching}, key=position.__getitem__)
    return _Buffer(op, position[outermost[0]], position[[outermost[-1], *walk(outermost[-1])][-1]], copies)


def _place(module: ir.Module, buffers: list[_Buffer]) -> int:
    """First fit, largest first, with the mbarriers last. Gives the bytes in all."""
    placed: list[tuple[int, int, _Buffer]] = []
    sizes = {buffer.op: owned_bytes(module, buffer.op) for buffer in buffers}
    for buffer in sorted(buffers, key=lambda buffer: (buffer.op.name not in _SWIZZLED, -sizes[buffer.op])):
        alignment = BUFFER_ALIGNMENT if buffer.op.name in _SWIZZLED else CHUNK_BYTES
        stride = aligned(sizes[buffer.op], alignment)
        offset, size = 0, stride * buffer.copies
        for start, end, other in sorted(placed, key=lambda entry: entry[0]):
            if other.first <= buffer.last and buffer.first <= other.last and start < offset + size and offset < end:
                offset = aligned(end, alignment)
        placed.append((offset, offset + size, buffer))
        set_attribute(buffer.op, hardware.OFFSET, offset)
        if buffer.copies > 1:
            set_attribute(buffer.op, hardware.COPY_STRIDE, stride)
    total = max((end for _, end, _ in placed), default=0)
    takes_turns = bool(walk(kernel_of(module), "tile.take_turn"))
    for op in sizes:
        if op.name == "tile.ring" and attribute(op, "signal") == "mbarriers":
            set_attribute(op, hardware.MBARRIERS, total)
            total += 2 * attribute(op, "slots") * MBARRIER_BYTES + TURN_BYTES * takes_turns
        elif op.name == "tile.reduce" and blocks_per_program(module) > 1:
            set_attribute(op, hardware.MBARRIERS, total)
            total += MBARRIER_BYTES
    return total


def _too_much(module: ir.Module, buffers: list[_Buffer], limit: int) -> OutOfResources:
    largest = max((buffer.op for buffer in buffers), key=lambda op: owned_bytes(module, op))
    if largest.name == "tile.ring" and (slots := attribute(largest, "slots")) > 1:
        cause = f"{slots} stages of {attribute(largest, 'slot_bytes'):,} bytes; lower num_stages or shrink the tiles"
    else:
        cause = f"{owned_bytes(module, largest):,} bytes; shrink the tiles"
    needed = f"the kernel needs {_place(module, buffers):,} bytes of shared memory, and a block has {limit:,}"
    return OutOfResources(f"{needed}. The largest buffer is here, with {cause}", source_location(largest))

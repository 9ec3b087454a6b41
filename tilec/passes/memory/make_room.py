"""For `assign-rings`: frees shared memory where even one slot of each ring would not fit.

    %w = tile.fetch %at, ...  ->  %0 = tile.load %at, ...
    other dots                    other dots
    tile.mma %x, %w, %z           %w = tile.to_shared %0
                                  tile.mma %x, %w, %z

Where most is live, a loop stops prefetching. Then tiles wait in registers: first those that go there anyway, and then
the operands of other dots. At the worst, shared memory holds only the operands of the dot that is running.
"""

from collections.abc import Iterator

from mlir import ir

from tilec.analysis.fetches import fetch_groups, is_multiplied, is_streamed
from tilec.analysis.placement import buffers_of
from tilec.analysis.room import RESERVED_BYTES, foreseen_bytes, limit_of, spare_bytes
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op, set_attribute
from tilec.ir.gpu_ops import AnyMma, Fetch, FromShared, ToShared, Transposed
from tilec.ir.hardware import NUM_STAGES, accessors, storage_of
from tilec.ir.module import kernel_of, remark
from tilec.ir.ops import Load
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import following, owner_of, walk
from tilec.ir.types import is_buffer, total_bytes


def make_room(module: ir.Module) -> None:
    kernel = kernel_of(module)
    while walk(kernel, Fetch, ToShared) and spare_bytes(module) < 0:
        if not any(_relieve(module, live, excess) for live, excess in _peaks(module)):
            return
        sweep(kernel)


def _peaks(module: ir.Module) -> Iterator[tuple[list[Op], int]]:
    """The owners of what is live together, and by how much it is too large, the worst first."""
    buffers, groups = buffers_of(module, foreseen_bytes), cached(fetch_groups, module)
    room, has_gaps = limit_of(module) - RESERVED_BYTES, spare_bytes(module) < -RESERVED_BYTES
    peaks = [[other.op for other in buffers if other.first <= buffer.first <= other.last] for buffer in buffers]
    excesses = [sum(foreseen_bytes(module, op) for op in live) - room for live in peaks]
    for live, excess in sorted(zip(peaks, excesses, strict=True), key=lambda peak: -peak[1]):
        # Buffers that would fit end to end may still not, for the gaps that their lifetimes leave.
        if excess > 0 or (has_gaps and max(excesses) <= RESERVED_BYTES):
            yield [owner for op in live for owner in groups.get(op, [op])], excess


def _relieve(module: ir.Module, live: list[Op], excess: int) -> bool:
    """Whether anything could be given up."""
    for fetch in (op for op in live if isinstance(op, Fetch) and is_streamed(module, op)):
        remark(module, fetch.parent, "loop: not prefetched, as shared memory has no room for a stage beside the rest")
        set_attribute(fetch.parent, NUM_STAGES, 1)
        return True
    dots = walk(kernel_of(module), AnyMma)
    if any({storage_of(x) for x in (dot.a, dot.b) if is_buffer(x)}.issuperset(live) for dot in dots):
        return False

    def cost(op: Op) -> tuple[bool, bool, int]:
        size = total_bytes(op.result)
        return is_multiplied(op), size < excess, -size if size < excess else size

    if cheapest := min(filter(_can_wait_in_registers, live), key=cost, default=None):
        remark(module, cheapest, "tile: waits in registers, as shared memory has no room for it")
        _keep_in_registers(cheapest)
    return cheapest is not None


def _can_wait_in_registers(op: Op) -> bool:
    readers = accessors(op.result) if isinstance(op, Fetch | ToShared) else []
    if not readers or not all(isinstance(reader, AnyMma | FromShared) for reader in readers):
        return False
    return isinstance(op, Fetch) or not _is_made_at_its_dot(op, set(readers))


def _is_made_at_its_dot(op: Op, readers: set[Op]) -> bool:
    """Whether only the dot's other operand is put in shared memory between the two."""
    after = following(op)
    while isinstance(after, ToShared | Transposed) and set(accessors(after.result)) == readers:
        after = following(after)
    return readers == {after}


def _keep_in_registers(owner: Op) -> None:
    with builder.before(owner):
        load = Load(owner.pointer, owner.mask, owner.other, owner.other.type) if isinstance(owner, Fetch) else None
    tile = load.result if load else owner.operands[0]

    def remade(buffer: ir.Value, copy: ir.Value) -> ir.Value:
        view = owner_of(buffer)
        return Transposed(remade(view.source, copy), buffer.type).result if isinstance(view, Transposed) else copy

    for reader in dict.fromkeys(accessors(owner.result)):
        if isinstance(reader, FromShared) and reader.source == owner.result:
            replace(reader, [tile])
            continue
        with builder.before(reader):
            copy = ToShared(tile, owner.result.type).result
            for index, operand in enumerate(reader.operands):
                if is_buffer(operand) and storage_of(operand) == owner:
                    reader.set_operand(index, remade(operand, copy))

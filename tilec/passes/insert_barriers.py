"""Puts a barrier between two accesses, by possibly different threads, to memory that one of them writes.

It covers shared memory, by offsets, and global memory, by arguments, around the back edges of loops too. An
atomic that releases comes after every earlier access, and one that acquires before every later one. TMA needs more than
a barrier: its stores are waited for, and the threads' own accesses are fenced before it follows them.
"""

from typing import NamedTuple

from mlir import ir

from tilec.ir import builder, hardware
from tilec.ir.declare import attribute
from tilec.ir.hardware import PRODUCER, blocks_per_program, role_named, storage_of
from tilec.ir.module import kernel_of
from tilec.ir.traverse import blocks_of, body_of, is_defined_in, ops_in, producer, walk
from tilec.ir.types import is_buffer, is_tile, layout_of
from tilec.passes.analysis.affine import are_distinct
from tilec.passes.analysis.memory import ATOMICS, Access, Memory
from tilec.passes.analysis.shared_memory import owned_bytes, scratch_bytes, shares_result
from tilec.passes.registry import tile_pass


class _Shared(NamedTuple):
    owner: ir.Operation
    writes: bool


class _Global(NamedTuple):
    access: Access
    address: tuple[ir.Value, ir.Type] | None
    """Two accesses with the same one, if its pointers are distinct, touch each element from the same thread."""
    is_tma_store: bool = False


Pending = frozenset[_Shared | _Global]
_TMA = ("tile.tma_load", "tile.tma_store")
_SIGNAL = _Global(Access(frozenset(), writes=False, releases=True), None)


@tile_pass
def insert_barriers(module: ir.Module) -> None:
    """Order the accesses of a program's threads to shared and global memory."""
    kernel, memory = kernel_of(module), Memory(module)
    _Hazards(module, memory).block(body_of(kernel), frozenset())
    _fence_before_tma(kernel, memory)


def _fence_before_tma(kernel: ir.Operation, memory: Memory) -> None:
    copies = walk(kernel, *_TMA)
    writers = {writer for copy in copies for writer in memory.clobberers(copy, kernel)}
    for op in walk(kernel) if writers else ():
        if op in writers and op.name not in _TMA:
            with builder.after(op):
                builder.create("tile.proxy_fence")
    for store in (op for op in copies if op.name == "tile.tma_store"):
        written = memory.access(store)
        reads = (memory.access(op) for op in walk(kernel, "tile.load", "tile.copy", "tile.copy_scalar"))
        if written and any(read and memory.overlap(read, written) for read in reads):
            with builder.before(store):
                builder.create("tile.proxy_fence")


def _address(op: ir.Operation) -> tuple[ir.Value, ir.Type] | None:
    if op.name not in ("tile.load", "tile.store", "tile.atomic"):
        return None
    pointer = op.operands[0]
    # Every copy loads, but only the owner writes.
    if op.name == "tile.load" and (not is_tile(pointer) or layout_of(pointer).is_replicated):
        return None
    conversion = producer(pointer, "tile.convert_layout")
    return conversion.operands[0] if conversion else pointer, pointer.type


class _Hazards:
    def __init__(self, module: ir.Module, memory: Memory) -> None:
        self._module, self._memory, kernel = module, memory, kernel_of(module)
        self._is_cluster = blocks_per_program(module) > 1
        self._carried: dict[ir.Operation, Pending] = {}
        self._signals: set[ir.Operation] = set()
        """Ops that are not accesses, but may tell others that the accesses before them are done."""
        if walk(kernel, *ATOMICS):  # A relaxed atomic may follow the kernel's own barrier.
            self._signals.update(walk(kernel, "tile.barrier"))
        producer_role = role_named(kernel, PRODUCER)
        if producer_role and any(memory.clobberers(op, kernel) for op in walk(producer_role)):
            self._signals.update(walk(kernel, "tile.ring_release"))

    def block(self, block: ir.Block, pending: Pending) -> Pending:
        for op in ops_in(block):
            pending = self._control(op, pending) if len(op.regions) else self._op(op, pending)
        return pending

    def _control(self, op: ir.Operation, pending: Pending) -> Pending:
        blocks = blocks_of(op)
        if op.name == "scf.if":
            return frozenset().union(
                *(self.block(block, pending) for block in blocks), pending if len(blocks) < 2 else ()
            )
        if hardware.ROLE in op.attributes:
            self.block(blocks[0], frozenset())
            return pending
        if self._meets_earlier_access(op, pending):  # One barrier here saves one in every trip.
            with builder.before(op):
                pending = self._op(builder.create("tile.barrier"), pending)
        # From what an earlier visit found, or the visits would double with each level of nesting.
        pending |= self._carried.get(op, frozenset())
        while True:
            state, seen = pending, pending
            for block in blocks:
                state = self.block(block, state)
                seen |= state
            carried = frozenset(filter(None, (self._next_trip(event, op) for event in state)))
            if carried <= pending:
                self._carried[op] = carried
                return seen
            pending |= carried

    def _meets_earlier_access(self, loop: ir.Operation, pending: Pending) -> bool:
        earlier = [event for event in pending if isinstance(event, _Global) and not event.is_tma_store]
        inside = ((op, _Global(access, _address(op))) for op in walk(loop) if (access := self._memory.access(op)))
        return bool(earlier) and any(self._conflict(old, new, op) for op, new in inside for old in earlier)

    def _next_trip(self, event: _Shared | _Global, loop: ir.Operation) -> _Shared | _Global | None:
        if isinstance(event, _Shared):
            return event
        if hardware.PROGRAMS in loop.attributes:
            return None
        if not event.address or not is_defined_in(pointers := event.address[0], loop):
            return event
        return event if is_tile(pointers) and are_distinct(pointers, loop) else event._replace(address=None)

    def _op(self, op: ir.Operation, pending: Pending) -> Pending:
        before, synchronizes, after = self._events(op)
        before += [_SIGNAL] * (op in self._signals)
        hazards = [old for old in pending if any(self._conflict(old, new, op) for new in before)]
        with builder.before(op):
            if any(isinstance(old, _Global) and old.is_tma_store for old in hazards):
                builder.create("tile.tma_store_wait")
                pending = frozenset()
            if hazards and op.name != "tile.barrier":
                builder.create("tile.barrier")
        if op.name == "tile.tma_store_wait":
            return frozenset(e._replace(is_tma_store=False) if isinstance(e, _Global) else e for e in pending)
        if hazards or synchronizes:
            pending = frozenset(old for old in pending if isinstance(old, _Global) and old.is_tma_store)
        return pending | frozenset(after)

    def _events(self, op: ir.Operation) -> tuple[list[_Shared | _Global], bool, list[_Shared | _Global]]:
        """What an op does first, whether it then holds a barrier, and what it leaves unordered."""
        name = op.name
        if name == "tile.barrier":
            return [], True, []
        if name.startswith("tile.ring_"):
            ring = producer(op.operands[0])
            assert ring is not None
            by_groups = attribute(ring, "signal") == "groups"
            # Between its wait and its release a slot is safe, so the release stands for every read of it.
            acquired = [_Shared(ring, True)] if name == "tile.ring_acquire" and by_groups else []
            released = [_Shared(ring, False)] if name == "tile.ring_release" else []
            return [*acquired], name == "tile.ring_wait" and by_groups, [*released]
        events: list[_Shared | _Global] = []
        if access := self._memory.access(op):
            events.append(_Global(access, _address(op), name == "tile.tma_store"))
        if scratch_bytes(op):
            assert not (self._is_cluster and shares_result(op))
            return [*events, _Shared(op, True)], not self._is_cluster, [_Shared(op, False)]
        if name in ("tile.to_shared", "tile.tma_store"):
            events.append(_Shared(op, True))
        elif name != "tile.transposed":
            owners = (storage_of(operand) for operand in op.operands if is_buffer(operand))
            events += [_Shared(owner, False) for owner in owners if owner.name != "tile.ring"]
        # A copy has landed by its wait, and `assign-rings` puts that before any write that could disturb it.
        return events, False, [] if name in ("tile.copy", "tile.tma_load") else events

    def _conflict(self, old: _Shared | _Global, new: _Shared | _Global, op: ir.Operation) -> bool:
        if isinstance(old, _Global) and isinstance(new, _Global):
            if old.access.acquires or new.access.releases:
                return True
            same_thread = old.address and old.address == new.address and are_distinct(old.address[0])
            return not same_thread and self._memory.overlap(old.access, new.access)
        if isinstance(old, _Global) or isinstance(new, _Global) or not (old.writes or new.writes):
            return False
        if old.owner == new.owner:
            return bool(op.name != "tile.tma_store")  # Each warp waits for its own staging boxes.
        first, second = (attribute(event.owner, hardware.OFFSET) for event in (old, new))
        sizes = [owned_bytes(self._module, event.owner) for event in (old, new)]
        return bool(first < second + sizes[1] and second < first + sizes[0])

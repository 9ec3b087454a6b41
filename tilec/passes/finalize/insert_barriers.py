"""Puts a barrier between two accesses, by possibly different threads, to memory that one of them writes.

    tile.store %at, %mask, %x               ->  tile.store %at, %mask, %x
    %y = tile.load %reversed, %mask, %zero      tile.barrier
                                                %y = tile.load %reversed, %mask, %zero

It is a forward dataflow analysis of the accesses since the last barrier. Shared memory is told apart by offsets, and
global memory by arguments. An atomic that releases comes after every earlier access, and one that acquires before every
later one. TMA needs more than a barrier: its stores are waited for, and a proxy fence orders it after threads'
accesses.
"""

from typing import NamedTuple

from mlir import ir

from tilec.analysis.affine import are_distinct
from tilec.analysis.memory import Memory, MemoryEffect
from tilec.analysis.placement import buffers_of, share_staging
from tilec.analysis.shared_memory import owned_bytes, reduces_across_cluster, scratch_bytes, shares_result
from tilec.ir import builder, hardware
from tilec.ir.cache import cached
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import (
    ConvertLayout,
    Copy,
    CopyScalar,
    ProxyFence,
    Ring,
    RingAcquire,
    RingRelease,
    RingUse,
    RingWait,
    TmaLoad,
    TmaStore,
    TmaStoreWait,
    ToShared,
    Transposed,
)
from tilec.ir.hardware import blocks_per_program, producer_role, role_entering, storage_of
from tilec.ir.module import kernel_of
from tilec.ir.ops import AnyAtomic, Atomic, Barrier, Load, Store
from tilec.ir.traverse import ancestors, blocks_of, is_defined_in, ops_in, producer, walk
from tilec.ir.types import is_buffer, is_tile, layout_of
from tilec.ir.upstream import Control, If, Loop
from tilec.passes.registry import Invariant, tile_pass


class _Shared(NamedTuple):
    owner: Op
    writes: bool


class _Global(NamedTuple):
    access: MemoryEffect
    address: tuple[ir.Value, ir.Type, bool] | None
    """Pointers, their layout, and whether they are staged. Two accesses that share these, with distinct pointers, use
    the same threads, or warps that synchronise in between."""
    is_tma_store: bool = False
    is_apart: bool = False
    is_scalar_store: bool = False
    """The same thread makes every store of a scalar, so two need no barrier."""


Pending = frozenset[_Shared | _Global]
_SIGNAL = _Global(MemoryEffect(frozenset(), writes=False, releases=True), None)


def _unordered(module: ir.Module) -> Op | None:
    hazards = _Hazards(module, may_insert=False)
    hazards.block(kernel_of(module).body, frozenset())
    is_fenced = any(fence.shared for fence in walk(kernel_of(module), ProxyFence))
    return next(iter(hazards.unordered + _rings_on_used_bytes(module) * (not is_fenced)), None)


def _rings_on_used_bytes(module: ir.Module) -> list[Op]:
    """The first op of each ring with mbarriers that takes over another buffer's bytes. Its mbarriers cannot tell."""
    kernel = kernel_of(module)
    if not any(ring.signal == "mbarriers" for ring in walk(kernel, Ring)):
        return []
    buffers, ops, found = buffers_of(module), walk(kernel), []
    for buffer in buffers:
        if isinstance(buffer.op, Ring) and buffer.op.signal == "mbarriers":
            repeats = any(isinstance(outer, Loop) for outer in ancestors(ops[buffer.first]))
            earlier = (other.op for other in buffers if other is not buffer and (repeats or other.last < buffer.first))
            found += [ops[buffer.first]] * any(_share_bytes(module, buffer.op, other) for other in earlier)
    return found


def _share_bytes(module: ir.Module, first: Op, second: Op) -> bool:
    starts = [attribute(op, hardware.OFFSET) for op in (first, second)]
    return bool(
        starts[0] < starts[1] + owned_bytes(module, second) and starts[1] < starts[0] + owned_bytes(module, first)
    )


@tile_pass(needs=["allocate-shared"], ensures=Invariant("a barrier between accesses that conflict", _unordered))
def insert_barriers(module: ir.Module) -> None:
    """Order the accesses of a program's threads to shared and global memory."""
    for op in _rings_on_used_bytes(module):
        with builder.before(op):
            ProxyFence(shared=True)
            Barrier()
    _Hazards(module, may_insert=True).block(kernel_of(module).body, frozenset())
    _fence_before_tma(kernel_of(module), cached(Memory, module))


def _fence_before_tma(kernel: Op, memory: Memory) -> None:
    copies = walk(kernel, TmaLoad, TmaStore)
    writers = {writer for copy in copies for writer in memory.clobberers(copy, kernel)}
    for op in walk(kernel) if writers else ():
        if op in writers and op not in copies:
            with builder.after(op):
                ProxyFence()
    for store in (op for op in copies if isinstance(op, TmaStore)):
        written = memory.access(store)
        reads = (memory.access(op) for op in walk(kernel, Load, Copy, CopyScalar))
        if written and any(read and memory.overlap(read, written) for read in reads):
            with builder.before(store):
                ProxyFence()


def _address(op: Op) -> tuple[ir.Value, ir.Type, bool] | None:
    if not isinstance(op, Load | Store | Atomic):
        return None
    pointer = op.pointer
    # In a replicated layout several threads load each element, though only one of them stores it.
    if isinstance(op, Load) and (not is_tile(pointer) or layout_of(pointer).is_replicated):
        return None
    conversion = producer(pointer, ConvertLayout)
    return conversion.source if conversion else pointer, pointer.type, op.staged


class _Hazards:
    def __init__(self, module: ir.Module, may_insert: bool) -> None:
        kernel, memory = kernel_of(module), cached(Memory, module)
        self._module, self._memory, self._may_insert = module, memory, may_insert
        self.unordered: list[Op] = []
        """Without `may_insert`, the ops that lack a barrier."""
        self._is_cluster = blocks_per_program(module) > 1
        self._carried: dict[Op, Pending] = {}
        self._signals: set[Op] = set()
        """Ops that are not accesses, but may tell others that the accesses before them are done."""
        if may_insert and walk(kernel, AnyAtomic):  # A relaxed atomic may follow the kernel's own barrier.
            self._signals.update(walk(kernel, Barrier))
        if (role := producer_role(kernel)) and any(memory.clobberers(op, kernel) for op in walk(role.branch)):
            self._signals.update(walk(kernel, RingRelease))

    def block(self, block: ir.Block, pending: Pending) -> Pending:
        for op in ops_in(block):
            pending = self._control(op, pending) if isinstance(op, Control) else self._op(op, pending)
        return pending

    def _control(self, op: Op, pending: Pending) -> Pending:
        blocks = blocks_of(op)
        if role_entering(op):
            self.block(blocks[0], frozenset())
            return pending
        if isinstance(op, If):
            after_arms = [self.block(block, pending) for block in blocks]
            return frozenset().union(*after_arms, pending if len(blocks) < 2 else ())
        if self._may_insert and (met := self._earlier_conflicts(op, pending)):  # One barrier here saves one a trip.
            with builder.before(op):
                if any(event.is_tma_store for event in met):
                    pending = self._op(TmaStoreWait(), pending)
                pending = self._op(Barrier(), pending)
        # Start from an earlier visit's fixed point, or the visits would double with each level of nesting.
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

    def _earlier_conflicts(self, loop: Op, pending: Pending) -> list[_Global]:
        earlier = [event for event in pending if isinstance(event, _Global)]
        inside = [(op, event) for op in walk(loop) if earlier and (event := self._global(op))]
        return [old for old in earlier if any(self._conflict(old, new, op) for op, new in inside)]

    def _global(self, op: Op) -> _Global | None:
        access, is_apart = self._memory.access(op), isinstance(op, TmaStore) and op.apart
        is_scalar_store = isinstance(op, Store) and not is_tile(op.pointer)
        return access and _Global(access, _address(op), isinstance(op, TmaStore), is_apart, is_scalar_store)

    def _next_trip(self, event: _Shared | _Global, loop: Op) -> _Shared | _Global | None:
        if isinstance(event, _Shared):
            return event
        if hardware.PROGRAMS in loop.attributes:
            return None
        if event.is_apart and walk(loop, Loop):
            return event._replace(is_apart=False)
        if not event.address or not is_defined_in(pointers := event.address[0], loop):
            return event
        return event if is_tile(pointers) and are_distinct(pointers, loop) else event._replace(address=None)

    def _op(self, op: Op, pending: Pending) -> Pending:
        before, synchronizes, after = self._events(op)
        before += [_SIGNAL] * (op in self._signals)
        hazards = [old for new in before for old in pending if self._conflict(old, new, op)]
        if hazards and not self._may_insert:
            self.unordered.append(op)
        elif hazards:
            with builder.before(op):
                if any(isinstance(old, _Global) and old.is_tma_store for old in hazards):
                    TmaStoreWait()
                    pending = frozenset()
                if not isinstance(op, Barrier):
                    Barrier()
        if isinstance(op, TmaStoreWait):
            return frozenset(e._replace(is_tma_store=False) if isinstance(e, _Global) else e for e in pending)
        if hazards or synchronizes:
            pending = frozenset(old for old in pending if isinstance(old, _Global) and old.is_tma_store)
        return pending.union(after) if after else pending

    def _events(self, op: Op) -> tuple[list[_Shared | _Global], bool, list[_Shared | _Global]]:
        """An op's first accesses, whether it contains a barrier, and the accesses that are pending after it."""
        if isinstance(op, Barrier):
            return [], True, []
        if isinstance(op, RingUse):
            ring, by_groups = op.ring, op.ring.signal == "groups"
            # Between its wait and its release a slot is safe, so the release stands for every read of it.
            acquired = [_Shared(ring, True)] if isinstance(op, RingAcquire) and by_groups else []
            released = [_Shared(ring, False)] if isinstance(op, RingRelease) else []
            return [*acquired], isinstance(op, RingWait) and by_groups, [*released]
        events: list[_Shared | _Global] = []
        if event := self._global(op):
            events.append(event)
        if scratch_bytes(op) and not reduces_across_cluster(self._module, op):
            assert not (self._is_cluster and shares_result(op))
            return [*events, _Shared(op, True)], not self._is_cluster, [_Shared(op, False)]
        if isinstance(op, ToShared | TmaStore):
            events.append(_Shared(op, True))
        elif not isinstance(op, Transposed):
            owners = (storage_of(operand) for operand in op.operands if is_buffer(operand))
            events += [_Shared(owner, False) for owner in owners if not isinstance(owner, Ring)]
        # A copy has landed by its wait, and `assign-rings` puts that before any write that could disturb it.
        return events, False, [] if isinstance(op, Copy | TmaLoad) else events

    def _conflict(self, old: _Shared | _Global, new: _Shared | _Global, op: Op) -> bool:
        if isinstance(old, _Global) and isinstance(new, _Global):
            if old.access.acquires or new.access.releases:
                return True
            if old.is_scalar_store and new.is_scalar_store:
                return False
            same_thread = old.address and old.address == new.address and are_distinct(old.address[0])
            return (
                not same_thread and not (old.is_apart and new.is_apart) and self._memory.overlap(old.access, new.access)
            )
        if isinstance(old, _Global) or isinstance(new, _Global) or not (old.writes or new.writes):
            return False
        if old.owner == new.owner or share_staging(self._module, old.owner, new.owner):
            return not isinstance(op, TmaStore)  # Each warp waits for its own staging boxes.
        return _share_bytes(self._module, old.owner, new.owner)

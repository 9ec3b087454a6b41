"""Rings: the one place that knows slots, phases and arrivals."""

from collections.abc import Callable

from mlir import ir

from tilec.analysis.shared_memory import MBARRIER_BYTES, TURN_BYTES
from tilec.backend.lowering.context import Buffer, Context, lowers
from tilec.backend.lowering.emitter import Index, i32_attribute
from tilec.backend.lowering.mbarriers import Mbarrier
from tilec.backend.lowering.probes import await_phase
from tilec.ir import hardware
from tilec.ir.declare import Op, attribute
from tilec.ir.gpu_ops import (
    AnyMma,
    Copy,
    CopyScalar,
    FromShared,
    PassTurn,
    Ring,
    RingAcquire,
    RingBuffer,
    RingPublish,
    RingRelease,
    RingWait,
    TakeTurn,
    TmaLoad,
)
from tilec.ir.hardware import accessors, is_wgmma, threads_of
from tilec.ir.module import kernel_of
from tilec.ir.ops import Load
from tilec.ir.traverse import constant_of, users, walk
from tilec.ir.types import shared_layout_of
from tilec.targets import WARP_SIZE

PAIR = 2
_FIRST_TURN_BARRIER = 4


class _Cursor:
    """A slot, and the parity of the laps made so far."""

    def __init__(self, lower: Context, slots: int, parity: int = 0) -> None:
        self._emit, self._slots = lower.emit, slots
        self._cells = lower.emit.cell(), lower.emit.cell()
        self.set(0, parity)

    def set(self, slot: Index, parity: Index) -> None:
        for cell, value in zip(self._cells, (slot, parity), strict=True):
            self._emit.store(cell, value)

    def get(self) -> tuple[Index, Index]:
        slot, parity = (self._emit.load(cell, self._emit.i32) for cell in self._cells)
        return slot if self._slots > 1 else 0, parity

    def take(self) -> tuple[Index, Index]:
        emit, (slot, parity) = self._emit, self.get()
        if self._slots == 1:
            self.set(0, emit.xor(parity, 1))
        else:
            wraps = emit.compare("eq", slot, self._slots - 1)
            self.set(emit.select(wraps, 0, emit.add(slot, 1)), emit.select(wraps, emit.xor(parity, 1), parity))
        return slot, parity


def _reads_what_changes(lower: Context) -> bool:
    """Whether the producer's threads read global memory that the kernel may write."""
    kernel = kernel_of(lower.module)
    role = hardware.producer_role(kernel)
    return role is not None and any(lower.memory.clobberers(op, kernel) for op in walk(role.branch, Load, Copy))


def _is_thread_read(op: Op) -> bool:
    return isinstance(op, AnyMma | FromShared) and not is_wgmma(op)


def _reads_what_is_written(ring: Ring, is_read: Callable[[Op], bool], write: type[Op]) -> bool:
    """Whether two such ops touch the same bytes of a slot."""
    read, written = set[range](), set[range]()
    for view in (user for user in users(ring.result) if isinstance(user, RingBuffer)):
        span = range(view.offset, view.offset + shared_layout_of(view.result).bytes)
        for op in accessors(view.result):
            read.update([span] * is_read(op))
            written.update([span] * isinstance(op, write))
    return any(a.start < b.stop and b.start < a.stop for a in read for b in written)


class RingState:
    def __init__(self, lower: Context, op: Ring) -> None:
        self._lower, self.op, self.slots = lower, op, op.slots
        self.has_mbarriers = op.signal == "mbarriers"
        self._accessors = accessors(op.result)
        self.has_copies = any(isinstance(user, Copy) for user in self._accessors)
        self.has_scalars = any(isinstance(user, CopyScalar) for user in self._accessors)
        self.needs_fence = _reads_what_is_written(op, is_wgmma, Copy)
        self.is_read_by_threads = any(map(_is_thread_read, self._accessors))
        self.fences_refills = _reads_what_is_written(op, _is_thread_read, TmaLoad)
        """TMA could overtake the threads' reads of a slot. One fence by the thread that starts it is the cheapest cure.
        Under multicast that fence would span the cluster, which is slow, so each reader fences instead."""
        self.orders_memory = not self.has_copies and hardware.is_specialized(op) and _reads_what_changes(lower)
        """Each of the producer's warps reads for itself, so the one that takes and publishes slots acts for all."""
        self.is_multicast = any(
            isinstance(user, TmaLoad) and constant_of(user.is_shared) != 0 for user in self._accessors
        )
        # A fresh mbarrier counts as having just finished a lap of odd parity, so the first lap finds every slot free.
        self.head, self.tail, self.held = (
            _Cursor(lower, self.slots, 1),
            _Cursor(lower, self.slots),
            _Cursor(lower, self.slots),
        )
        self.filling: Index = 0
        self.expected_bytes = 0

    def _mbarrier(self, slot: Index, first: int) -> Mbarrier:
        start = attribute(self.op, hardware.MBARRIERS) + first * MBARRIER_BYTES
        return Mbarrier(self._lower, self._lower.emit.add(self._lower.emit.mul(slot, MBARRIER_BYTES), start))

    def full(self, slot: Index) -> Mbarrier:
        return self._mbarrier(slot, 0)

    def empty(self, slot: Index) -> Mbarrier:
        return self._mbarrier(slot, self.slots)

    def mailbox(self, consumer: Index) -> list[ir.Value]:
        """Where a consumer leaves its slot and parity for the other."""
        emit, start = self._lower.emit, attribute(self.op, hardware.MBARRIERS) + 2 * self.slots * MBARRIER_BYTES
        return [self._lower.shared(emit.mul(consumer, TURN_BYTES // 2), start + word) for word in (0, 4)]

    def initialize(self) -> None:
        def threads(kind: type[Op]) -> int:
            return threads_of(self._lower.module, next(user for user in self._accessors if isinstance(user, kind)))

        readers = threads(RingRelease) // WARP_SIZE * (PAIR if self.is_multicast else 1)
        for slot in range(self.slots):
            self.full(slot).initialize(threads(RingPublish) if self.has_copies else 1)
            self.empty(slot).initialize(readers)


@lowers(Ring)
def _ring(lower: Context, op: Ring) -> None:
    """The kernel's prologue has set it up."""


def _await_free_slot(lower: Context, ring: RingState, op: Op | None = None) -> None:
    ring.filling, parity = ring.head.take()
    if ring.has_mbarriers:
        with lower.emit.when(
            ring.has_copies or lower.team.is_one_thread or lower.emit.compare("eq", lower.team.warp, 0)
        ):
            await_phase(lower, op, ring.empty(ring.filling), parity)


@lowers(RingAcquire)
def _acquire(lower: Context, op: RingAcquire) -> None:
    ring: RingState = lower[op.handle]
    _await_free_slot(lower, ring, op)
    if ring.orders_memory:
        lower.sync()
    if ring.fences_refills and not ring.is_multicast:
        with lower.emit.when(lower.leads()):
            lower.fence_shared_proxy()
    lower.define(op.result, [lower.emit.value(ring.filling)])


@lowers(RingBuffer)
def _buffer(lower: Context, op: RingBuffer) -> None:
    ring, slot, emit = op.ring, lower.scalar(op.slot) if op.ring.slots > 1 else 0, lower.emit
    offset = emit.add(emit.mul(slot, ring.slot_bytes), attribute(ring, hardware.OFFSET), op.offset)
    lower.values[op.result] = Buffer(offset, shared_layout_of(op.result), slot)


@lowers(RingPublish)
def _publish(lower: Context, op: RingPublish) -> None:
    ring: RingState = lower[op.handle]
    if not ring.has_mbarriers:
        lower.emit.op("nvvm.cp.async.commit.group")
    elif ring.has_copies:
        ring.full(ring.filling).await_copies()
        ring.full(ring.filling).arrive()
    else:
        if ring.orders_memory:
            lower.sync()
        with lower.emit.when(lower.leads()):
            if ring.has_scalars:
                ring.full(ring.filling).await_copies()
            ring.full(ring.filling).arrive_expecting(ring.expected_bytes)
    ring.expected_bytes = 0


@lowers(RingWait)
def _wait(lower: Context, op: RingWait) -> None:
    ring: RingState = lower[op.handle]
    slot, parity = ring.tail.take()
    if ring.has_mbarriers:
        await_phase(lower, op, ring.full(slot), parity)
    else:
        lower.emit.op("nvvm.cp.async.wait.group", n=i32_attribute(op.pending))
    if ring.needs_fence:
        lower.fence_shared_proxy()
    if not ring.has_mbarriers:
        lower.sync()
    lower.define(op.result, [lower.emit.value(slot)])


@lowers(RingRelease)
def _release(lower: Context, op: RingRelease) -> None:
    ring: RingState = lower[op.handle]
    if not ring.has_mbarriers:
        return  # The barrier before the next acquire does it.
    if ring.is_read_by_threads:
        if ring.fences_refills and ring.is_multicast:
            lower.fence_shared_proxy()
        lower.sync_warp()
    empty = ring.empty(ring.held.take()[0])
    with lower.emit.when(lower.emit.compare("ult", lower.lane, PAIR if ring.is_multicast else 1)):
        empty.arrive_in(lower.lane) if ring.is_multicast else empty.arrive()


def _shared_rings(lower: Context) -> list[RingState]:
    return [ring for ring in lower.values.values() if isinstance(ring, RingState) and ring.has_mbarriers]


def outlast_partner(lower: Context) -> None:
    """A block may not exit while the other of its pair can still arrive on its barriers."""
    for ring in _shared_rings(lower):
        for _ in range(ring.slots * ring.is_multicast):
            _await_free_slot(lower, ring)


@lowers(PassTurn)
def _pass_turn(lower: Context, op: PassTurn) -> None:
    emit, team = lower.emit, lower.team
    with emit.when(lower.scalar(op.is_needed)):
        with emit.when(emit.compare("eq", team.thread, 0)):
            for ring in _shared_rings(lower):
                for pointer, value in zip(ring.mailbox(team.copy), ring.tail.get(), strict=True):
                    emit.store(pointer, value)
        barrier = emit.value(emit.add(emit.xor(team.copy, 1), _FIRST_TURN_BARRIER))
        emit.op("nvvm.barrier.arrive", [barrier, emit.value(2 * team.threads)])


@lowers(TakeTurn)
def _take_turn(lower: Context, op: TakeTurn) -> None:
    emit, team = lower.emit, lower.team
    with emit.when(lower.scalar(op.is_needed)):
        lower.sync_named(emit.add(team.copy, _FIRST_TURN_BARRIER), 2 * team.threads)
        for ring in _shared_rings(lower):
            words = (emit.load(pointer, emit.i32) for pointer in ring.mailbox(emit.xor(team.copy, 1)))
            slot, parity = (lower.shuffle_word(word, 0, "idx") for word in words)
            ring.tail.set(slot, parity)
            ring.held.set(slot, parity)

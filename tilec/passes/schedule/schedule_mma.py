"""Splits each wgmma into a start and a wait, and puts the wait just before the first op that needs it done.

    %c = tile.mma %a, %b, %z  ->  %0 = tile.mma_start %a, %b, %z
    other work                    other work
    use %c                        %c = tile.mma_wait %0 {pending = 0}
                                  use %c

An accumulator that only passes from one trip's wgmma to the next stays in flight across the loop's back edge, and the
slots that it reads are released one trip later.
"""

import dataclasses
import itertools

from mlir import ir

from tilec.analysis.placement import buffers_of, lasting
from tilec.analysis.room import fits_at_fewest_slots
from tilec.ir import builder
from tilec.ir.declare import Op, typed
from tilec.ir.gpu_ops import (
    AnyMma,
    Mma,
    MmaStart,
    MmaWait,
    PassTurn,
    Ring,
    RingAcquire,
    RingBuffer,
    RingRelease,
    RingWait,
)
from tilec.ir.hardware import is_specialized, is_wgmma, storage_of
from tilec.ir.module import kernel_of, remark
from tilec.ir.rewrite import erase, inputs_of, replace
from tilec.ir.traverse import (
    following,
    is_defined_in,
    ops_in,
    owner_of,
    position_of,
    producer,
    targets_of,
    terminator,
    uses,
    walk,
)
from tilec.ir.types import is_buffer
from tilec.ir.upstream import For, Loop
from tilec.passes.registry import tile_pass


@tile_pass(only_if=lambda gpu: gpu.has_wgmma)
def schedule_mma(module: ir.Module) -> None:
    """Place the waits for wgmma, and release ring slots after them."""
    blocks = []
    for mma in filter(is_wgmma, walk(kernel_of(module), Mma)):
        blocks.append(mma.block)
        with builder.before(mma):
            start = MmaStart(mma.a, mma.b, mma.accumulator, mma.result.type, mma.unit, mma.grid, **mma.parts)
            replace(mma, start.results)
        erase(mma)
    if not blocks:
        return
    lifetimes = _Lifetimes(module)
    for block in dict.fromkeys(blocks):
        _Schedule(block, lifetimes).run()


def _buffers(mma: Op) -> list[ir.Value]:
    return [operand for operand in mma.operands if is_buffer(operand)]


def _continues(mma: Op, earlier: ir.Value) -> bool:
    """Whether `mma` takes over an accumulator in place, which needs no wait between."""
    return is_wgmma(mma) and uses(earlier) == [(mma, 2)]


def _slot_of(buffer: ir.Value) -> ir.Value:
    view = owner_of(buffer)
    return view.slot if isinstance(view, RingBuffer) else _slot_of(view.operands[0])


def _released_slots(block: ir.Block) -> dict[RingRelease, ir.Value]:
    """The slot that each release gives back, for the rings of which the block releases just what it waits for."""
    ops, found = ops_in(block), dict[RingRelease, ir.Value]()
    for ring in {op.handle for op in ops if isinstance(op, RingWait)}:
        taken = [op for op in ops if isinstance(op, RingWait) and op.handle == ring]
        given = [op for op in ops if isinstance(op, RingRelease) and op.handle == ring]
        views = (op for op in ops if isinstance(op, RingBuffer) and op.handle == ring)
        if any(producer(view.slot) not in taken for view in views):  # It still holds a slot of the trip before.
            continue
        if len(taken) == len(given) and all(a.is_before_in_block(b) for a, b in zip(taken, given, strict=True)):
            found.update(zip(given, (wait.result for wait in taken), strict=True))
    return found


def _wait(accumulators: list[ir.Value], buffers: list[ir.Value], pending: int) -> None:
    held = [buffer for buffer in dict.fromkeys(buffers) if not isinstance(storage_of(buffer), Ring)]
    earlier_uses = [uses(value) for value in accumulators]
    wait = MmaWait(accumulators + held, [value.type for value in accumulators], pending)
    for result, found in zip(wait.results, earlier_uses, strict=True):
        for user, index in found:
            user.set_operand(index, result)


class _Lifetimes:
    """A wgmma in flight keeps its buffers live, so others cannot take their bytes."""

    def __init__(self, module: ir.Module) -> None:
        self._module, self._buffers = module, buffers_of(module)
        self._position = {op: index for index, op in enumerate(walk(kernel_of(module)))}
        self._always_fit = fits_at_fewest_slots(module, lasting(self._buffers, 0, len(self._position)))

    def extend(self, mma: AnyMma, op: Op) -> bool:
        """Through an op, if shared memory has room for that."""
        if self._always_fit:
            return True
        first, last, held = self._position[op], self._position[[op, *walk(op)][-1]], set(map(storage_of, _buffers(mma)))
        longer = [dataclasses.replace(x, last=max(x.last, last)) if x.op in held else x for x in self._buffers]
        if any(first <= x.first <= last for x in longer) and not fits_at_fewest_slots(self._module, longer):
            remark(self._module, mma, "dot: awaited early, as shared memory has no room to keep its operands")
            return False
        self._buffers = longer
        return True


class _Schedule:
    _MOST_IN_FLIGHT = 4

    def __init__(self, block: ir.Block, lifetimes: _Lifetimes) -> None:
        self._block, self._lifetimes = block, lifetimes
        self._in_flight: list[AnyMma] = []
        self._releases: list[RingRelease] = []
        self._slots = _released_slots(block)

    def run(self) -> None:
        *ops, end = ops_in(self._block)
        for op in ops:
            if isinstance(op, RingRelease):
                self._releases += [op] * bool(self._readers(op))
            elif self._in_flight:
                self._wait_for_oldest(self._needed_by(op), op)
            if is_wgmma(op):
                self._in_flight.append(op)
        if not self._carry_over(end):
            self._wait_for_oldest(len(self._in_flight), end)

    def _readers(self, release: RingRelease) -> list[AnyMma]:
        """The wgmmas in flight that may read the slot which it gives back."""
        ring, slot = release.ring, self._slots.get(release)

        def is_in_slot(buffer: ir.Value) -> bool:
            return storage_of(buffer) == ring and (slot is None or slot == _slot_of(buffer))

        return [mma for mma in self._in_flight if any(map(is_in_slot, _buffers(mma)))]

    def _needed_by(self, op: Op) -> int:
        """How many of the oldest wgmmas in flight must finish before an op."""
        # ptxas cannot follow an accumulator in flight through a loop, or past another wait.
        if isinstance(op, Loop) or walk(op, Loop, AnyMma):
            return len(self._in_flight)
        inputs = set(inputs_of(op))
        needed = [mma for mma in self._in_flight if mma.result in inputs and not _continues(op, mma.result)]
        if isinstance(op, RingAcquire | RingWait):
            owed = [release for release in self._releases if release.handle == op.handle]
            needed += [mma for release in owed if not self._may_lag(release, op) for mma in self._readers(release)]
        needed += [mma for mma in self._in_flight if self._replaces_operand(op, mma)]
        needed += [mma for mma in self._in_flight if mma not in needed and not self._lifetimes.extend(mma, op)]
        overflow = len(self._in_flight) + is_wgmma(op) - self._MOST_IN_FLIGHT
        return max([overflow, 0, *(self._in_flight.index(mma) + 1 for mma in needed)])

    def _may_lag(self, release: RingRelease, wait: Op) -> bool:
        """Whether it gives back the slot just before the one that is waited for, in a ring where a producer has two."""
        ring, slots = release.ring, list(self._slots.items())
        if not is_specialized(ring) or ring.explicit or ring.slots < 2:
            return False
        in_ring = [(given, slot) for given, slot in slots if given.handle == release.handle]
        return any(a == release and slot == wait.result for (a, _), (_, slot) in itertools.pairwise(in_ring))

    def _replaces_operand(self, op: Op, mma: AnyMma) -> bool:
        """Whether an op makes the next trip's A, which would otherwise need a second set of registers."""
        end = terminator(self._block)
        slots = [index for result in op.results for user, index in uses(result) if user == end]
        return any(mma.a in targets_of(end, index) for index in slots)

    def _wait_for_oldest(self, count: int, point: Op) -> None:
        if not count:
            return
        landed, self._in_flight = self._in_flight[:count], self._in_flight[count:]
        issued = landed + self._in_flight
        finished = [mma.result for mma in landed if not any(_continues(later, mma.result) for later in issued)]
        with ir.InsertionPoint(point), landed[-1].location:
            _wait(finished, [buffer for mma in landed for buffer in _buffers(mma)], len(self._in_flight))
        for release in [release for release in self._releases if not self._readers(release)]:
            release.move_before(point)
            self._releases.remove(release)

    def _carried_index(self, mma: AnyMma, loop: For) -> int | None:
        """Which of the loop's carried values this wgmma is a link of, if nothing else touches that value."""
        first = mma.accumulator
        while (earlier := producer(first, AnyMma)) and earlier in self._in_flight and len(uses(first)) == 1:
            first = earlier.accumulator
        last = mma.result
        while len(found := uses(last)) == 1 and _continues(found[0][0], last):
            last = found[0][0].result
        if producer(first) or first.owner != self._block or len(uses(first)) != 1:
            return None
        index = position_of(first) - 1
        return index if uses(last) == [(terminator(loop.body), index)] else None

    def _carry_over(self, end: Op) -> bool:
        loop = typed(self._block.owner)
        if not isinstance(loop, For) or not self._in_flight or len(self._in_flight) != sum(map(is_wgmma, walk(loop))):
            return False
        indices = [self._carried_index(mma, loop) for mma in self._in_flight]
        buffers = [buffer for mma in self._in_flight for buffer in _buffers(mma)]
        inner = [storage_of(buffer) for buffer in buffers if is_defined_in(buffer, loop)]
        if None in indices or len(buffers) < 2 * len(self._in_flight):
            return False
        if not all(isinstance(ring, Ring) and ring.slots > 1 for ring in inner):
            return False
        rings = [release.handle for release in self._releases]

        def release_all() -> None:
            for ring in rings:
                RingRelease(ring)

        with ir.InsertionPoint(end), self._in_flight[-1].location:
            _wait([], [], len(self._in_flight))
            builder.if_else(builder.compare("ne", loop.index, loop.start), release_all)
        # The other consumer starts at once, so that the tensor cores never drain.
        with (
            ir.InsertionPoint.after(following(loop) if isinstance(following(loop), PassTurn) else loop),
            self._in_flight[-1].location,
        ):
            outer = [buffer for buffer in buffers if not is_defined_in(buffer, loop)]
            _wait([loop.results[index] for index in dict.fromkeys(indices) if index is not None], outer, 0)
            builder.if_else(builder.compare("slt", loop.start, loop.stop), release_all)
        for release in self._releases:
            erase(release)
        return True

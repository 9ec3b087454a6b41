"""Replaces each fetch by a *ring*, which is a circular buffer in shared memory, and the ops that fill and read it.

    %a = tile.fetch %at, %mask, ...  ->  %free = tile.ring_acquire %ring
                                         tile.copy %at, %mask, ...
                                         tile.ring_publish %ring
    %c = tile.mma %a, %b, %z             %full = tile.ring_wait %ring
                                         %c = tile.mma %a_1, %b_1, %z
                                         tile.ring_release %ring

Fetches with the same first reader share a slot. In a loop whose fetches may be prefetched, the ring has `num_stages`
slots, or one for each trip if that is fewer, and later loops reuse a ring that TMA fills. The ops stay in program order
until `specialize-warps` or `pipeline` moves the filling ahead.
"""

from typing import Literal

from mlir import ir

from tilec.analysis.affine import NotAffine, Reader
from tilec.analysis.fetches import deadline_of, is_streamed, readers_of, slot_offsets, stages_of
from tilec.analysis.memory import Memory
from tilec.analysis.room import fits_in_any_order, spare_bytes
from tilec.analysis.run_ahead import why_not_ahead
from tilec.analysis.strategy import streams_across_programs, wants_producer
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op, set_attribute
from tilec.ir.gpu_ops import (
    AnyMma,
    Copy,
    CopyScalar,
    Fetch,
    Ring,
    RingAcquire,
    RingBuffer,
    RingPublish,
    RingRelease,
    RingWait,
    TmaLoad,
    Transposed,
)
from tilec.ir.hardware import WHOLE_LINES, most_trips
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.rewrite import BackwardSlice, erase, replace, sweep
from tilec.ir.traverse import (
    ancestor_in,
    ancestors,
    constant_of,
    in_order,
    is_defined_in,
    is_pure,
    ops_in,
    scalar_behind,
    users,
    walk,
)
from tilec.ir.types import shared_layout_of, size_of
from tilec.ir.upstream import For, Function, If, Loop
from tilec.passes.invariants import none_left
from tilec.passes.memory.make_room import make_room
from tilec.passes.registry import tile_pass
from tilec.targets import LINE_BYTES


@tile_pass(ensures=none_left(Fetch))
def assign_rings(module: ir.Module) -> None:
    """Replace fetches by ring buffers that are filled and read in program order."""
    make_room(module)
    kernel, memory = kernel_of(module), cached(Memory, module)
    fetches = walk(kernel, Fetch)
    slots = {fetch: _slots(module, memory, fetch) for fetch in fetches}
    groups: dict[tuple[Op, int], list[Fetch]] = {}
    for fetch in fetches:
        groups.setdefault((deadline_of(fetch), slots[fetch]), []).append(fetch)
    _merge_copies(module, groups)
    rings = []
    for (deadline, count), group in groups.items():
        with group[0].location:
            offsets = slot_offsets(group)
            by_one_thread = any(fetch.map >= 0 or size_of(fetch.result) == 1 for fetch in group)
            ring = _new_ring(kernel, count, offsets.pop(), "mbarriers" if by_one_thread else "groups")
            _build(ring.result, group, offsets, deadline)
            rings.append(ring)
    if fetches:
        sweep(kernel)
    # Only rings with mbarriers are reused. The others are dead after their loops, so the allocator overlaps them.
    _reuse(module, [ring for ring in rings if ring.slots > 1 and ring.signal == "mbarriers"])


def _merge_copies(module: ir.Module, groups: dict[tuple[Op, int], list[Fetch]]) -> None:
    """Threads wait for each ring at a barrier, so what they prefetch in one trip shares a slot where it can.

    Under a producer, a later dot's operands keep their own ring, so that the dots can hold their slots apart.
    """
    has_views = any(fetch.map >= 0 for group in groups.values() for fetch in group)
    may_have_producer = options_of(module).warp_specialize or (has_views and wants_producer(module, unplanned=True))
    copied = [key for key, group in groups.items() if key[1] > 1 and any(fetch.map < 0 for fetch in group)]
    copied = [key for key in copied if isinstance(key[0].parent, For)]
    for key in [key for key in copied if not is_streamed(module, groups[key][0])]:
        if not fits_in_any_order(module, key[0].block):
            remark(module, groups[key][0], "load: a slot of its own, as shared memory has no room for a larger one")
            copied.remove(key)
    order, firsts = walk(kernel_of(module)), dict[ir.Block, tuple[Op, int]]()
    for key in sorted(copied, key=lambda key: order.index(key[0])):
        first, ops = firsts.setdefault(key[0].block, key), ops_in(key[0].block)
        between = ops[ops.index(first[0]) : ops.index(key[0])]
        needed = BackwardSlice(groups[key]).ops
        late = [op for op in between if op in needed]
        is_apart = may_have_producer and any(isinstance(op, AnyMma) for op in between)
        if first == key or is_apart or not all(is_pure(op) or op in groups[key] for op in late):
            firsts[key[0].block] = key
            continue
        for op in late:
            op.move_before(first[0])
        groups[first] = in_order([*groups[first], *groups.pop(key)])


def _slots(module: ir.Module, memory: Memory, fetch: Fetch) -> int:
    loop = fetch.parent
    outer = next((outer for outer in ancestors(fetch) if isinstance(outer, Loop)), None)
    if outer is None:
        runs_ahead = streams_across_programs(module) and not why_not_ahead(memory, [fetch], kernel_of(module))
        return min(max(options_of(module).num_stages, 1), 2) if runs_ahead else 1  # It may grow, once it has a place.
    stages = stages_of(module, outer)
    is_wanted = wants_producer(module, unplanned=False) and options_of(module).gpu.has_warp_roles
    if not isinstance(loop, For):  # A producer follows any control flow, where a pipeline must count trips.
        if reason := why_not_ahead(memory, [fetch], kernel_of(module)) if is_wanted else "no producer fills it":
            place = "under an `if`" if isinstance(loop, If) else "in a `while`, or a loop with `break`"
            remark(module, fetch, f"load: not prefetched, as it stands {place}, and {reason}")
        return 1 if reason else max(stages, 1)
    if stages > 1 and (reason := why_not_ahead(memory, [fetch], loop)):
        remark(module, fetch, f"load: not prefetched, as {reason}")
        return 1
    # Under a producer, a loop of a few trips does better to share the ring of a longer one.
    is_counted = options_of(module).planning != "given" and not (is_wanted and constant_of(loop.stop) is None)
    trips = most_trips(loop) if is_counted else None
    # A producer's second slot is for the next program.
    return max(min(stages, stages if trips is None else max(trips, 1 + is_wanted)), 1)


def _new_ring(kernel: Function, slots: int, slot_bytes: int, signal: Literal["groups", "mbarriers"]) -> Ring:
    with ir.InsertionPoint.at_block_begin(kernel.body):
        return Ring(slots, slot_bytes, signal)


def _reuse(module: ir.Module, rings: list[Ring]) -> None:
    """An earlier ring of the same size takes each one's place, if there is room for it between their loops."""
    kept: list[Ring] = []
    for ring in rings:
        alike = (other for other in kept if (other.slots, other.slot_bytes) == (ring.slots, ring.slot_bytes))
        earlier = next((other for other in alike if not _are_nested(other, ring)), None)
        if earlier is None:
            kept.append(ring)
            continue
        spare, location, uses = spare_bytes(module), ring.location, users(ring.result)
        replace(ring, [earlier.result])
        erase(ring)
        if spare_bytes(module) < min(spare, 0):
            with location:
                kept.append(own := _new_ring(kernel_of(module), earlier.slots, earlier.slot_bytes, earlier.signal))
            remark(module, own, "load: a ring of its own, as shared memory has no room to keep an earlier loop's")
            for op in uses:
                op.set_operand(list(op.operands).index(earlier.result), own.result)


def _are_nested(*rings: Ring) -> bool:
    """Whether one is filled in a block that also fills the other."""
    first, second = ([op for op in users(ring.result) if isinstance(op, RingAcquire)] for ring in rings)
    return any(ancestor_in(one.block, other) or ancestor_in(other.block, one) for one in first for other in second)


def _build(ring: ir.Value, group: list[Fetch], offsets: list[int], deadline: Op) -> None:
    last_reader = in_order(readers_of(fetch)[-1] for fetch in group)[-1]
    with ir.InsertionPoint(group[-1]):
        slot = RingAcquire(ring).result
        for fetch, offset in zip(group, offsets, strict=True):
            with fetch.location:
                _fill(fetch, RingBuffer(ring, slot, fetch.result.type, offset).result)
        RingPublish(ring)
    with ir.InsertionPoint(deadline):
        slot = RingWait(ring).result
        for fetch, offset in zip(group, offsets, strict=True):
            buffer = RingBuffer(ring, slot, fetch.result.type, offset).result
            _sink_views(fetch.result, deadline)
            replace(fetch, [buffer])
    with ir.InsertionPoint.after(last_reader):
        RingRelease(ring)


def _sink_views(buffer: ir.Value, deadline: Op) -> None:
    for view in users(buffer):
        if isinstance(view, Transposed):
            view.move_before(deadline)
            _sink_views(view.result, deadline)


def _walks_along_short_rows(fetch: Fetch) -> bool:
    """Whether a trip reads only part of each row's line in L2, and the loop moves along the rows."""
    loop, layout = fetch.parent, shared_layout_of(fetch.result)
    width = layout.shape[layout.contiguous_axis]
    if not isinstance(loop, For) or layout.is_vector or width * layout.element_bytes >= LINE_BYTES:
        return False
    try:
        start = Reader().address(fetch.pointer, loop)[1].along(None)
    except NotAffine:
        return False
    moving = {term: count for term, count in start.terms.items() if any(is_defined_in(x, loop) for x in term.factors)}
    return bool(moving) and all(len(term.factors) == 1 and 0 < count <= width for term, count in moving.items())


def _fill(fetch: Fetch, buffer: ir.Value) -> None:
    def by_threads() -> None:
        copy = Copy(fetch.pointer, fetch.mask, fetch.other, buffer)
        if _walks_along_short_rows(fetch):
            set_attribute(copy, WHOLE_LINES, True)

    def by_tma() -> None:
        TmaLoad(buffer, builder.constant(0, "i1"), fetch.coordinates, fetch.map)

    if size_of(buffer) == 1:
        CopyScalar(scalar_behind(fetch.pointer), scalar_behind(fetch.mask), buffer)
    elif (always := constant_of(fetch.is_view)) is None:
        builder.if_else(fetch.is_view, by_tma, by_threads)
    else:
        (by_tma if always else by_threads)()

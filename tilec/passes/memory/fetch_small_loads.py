"""Prefetches the vectors and scalars that a loop loads beside its dots, such as scales, in the ring of their operands.

    %scale = tile.load %at, ...  ->  %row = tile.fetch %at, ... : memref<1x64xf32, #shared1>
    %c = tile.mma %a, %b, %z         %c = tile.mma %a, %b, %z
                                     %scale = tile.from_shared %row

Loaded into registers, they would stall every trip for the latency of memory. Where TMA fills the ring, a vector gets
a tensor map, and a scalar is copied by the thread that starts the TMA loads. Both are read back once the trip's first
wgmma has been started. Threads copy a vector that is strided or gathered, and any vector where they fill the ring.
"""

import dataclasses

from mlir import ir

from tilec.analysis.affine import Bound, NotAffine
from tilec.analysis.contiguity import Contiguity
from tilec.analysis.demand import is_dead_past
from tilec.analysis.fetches import stages_of
from tilec.analysis.memory import Memory
from tilec.analysis.room import spare_bytes
from tilec.analysis.run_ahead import why_not_ahead
from tilec.analysis.shared_memory import BUFFER_ALIGNMENT, SMALLEST_ASYNC_BYTES, aligned
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import Fetch, FromShared
from tilec.ir.hardware import accessors, is_wgmma
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Item, Load
from tilec.ir.rewrite import BackwardSlice, SomeOp, inputs_of, replace, sweep
from tilec.ir.traverse import ancestors, constant_of, following, is_pure, is_zero, ops_in, scalar_behind, walk
from tilec.ir.types import (
    bits_of,
    buffer_type,
    bytes_of,
    element_of,
    is_pointer,
    is_tile,
    shape_of,
    size_of,
    tile_type,
    total_bytes,
)
from tilec.ir.upstream import For
from tilec.layout.shared import CHUNK_BYTES, LONGEST_BOX, SharedLayout
from tilec.passes.memory.recognize_views import Window, require_room_for_maps
from tilec.passes.registry import tile_pass


@tile_pass
def fetch_small_loads(module: ir.Module) -> None:
    """Prefetch a loop's vectors and scalars together with the operands of its dots."""
    _fetch_by_threads(module)
    _fetch_by_tma(module)


def _fetch_by_threads(module: ir.Module) -> None:
    kernel, memory = kernel_of(module), cached(Memory, module)
    copied = [fetch for fetch in walk(kernel, Fetch) if constant_of(fetch.is_view) == 0]
    loops = dict.fromkeys(loop for fetch in copied if isinstance(loop := fetch.parent, For))
    loops = {loop: None for loop in loops if stages_of(module, loop) > 1 and constant_of(loop.stop) != 1}
    loads = [op for loop in loops for op in ops_in(loop.body) if isinstance(op, Load) and _is_small_load(op)]
    if not loads or not options_of(module).extra_fetches:
        return
    addressing, facts = BackwardSlice(walk(kernel, Fetch)).ops, cached(Contiguity, module)

    loads = [load for load in loads if is_tile(load.result) and load not in addressing and _is_async(load, facts)]
    for load in _if_room(module, [load for load in loads if not _why_not_ahead(memory, addressing, load)]):
        fetch = _fetch_beside(load)
        with builder.before(load):
            row = FromShared(fetch.result, tile_type(shape_of(fetch.result), element_of(load.result))).result
            replace(load, [builder.reshape(row, shape_of(load.result))])
    sweep(kernel)


def _if_room(module: ir.Module, loads: list[SomeOp]) -> list[SomeOp]:
    if not loads or sum(aligned(total_bytes(load.result), BUFFER_ALIGNMENT) for load in loads) <= spare_bytes(module):
        return loads
    for load in loads:
        remark(module, load, "load: not prefetched, as shared memory has no room for it")
    return []


def _is_async(load: Load, facts: Contiguity) -> bool:
    """Whether `cp.async` can do it."""
    axis = facts.memory_axis(load.pointer)
    size = bytes_of(load.result) * (1 if axis is None else facts.vector(load.pointer, load.mask, axis))
    return size >= SMALLEST_ASYNC_BYTES and (constant_of(load.mask) == 1 or is_zero(load.other))


def _fetch_by_tma(module: ir.Module) -> None:
    kernel, memory = kernel_of(module), cached(Memory, module)
    dots = [dot for loop in walk(kernel, For) if (dot := _first_streamed_dot(loop))]
    loads = {load: dot for dot in dots for load in ops_in(dot.block) if _is_small_load(load)}
    if not loads:
        return
    addressing = BackwardSlice(walk(kernel, Fetch)).ops
    reasons = {
        load: _why_not_fetched(memory, addressing, dot, load) for load, dot in loads.items() if load not in addressing
    }
    for load in filter(reasons.get, reasons):
        remark(module, load, f"load: not prefetched, as {reasons[load]}")
    fetches = {load: _fetch_beside(load) for load in _if_room(module, [x for x in reasons if not reasons[x]])}
    facts = cached(Contiguity, module)
    for load, fetch in fetches.items():
        try:
            with builder.before(fetch):
                _read_after(loads[load], load, _as_view(module, facts, fetch, load) if is_tile(load.result) else fetch)
        except NotAffine as reason:
            if is_async := isinstance(load, Load) and _is_async(load, facts):
                with builder.before(fetch):
                    _read_after(loads[load], load, fetch)
            remark(module, load, f"load: {'no TMA' if is_async else 'not prefetched'}, as {reason}")
    sweep(kernel)


def _first_streamed_dot(loop: For) -> Op | None:
    """The first op to read what a loop of wgmmas fetches, provided that TMA alone fetches it all."""
    ops = ops_in(loop.body)
    fetches = [op for op in ops if isinstance(op, Fetch)]
    if any(constant_of(fetch.is_view) != 1 for fetch in fetches):
        return None
    readers = {reader for fetch in fetches for reader in accessors(fetch.result)}
    dot = next((op for op in ops if is_wgmma(op) and op in readers), None)
    # A vector that is needed to decode the dot's operand comes with that operand.
    decoding = BackwardSlice(values=[dot.operands[0]]).ops if dot else ()
    return next((op for op in ops if op in readers and op in decoding and isinstance(op, FromShared)), dot)


def _is_small_load(op: Op) -> bool:
    if not isinstance(op, Load) or op.volatile or is_pointer(op.result) or bits_of(op.result) == 1:
        return False
    count, width = size_of(op.result), bytes_of(op.result)
    if is_tile(op.result):
        return count == max(shape_of(op.result)) <= LONGEST_BOX and count * width % CHUNK_BYTES == 0
    return width >= SMALLEST_ASYNC_BYTES and (constant_of(op.mask) == 1 or is_zero(op.other))


def _address_ops(op: Op) -> list[Op]:
    """The backward slice of an op's operands, within its block."""
    needed = BackwardSlice(values=op.operands).ops
    return [other for other in ops_in(op.block) if other in needed]


def _why_not_ahead(memory: Memory, addressing: set[Op], load: Op) -> str | None:
    # Unless the ring's filler loads it already, an address that is loaded on each trip would only move the stall there.
    if not all(is_pure(op) or op in addressing for op in _address_ops(load)):
        return "its address is loaded in each trip"
    return why_not_ahead(memory, [load], load.parent)


def _why_not_fetched(memory: Memory, addressing: set[Op], dot: Op, load: Op) -> str | None:
    if not all(map(is_pure, _early_users(dot, load))):
        return "the trip needs it before its first dot"
    *_, kernel, _ = ancestors(load)
    return _why_not_ahead(memory, addressing, load) or why_not_ahead(memory, [load], kernel)


def _early_users(dot: Op, load: Op) -> list[Op]:
    """What depends on the load, up to and including the dot."""
    ops, values, found = ops_in(dot.block), {load.result}, []
    for op in ops[: ops.index(dot) + 1]:
        if values.intersection(inputs_of(op)):
            found.append(op)
            values.update(op.results)
    return found


def _fetch_beside(load: Op) -> Fetch:
    """A fetch of the same elements, as a matrix of one row. Nothing reads it yet."""
    shape = 1, size_of(load.result)
    type_ = buffer_type(element_of(load.result), SharedLayout(shape, bytes_of(load.result), 1, CHUNK_BYTES))

    def as_row(value: ir.Value) -> ir.Value:
        value = scalar_behind(value)
        return builder.reshape(value, shape) if is_tile(value) else builder.splat(value, shape)

    with builder.before(load):
        pointer, mask, other = map(as_row, load.operands)
        other = builder.constant(0, other.type) if constant_of(mask) == 1 else other
        return Fetch(pointer, mask, other, builder.constant(0, "i1"), [], type_)


def _as_view(module: ir.Module, facts: Contiguity, fetch: Fetch, load: Op) -> Op:
    def is_unused_past(bound: Bound) -> bool:
        axis = shape_of(load.result).index(size_of(load.result))
        return bound.axis == 1 and is_dead_past(load.result, dataclasses.replace(bound, axis=axis))

    require_room_for_maps(module, 1)
    window = Window(module, facts, fetch, is_unused_past=is_unused_past)
    if window.is_guarded:
        raise NotAffine("its indices wrap or have a lower bound")
    return window.fetch()


def _read_after(dot: Op, load: Op, fetch: Op) -> None:
    for op in _address_ops(fetch):
        if dot.is_before_in_block(op):
            op.move_before(dot)
    fetch.move_before(dot)
    end, row_type = following(dot), tile_type(shape_of(fetch.result), element_of(load.result))
    with ir.InsertionPoint(end):
        row = FromShared(fetch.result, row_type).result
        if is_tile(load.result):
            value = builder.reshape(row, shape_of(load.result))
        else:
            value = Item(row, load.result.type).result
    for op in _early_users(dot, load):
        op.move_before(end)
    replace(load, [value])

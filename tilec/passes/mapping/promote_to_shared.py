"""Turns loads that feed a dot into *fetches*, which go straight to shared memory and can be prefetched.

    %a = tile.load %at, %mask, %other  ->  %a = tile.fetch %at, %mask, %other, %false : memref<128x64xf16, #shared0>
    %0 = tile.to_shared %a

In a loop, a matrix that is scaled or dequantised before its dot is fetched too, and read back into registers. If there
is room, so is one that is unpacked or broadcast first, or combined with a dot's result, as attention's bias is.
"""

from collections.abc import Iterable
from typing import cast

from mlir import ir

from tilec.analysis.contiguity import Contiguity
from tilec.analysis.fetches import fetch_groups, is_multiplied, is_streamed, slot_offsets, stages_of
from tilec.analysis.operands import comes_from_dot
from tilec.analysis.room import limit_of, refusal
from tilec.analysis.run_ahead import registers_for_early_loads
from tilec.analysis.shared_memory import SMALLEST_ASYNC_BYTES, owned_bytes
from tilec.ir import builder
from tilec.ir.cache import cached
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma, Fetch, FromShared, Ring, ToShared
from tilec.ir.hardware import most_trips, threads_of
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.ops import Broadcast, Concat, Gather, Load, Permute, Reshape
from tilec.ir.rewrite import has_effect, replace, sweep
from tilec.ir.traverse import is_elementwise, ops_in, producer, users, walk
from tilec.ir.types import (
    bits_of,
    buffer_type,
    bytes_of,
    element_of,
    is_pointer,
    is_tile,
    shape_of,
    shared_layout_of,
    total_bytes,
)
from tilec.ir.upstream import For
from tilec.layout.shared import SharedLayout
from tilec.options import MAX_STAGES
from tilec.passes.registry import tile_pass

_UNPACKING = Permute, Reshape, Concat, Broadcast
_NO_ROOM = "load: not prefetched, as shared memory has no room for it"
_SPARE_BYTES = 24 << 10
"""Shared memory that is left for layout conversions, reductions and mbarriers."""


@tile_pass
def promote_to_shared(module: ir.Module) -> None:
    """Load the operands of dots straight into swizzled shared memory."""
    kernel = kernel_of(module)
    if not walk(kernel, AnyMma, ToShared):
        return
    facts, loads = cached(Contiguity, module), [load for load in walk(kernel, Load) if not load.volatile]
    options = options_of(module)
    operands = {load: _buffer_for(load, facts) for load in loads if _feeds_mma(load, (Permute,))}
    loads = [load for load in loads if load not in operands and options.extra_fetches]
    moved = {load: _buffer_for(load, facts) for load in loads if _feeds_mma(load, _UNPACKING)}
    others = {load: _buffer_for(load, facts) for load in loads if load not in moved and _meets_product(load)}
    others = {load: type_ for load, type_ in others.items() if not _is_better_in_registers(module, load)}
    _fetch(operands)
    if operands:
        sweep(kernel, lambda op: has_effect(op) or op in moved or op in others)
    if options.planning == "given":
        _require_room_for_stages(module)
    for extra, spare in ((moved, 0), (others, _SPARE_BYTES)):
        fetched = [load for load, type_ in extra.items() if type_ is not None]
        if fetched and _shared_bytes(module, fetched) + spare <= options.shared_bytes:
            _fetch(extra)
            continue
        for load in fetched:
            remark(module, load, _NO_ROOM)
    if moved or others:
        sweep(kernel)


def _fetch(buffers: dict[Load, ir.Type | None]) -> None:
    for load, type_ in buffers.items():
        if type_ is None:
            continue
        with builder.before(load):
            buffer = Fetch(load.pointer, load.mask, load.other, builder.constant(0, "i1"), [], type_).result
            for user in users(load.result):
                if isinstance(user, ToShared) and user.result.type == type_:
                    replace(user, [buffer])
            replace(load, [FromShared(buffer, load.result.type).result])


def _require_room_for_stages(module: ir.Module) -> None:
    """Stages that the launch insists on give way to other buffers, but are refused if the operands need fewer.

    If not even one would, the loop cannot prefetch at all, and `make_room` takes its dots one at a time.
    """
    for group in cached(fetch_groups, module).values():
        if not is_streamed(module, group[0]):
            continue
        operands, loop = list(filter(is_multiplied, group)), cast(For, group[0].parent)
        size, stages = slot_offsets(operands)[-1], min(stages_of(module, loop), most_trips(loop) or MAX_STAGES)
        if size <= limit_of(module) < size * stages:
            raise refusal(module, size * stages, operands[0], size, stages)


def _reached(tile: ir.Value, through: tuple[type[Op], ...] = ()) -> set[Op]:
    """The forward slice of a tile, following only elementwise ops and those in `through`."""
    seen, work = set(), users(tile)
    while work:
        if (op := work.pop()) not in seen:
            seen.add(op)
            if is_elementwise(op) or isinstance(op, through):
                work += [user for result in op.results for user in users(result)]
    return seen


def _feeds_mma(load: Op, through: tuple[type[Op], ...]) -> bool:
    reached = _reached(load.result, through) if is_tile(load.result) else set()
    return any(isinstance(op, ToShared) or _takes_a_from(op, reached) for op in reached)


def _takes_a_from(dot: Op, reached: set[Op]) -> bool:
    """Whether it is a dot whose A is in registers, comes from an op in `reached`, and depends on no other dot."""
    return isinstance(dot, AnyMma) and producer(dot.a) in reached and not comes_from_dot(dot.a, dot.block)


def _meets_product(load: Op) -> bool:
    """Whether a load in a loop feeds a dot through registers, or is combined elementwise with a dot's result."""
    dots = [op for op in ops_in(load.block) if isinstance(op, AnyMma)] if isinstance(load.parent, For) else []
    if not dots or len(shape_of(load.result)) != 2:
        return False
    reached = _reached(load.result)
    return any(dot in reached or any(map(is_elementwise, reached & _reached(dot.result))) for dot in dots)


def _is_better_in_registers(module: ir.Module, load: Load) -> bool:
    """With one stage each fetch would wait for memory by itself, where small loads start together, and early."""
    threads = threads_of(module, load)
    is_small = total_bytes(load.result) <= 4 * threads * registers_for_early_loads(threads, True)
    return is_small and _stages(module, load) == 1


def _stages(module: ir.Module, op: Op) -> int:
    is_loaded_in_loop = not isinstance(op, ToShared) and isinstance(op.parent, For)
    return max(stages_of(module, op.parent), 1) if is_loaded_in_loop else 1


def _shared_bytes(module: ir.Module, more: Iterable[Op]) -> int:
    """The size of all the kernel's buffers, if the loads in `more` were fetched too."""
    ops = [*walk(kernel_of(module), Fetch, ToShared), *more]
    rings = sum(owned_bytes(module, ring) for ring in walk(kernel_of(module), Ring))
    tables = max((total_bytes(op.source) for op in walk(kernel_of(module), Gather)), default=0)
    return rings + tables + sum(_stages(module, op) * total_bytes(op.result) for op in ops)


def _buffer_for(load: Load, facts: Contiguity) -> ir.Type | None:
    pointer, mask = load.pointer, load.mask
    shape, width, axis = shape_of(pointer), bytes_of(load.result), facts.memory_axis(pointer)
    is_async = axis is not None and facts.vector(pointer, mask, axis) * width >= SMALLEST_ASYNC_BYTES
    for user in users(load.result):
        # A copy that also transposes moves one element at a time; it is better done from a buffer in memory's order.
        if isinstance(user, ToShared) and (shared_layout_of(user.result).contiguous_axis == axis or not is_async):
            return user.result.type
    if axis is None or not is_async or is_pointer(load.result) or bits_of(load.result) == 1:
        return None
    if isinstance(load.parent, For) and SharedLayout.can_hold(shape, width, axis):
        return buffer_type(element_of(load.result), SharedLayout.widest(shape, width, axis))
    return None

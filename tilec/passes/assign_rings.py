"""Gives each fetch a ring, and spells out its life in program order: acquire, copy, publish, wait, read, release.

Fetches that the same op is first to read share a slot. In a loop whose fetches may run ahead, the ring has
`num_stages` slots, and TMA's rings run on from one such loop into the next. Nothing runs ahead yet: `specialize-warps`
or `pipeline` moves the filling.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.hardware import NUM_STAGES, accessors, is_wgmma
from tilec.ir.module import kernel_of, options_of, remark
from tilec.ir.rewrite import has_effect, replace, sweep
from tilec.ir.traverse import ancestor_in, body_of, constant_of, following, in_order, owner_of, users, walk
from tilec.ir.types import named, shared_layout_of, size_of
from tilec.passes.analysis.memory import Memory
from tilec.passes.analysis.run_ahead import why_not_ahead
from tilec.passes.analysis.shared_memory import BUFFER_ALIGNMENT, VECTOR_ALIGNMENT, aligned
from tilec.passes.registry import tile_pass


@tile_pass
def assign_rings(module: ir.Module) -> None:
    """Replace fetches by ring buffers that are filled and read in program order."""
    kernel, memory = kernel_of(module), Memory(module)
    fetches = walk(kernel, "tile.fetch")
    slots = {fetch: _slots(module, memory, fetch) for fetch in fetches}
    groups: dict[tuple[ir.Operation, int], list[ir.Operation]] = {}
    for fetch in fetches:
        groups.setdefault((_deadline(fetch), slots[fetch]), []).append(fetch)
    for (deadline, count), group in groups.items():
        with group[0].location:
            offsets = _offsets(group)
            _build(_ring_for(kernel, group, count, offsets.pop()), group, offsets, deadline)
    if fetches:
        sweep(kernel)


def _slots(module: ir.Module, memory: Memory, fetch: ir.Operation) -> int:
    loop = fetch.parent.operation
    if loop.name == "scf.while":
        remark(module, fetch, "load: not prefetched, as a `while`, or a loop with `break`, has no known count of trips")
    if loop.name != "scf.for":
        return 1
    stages: int = attribute(loop, NUM_STAGES, options_of(module).num_stages)
    if stages > 1 and (reason := why_not_ahead(memory, [fetch], loop)):
        remark(module, fetch, f"load: not prefetched, as {reason}")
        return 1
    return max(stages, 1)


def _readers(fetch: ir.Operation) -> list[ir.Operation]:
    """The ops of the fetch's block that read its buffer, or hold one that does, in order."""
    return in_order({ancestor_in(fetch.block, op) for op in accessors(fetch.result)})


def _deadline(fetch: ir.Operation) -> ir.Operation:
    """The op before which the copy must have landed: its first reader, or one that might overwrite its source."""
    op, first_reader = fetch, _readers(fetch)[0]
    is_vector = shared_layout_of(fetch.result).is_vector  # It shares the slot of the next dot's operands.
    while op != first_reader and not (is_vector and is_wgmma(op)) and not any(map(has_effect, (op, *walk(op)))):
        op = following(op)
    return op


def _offsets(group: list[ir.Operation]) -> list[int]:
    """Of each buffer in a slot, then of the slot's end."""
    offsets, end = [], 0
    for layout in (shared_layout_of(fetch.result) for fetch in group):
        offsets.append(aligned(end, VECTOR_ALIGNMENT if layout.is_vector else BUFFER_ALIGNMENT))
        end = offsets[-1] + layout.bytes
    return [*offsets, aligned(end, BUFFER_ALIGNMENT)]


def _ring_for(kernel: ir.Operation, group: list[ir.Operation], slots: int, slot_bytes: int) -> ir.Value:
    by_one_thread = any(attribute(fetch, "map") >= 0 or size_of(fetch.result) == 1 for fetch in group)
    signal = "mbarriers" if by_one_thread else "groups"
    wanted = {"slots": slots, "slot_bytes": slot_bytes, "signal": signal}
    # Rings that signal by groups can share bytes instead, as they are only live within their loops.
    for ring in reversed(walk(kernel, "tile.ring")) if slots > 1 and signal == "mbarriers" else ():
        acquires = [op for op in users(ring.result) if op.name == "tile.ring_acquire"]
        overlaps = any(ancestor_in(op.block, group[0]) or ancestor_in(group[0].block, op) for op in acquires)
        if not overlaps and all(attribute(ring, name) == value for name, value in wanted.items()):
            return ring.result
    with ir.InsertionPoint.at_block_begin(body_of(kernel)):
        return builder.value("tile.ring", [], named("!tile.ring_handle"), **wanted)


def _build(ring: ir.Value, group: list[ir.Operation], offsets: list[int], deadline: ir.Operation) -> None:
    last_reader = in_order(_readers(fetch)[-1] for fetch in group)[-1]
    with ir.InsertionPoint(group[-1]):
        slot = builder.value("tile.ring_acquire", [ring], named("i32"))
        for fetch, offset in zip(group, offsets, strict=True):
            with fetch.location:
                _fill(fetch, builder.value("tile.ring_buffer", [ring, slot], fetch.result.type, offset=offset))
        builder.create("tile.ring_publish", [ring])
    with ir.InsertionPoint(deadline):
        slot = builder.value("tile.ring_wait", [ring], named("i32"))
        for fetch, offset in zip(group, offsets, strict=True):
            buffer = builder.value("tile.ring_buffer", [ring, slot], fetch.result.type, offset=offset)
            _sink_views(fetch.result, deadline)
            replace(fetch, [buffer])
    with ir.InsertionPoint.after(last_reader):
        builder.create("tile.ring_release", [ring])


def _sink_views(buffer: ir.Value, deadline: ir.Operation) -> None:
    for use in list(buffer.uses):
        if (view := use.owner.operation).name == "tile.transposed":
            view.move_before(deadline)
            _sink_views(view.result, deadline)


def _fill(fetch: ir.Operation, buffer: ir.Value) -> None:
    pointer, mask, other, is_view, *coordinates = fetch.operands

    def by_threads() -> None:
        builder.create("tile.copy", [pointer, mask, other, buffer])

    def by_tma() -> None:
        builder.create("tile.tma_load", [buffer, builder.constant(0, "i1"), *coordinates], map=attribute(fetch, "map"))

    if size_of(buffer) == 1:
        builder.create("tile.copy_scalar", [*(owner_of(splat).operands[0] for splat in (pointer, mask)), buffer])
    elif (always := constant_of(is_view)) is None:
        builder.if_else(is_view, by_tma, by_threads)
    else:
        (by_tma if always else by_threads)()

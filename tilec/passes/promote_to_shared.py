"""Turns loads that feed a dot into fetches, which go straight to shared memory and can run ahead of their use.

In a loop, a matrix that is worked on before its dot (scaled or dequantised, say) is fetched too, and read back. If
there is room, so is one that is unpacked or broadcast first, or combined with a dot's result, as attention's bias is.
"""

from collections.abc import Collection, Iterable

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.hardware import NUM_STAGES
from tilec.ir.module import kernel_of, options_of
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
    size_of,
)
from tilec.layout.shared import SharedLayout
from tilec.passes.analysis.contiguity import Contiguity
from tilec.passes.analysis.operands import comes_from_dot
from tilec.passes.analysis.shared_memory import owned_bytes
from tilec.passes.registry import tile_pass

SMALLEST_ASYNC_BYTES = 4
_MOVES = ("tile.permute", "tile.reshape", "tile.concat", "tile.broadcast")
_SPARE_BYTES = 24 << 10
"""For conversions, reductions and barriers."""


@tile_pass
def promote_to_shared(module: ir.Module) -> None:
    """Load the operands of dots straight into swizzled shared memory."""
    kernel = kernel_of(module)
    if not walk(kernel, "tile.mma", "tile.to_shared"):
        return
    facts, loads = Contiguity(module), [load for load in walk(kernel, "tile.load") if not attribute(load, "volatile")]
    options = options_of(module)
    operands = {load: _buffer_for(load, facts) for load in loads if _feeds_mma(load, ["tile.permute"])}
    loads = [load for load in loads if load not in operands and options.extra_fetches]
    moved = {load: _buffer_for(load, facts) for load in loads if _feeds_mma(load, _MOVES)}
    others = {load: _buffer_for(load, facts) for load in loads if load not in moved and _meets_product(load)}
    _fetch(operands)
    if operands:
        sweep(kernel, lambda op: has_effect(op) or op in moved or op in others)
    for extra, spare in ((moved, 0), (others, _SPARE_BYTES)):
        fetched = [load for load, type_ in extra.items() if type_ is not None]
        if fetched and _shared_bytes(module, fetched) + spare <= options.shared_bytes:
            _fetch(extra)
    if moved or others:
        sweep(kernel)


def _fetch(buffers: dict[ir.Operation, ir.Type | None]) -> None:
    for load, type_ in buffers.items():
        if type_ is None:
            continue
        with builder.before(load):
            buffer = builder.value("tile.fetch", [*load.operands, builder.constant(0, "i1")], type_)
            for user in users(load.result):
                if user.name == "tile.to_shared" and user.result.type == type_:
                    replace(user, [buffer])
            replace(load, [builder.value("tile.from_shared", [buffer], load.result.type)])


def _reached(tile: ir.Value, through: Collection[str] = ()) -> set[ir.Operation]:
    """The ops that get a tile's elements, by way of elementwise ops and of those with these names."""
    seen, work = set(), users(tile)
    while work:
        if (op := work.pop()) not in seen:
            seen.add(op)
            if is_elementwise(op) or op.name in through:
                work += [user for result in op.results for user in users(result)]
    return seen


def _feeds_mma(load: ir.Operation, through: Collection[str]) -> bool:
    reached = _reached(load.result, through) if is_tile(load.result) else set()
    return any(op.name == "tile.to_shared" or _takes_alone(op, reached) for op in reached)


def _takes_alone(dot: ir.Operation, reached: set[ir.Operation]) -> bool:
    """Whether it is a dot whose A, in registers, is made by these ops with no earlier dot's help."""
    return (
        dot.name == "tile.mma"
        and producer(dot.operands[0]) in reached
        and not comes_from_dot(dot.operands[0], dot.block)
    )


def _meets_product(load: ir.Operation) -> bool:
    """Whether it is a loop's, and ends up in a dot's operand in registers, or beside a dot's result."""
    dots = [op for op in ops_in(load.block) if op.name == "tile.mma"] if load.parent.name == "scf.for" else []
    if not dots or len(shape_of(load.result)) != 2:
        return False
    reached = _reached(load.result)
    return any(dot in reached or any(map(is_elementwise, reached & _reached(dot.result))) for dot in dots)


def _shared_bytes(module: ir.Module, more: Iterable[ir.Operation]) -> int:
    """Of the kernel's buffers, were these loads fetched too."""

    def stages(op: ir.Operation) -> int:
        is_streamed = op.name != "tile.to_shared" and op.parent.name == "scf.for"
        return max(attribute(op.parent.operation, NUM_STAGES, options_of(module).num_stages), 1) if is_streamed else 1

    ops = [*walk(kernel_of(module), "tile.fetch", "tile.to_shared"), *more]
    rings = sum(owned_bytes(module, ring) for ring in walk(kernel_of(module), "tile.ring"))
    return rings + sum(stages(op) * size_of(op.result) * bytes_of(op.result) for op in ops)


def _buffer_for(load: ir.Operation, facts: Contiguity) -> ir.Type | None:
    pointer, mask, _ = load.operands
    shape, width, axis = shape_of(pointer), bytes_of(load.result), facts.memory_axis(pointer)
    is_async = axis is not None and facts.vector(pointer, mask, axis) * width >= SMALLEST_ASYNC_BYTES
    for user in users(load.result):
        # A copy that also transposes moves one element at a time; it is better done from a buffer in memory's order.
        if user.name == "tile.to_shared" and (shared_layout_of(user.result).contiguous_axis == axis or not is_async):
            return user.result.type
    if axis is None or not is_async or is_pointer(load.result) or bits_of(load.result) == 1:
        return None
    if load.parent.name == "scf.for" and SharedLayout.can_hold(shape, width, axis):
        return buffer_type(element_of(load.result), SharedLayout.widest(shape, width, axis))
    return None

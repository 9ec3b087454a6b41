"""Turns loads that feed a dot into fetches, which go straight to shared memory and can run ahead of their use.

In a loop, a matrix that is worked on before its dot (scaled or dequantised, say) is fetched too, and read back.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.module import kernel_of
from tilec.ir.rewrite import replace, sweep
from tilec.ir.traverse import is_elementwise, users, walk
from tilec.ir.types import bits_of, buffer_type, bytes_of, element_of, is_pointer, shape_of, shared_layout_of
from tilec.layout.shared import SharedLayout
from tilec.passes.analysis.contiguity import Contiguity
from tilec.passes.registry import tile_pass

SMALLEST_ASYNC_BYTES = 4


@tile_pass
def promote_to_shared(module: ir.Module) -> None:
    """Load the operands of dots straight into swizzled shared memory."""
    kernel = kernel_of(module)
    loads = [load for load in walk(kernel, "tile.load") if not attribute(load, "volatile") and _feeds_mma(load.result)]
    if not loads:
        return
    facts = Contiguity(module)
    for load, type_ in [(load, _buffer_for(load, facts)) for load in loads]:
        if type_ is None:
            continue
        with builder.before(load):
            buffer = builder.value("tile.fetch", [*load.operands, builder.constant(0, "i1")], type_)
            for user in users(load.result):
                if user.name == "tile.to_shared" and user.result.type == type_:
                    replace(user, [buffer])
            replace(load, [builder.value("tile.from_shared", [buffer], load.result.type)])
    sweep(kernel)


def _feeds_mma(tile: ir.Value) -> bool:
    seen, work = set(), users(tile)
    while work:
        if (op := work.pop()).name == "tile.to_shared":
            return True
        if op not in seen and (is_elementwise(op) or op.name == "tile.permute"):
            seen.add(op)
            work += [user for result in op.results for user in users(result)]
    return False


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

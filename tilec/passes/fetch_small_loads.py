"""Lets the vectors and scalars that a loop loads beside its dots, such as scales, travel in the ring of its TMA loads.

Loaded into registers, they would stall every trip for as long as memory takes. A vector gets a tensor map, and a scalar
is copied by the thread that starts the TMA loads. Both are read back once the trip's first wgmma has been started.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.hardware import accessors, is_wgmma
from tilec.ir.module import kernel_of, remark
from tilec.ir.rewrite import Liveness, inputs_of, replace, sweep
from tilec.ir.traverse import body_of, constant_of, following, is_pure, is_zero, ops_in, producer, walk
from tilec.ir.types import bits_of, buffer_type, bytes_of, element_of, is_pointer, is_tile, shape_of, size_of, tile_type
from tilec.layout.shared import CHUNK_BYTES, LONGEST_BOX, SharedLayout
from tilec.passes.analysis.affine import NotAffine
from tilec.passes.analysis.contiguity import Contiguity
from tilec.passes.analysis.memory import Memory
from tilec.passes.analysis.run_ahead import why_not_ahead
from tilec.passes.promote_to_shared import SMALLEST_ASYNC_BYTES
from tilec.passes.recognize_views import Window
from tilec.passes.registry import tile_pass


@tile_pass
def fetch_small_loads(module: ir.Module) -> None:
    """Prefetch a loop's vectors and scalars together with the operands of its wgmma."""
    kernel, memory = kernel_of(module), Memory(module)
    dots = [dot for loop in walk(kernel, "scf.for") if (dot := _first_streamed_dot(loop))]
    loads = {load: dot for dot in dots for load in ops_in(dot.block) if _is_small_load(load)}
    if not loads:
        return
    addressing = Liveness(walk(kernel, "tile.fetch")).ops
    fetches = {
        load: _fetch_beside(load)
        for load, dot in loads.items()
        if load not in addressing and _may_run_ahead(memory, kernel, load) and _may_wait_for(dot, load)
    }
    facts = Contiguity(module)
    for load, fetch in fetches.items():
        try:
            with builder.before(fetch):
                _read_after(loads[load], load, _as_view(module, facts, fetch) if is_tile(load.result) else fetch)
        except NotAffine as reason:
            remark(module, load, f"load: not prefetched, as {reason}")
    sweep(kernel)


def _first_streamed_dot(loop: ir.Operation) -> ir.Operation | None:
    """The first wgmma to read what the loop fetches, provided that TMA alone fetches it all."""
    ops = ops_in(body_of(loop))
    fetches = [op for op in ops if op.name == "tile.fetch"]
    if any(constant_of(fetch.operands[3]) != 1 for fetch in fetches):
        return None
    readers = {reader for fetch in fetches for reader in accessors(fetch.result)}
    return next((op for op in ops if is_wgmma(op) and op in readers), None)


def _is_small_load(op: ir.Operation) -> bool:
    if op.name != "tile.load" or attribute(op, "volatile") or is_pointer(op.result) or bits_of(op.result) == 1:
        return False
    count, width = size_of(op.result), bytes_of(op.result)
    if is_tile(op.result):
        return count == max(shape_of(op.result)) <= LONGEST_BOX and count * width % CHUNK_BYTES == 0
    return width >= SMALLEST_ASYNC_BYTES and (constant_of(op.operands[1]) == 1 or is_zero(op.operands[2]))


def _address_ops(op: ir.Operation) -> list[ir.Operation]:
    """Those of its block that it needs, on this trip or on earlier ones."""
    needed = Liveness(values=op.operands).ops
    return [other for other in ops_in(op.block) if other in needed]


def _may_run_ahead(memory: Memory, kernel: ir.Operation, load: ir.Operation) -> bool:
    """An address that is itself loaded on each trip would only move the stall to the producer."""
    is_direct = all(map(is_pure, _address_ops(load)))
    return is_direct and not any(why_not_ahead(memory, [load], scope) for scope in (load.parent.operation, kernel))


def _early_users(dot: ir.Operation, load: ir.Operation) -> list[ir.Operation]:
    """What depends on the load, up to and including the dot."""
    ops, values, found = ops_in(dot.block), {load.result}, []
    for op in ops[: ops.index(dot) + 1]:
        if values.intersection(inputs_of(op)):
            found.append(op)
            values.update(op.results)
    return found


def _may_wait_for(dot: ir.Operation, load: ir.Operation) -> bool:
    return all(map(is_pure, _early_users(dot, load)))


def _fetch_beside(load: ir.Operation) -> ir.Operation:
    """Of the same elements, as one row. Nothing reads it yet."""
    shape = 1, size_of(load.result)
    type_ = buffer_type(element_of(load.result), SharedLayout(shape, bytes_of(load.result), 1, CHUNK_BYTES))

    def as_row(value: ir.Value) -> ir.Value:
        if splat := producer(value, "tile.splat"):
            value = splat.operands[0]
        return builder.reshape(value, shape) if is_tile(value) else builder.splat(value, shape)

    with builder.before(load):
        return builder.create("tile.fetch", [*map(as_row, load.operands), builder.constant(0, "i1")], [type_])


def _as_view(module: ir.Module, facts: Contiguity, fetch: ir.Operation) -> ir.Operation:
    window = Window(module, facts, fetch, None)
    if window.is_guarded:
        raise NotAffine("its indices wrap or have a lower bound")
    return window.rewrite()


def _read_after(dot: ir.Operation, load: ir.Operation, fetch: ir.Operation) -> None:
    for op in _address_ops(fetch):
        if dot.is_before_in_block(op):
            op.move_before(dot)
    fetch.move_before(dot)
    end, row_type = following(dot), tile_type(shape_of(fetch.result), element_of(load.result))
    with ir.InsertionPoint(end):
        row = builder.value("tile.from_shared", [fetch.result], row_type)
        if is_tile(load.result):
            value = builder.reshape(row, shape_of(load.result))
        else:
            value = builder.value("tile.item", [row], load.result.type)
    for op in _early_users(dot, load):
        op.move_before(end)
    replace(load, [value])

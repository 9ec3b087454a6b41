"""Starts a loop's small loads one trip early, and carries them in registers.

A dot or a reduction makes threads meet, and `ptxas` moves no load past that. Every trip would wait for memory.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import attribute
from tilec.ir.hardware import PROGRAMS, threads_of
from tilec.ir.module import kernel_of, remark
from tilec.ir.rewrite import Liveness, add_carried, clone, replace, sweep
from tilec.ir.traverse import body_of, is_pure, ops_in, terminator, walk
from tilec.ir.types import bytes_of, element_of, is_pointer, is_tile, layout_of, shape_of, tile_type
from tilec.passes.analysis.memory import Memory
from tilec.passes.analysis.run_ahead import FILLS, why_not_ahead
from tilec.passes.analysis.shared_memory import scratch_bytes
from tilec.passes.registry import tile_pass
from tilec.target import REGISTERS_PER_BLOCK

_MOST_REGISTERS, _MOST_BESIDE_DOTS = 32, 8
_PARTS_OF_REGISTERS = 8


@tile_pass
def load_ahead(module: ir.Module) -> None:
    """Load what the next trip needs while this one multiplies or reduces."""
    kernel, memory = kernel_of(module), Memory(module)
    loops = [loop for loop in walk(kernel, "scf.for") if PROGRAMS not in loop.attributes and _threads_meet(loop)]
    if not loops:
        return
    addressing = Liveness(walk(kernel, *FILLS)).ops
    chosen = {loop: _loads_of(module, memory, loop, addressing) for loop in loops}
    for loop, loads in chosen.items():
        for load in loads:
            remark(module, load, "load: started one trip early")
        if loads:
            _rotate(loop, loads)
    if any(chosen.values()):
        sweep(kernel)


def _threads_meet(loop: ir.Operation) -> bool:
    """Whether it is an innermost loop with a dot, or with a reduction or a scan that goes across threads."""
    folds = walk(loop, "tile.reduce", "tile.scan")
    crosses = any(layout_of(op.operands[0]).span(attribute(op, "axis")) > 1 for op in folds)
    return (crosses or bool(walk(loop, "tile.mma"))) and not walk(loop, "scf.for", "scf.while")


def _loads_of(
    module: ir.Module, memory: Memory, loop: ir.Operation, addressing: set[ir.Operation]
) -> list[ir.Operation]:
    """Those that can go early, if there are registers for them all. One that stayed would hold up the trip as long."""
    plain = [op for op in ops_in(body_of(loop)) if op.name == "tile.load" and op not in addressing]
    loads = [op for op in plain if _is_carried_as_loaded(op) and _is_direct(op, loop)]
    loads = [op for op in loads if not why_not_ahead(memory, [op], loop)]
    most = _MOST_BESIDE_DOTS if walk(loop, "tile.mma") else _MOST_REGISTERS
    most = min(most, REGISTERS_PER_BLOCK // threads_of(module, loop) // _PARTS_OF_REGISTERS)
    return loads if sum(_registers(op.result) for op in loads) <= most else []


def _registers(value: ir.Value) -> int:
    return -(-(len(layout_of(value).values) if is_tile(value) else 1) * bytes_of(value) // 4)


def _is_carried_as_loaded(load: ir.Operation) -> bool:
    """A loop carries bytes unpacked, and unpacking would wait for the load."""
    return bytes_of(load.result) > 1 and not is_pointer(load.result) and not attribute(load, "volatile")


def _is_direct(load: ir.Operation, loop: ir.Operation) -> bool:
    """Whether its operands follow from the trip's number by arithmetic alone."""
    needed, body = Liveness(values=load.operands), body_of(loop)
    if needed.values.intersection(list(body.arguments)[1:]):
        return False
    return all(is_pure(op) and not len(op.regions) and not scratch_bytes(op) for op in ops_in(body) if op in needed.ops)


def _zero_like(value: ir.Value) -> ir.Value:
    if not is_tile(value):
        return builder.constant(0, value.type)
    zero = builder.constant(0, tile_type(shape_of(value), element_of(value)))
    return builder.value("tile.convert_layout", [zero], value.type)


def _rotate(loop: ir.Operation, loads: list[ir.Operation]) -> None:
    body, needed = body_of(loop), Liveness(loads).ops
    ops, (start, trips, step) = [op for op in ops_in(body) if op in needed], list(loop.operands)[:3]
    types = [load.result.type for load in loads]

    def loaded(trip: ir.Value, otherwise: list[ir.Value]) -> list[ir.Value]:
        def load_all() -> list[ir.Value]:
            mapping = {body_of(loop).arguments[0]: trip}
            for op in ops:
                clone(op, mapping)
            return [mapping[load.result] for load in loads]

        return list(builder.if_else(builder.compare("slt", trip, trips), load_all, lambda: otherwise, types).results)

    with builder.before(loop):
        first = loaded(start, [_zero_like(load.result) for load in loads])
    loop, current = add_carried(loop, first)
    with ir.InsertionPoint.at_block_begin(body_of(loop)), loop.location:
        following = loaded(builder.arith("addi", body_of(loop).arguments[0], step), list(current))
    end = terminator(body_of(loop))
    for index, (load, now, then) in enumerate(zip(loads, current, following, strict=True), -len(loads)):
        replace(load, [now])
        end.operands[len(end.operands) + index] = then

"""Makes every `scf.for` count trips from zero, and takes steadily advancing indices and pointers out of its carry.

`pointers += step` becomes `first + trip * step`, which needs no registers between trips and which later analyses can
read. If the step changes from trip to trip but is the same for the whole tile, only a scalar distance is carried.
"""

from mlir import ir

from tilec.ir import builder
from tilec.ir.module import kernel_of
from tilec.ir.rewrite import add_carried, sweep, wrap_uses
from tilec.ir.traverse import body_of, constant_of, is_defined_in, terminator, walk
from tilec.ir.types import bits_of, element_of, is_pointer, is_tile, named, shape_of
from tilec.passes.analysis.induction import increments_of
from tilec.passes.registry import tile_pass


@tile_pass
def normalize_loops(module: ir.Module) -> None:
    """Count loops from zero by one, and compute advancing pointers from the trip."""
    kernel = kernel_of(module)
    loops = walk(kernel, "scf.for")
    for loop in reversed(loops):
        _count_trips(loop)
        for index in range(len(loop.results)):
            loop = _close(loop, index)
    if loops:
        sweep(kernel)


def _count_trips(loop: ir.Operation) -> None:
    start, stop, step = list(loop.operands)[:3]
    if constant_of(start) == 0 and constant_of(step) == 1:
        return
    with builder.before(loop):
        # Unsigned, so that a range wider than the largest integer still counts right.
        last = builder.arith("divui", builder.arith("subi", builder.arith("subi", stop, start), 1), step)
        loop.operands[1] = builder.select(builder.compare("sgt", stop, start), builder.arith("addi", last, 1), 0)
        loop.operands[0], loop.operands[2] = builder.constant(0, step.type), builder.constant(1, step.type)
    with ir.InsertionPoint.at_block_begin(body_of(loop)), loop.location:
        wrap_uses(
            body_of(loop).arguments[0], lambda trip: builder.arith("addi", builder.arith("muli", trip, step), start)
        )


def _advance(first: ir.Value, distance: ir.Value, direction: str = "addi") -> ir.Value:
    if is_pointer(first):
        offset = distance if is_tile(distance) else builder.splat(distance, shape_of(first))
        return builder.value("tile.addptr", [first, offset], first.type)
    return builder.arith(direction, first, distance)


def _close(loop: ir.Operation, index: int) -> ir.Operation:
    body = body_of(loop)
    first, argument = loop.operands[3 + index], body.arguments[1 + index]
    steps = increments_of(body, index)
    if not steps or bits_of(first) == 1:
        return loop
    # A pointer takes each step at 64 bits, so their sum must not wrap at 32.
    width = named("i64") if is_pointer(first) else element_of(first)

    def after_trips(trips: ir.Value) -> ir.Value:
        value = first
        for step, direction in steps:
            distance = builder.arith("muli", builder.resize(step, width), builder.resize(trips, width))
            value = _advance(value, distance, direction)
        return value

    if not any(is_defined_in(step, loop) for step, _ in steps):
        with ir.InsertionPoint.at_block_begin(body), loop.location:
            argument.replace_all_uses_with(after_trips(body.arguments[0]))
        with builder.after(loop):
            loop.results[index].replace_all_uses_with(after_trips(builder.arith("maxsi", loop.operands[1], 0)))
    elif is_tile(first) and not any(is_tile(step) for step, _ in steps):
        with builder.before(loop):
            zero = builder.constant(0, width)
        loop, (distance,) = add_carried(loop, [zero])
        body = body_of(loop)
        first, steps = loop.operands[3 + index], increments_of(body, index)
        with ir.InsertionPoint.at_block_begin(body), loop.location:
            body.arguments[1 + index].replace_all_uses_with(_advance(first, distance))
        with builder.before(end := terminator(body)):
            for step, direction in steps:
                distance = builder.arith(direction, distance, builder.resize(step, width))
        end.operands[len(end.operands) - 1] = distance
        with builder.after(loop):
            loop.results[index].replace_all_uses_with(_advance(first, list(loop.results)[-1]))
    return loop

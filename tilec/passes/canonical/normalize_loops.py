"""Makes every `scf.for` count trips from zero, and puts its induction variables in closed form.

    scf.for %k = %c0 to %K step %c64 iter_args(%at = %start)  ->  scf.for %trip = %c0 to %trips step %c1
      %next = tile.addptr %at, %step                                %offset = arith.muli %step, %trip
      scf.yield %next                                               %at = tile.addptr %start, %offset

The closed form needs no registers between trips, and the affine analysis can read it. If the step changes from trip to
trip but is the same for the whole tile, the loop carries only a scalar offset.
"""

import contextlib
import math

from mlir import ir

from tilec.analysis.affine import NotAffine, Reader
from tilec.analysis.induction import increments_of
from tilec.analysis.ranges import Ranges
from tilec.ir import builder
from tilec.ir.declare import set_attribute
from tilec.ir.hardware import MOST_TRIPS
from tilec.ir.module import kernel_of
from tilec.ir.ops import AddPtr
from tilec.ir.rewrite import add_carried, replace_uses, sweep, wrap_uses
from tilec.ir.traverse import arithmetic_of, constant_of, counts_trips, is_defined_in, terminator, walk
from tilec.ir.types import bits_of, element_of, is_pointer, is_tile, named, shape_of
from tilec.ir.upstream import For, Operator
from tilec.passes.registry import tile_pass
from tilec.targets.rates import UNKNOWN_TRIPS


@tile_pass
def normalize_loops(module: ir.Module) -> None:
    """Count loops from zero by one, and compute advancing pointers from the trip."""
    kernel = kernel_of(module)
    loops = walk(kernel, For)
    ranges = Ranges(module)
    for loop in loops:
        _note_most_trips(loop, ranges)
    for loop in reversed(loops):
        _count_trips(loop)
        for index in range(len(loop.results)):
            loop = _to_closed_form(loop, index)
    if loops:
        sweep(kernel)


def _note_most_trips(loop: For, ranges: Ranges) -> None:
    length = min(_longest_range(loop.start, loop.stop) or math.inf, ranges[loop.stop].most - ranges[loop.start].least)
    size = int(constant_of(loop.step) or 0)
    if constant_of(loop.stop) is None and 0 < length <= UNKNOWN_TRIPS * size:  # A looser bound says little.
        set_attribute(loop, MOST_TRIPS, math.ceil(length / size))


def _count_trips(loop: For) -> None:
    start, stop, step = loop.start, loop.stop, loop.step
    if counts_trips(loop):
        return
    with builder.before(loop):
        # Unsigned, so that a range wider than the largest integer still counts right.
        last = builder.arith("divui", builder.arith("subi", builder.arith("subi", stop, start), 1), step)
        loop.stop = builder.select(builder.compare("sgt", stop, start), builder.arith("addi", last, 1), 0)
        loop.start, loop.step = builder.constant(0, step.type), builder.constant(1, step.type)
    with ir.InsertionPoint.at_block_begin(loop.body), loop.location:
        wrap_uses(loop.index, lambda trip: builder.arith("addi", builder.arith("muli", trip, step), start))


def _longest_range(start: ir.Value, stop: ir.Value) -> int | None:
    """Of one such as `range(first, min(first + 128, n))`."""
    ends = minimum.operands if (minimum := arithmetic_of(stop, "minsi")) else [stop]
    with contextlib.suppress(NotAffine):
        lengths = [(Reader().scalar(end) - Reader().scalar(start)).number for end in ends]
        return min((length for length in lengths if length is not None), default=None)
    return None


def _advance(first: ir.Value, distance: ir.Value, direction: Operator = "addi") -> ir.Value:
    if is_pointer(first):
        offset = distance if is_tile(distance) else builder.splat(distance, shape_of(first))
        return AddPtr(first, offset, first.type).result
    return builder.arith(direction, first, distance)


def _to_closed_form(loop: For, index: int) -> For:
    first, argument = loop.initial[index], loop.carried[index]
    steps = increments_of(loop, index)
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
        with ir.InsertionPoint.at_block_begin(loop.body), loop.location:
            replace_uses(argument, after_trips(loop.index))
        with builder.after(loop):
            replace_uses(loop.results[index], after_trips(builder.arith("maxsi", loop.stop, 0)))
    elif is_tile(first) and not any(is_tile(step) for step, _ in steps):
        with builder.before(loop):
            zero = builder.constant(0, width)
        loop, (distance,) = add_carried(loop, [zero])
        first, steps = loop.initial[index], increments_of(loop, index)
        with ir.InsertionPoint.at_block_begin(loop.body), loop.location:
            replace_uses(loop.carried[index], _advance(first, distance))
        with builder.before(end := terminator(loop.body)):
            for step, direction in steps:
                distance = builder.arith(direction, distance, builder.resize(step, width))
        end.set_operand(len(end.operands) - 1, distance)
        with builder.after(loop):
            replace_uses(loop.results[index], _advance(first, list(loop.results)[-1]))
    return loop

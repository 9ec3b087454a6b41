"""Guesses the axis along which a tile's addresses lie closest together, where none is known to be contiguous.

A convolution's input is dense along its output's pixels, though `//` and `%` keep that from being proved. The guess
only says which way lanes should run, so a wrong one costs speed alone.
"""

import functools

from mlir import ir

from tilec.analysis.affine import Axes, source_axes
from tilec.analysis.contiguity import Contiguity
from tilec.ir.ops import Arange
from tilec.ir.traverse import applies, constant_of, is_elementwise, producer, sources_of
from tilec.ir.types import is_tile, shape_of

_UNKNOWN_FACTOR, _SCATTERED, _DEEPEST = 4, 1e6, 64
"""A factor that only the launch knows is taken for this many times its known divisor."""


def nearest_axis(pointer: ir.Value, facts: Contiguity) -> int | None:
    """The contiguous axis, or else the one with the least step. None if nothing tells them apart."""
    if (axis := facts.memory_axis(pointer)) is not None:
        return axis
    shape = shape_of(pointer)
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    if len(axes) < 2:
        return None

    def size(value: ir.Value) -> float:
        number = constant_of(value)
        return _UNKNOWN_FACTOR * min(facts[value].divides_all, 16) if number is None else max(abs(number), 1)

    @functools.cache
    def step(value: ir.Value, along: Axes, depth: int) -> float:
        """From one element to the next, along the axis of `value` that is not None in `along`."""
        if not is_tile(value) or all(each is None for each in along):
            return 0
        op = producer(value)
        if depth < _DEEPEST and (sources := sources_of(value)):
            return step(sources[0], along, depth + 1)
        if isinstance(op, Arange):
            return 1
        if depth < _DEEPEST and op and (inner := source_axes(op, along)) is not None:
            return step(op.operands[0], inner, depth + 1)
        if depth == _DEEPEST or op is None or not is_elementwise(op):
            return _SCATTERED
        steps = [step(operand, along, depth + 1) for operand in op.operands]
        if applies(op, "muli"):
            return steps[0] * size(op.rhs) + steps[1] * size(op.lhs)
        return steps[0] / size(op.rhs) if applies(op, "divsi", "divui") else sum(steps)

    steps = {axis: step(pointer, tuple(axis if i == axis else None for i in range(len(shape))), 0) for axis in axes}
    moving = {axis: each for axis, each in steps.items() if each}
    return min(moving, key=moving.__getitem__) if len(set(moving.values())) > 1 else None

"""Moves the elements of a tile that shared memory cannot hold, one window at a time, between any two layouts."""

import itertools
from collections.abc import Callable, Sequence

from mlir import ir

from tilec.analysis.shared_memory import Mover, window_of
from tilec.backend.lowering.context import Context
from tilec.backend.lowering.emitter import Condition, Index
from tilec.backend.lowering.packing import register_type
from tilec.backend.lowering.shared import SharedTile
from tilec.ir.gpu_ops import ConvertLayout
from tilec.ir.types import bytes_of, layout_of
from tilec.layout.registers import Point, RegisterLayout, corners
from tilec.layout.shared import dense_mapping

Where = Callable[[Point, list[Index]], Sequence[Index]]
"""Takes the point and the coordinates of an element of the result to the coordinates of its source."""


def pick_in_rounds(lower: Context, op: Mover, where: Where) -> None:
    emit, window, source, result = lower.emit, window_of(op), layout_of(op.source), layout_of(op.result)
    scratch = SharedTile(
        lower, lower.allocation(op), dense_mapping(window, bytes_of(op.source)), register_type(op.source)
    )
    cut = [axis for axis, extent in enumerate(source.shape) if window[axis] < extent]
    kept = [axis for axis in cut if isinstance(op, ConvertLayout) or axis != op.axis]

    def coordinates(layout: RegisterLayout, point: Point) -> list[Index]:
        return list(map(emit.add, lower.thread_origin(layout), point))

    def may_be_inside(layout: RegisterLayout, axes: list[int], corner: Point) -> list[Point]:
        """The points that some thread has within the window, as far as these axes tell."""
        last = [sum((m.extent - 1) * m.stride for m in layout.threads if m.axis == axis) for axis in range(len(window))]
        return [p for p in layout.values if all(-last[axis] <= p[axis] - corner[axis] < window[axis] for axis in axes)]

    def is_inside(at: Sequence[Index], corner: Point) -> Condition:
        return emit.both(*(emit.compare("eq", emit.div(at[a], window[a]), corner[a] // window[a]) for a in cut))

    def along_cuts(point: Point) -> list[int]:
        return [point[axis] for axis in cut]

    picked: dict[Point, ir.Value] = {}
    for corner in corners(source.shape, window):
        if any(corner):
            lower.sync()
        for _, alike in itertools.groupby(sorted(may_be_inside(source, cut, corner), key=along_cuts), along_cuts):
            places = {point: coordinates(source, point) for point in alike}
            with emit.when(emit.both(lower.owns(op.source), is_inside(next(iter(places.values())), corner))):
                for point, at in places.items():
                    scratch.write_at(list(map(emit.rem, at, window)), lower[op.source][point])
        lower.sync()
        for point in may_be_inside(result, kept, corner):
            wanted = where(point, coordinates(result, point))
            value = scratch.read_at(list(map(emit.rem, wanted, window)))
            if point in picked:
                value = emit.select(emit.value(is_inside(wanted, corner), emit.i1), value, picked[point])
            picked[point] = value
    lower.define_by(op.result, picked.__getitem__)

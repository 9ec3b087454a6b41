"""Ops that move elements: changes of shape, conversions of layout, and trips to and from buffers."""

import operator
from functools import partial

from mlir import ir

from tilec.analysis.shared_memory import bins_at_once, converts_by_shuffles, plan_exchange, reads_by_index
from tilec.backend.lowering.context import Buffer, Context, Tile, lowers
from tilec.backend.lowering.emitter import Index
from tilec.backend.lowering.formulas import distribute
from tilec.backend.lowering.packing import register_type
from tilec.backend.lowering.shared import SharedTile
from tilec.backend.lowering.windows import Where, pick_in_rounds
from tilec.ir.gpu_ops import ConvertLayout, FromShared, ToShared, Transposed
from tilec.ir.hardware import WINDOW, accessors, is_wgmma
from tilec.ir.ops import Broadcast, Concat, Gather, Histogram, Item, Permute, Reshape, Slice
from tilec.ir.types import bytes_of, has_layout, layout_of, shape_of, shared_layout_of
from tilec.layout.registers import Point, RegisterLayout, corners, moved, placed
from tilec.layout.shared import dense_mapping
from tilec.layout.shuffles import Swap, plan_shuffles, plan_swaps, stays_in_thread


def _plus(first: Point, second: Point) -> Point:
    return tuple(map(operator.add, first, second))


def buffer_tile(lower: Context, buffer: ir.Value) -> SharedTile:
    lowered: Buffer = lower[buffer]
    return SharedTile(lower, lowered.offset, lowered.layout.mapping, register_type(buffer))


@lowers(ConvertLayout)
def _convert_layout(lower: Context, op: ConvertLayout) -> None:
    source, target = lower[op.source], layout_of(op.result)
    if not has_layout(op.source):
        lower.values[op.result] = distribute(lower, source, target)
        return
    if WINDOW in op.attributes:
        pick_in_rounds(lower, op, lambda _, coordinates: coordinates)
        return
    layout = layout_of(op.source)
    if converts_by_shuffles(layout, target, bytes_of(op.result)):
        swaps = plan_swaps(layout, target)
        moved_to = (
            _swapped(lower, source, swaps).__getitem__ if swaps else partial(_shuffled, lower, source, layout, target)
        )
        lower.define_by(op.result, moved_to)
        return
    plan = plan_exchange(layout, target, bytes_of(op.result))
    scratch = SharedTile(lower, lower.allocation(op), plan.mapping, register_type(op.result))
    values: dict[Point, ir.Value] = {}
    for corner in corners(layout.shape, plan.chunk):
        if any(corner):
            lower.sync()
        elements = {point: source[_plus(corner, point)] for point in layout.with_shape(plan.chunk).values}
        scratch.write(layout.with_shape(plan.chunk), elements.__getitem__)
        lower.sync()
        values.update((_plus(corner, point), v) for point, v in scratch.read(target.with_shape(plan.chunk)).items())
    lower.define_by(op.result, values.__getitem__)


def _swapped(lower: Context, tile: Tile, swaps: list[Swap]) -> dict[Point, ir.Value]:
    emit, pack, values = lower.emit, lower.pack, dict(zip(tile.points, tile.elements, strict=True))
    element = tile.elements[0].type
    for lane, before, (axis, stride) in swaps:
        is_upper = emit.compare("ne", emit.arith("andi", lower.lane, lane), 0)
        points = sorted(point for point in values if not point[axis] & stride)
        lows, highs = (pack.words([values[moved(point, axis, by)] for point in points]) for by in (0, stride))
        sent = (emit.select(is_upper, low, high) for low, high in zip(lows, highs, strict=True))
        received = [lower.shuffle(word, lane, "bfly") for word in sent]
        lows, highs = (
            list(map(partial(emit.select, is_upper), *pair)) for pair in ((received, lows), (highs, received))
        )
        places = [*points, *(moved(point, *before) for point in points)]
        values = dict(zip(places, pack.unpack([*lows, *highs], element), strict=True))
    return values


def _shuffled(lower: Context, tile: Tile, source: RegisterLayout, target: RegisterLayout, point: Point) -> ir.Value:
    emit, plan = lower.emit, plan_shuffles(source, target)
    assert plan is not None
    origin = lower.origin([digit for digit in target.digits if digit.is_lane], len(point))
    digits = [digit for digit in source.digits if digit.is_lane and digit.mode.stride]
    with emit.outside(lower.team.depth):
        # A thread's origin and its points have no digit in common, so their lanes add without a carry.
        holder = emit.add(
            *(
                emit.mul(emit.rem(emit.div(coordinates[axis], stride), extent), unit)
                for coordinates in (origin, point)
                for unit, (extent, axis, stride) in digits
            )
        )
    chosen = None
    for place, lanes in plan[point].items():
        value = tile[place]
        if not stays_in_thread(source, target):
            value = emit.remember(("shuffle", value, holder), partial(lower.shuffle, value, holder, "idx"))
        with emit.outside(lower.team.depth):
            is_wanted = emit.compare("ne", emit.arith("andi", emit.arith("shrui", lanes, lower.lane), 1), 0)
        chosen = value if chosen is None else emit.select(is_wanted, value, chosen)
    return chosen


def _pick(lower: Context, op: Gather | Slice | Reshape, shape: Point, where: Where) -> None:
    """Through shared memory, where the source lies as a tile of `shape`."""
    if isinstance(op, Gather | Slice) and WINDOW in op.attributes:
        pick_in_rounds(lower, op, where)
        return
    source, base = op.source, lower.allocation(op)
    element, width = register_type(source), bytes_of(source)
    SharedTile(lower, base, dense_mapping(shape_of(source), width), element).write(
        layout_of(source), lower[source].__getitem__
    )
    lower.sync()
    scratch, origin = (
        SharedTile(lower, base, dense_mapping(shape, width), element),
        lower.thread_origin(layout_of(op.result)),
    )
    lower.define_by(op.result, lambda point: scratch.read_at(where(point, list(map(lower.emit.add, origin, point)))))


@lowers(Gather)
def _gather(lower: Context, op: Gather) -> None:
    emit, axis, shape = lower.emit, op.axis, shape_of(op.source)

    def index(point: Point) -> ir.Value:
        return emit.arith("minsi", emit.arith("maxsi", lower[op.index][point], 0), shape[axis] - 1)

    if reads_by_index(op):
        _pick(lower, op, shape, lambda point, coordinates: placed(tuple(coordinates), axis, index(point)))
    else:
        lower.define_by(op.result, lambda point: _from_a_lane(lower, op, point, index(point)))


def _from_a_lane(lower: Context, op: Gather, point: Point, index: ir.Value) -> ir.Value:
    """A shuffle for each element that the holder has along the axis, of which one is kept."""
    emit, layout = lower.emit, layout_of(op.source)
    digits = [digit for digit in layout.digits if digit.mode.axis == op.axis]
    holder: Index = emit.arith("andi", lower.lane, ~sum(unit * (mode.extent - 1) for unit, mode in digits))
    offset = index
    for unit, (extent, _, stride) in digits:
        count = emit.rem(emit.div(index, stride), extent)
        holder, offset = emit.add(holder, emit.mul(count, unit)), emit.arith("subi", offset, emit.mul(count, stride))
    chosen = None
    for place in layout.offsets_along(op.axis):
        value = lower[op.source][placed(point, op.axis, place)]
        value = lower.shuffle(value, holder, "idx") if digits else value
        chosen = value if chosen is None else emit.select(emit.compare("eq", offset, place), value, chosen)
    assert chosen is not None
    return chosen


@lowers(Slice)
def _slice(lower: Context, op: Slice) -> None:
    axis, start, step = op.axis, op.start, op.step

    def where(_: Point, coordinates: list[Index]) -> list[Index]:
        coordinates[axis] = lower.emit.add(lower.emit.mul(coordinates[axis], step), start)
        return coordinates

    if reads_by_index(op):
        _pick(lower, op, shape_of(op.source), where)
    else:
        lower.define_by(op.result, lambda point: lower[op.source][placed(point, axis, start + point[axis] * step)])


@lowers(Reshape)
def _reshape(lower: Context, op: Reshape) -> None:
    if reads_by_index(op):
        _pick(lower, op, shape_of(op.result), lambda _, coordinates: coordinates)
    else:
        lower.define(op.result, lower[op.source].elements)


@lowers(Item)
def _item(lower: Context, op: Item) -> None:
    lower.define(op.result, lower[op.source].elements)


@lowers(Broadcast)
def _broadcast(lower: Context, op: Broadcast) -> None:
    source: Tile = lower[op.source]
    kept = [extent > 1 for extent in shape_of(op.source)]
    lower.define_by(op.result, lambda point: source[tuple(map(operator.mul, point, kept))])


@lowers(Permute)
def _permute(lower: Context, op: Permute) -> None:
    source, order = lower[op.source], op.order
    lower.define_by(op.result, lambda point: source[tuple(point[order.index(axis)] for axis in range(len(order)))])


@lowers(Concat)
def _concat(lower: Context, op: Concat) -> None:
    axis, first, second = op.axis, lower[op.first], lower[op.second]
    cut = shape_of(op.first)[axis]
    lower.define_by(op.result, lambda point: first[point] if point[axis] < cut else second[moved(point, axis, -cut)])


@lowers(Histogram)
def _histogram(lower: Context, op: Histogram) -> None:
    emit, base, width = lower.emit, lower.allocation(op), bins_at_once(op)
    layout = layout_of(op.result).with_shape([width])
    bins = SharedTile(lower, base, dense_mapping(layout.shape, bytes_of(op.result)), emit.i32)
    counts: dict[Point, ir.Value] = {}
    for first in range(0, shape_of(op.result)[0], width):
        if first:
            lower.sync()
        bins.write(layout, lambda _: emit.value(0))
        lower.sync()
        for value in lower[op.source].elements:
            index = emit.arith("subi", value, first) if first else value
            with emit.when(emit.both(lower.owns(op.source), emit.compare("ult", index, width))):
                count = lower.shared(emit.add(base, emit.mul(index, bytes_of(op.result))))
                emit.read_modify_write("add", count, emit.value(1), "relaxed", "cta")
        lower.sync()
        counts.update((moved(point, 0, first), total) for point, total in bins.read(layout).items())
    lower.define_by(op.result, counts.__getitem__)


@lowers(ToShared)
def _to_shared(lower: Context, op: ToShared) -> None:
    lower.values[op.result] = Buffer(lower.allocation(op), shared_layout_of(op.result))
    buffer_tile(lower, op.result).write(layout_of(op.source), lower[op.source].__getitem__)
    if any(map(is_wgmma, accessors(op.result))):
        lower.fence_shared_proxy()


@lowers(FromShared)
def _from_shared(lower: Context, op: FromShared) -> None:
    lower.define_by(op.result, buffer_tile(lower, op.source).read(layout_of(op.result)).__getitem__)


@lowers(Transposed)
def _transposed(lower: Context, op: Transposed) -> None:
    lower.values[op.result] = Buffer(lower[op.source].offset, shared_layout_of(op.result))

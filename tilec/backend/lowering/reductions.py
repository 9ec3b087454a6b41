"""Reductions and scans: within a thread, then across lanes by shuffles, then across warps through shared memory."""

import math
from collections.abc import Callable, Sequence

from mlir import ir

from tilec.analysis.combiners import combiner_of, sole_operator
from tilec.analysis.shared_memory import CLUSTER_BUFFERS, MBARRIER_BYTES, partial_offsets, warp_digits
from tilec.backend.lowering.butterflies import Butterfly, Combine, Item
from tilec.backend.lowering.context import Context, lowers
from tilec.backend.lowering.control import lower_block
from tilec.backend.lowering.conversions import before_widening
from tilec.backend.lowering.emitter import Condition, Index
from tilec.backend.lowering.mbarriers import Mbarrier
from tilec.backend.lowering.packing import register_type, width_of
from tilec.ir.cache import cached
from tilec.ir.declare import Op, attribute
from tilec.ir.hardware import MBARRIERS
from tilec.ir.module import kernel_of
from tilec.ir.ops import Fold, Reduce, Scan
from tilec.ir.rewrite import BackwardSlice
from tilec.ir.traverse import ancestors, walk
from tilec.ir.types import is_tile, layout_of
from tilec.ir.upstream import Control, Loop
from tilec.layout.registers import Digit, Mode, Point, placed, power_of_two_part, row_major_strides

_READ_BY_ALL = 4
"""Up to this many warps' partial results, reading them all is quicker than shuffling."""
_FEW_LANE_BITS = 2
_EXTREMES = "maxnumf", "minnumf", "maximumf", "minimumf"


def _combine_with(lower: Context, op: Fold, may_fuse: bool) -> Combine:
    body = combiner_of(lower.module, op)

    def combine(left: Item, right: Item) -> Item:
        for argument, value in zip(body.arguments, (*left, *right), strict=True):
            lower.define(argument, [value])
        return lower_block(lower, body, may_fuse)

    return combine


def _tree(combine: Combine, items: Sequence[Item]) -> Item:
    middle = len(items) // 2
    return combine(_tree(combine, items[:middle]), _tree(combine, items[middle:])) if middle else items[0]


def _bits(digits: Sequence[Digit]) -> list[int]:
    return [digit.unit << shift for digit in digits for shift in range(digit.mode.extent.bit_length() - 1)]


class _Partials:
    """An op's scratch memory, as rows of items."""

    def __init__(self, lower: Context, op: Fold, count: int) -> None:
        self._lower, self._base = lower, lower.allocation(op)
        self._types = [register_type(tile) for tile in op.tiles]
        self._offsets = partial_offsets(op.tiles, count)
        if op in lower.exchanges:
            self._base = lower.emit.add(self._base, lower.emit.mul(_exchange(lower, op)[0], self._offsets[-1]))
        self.bytes = count * sum(max(width_of(type_), 4) for type_ in self._types)

    def words(self, index: Index, displacement: int) -> list[list[tuple[Index, int]]]:
        """For each operand, where each word of its element lies."""
        emit, places = self._lower.emit, []
        for type_, start in zip(self._types, self._offsets, strict=False):
            size = max(width_of(type_), 4)
            offset = emit.add(self._base, emit.mul(index, size))
            places.append([(offset, start + displacement * size + word) for word in range(0, size, 4)])
        return places

    def write(
        self, index: Index, displacement: int, item: Item, store: Callable[[Index, int, ir.Value], None] | None = None
    ) -> None:
        lower = self._lower
        for places, value in zip(self.words(index, displacement), item, strict=True):
            for place, word in zip(places, lower.pack.full_words(value), strict=True):
                store(*place, word) if store else lower.emit.store(lower.shared(*place), word)

    def read(self, index: Index, displacement: int) -> Item:
        lower, emit = self._lower, self._lower.emit
        loaded = (
            [emit.load(lower.shared(*place), emit.i32) for place in places]
            for places in self.words(index, displacement)
        )
        return [lower.pack.from_full_words(words, type_) for words, type_ in zip(loaded, self._types, strict=True)]


def cluster_arrivals(lower: Context, op: Op) -> int:
    """On the mbarrier of a reduction across a cluster: the block's own, and in a loop one from every block."""
    return 1 + lower.blocks_per_program * any(isinstance(outer, Loop) for outer in ancestors(op))


def _exchange(lower: Context, op: Fold) -> tuple[Index, Index]:
    """Which of its buffers a reduction across a cluster uses this time, and the parity of that one's mbarrier."""
    made = lower.emit.load(lower.exchanges[op], lower.emit.i32)
    return lower.emit.rem(made, CLUSTER_BUFFERS), lower.emit.rem(lower.emit.div(made, CLUSTER_BUFFERS), 2)


def _flat(lower: Context, coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    return lower.emit.add(*map(lower.emit.mul, coordinates, row_major_strides(shape)))


@lowers(Reduce)
def _reduce(lower: Context, op: Reduce) -> None:
    layout, axis = layout_of(op.tiles[0]), op.axis
    tiles, offsets = [lower[operand] for operand in op.tiles], layout.offsets_along(axis)
    points, fused = [point for point in layout.values if point[axis] == 0], _combine_with(lower, op, may_fuse=True)
    lines = [[placed(point, axis, at) for at in offsets] for point in points]
    items = _extremes_in_pairs(lower, op, lines) or [
        _tree(fused, [[tile[point] for tile in tiles] for point in line]) for line in lines
    ]
    lanes = _bits([digit for digit in layout.digits if digit.is_lane and digit.mode.axis == axis])
    if warp_digits(layout, axis):
        items = _across_warps(lower, op, points, items, lanes)
    else:
        items = _butterfly(lower, op, lanes).all_reduce(items)
    for index, result in enumerate(op.outputs):
        values = [item[index] for item in items]
        if not is_tile(result) and result in cached(_steering, kernel_of(lower.module)):
            # Told that the lanes agree, `ptxas` needs no second copy of each shuffle for warps that have diverged.
            values = [lower.shuffle(value, 0, "idx") for value in values]
        lower.define(result, values)


def _steering(kernel: Op) -> set[ir.Value]:
    """The values that decide where control flow goes."""
    return BackwardSlice(walk(kernel, Control)).values


def _extremes_in_pairs(lower: Context, op: Reduce, lines: list[list[Point]]) -> list[Item] | None:
    """Each thread's own part of a maximum or a minimum, where its floats can be compared two at a time."""
    emit, operator = lower.emit, sole_operator(combiner_of(lower.module, op))
    if operator not in _EXTREMES or len(lines[0]) <= 2:
        return None

    def combine(left: Item, right: Item) -> Item:
        return [emit.pure(f"arith.{operator}", [*left, *right], left[0].type)]

    items = []
    for line in lines:
        if not (pairs := before_widening(lower, op.tiles[0], [line[at : at + 2] for at in range(0, len(line), 2)])):
            return None
        halves = lower.pack.elements(_tree(combine, [[pair] for pair in pairs])[0])
        items.append(combine(*([emit.pure("arith.extf", [half], register_type(op.tiles[0]))] for half in halves)))
    return items


def _butterfly(lower: Context, op: Reduce, bits: Sequence[int]) -> Butterfly:
    # No multiply-adds across lanes: two lanes would round differently, and disagree on the result.
    return Butterfly(lower, combiner_of(lower.module, op), _combine_with(lower, op, may_fuse=False), bits)


def _across_warps(lower: Context, op: Reduce, points: list[Point], items: list[Item], lanes: list[int]) -> list[Item]:
    emit, layout, axis = lower.emit, layout_of(op.tiles[0]), op.axis
    warps, shape = warp_digits(layout, axis), placed(layout.shape, axis, 1)
    parts = math.prod(digit.mode.extent for digit in warps)
    partials = _Partials(lower, op, math.prod(shape) * parts)
    # Where lanes lie side by side across the axis, their results do too, or they would all meet in one bank.
    is_across = axis < len(shape) - 1 and len(lanes) <= _FEW_LANE_BITS
    row_step, part_step = (1, math.prod(shape)) if is_across else (parts, 1)
    row = emit.mul(_flat(lower, placed(lower.thread_origin(layout), axis, 0), shape), row_step)
    units = [unit * part_step for unit in row_major_strides([digit.mode.extent for digit in warps])]
    part = emit.add(row, *(emit.mul(lower.digit(digit), unit) for digit, unit in zip(warps, units, strict=True)))
    rows = [int(_flat(lower, point, shape)) * row_step for point in points]
    butterfly = _butterfly(lower, op, lanes)
    if lower.blocks_per_program > 1:
        _send_to_cluster(lower, op, partials, [(part, *pair) for pair in zip(rows, butterfly.all_reduce(items))])
    else:
        gaps = _gaps_between_halves(rows)[: butterfly.halvings(len(items))]
        items = butterfly.reduce_scatter(items, len(gaps)) if gaps else butterfly.all_reduce(items)
        part = emit.add(part, *(emit.mul(_lane_bit(lower, bit), gap) for bit, gap in zip(lanes, gaps)))
        is_first = emit.compare("eq", emit.arith("andi", lower.lane, sum(lanes[len(gaps) :])), 0)
        with emit.when(emit.both(lower.owns(op.tiles[0]), is_first)):
            for displacement, item in zip(rows, items):
                partials.write(part, displacement, item)
        lower.sync()
    readers = lanes[: power_of_two_part(parts).bit_length() - 1] if parts > _READ_BY_ALL else []
    start = emit.add(row, *(emit.mul(_lane_bit(lower, bit), part_step << i) for i, bit in enumerate(readers)))
    combine, own = _combine_with(lower, op, may_fuse=False), range(0, parts, 1 << len(readers))
    items = [_tree(combine, [partials.read(start, place + at * part_step) for at in own]) for place in rows]
    return _butterfly(lower, op, readers).all_reduce(items)


def _lane_bit(lower: Context, bit: int) -> Index:
    return lower.emit.rem(lower.emit.div(lower.lane, bit), 2)


def _gaps_between_halves(places: list[int]) -> list[int]:
    """How far the second half is from the first, then the same within the first, for as long as that is even."""
    half = len(places) // 2
    gaps = {second - first for first, second in zip(places[:half], places[half:])}
    is_even = len(places) % 2 == 0 and len(gaps) == 1 and min(gaps) > 0
    return [*gaps, *_gaps_between_halves(places[:half])] if is_even else []


def _send_to_cluster(lower: Context, op: Reduce, partials: _Partials, entries: list[tuple[Index, int, Item]]) -> None:
    """Makes each warp's partial results visible to all the blocks of the program."""
    emit = lower.emit
    # Lane i sends to block i, and each block waits for its bytes: no cluster-wide barrier, and no fence.
    if op == lower.awaits_cluster:
        emit.op("nvvm.cluster.wait")
    buffer, parity = _exchange(lower, op)
    barrier = Mbarrier(lower, emit.add(attribute(op, MBARRIERS), emit.mul(buffer, MBARRIER_BYTES)))
    with emit.when(emit.compare("eq", lower.special("tid.x"), 0)):
        barrier.arrive_expecting(partials.bytes)
    with emit.when(emit.compare("ult", lower.lane, lower.blocks_per_program)):
        for entry in entries:
            partials.write(*entry, lambda offset, at, word: barrier.send(lower.lane, emit.add(offset, at), word))
    if cluster_arrivals(lower, op) > 1:  # Says that this block has read the other buffer, which the next trip fills.
        emit.op("nvvm.barrier0")
        with emit.when(emit.compare("ult", lower.special("tid.x"), lower.blocks_per_program)):
            barrier.arrive_in(lower.lane)
    barrier.wait(parity)
    emit.store(lower.exchanges[op], emit.add(emit.load(lower.exchanges[op], emit.i32), 1))


class _Scan:
    """Works outwards through the modes of the axis. A *block* is what the modes so far span: every element has its
    prefix within its block, and every thread has the totals of the blocks in which it holds elements."""

    def __init__(self, lower: Context, op: Scan) -> None:
        self._lower, self._op = lower, op
        self._layout, self._axis = layout_of(op.tiles[0]), op.axis
        self._reverse = op.reverse
        self._combine = _combine_with(lower, op, may_fuse=False)
        tiles = [lower[operand] for operand in op.tiles]
        self.prefixes: dict[Point, Item] = {point: [tile[point] for tile in tiles] for point in self._layout.values}
        self._totals = dict(self.prefixes)
        self._used_scratch = False

    def run(self) -> None:
        levels = [Digit(0, mode) for mode in self._layout.value_modes] + list(self._layout.digits)
        for digit in sorted((d for d in levels if d.mode.axis == self._axis), key=lambda digit: digit.mode.stride):
            if not digit.unit:
                carries = self._within_thread(digit.mode)
            else:
                carries = self._across_lanes(digit) if digit.is_lane else self._across_warps(digit)
            for point, prefix in self.prefixes.items():
                block = placed(point, self._axis, point[self._axis] - point[self._axis] % digit.mode.stride)
                if block in carries:
                    self.prefixes[point] = self._after(*carries[block], prefix)

    def _after(self, condition: Condition, earlier: Item, item: Item) -> Item:
        combined = self._combine(earlier, item)
        return (
            combined
            if condition is True
            else [self._lower.emit.select(condition, *p) for p in zip(combined, item, strict=True)]
        )

    def _rank(self, digit: Digit) -> Index:
        index = self._lower.digit(digit)
        return self._lower.emit.arith("subi", digit.mode.extent - 1, index) if self._reverse else index

    def _within_thread(self, mode: Mode) -> dict[Point, tuple[Condition, Item]]:
        carries: dict[Point, tuple[Condition, Item]] = {}
        totals, self._totals = self._totals, {}
        for start in (point for point in totals if point[self._axis] % (mode.stride * mode.extent) == 0):
            blocks = [placed(start, self._axis, start[self._axis] + i * mode.stride) for i in range(mode.extent)]
            first, *rest = blocks[::-1] if self._reverse else blocks
            running = totals[first]
            for block in rest:
                carries[block] = True, running
                running = self._combine(running, totals[block])
            self._totals[start] = running
        return carries

    def _across_lanes(self, digit: Digit) -> dict[Point, tuple[Condition, Item]]:
        lower, emit, rank = self._lower, self._lower.emit, self._rank(digit)
        field = (digit.mode.extent - 1) * digit.unit
        last = emit.arith("andi", lower.lane, ~field) if self._reverse else emit.arith("ori", lower.lane, field)

        def behind(item: Item, distance: int) -> Item:
            return [lower.shuffle(value, distance * digit.unit, "down" if self._reverse else "up") for value in item]

        carries: dict[Point, tuple[Condition, Item]] = {}
        for block, running in self._totals.items():
            for distance in (1 << shift for shift in range(digit.mode.extent.bit_length() - 1)):
                running = self._after(emit.compare("uge", rank, distance), behind(running, distance), running)
            carries[block] = emit.compare("ne", rank, 0), behind(running, 1)
            self._totals[block] = [lower.shuffle(value, last, "idx") for value in running]
        return carries

    def _across_warps(self, digit: Digit) -> dict[Point, tuple[Condition, Item]]:
        lower, emit, layout, axis = self._lower, self._lower.emit, self._layout, self._axis
        extent, _, stride = digit.mode
        shape = placed(layout.shape, axis, layout.shape[axis] // stride)
        partials, rank = _Partials(lower, self._op, math.prod(shape)), self._rank(digit)
        outer = [d for d in layout.digits if d.mode.axis != axis or d.mode.stride > stride]
        origin = lower.origin(outer, len(shape))
        group = _flat(lower, placed(origin, axis, emit.div(origin[axis], stride)), shape)
        step = row_major_strides(shape)[axis]
        places = {block: int(_flat(lower, placed(block, axis, block[axis] // stride), shape)) for block in self._totals}
        if self._used_scratch:
            lower.sync()
        self._used_scratch = True
        with emit.when(
            lower.are_zero(d for d in layout.digits if d.mode.is_replicated or (d not in outer and d != digit))
        ):
            for block, total in self._totals.items():
                partials.write(emit.add(group, emit.mul(rank, step)), places[block], total)
        lower.sync()
        carries: dict[Point, tuple[Condition, Item]] = {}
        for block, place in places.items():
            running = carry = partials.read(group, place)
            for index in range(1, extent):
                is_later = emit.compare("uge", rank, index)
                carry = [emit.select(is_later, *pair) for pair in zip(running, carry, strict=True)]
                running = self._combine(running, partials.read(group, place + index * step))
            carries[block], self._totals[block] = (emit.compare("ne", rank, 0), carry), running
        return carries


@lowers(Scan)
def _scan(lower: Context, op: Scan) -> None:
    scan = _Scan(lower, op)
    scan.run()
    for index, result in enumerate(op.outputs):
        lower.define(result, (item[index] for item in scan.prefixes.values()))

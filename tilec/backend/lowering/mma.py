"""Matrix products: wgmma from descriptors, `mma.sync` from fragments, and plain multiply-adds."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import TypeAlias

from mlir import ir

from tilec.backend.lowering.context import Buffer, Context, lowers
from tilec.backend.lowering.emitter import ROLLED, Index, parsed
from tilec.backend.lowering.packing import constraint_of, register_type
from tilec.backend.lowering.shapes import buffer_tile
from tilec.backend.lowering.shared import SharedTile
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import AnyMma, MmaStart, MmaWait
from tilec.ir.hardware import tiling_of
from tilec.ir.ops import TF32_BITS
from tilec.ir.traverse import ancestor_in, is_zero, ops_in, producer, users, uses
from tilec.ir.types import bytes_of, element_name, is_buffer, is_tile, shape_of
from tilec.ir.upstream import FLOAT_PREDICATES, For
from tilec.layout.core import Layout
from tilec.layout.registers import Digit, Mode, Point, moved
from tilec.layout.shared import SWIZZLE_ROWS, SharedLayout
from tilec.layout.tiling import FMA, PTX_OPERANDS, WGMMA, Tiling

Elements: TypeAlias = dict[Point, ir.Value]

_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}
_MOST_UNROLLED_FMAS = 1024
"""Instructions of 16 bytes. More would not stay in a multiprocessor's instruction cache with the rest of a trip."""
_ORDERED = FLOAT_PREDICATES.index("ord")
_ADDRESS_MASK = 2**18 - 1


def _fragment(layout: Layout | None, rows: int, corner: Point, transposed: bool = False) -> list[Point]:
    """The points of one instruction's operand, in the order of its registers."""
    return [(corner[0] + down, corner[1] + across) for down, across in _steps(layout, rows, transposed)]


@cache
def _steps(layout: Layout, rows: int, transposed: bool) -> list[Point]:
    return [divmod(int(index), rows)[:: 1 if transposed else -1] for index in layout[1].table()]


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _in_place(lower: Context, text: str, tied: Sequence[ir.Value], inputs: Sequence[ir.Value] = ()) -> list[ir.Value]:
    """An instruction that updates `tied`, as $0 on, and reads `inputs`, which are numbered after those."""
    constraints = [f"={constraint_of(value.type)}" for value in tied] + [constraint_of(value.type) for value in inputs]
    constraints += map(str, range(len(tied)))
    return lower.emit.ptx(text, constraints, [*inputs, *tied], [value.type for value in tied])


def pinned(lower: Context, values: Sequence[ir.Value]) -> list[ir.Value]:
    """The same values, which must have been computed by this point."""
    return _in_place(lower, "", values)


@lowers(AnyMma)
def _mma(lower: Context, op: AnyMma) -> None:
    tiling, tile = tiling_of(op, lower.team.threads), lower[op.accumulator]
    sums = dict(zip(tile.points, tile.elements, strict=True))
    if tiling.unit == WGMMA:
        _wgmma(lower, op, tiling, sums)
        if not isinstance(op, MmaStart):
            sums = dict(zip(sums, _wait(lower, 0, list(sums.values())), strict=True))
    elif tiling.unit == FMA and (chunk := _rolled_depth(lower, op, tiling)):
        sums = _fma_loop(lower, op, tiling, chunk, sums)
    else:
        a, depth = op.a, tiling.depth
        corrections = dict.fromkeys(sums, lower.emit.constant(0, lower.emit.f32)) if op.tf32x3 else {}
        for k, (b, points) in itertools.product(op.depths[::depth], _batches_of(lower, op, tiling)):
            if is_buffer(a):
                left = lower.emit.remember((op, k), partial(buffer_tile(lower, a).read, tiling.a(depth), (0, k)))
            else:
                left = {point: lower[a][moved(point, 1, k)] for point in tiling.a(depth).values}
            right = b.read(tiling.b(depth), (k, 0))
            if op.tf32x3:  # The instruction ignores the low bits, so the operands stand for their own tf32 parts.
                _sync_step(lower, tiling, left, _remainders(lower, right), corrections, points)
                _sync_step(lower, tiling, _remainders(lower, left), right, corrections, points)
            for operands in _by_instruction(tiling, left, right):
                (_fma_step if tiling.unit == FMA else _sync_step)(lower, tiling, *operands, sums, points)
        if tiling.unit == FMA:  # Or LLVM sinks the arithmetic to its first use, and every operand waits in a register.
            sums = dict(zip(sums, pinned(lower, list(sums.values())), strict=True))
        for point, correction in corrections.items():
            # An infinite operand has the remainder NaN, which must not spoil an infinite result.
            is_number = lower.emit.pure("arith.cmpf", [correction] * 2, lower.emit.i1, predicate=_ORDERED)
            sums[point] = lower.emit.select(is_number, lower.emit.arith("addf", sums[point], correction), sums[point])
    lower.define_by(op.result, sums.__getitem__)


def _batches_of(lower: Context, op: AnyMma, tiling: Tiling) -> list[tuple[SharedTile, list[Point]]]:
    """For each batch in which this thread has sums: its B, and those sums."""
    emit, buffer, layout = lower.emit, lower[op.b], tiling.accumulator
    along = buffer.layout.contiguous_axis
    assert op.batches == 1 or shape_of(op.b)[along] == tiling.shape[2 - along], "a batch must be whole rows of B"
    rows, stride, found = tiling.shape[0] // op.batches, buffer.layout.panel_bytes // op.batches, []
    with emit.outside(lower.team.depth):  # The extents are powers of two, so an origin and a point add with no carry.
        first = emit.div(lower.thread_origin(layout)[0], rows) if op.batches > 1 else 0
    for batch, points in itertools.groupby(layout.values, lambda point: point[0] // rows):
        offset = emit.add(buffer.offset, emit.mul(emit.add(first, batch), stride))
        found.append((SharedTile(lower, offset, buffer.layout.mapping, register_type(op.b)), list(points)))
    return found


def _by_instruction(tiling: Tiling, a: Elements, b: Elements) -> Iterator[tuple[Elements, Elements]]:
    """Each four elements of a run along k are what one instruction takes at these offsets."""
    offsets = 0, 1, 8, 9
    if not tiling.k_run:
        yield a, b
    for first in range(0, tiling.k_run, len(offsets)):
        places = dict(enumerate(offsets, first))
        yield (
            {(row, places[k]): value for (row, k), value in a.items() if k in places},
            {(places[k], column): value for (k, column), value in b.items() if k in places},
        )


def _rolled_depth(lower: Context, op: AnyMma, tiling: Tiling) -> int | None:
    """How much of k one trip of a loop can take, so that trips differ only in their buffers' offsets."""
    depth, per_k = tiling.shape[2], len(tiling.accumulator.values)
    if not is_buffer(op.a) or op.batches > 1 or op.k_range or depth * per_k <= _MOST_UNROLLED_FMAS:
        return None
    layouts = [(lower[buffer].layout, k_axis) for buffer, k_axis in ((op.a, 1), (op.b, 0))]
    period = math.lcm(
        *(each.panel_width if each.contiguous_axis == k_axis else SWIZZLE_ROWS for each, k_axis in layouts)
    )
    for chunk in range(period, depth, period):
        # A swizzle repeats only over whole groups of its rows.
        repeats = all(
            _advance(each, k_axis, chunk) % (SWIZZLE_ROWS * each.swizzle_bytes) == 0 for each, k_axis in layouts
        )
        if depth % chunk == 0 == chunk % tiling.depth and repeats:
            return chunk
    return None


def _advance(layout: SharedLayout, k_axis: int, distance: int) -> int:
    return layout.mapping.layout(*((0, distance) if k_axis else (distance, 0)))


def _fma_loop(lower: Context, op: AnyMma, tiling: Tiling, chunk: int, sums: Elements) -> Elements:
    emit, types = lower.emit, [total.type for total in sums.values()]
    bounds = [emit.value(bound) for bound in (0, tiling.shape[2] // chunk, 1)]
    loop = emit.op("scf.for", [*bounds, *sums.values()], types, regions=1, loop_annotation=parsed(ROLLED))
    with emit.inside(loop, 0, [emit.i32, *types]) as (trip, *carried):
        totals, tiles = dict(zip(sums, carried, strict=True)), []
        for buffer, k_axis in ((lower[op.a], 1), (lower[op.b], 0)):
            offset = emit.add(buffer.offset, emit.mul(trip, _advance(buffer.layout, k_axis, chunk)))
            tiles.append(SharedTile(lower, offset, buffer.layout.mapping, types[0]))
        for k in range(0, chunk, depth := tiling.depth):
            operands = tiles[0].read(tiling.a(depth), (0, k)), tiles[1].read(tiling.b(depth), (k, 0))
            _fma_step(lower, tiling, *operands, totals, list(totals))
        emit.op("scf.yield", list(totals.values()))
    return dict(zip(sums, loop.results, strict=True))


def _remainders(lower: Context, values: Elements) -> Elements:
    """What tf32 leaves out of each."""
    emit, bitcast = lower.emit, lower.pack.bitcast
    parts = (bitcast(emit.arith("andi", bitcast(value, emit.i32), TF32_BITS), emit.f32) for value in values.values())
    return {point: emit.arith("subf", values[point], part) for point, part in zip(values, parts, strict=True)}


def _fma_step(lower: Context, tiling: Tiling, a: Elements, b: Elements, sums: Elements, points: list[Point]) -> None:
    for k, (row, column) in itertools.product(range(tiling.depth), points):
        total = sums[row, column]
        sums[row, column] = lower.emit.op("llvm.intr.fma", [a[row, k], b[k, column], total], [total.type]).result


def _registers(lower: Context, values: Iterable[ir.Value]) -> list[ir.Value]:
    values = list(values)
    return values if element_name(values[0]) == "f64" else lower.pack.words(values)


def _sync_step(lower: Context, tiling: Tiling, a: Elements, b: Elements, sums: Elements, among: list[Point]) -> None:
    atom, (rows, columns, _) = tiling.atom, tiling.atom.shape
    for row, column in [point for point in among if point[0] % rows == 0 == point[1] % columns]:
        left = _registers(lower, map(a.__getitem__, _fragment(atom.a, rows, (row, 0))))
        right = _registers(lower, map(b.__getitem__, _fragment(atom.b, columns, (0, column), transposed=True)))
        points = _fragment(atom.c, rows, (row, column))
        total = _list(0, len(points))
        factors = f"{_list(len(points), len(left))}, {_list(len(points) + len(left), len(right))}"
        text = f"{atom.instruction} {total}, {factors}, {total};"
        sums.update(zip(points, _in_place(lower, text, [sums[point] for point in points], left + right), strict=True))


def _descriptors(lower: Context, buffer: Buffer, k_axis: int, start: Index) -> Callable[[int, int], ir.Value]:
    """From (position along m or n, past `start`; k) to the descriptor of the matrix that begins there.

    Bits 0-13 hold the address, 16-29 the leading offset and 32-45 the stride, all in 16 bytes; 62-63 the swizzle.
    """
    emit, layout = lower.emit, buffer.layout
    group = SWIZZLE_ROWS * layout.swizzle_bytes
    if layout.contiguous_axis == k_axis:
        leading, stride, first = 16, group, emit.mul(start, layout.swizzle_bytes)
    else:
        leading, stride = (group, layout.panel_bytes) if layout.swizzle_bytes == 16 else (layout.panel_bytes, group)
        panels, within = emit.div(start, layout.panel_width), emit.rem(start, layout.panel_width)
        first = emit.add(emit.mul(panels, layout.panel_bytes), emit.mul(within, layout.element_bytes))
    with emit.outside(1):
        window = emit.div(emit.arith("andi", lower.shared_address(0), _ADDRESS_MASK), 16)
    low = emit.add(emit.add(window, emit.div(first, 16), leading // 16 << 16), emit.div(buffer.offset, 16))
    high = stride // 16 << 32 | _SWIZZLE_CODES[layout.swizzle_bytes] << 62

    def descriptor(position: int, k: int) -> ir.Value:
        offset = layout.mapping.layout(*((position, k) if k_axis else (k, position)))
        return emit.arith("ori", emit.pure("arith.extui", [emit.value(emit.add(low, offset // 16))], emit.i64), high)

    return descriptor


def _wgmma(lower: Context, op: AnyMma, tiling: Tiling, sums: Elements) -> None:
    emit, atom, a, b, accumulator = lower.emit, tiling.atom, op.a, op.b, op.accumulator
    rows, columns, depth = atom.shape
    down, across = tiling.grid
    groups = [
        Digit(atom.threads, Mode(down, 0, rows)),
        Digit(atom.threads * down, Mode(across, 1, tiling.shape[1] // across)),
    ]
    top, left = lower.origin(groups, 2, uniform=True)
    b_at = _descriptors(lower, lower[b], 0, left)
    corners = [point for point in sums if point[0] % rows == 0 == point[1] % columns]
    steps = op.depths[::depth]
    # ptxas serialises the wgmmas if anything writes their registers after the fence, so pin those before it.
    if is_tile(a):
        keys = [(row, k) for row in sorted({row for row, _ in corners}) for k in steps]
        words = {key: lower.pack.words([lower[a][point] for point in _fragment(atom.a, rows, key)]) for key in keys}
        fragments = {key: pinned(lower, registers) for key, registers in words.items()}
    else:
        a_at = _descriptors(lower, lower[a], 1, top)
    starts_at_zero, earlier = is_zero(accumulator), producer(accumulator)
    if not starts_at_zero and earlier and not isinstance(earlier, MmaStart):
        sums.update(zip(sums, pinned(lower, list(sums.values())), strict=True))

    kinds = ".".join(PTX_OPERANDS[element_name(operand)] for operand in (a, b))
    instruction = f"{atom.instruction.rsplit('.', 2)[0]}.{kinds}"
    transposes = [int(lower[x].layout.contiguous_axis != k_axis) for x, k_axis in ((a, 1), (b, 0)) if is_buffer(x)]
    options = [] if element_name(a) == "i8" else [1, 1, *transposes * (bytes_of(a) == 2)]
    # One asm statement for them all, since each statement costs compile time for every accumulator it names.
    points = [point for corner in corners for point in _fragment(atom.c, rows, corner)]
    each, lines = len(points) // len(corners), []
    inputs: list[ir.Value] = []
    for k in steps:
        for index, (row, column) in enumerate(corners):
            first = len(points) + len(inputs)
            inputs += [*(fragments[row, k] if is_tile(a) else [a_at(row, k)]), b_at(column, k)]
            factors = [_list(first, 4) if is_tile(a) else f"${first}", f"${len(points) + len(inputs) - 1}"]
            operands = [_list(index * each, each), *factors, int(k > steps[0] or not starts_at_zero), *options]
            lines.append(f"{instruction} {', '.join(map(str, operands))};")
    text, accumulators = "\n\t".join(lines), [sums[point] for point in points]
    emit.op("nvvm.wgmma.fence.aligned")
    if starts_at_zero and (spent := _spent_result(op)) is not None:
        results = _in_place(lower, text, [lower[spent][point] for point in points], inputs)
    elif starts_at_zero:
        constraints = [f"={constraint_of(x.type)}" for x in accumulators] + [constraint_of(x.type) for x in inputs]
        results = emit.ptx(text, constraints, inputs, [x.type for x in accumulators])
    else:
        results = _in_place(lower, text, accumulators, inputs)
    sums.update(zip(points, results, strict=True))
    emit.op("nvvm.wgmma.commit.group.sync.aligned")


def _spent_result(op: AnyMma) -> ir.Value | None:
    """In an unrolled loop, the oldest result of this dot that nothing needs any more, and no other copy has taken.

    Writing over it keeps `ptxas` to two sets of registers. Left to choose, it sometimes takes a third, and spills.
    """
    # Unrolling keeps locations, so they tell which dots are copies of one.
    copies: list[Op] = [x for x in ops_in(op.block) if isinstance(x, MmaStart) and x.location == op.location]
    if op not in copies[2:] or not isinstance(op.parent, For):
        return None
    results: list[ir.Value] = []
    for copy in copies:
        spent = next((result for result in results if _is_spent(result, copy)), None)
        if copy == op:
            return spent
        results = [result for result in results if result is not spent]
        waits = [(wait, at) for wait, at in uses(copy.result) if isinstance(wait, MmaWait) and wait.block == op.block]
        results += [wait.results[at] for wait, at in waits[:1]]
    return None


def _is_spent(result: ir.Value, dot: Op) -> bool:
    readers = (ancestor_in(dot.block, user) for user in users(result))
    return result.type == dot.result.type and all(reader and reader.is_before_in_block(dot) for reader in readers)


def _wait(lower: Context, pending: int, accumulators: Sequence[ir.Value]) -> list[ir.Value]:
    """The accumulators pass through the wait, or LLVM may move their readers above it."""
    if accumulators:
        return _in_place(lower, f"wgmma.wait_group.sync.aligned {pending};", accumulators)
    lower.emit.op("nvvm.wgmma.wait.group.sync.aligned", group=pending)
    return []


@lowers(MmaWait)
def _mma_wait(lower: Context, op: MmaWait) -> None:
    elements = [element for value in op.values if is_tile(value) for element in lower[value].elements]
    landed = iter(_wait(lower, op.pending, elements))
    for result in op.landed:
        lower.define_by(result, lambda _: next(landed))

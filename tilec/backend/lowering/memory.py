"""Loads and stores on global memory. They are inline PTX where NVVM has no predicated or hinted form."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from mlir import ir

from tilec.analysis.shared_memory import SMALLEST_ASYNC_BYTES, shares_result
from tilec.backend.lowering.context import Context, Tile, lowers, points_of
from tilec.backend.lowering.emitter import Condition, i32_attribute, parsed
from tilec.backend.lowering.packing import constraint_of, register_type, width_of
from tilec.backend.lowering.shapes import buffer_tile
from tilec.backend.lowering.shared import SharedTile
from tilec.backend.register_budget import LOADS_STARTED
from tilec.ir.gpu_ops import Copy, CopyScalar, Prefetch
from tilec.ir.hardware import LAST_TO_START, WHOLE_LINES
from tilec.ir.module import remark
from tilec.ir.ops import AnyAtomic, Load, Store, ThreadAccess
from tilec.ir.traverse import is_zero
from tilec.ir.types import bytes_of, is_tile, layout_of, pointee_of
from tilec.layout.registers import Mode, Point, RegisterLayout, moved
from tilec.layout.shared import CHUNK_BYTES, dense_mapping
from tilec.targets.rates import LOADS_KEPT_TOGETHER


def runs_of(op: ThreadAccess, longest: int = 16) -> Iterator[list[Point]]:
    """The groups of a thread's elements that move at once."""
    count, axis = min(op.vector, longest), op.along
    for point in points_of(op.pointer):
        if count == 1:
            yield [point]
        elif point[axis] % count == 0:
            yield [moved(point, axis, i) for i in range(count)]


def addresses_of(lower: Context, op: ThreadAccess) -> Tile:
    """Within a contiguous run, each address is the first one plus a constant, which costs no instruction."""
    pointers: Tile = lower[op.pointer]
    run, axis, width = op.contiguous, op.along, bytes_of(pointee_of(op.pointer))
    if run == 1 or run % layout_of(op.pointer).span(axis):
        return pointers

    def address(point: Point) -> ir.Value:
        return lower.emit.offset(pointers[moved(point, axis, -(point[axis] % run))], point[axis] % run * width)

    return Tile(pointers.points, address)


def register_list(first: int, count: int) -> str:
    return f"${first}" if count == 1 else "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _opcode(op: Load | Store | Copy, base: str, words: Sequence[ir.Type]) -> str:
    cache, evict = ("", "") if isinstance(op, Copy) else (op.cache, op.evict)
    if isinstance(op, Load) and op.volatile:
        base, cache, evict = base.replace(".", ".volatile.", 1), "", ""
    # PTX takes one hint or the other.
    hint = f".{cache}" if cache else f".L1::{evict}" if evict else ""
    return f"{base}{hint}{f'.v{len(words)}' * (len(words) > 1)}.b{8 * width_of(words[0])}"


def in_register(lower: Context, word: ir.Value) -> ir.Value:
    """PTX has no registers of 8 bits."""
    return lower.emit.pure("arith.extui", [word], lower.emit.i16) if word.type == lower.emit.i8 else word


def guarded(
    lower: Context,
    guard: Condition,
    text: str,
    inputs: list[ir.Value],
    results: Sequence[ir.Type] = (),
    tied: Sequence[ir.Value] = (),
) -> list[ir.Value]:
    """An instruction that runs where the guard holds. Elsewhere its results are the `tied` values."""
    constraints = [f"={constraint_of(type_)}" for type_ in results] + [constraint_of(value.type) for value in inputs]
    if guard is not True:
        text = f"@${len(constraints)} {text}"
        constraints += ["b", *map(str, range(len(tied)))]
        inputs = [*inputs, lower.emit.value(guard, lower.emit.i1), *tied]
    return lower.emit.ptx(text, constraints, inputs, results)


def _describe_width(op: Load | Copy) -> str:
    count = op.vector
    size = count * bytes_of(op.other)
    text = f"{size} byte{'s' * (size > 1)} at a time"
    if op.peeled:
        return f"{text}, but for a vector in which the mask ends"
    if size == CHUNK_BYTES or len(points_of(op.pointer)) == count:
        return text
    return f"{text}, as no longer run in a thread is known to be consecutive, aligned and masked alike"


def _is_cut(lower: Context, op: ThreadAccess) -> ir.Value:
    """Whether the mask ends within one of this thread's vectors."""
    emit, mask = lower.emit, lower[op.mask]
    either, differences = partial(emit.arith, "ori"), []
    for run in runs_of(op):
        masks = [mask[point] for point in run[:: op.peeled]]
        differences.append(emit.arith("xori", reduce(either, masks), reduce(partial(emit.arith, "andi"), masks)))
    return reduce(either, differences)


def _loaded(lower: Context, op: Load | Copy, guard: Condition = True) -> dict[Point, ir.Value]:
    remark(lower.module, op, f"load: into registers, {_describe_width(op)}")
    if not op.peeled:
        return _read(lower, op, guard, op.vector)
    runs, element = list(runs_of(op)), register_type(op.other)

    def words(longest: int) -> list[ir.Value]:
        values = _read(lower, op, guard, longest)
        return [word for run in runs for word in lower.pack.words([values[point] for point in run])]

    types = lower.pack.word_types(element, op.vector) * len(runs)
    found = lower.emit.either(_is_cut(lower, op), partial(words, op.peeled), partial(words, op.vector), types)
    return dict(zip((point for run in runs for point in run), lower.pack.unpack(found, element), strict=True))


def _read(lower: Context, op: Load | Copy, guard: Condition, longest: int) -> dict[Point, ir.Value]:
    emit, pack = lower.emit, lower.pack
    pointer, mask, other = addresses_of(lower, op), lower[op.mask], lower[op.other]
    element = register_type(op.other)
    values: dict[Point, ir.Value] = {}
    repeats = op.constant if isinstance(op, Load) else ()
    for run in runs_of(op, longest):
        if repeats and (first := tuple(at - at % n for at, n in zip(run[0], repeats, strict=True))) != run[0]:
            values.update((point, values[moved(first, op.along, index)]) for index, point in enumerate(run))
            continue
        fill = pack.words([other[point] for point in run])
        words = read_words(lower, op, emit.both(guard, mask[run[0]]), pointer[run[0]], fill)
        values.update(zip(run, pack.unpack(words, element), strict=True))
    return values


def read_words(
    lower: Context, op: Load | Copy, guard: Condition, pointer: ir.Value, fill: Sequence[ir.Value]
) -> list[ir.Value]:
    """One instruction. Where the guard fails, it gives `fill`."""
    emit, types = lower.emit, [word.type for word in fill]
    held = [in_register(lower, word) for word in fill]
    text = f"{_opcode(op, 'ld.global', types)} {register_list(0, len(types))}, [${len(types)}];"
    words = guarded(lower, guard, text, [pointer], [word.type for word in held], held)
    return [emit.pure("arith.trunci", words, emit.i8)] if types == [emit.i8] else words


def write_words(lower: Context, op: Store, guard: Condition, pointer: ir.Value, words: Sequence[ir.Value]) -> None:
    text = f"{_opcode(op, 'st.global', [word.type for word in words])} [$0], {register_list(1, len(words))};"
    guarded(lower, guard, text, [pointer, *(in_register(lower, word) for word in words)])


def define_from_owners(lower: Context, op: Load | AnyAtomic, values: dict[Point, ir.Value]) -> None:
    if shares_result(op):
        layout = layout_of(op.result) if is_tile(op.result) else RegisterLayout([1], [Mode(lower.team.threads)])
        mapping = dense_mapping(layout.shape, bytes_of(op.result))
        scratch = SharedTile(lower, lower.allocation(op), mapping, register_type(op.result))
        scratch.write(
            layout, dict(zip(layout.values, map(values.__getitem__, points_of(op.result)), strict=True)).__getitem__
        )
        lower.sync()
        lower.define(op.result, map(scratch.read(layout).__getitem__, layout.values))
    else:
        lower.define_by(op.result, values.__getitem__)


@lowers(Load)
def _load(lower: Context, op: Load) -> None:
    define_from_owners(lower, op, _loaded(lower, op, lower.owns(op.result) if shares_result(op) else True))
    if LAST_TO_START in op.attributes:
        lower.emit.ptx(LOADS_STARTED, [], [])


@lowers(Store)
def _store(lower: Context, op: Store) -> None:
    if op.peeled:
        write = partial(_write, lower, op)
        lower.emit.either(_is_cut(lower, op), partial(write, op.peeled), partial(write, op.vector), [])
    else:
        _write(lower, op, op.vector)


def _write(lower: Context, op: Store, longest: int) -> list[ir.Value]:
    pointer, mask, value = addresses_of(lower, op), lower[op.mask], lower[op.value]
    owns = lower.owns(op.pointer)
    for run in runs_of(op, longest):
        words = lower.pack.words([value[point] for point in run])
        write_words(lower, op, lower.emit.both(owns, mask[run[0]]), pointer[run[0]], words)
    return []


@lowers(Copy)
def _copy(lower: Context, op: Copy) -> None:
    emit, layout = lower.emit, layout_of(op.pointer)
    pointer, mask = addresses_of(lower, op), lower[op.mask]
    buffer, size = buffer_tile(lower, op.buffer), op.vector * bytes_of(op.buffer)
    if size < SMALLEST_ASYNC_BYTES or not is_zero(op.other):
        values = _loaded(lower, op)
        if LOADS_KEPT_TOGETHER < len(list(runs_of(op))) <= 2 * LOADS_KEPT_TOGETHER:
            lower.end_basic_block()  # Else `ptxas` stores each as it comes, with few in flight. More would spill.
        buffer.write(layout, values.__getitem__)
        return
    remark(lower.module, op, f"load: cp.async, {_describe_width(op)}")
    with emit.when(lower.owns(op.pointer)):
        for point, *_ in runs_of(op):
            # What is not read is filled with zeros.
            read = None if emit.number(mask[point]) == 1 else emit.select(mask[point], size, 0)
            target = buffer.pointer(layout.digits, point)
            if size == CHUNK_BYTES and WHOLE_LINES in op.attributes:
                operands = emit.pure("llvm.ptrtoint", [target], emit.i32), pointer[point], emit.value(read or size)
                emit.ptx(f"cp.async.cg.shared.global.L2::128B [$0], [$1], {size}, $2;", ["r", "l", "r"], operands)
            else:
                _copy_async(lower, target, pointer[point], size, read)


def _copy_async(lower: Context, target: ir.Value, source: ir.Value, size: int, read: ir.Value | None) -> None:
    """Reads `read` bytes, or all, and fills the rest with zeros. Only a whole chunk can bypass L1, with `.cg`."""
    policy = parsed(f"#nvvm<load_cache_modifier {'cg' if size == CHUNK_BYTES else 'ca'}>")
    operands = [target, source] if read is None else [target, source, read]
    lower.emit.op("nvvm.cp.async.shared.global", operands, size=i32_attribute(size), modifier=policy)


@lowers(Prefetch)
def _prefetch(lower: Context, op: Prefetch) -> None:
    pointer, mask, owns = lower[op.pointer], lower[op.mask], lower.owns(op.pointer)
    for point in points_of(op.pointer):
        if op.run == 1 or point[op.along] % op.run == 0:
            guarded(lower, lower.emit.both(owns, mask[point]), "prefetch.global.L2 [$0];", [pointer[point]])


@lowers(CopyScalar)
def _copy_scalar(lower: Context, op: CopyScalar) -> None:
    emit, size = lower.emit, bytes_of(op.buffer)
    pointer, mask, target = lower.scalar(op.pointer), lower.scalar(op.mask), lower[op.buffer].offset
    with emit.when(lower.leads()):
        read = None if emit.number(mask) == 1 else emit.select(mask, size, 0)
        _copy_async(lower, lower.shared(target), pointer, size, read)

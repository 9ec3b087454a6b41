"""Loads, stores and atomics on global memory. They are inline PTX where NVVM has no predicated or hinted form."""

from collections.abc import Iterator, Sequence
from functools import partial

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilec.backend.lowering.context import Context, Tile, lowers, points_of
from tilec.backend.lowering.emitter import Condition
from tilec.backend.lowering.packing import constraint_of, register_type, width_of
from tilec.backend.lowering.shapes import buffer_tile
from tilec.backend.lowering.shared import SharedTile
from tilec.ir.declare import attribute
from tilec.ir.module import remark
from tilec.ir.traverse import is_used, is_zero
from tilec.ir.types import bytes_of, element_name, is_tile, layout_of, named, pointee_of
from tilec.layout.registers import Mode, Point, RegisterLayout, moved
from tilec.layout.shared import CHUNK_BYTES, dense_mapping
from tilec.passes.analysis.shared_memory import shares_result
from tilec.passes.promote_to_shared import SMALLEST_ASYNC_BYTES

_SCOPES = {"cta": "block", "gpu": "device", "sys": None}
_UPDATES = {"and": "_and", "or": "_or", "xor": "_xor"}


def _runs(op: ir.Operation, longest: int = 16) -> Iterator[list[Point]]:
    """The groups of a thread's elements that move at once."""
    count, axis = min(attribute(op, "vector", 1), longest), attribute(op, "along", 0)
    for point in points_of(op.operands[0]):
        if count == 1:
            yield [point]
        elif point[axis] % count == 0:
            yield [moved(point, axis, i) for i in range(count)]


def _addresses(lower: Context, op: ir.Operation) -> Tile:
    """Within a contiguous run, an element is a constant on from the thread's first, which costs no instruction."""
    pointers: Tile = lower[op.operands[0]]
    run, axis, width = attribute(op, "contiguous", 1), attribute(op, "along", 0), bytes_of(pointee_of(op.operands[0]))
    if run == 1 or run % layout_of(op.operands[0]).span(axis):
        return pointers

    def address(point: Point) -> ir.Value:
        return lower.emit.offset(pointers[moved(point, axis, -(point[axis] % run))], point[axis] % run * width)

    return Tile(pointers.points, address)


def _registers(first: int, count: int) -> str:
    return f"${first}" if count == 1 else "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _opcode(op: ir.Operation, base: str, words: Sequence[ir.Type]) -> str:
    cache, evict = attribute(op, "cache", ""), attribute(op, "evict", "")
    if attribute(op, "volatile", False):
        base, cache, evict = base.replace(".", ".volatile.", 1), "", ""
    # PTX takes one hint or the other.
    hint = f".{cache}" if cache else f".L1::{evict}" if evict else ""
    return f"{base}{hint}{f'.v{len(words)}' * (len(words) > 1)}.b{8 * width_of(words[0])}"


def _in_register(lower: Context, word: ir.Value) -> ir.Value:
    """PTX has no registers of 8 bits."""
    return lower.emit.pure("arith.extui", [word], lower.emit.i16) if word.type == lower.emit.i8 else word


def _guarded(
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


def _describe_width(op: ir.Operation) -> str:
    count = attribute(op, "vector", 1)
    size = count * bytes_of(op.operands[2])
    text = f"{size} byte{'s' * (size > 1)} at a time"
    if size == CHUNK_BYTES or len(points_of(op.operands[0])) == count:
        return text
    return f"{text}, as no longer run in a thread is known to be consecutive, aligned and masked alike"


def _loaded(lower: Context, op: ir.Operation, guard: Condition = True) -> dict[Point, ir.Value]:
    emit, pack = lower.emit, lower.pack
    pointer, mask, other = _addresses(lower, op), lower[op.operands[1]], lower[op.operands[2]]
    element = register_type(op.operands[2])
    remark(lower.module, op, f"load: into registers, {_describe_width(op)}")
    values: dict[Point, ir.Value] = {}
    repeats = attribute(op, "constant", ())
    for run in _runs(op):
        if repeats and (first := tuple(at - at % n for at, n in zip(run[0], repeats, strict=True))) != run[0]:
            along = attribute(op, "along", 0)
            values.update((point, values[moved(first, along, index)]) for index, point in enumerate(run))
            continue
        types, condition = pack.word_types(element, len(run)), emit.both(guard, mask[run[0]])
        fill = [] if condition is True else [_in_register(lower, word) for word in pack.words([other[p] for p in run])]
        text = f"{_opcode(op, 'ld.global', types)} {_registers(0, len(types))}, [${len(types)}];"
        words = _guarded(lower, condition, text, [pointer[run[0]]], [emit.i16] if types == [emit.i8] else types, fill)
        if types == [emit.i8]:
            words = [emit.pure("arith.trunci", words, emit.i8)]
        values.update(zip(run, pack.unpack(words, element), strict=True))
    return values


def _define_from_owners(lower: Context, op: ir.Operation, values: dict[Point, ir.Value]) -> None:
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


@lowers("tile.load")
def _load(lower: Context, op: ir.Operation) -> None:
    _define_from_owners(lower, op, _loaded(lower, op, lower.owns(op.result) if shares_result(op) else True))


@lowers("tile.store")
def _store(lower: Context, op: ir.Operation) -> None:
    pointer, mask, value = _addresses(lower, op), lower[op.operands[1]], lower[op.operands[2]]
    owns = lower.owns(op.operands[0])
    for run in _runs(op):
        words = lower.pack.words([value[point] for point in run])
        text = f"{_opcode(op, 'st.global', [word.type for word in words])} [$0], {_registers(1, len(words))};"
        inputs = [pointer[run[0]], *(_in_register(lower, word) for word in words)]
        _guarded(lower, lower.emit.both(owns, mask[run[0]]), text, inputs)


@lowers("tile.copy")
def _copy(lower: Context, op: ir.Operation) -> None:
    emit, layout = lower.emit, layout_of(op.operands[0])
    pointer, mask = _addresses(lower, op), lower[op.operands[1]]
    buffer, size = buffer_tile(lower, op.operands[3]), attribute(op, "vector") * bytes_of(op.operands[3])
    if size < SMALLEST_ASYNC_BYTES or not is_zero(op.operands[2]):
        buffer.write(layout, _loaded(lower, op).__getitem__)
        return
    remark(lower.module, op, f"load: cp.async, {_describe_width(op)}")
    policy = nvvm.LoadCacheModifierKind.CG if size == 16 else nvvm.LoadCacheModifierKind.CA
    with emit.when(lower.owns(op.operands[0])):
        for point, *_ in _runs(op):
            # What is not read is filled with zeros.
            read = None if emit.number(mask[point]) == 1 else emit.select(mask[point], size, 0)
            target = buffer.pointer(layout.digits, point)
            emit.build(nvvm.cp_async_shared_global, target, pointer[point], size, policy, cp_size=read)


@lowers("tile.copy_scalar")
def _copy_scalar(lower: Context, op: ir.Operation) -> None:
    emit, size = lower.emit, bytes_of(op.operands[2])
    pointer, mask, target = lower.scalar(op.operands[0]), lower.scalar(op.operands[1]), lower[op.operands[2]].offset
    with emit.when(lower.leads()):
        read, policy = None if emit.number(mask) == 1 else emit.select(mask, size, 0), nvvm.LoadCacheModifierKind.CA
        emit.build(nvvm.cp_async_shared_global, lower.shared(target), pointer, size, policy, cp_size=read)


def _fence(lower: Context, op: ir.Operation, is_needed: bool) -> None:
    """One fence on each side of a tile's relaxed atomics orders them all."""
    if is_needed:
        with lower.emit.when(lower.owns(op.result)):
            lower.emit.build(llvm.fence, llvm.AtomicOrdering.acq_rel, syncscope=_SCOPES[attribute(op, "scope")])


def _adds_vectors(lower: Context, op: ir.Operation) -> bool:
    name = element_name(op.result)
    if attribute(op, "kind") != "fadd" or is_used(op.result) or attribute(op, "vector", 1) == 1:
        return False
    return name == "f16" or (lower.options.is_hopper and name in ("bf16", "f32"))


def _add_vectors(lower: Context, op: ir.Operation) -> None:
    pointer, mask, value = _addresses(lower, op), lower[op.operands[1]], lower[op.operands[2]]
    name = element_name(op.result)
    for run in _runs(op, 16 if lower.options.is_hopper else 2):
        values = [value[point] for point in run]
        words = values if name == "f32" else lower.pack.words(values)
        vector = f".v{len(words)}" * (len(words) > 1)
        kind = f"{vector}.f32" if name == "f32" else f".noftz{vector}.{name}x2"
        text = f"red.relaxed.{attribute(op, 'scope')}.global.add{kind} [$0], {_registers(1, len(words))};"
        _guarded(lower, lower.emit.both(lower.owns(op.result), mask[run[0]]), text, [pointer[run[0]], *words])


@lowers("tile.atomic", "tile.atomic_cas")
def _atomic(lower: Context, op: ir.Operation) -> None:
    emit, pack, element = lower.emit, lower.pack, register_type(op.result)
    pointer, mask, *data = (lower[operand] for operand in op.operands)
    relaxed, scope = llvm.AtomicOrdering.monotonic, _SCOPES[attribute(op, "scope")]

    def update(point: Point) -> list[ir.Value]:
        if (kind := attribute(op, "kind")) not in (None, "xchg"):
            operator = getattr(llvm.AtomicBinOp, _UPDATES.get(kind, kind))
            return [emit.build(llvm.atomicrmw, operator, pointer[point], data[0][point], relaxed, syncscope=scope)]
        words = [pack.words([tile[point]])[0] for tile in data]
        if kind:
            old = emit.build(llvm.atomicrmw, llvm.AtomicBinOp.xchg, pointer[point], words[0], relaxed, syncscope=scope)
        else:
            pair = [named(f"!llvm.struct<({words[0].type}, i1)>")]
            swap = emit.build(llvm.cmpxchg, pointer[point], *words, relaxed, relaxed, syncscope=scope, results=pair)
            (old,) = emit.fields(swap, [words[0].type])
        return pack.unpack([old], element)

    access = lower.memory.access(op)
    assert access is not None
    _fence(lower, op, access.releases)
    if _adds_vectors(lower, op) and not access.acquires:
        _add_vectors(lower, op)
        return
    owns, zero = lower.owns(op.result), emit.nullary("llvm.mlir.zero", element)
    values = {
        point: emit.either(emit.both(owns, mask[point]), partial(update, point), lambda: [zero], [element])[0]
        for point in pointer.points
    }
    _fence(lower, op, access.acquires)
    _define_from_owners(lower, op, values)

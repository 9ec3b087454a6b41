"""Atomics on global memory.

LLVM drops the order and the scope of an `atomicrmw` that is one instruction, so those are inline PTX. It keeps them for
compare-and-swap, and for its loops of that.
"""

from functools import partial

from mlir import ir

from tilec.backend.lowering.context import Context, lowers
from tilec.backend.lowering.emitter import ORDERINGS, SCOPE_ATTRIBUTES, Condition
from tilec.backend.lowering.memory import addresses_of, define_from_owners, guarded, in_register, register_list, runs_of
from tilec.backend.lowering.packing import register_type, width_of
from tilec.ir.ops import AnyAtomic, Atomic, AtomicCas
from tilec.ir.traverse import is_used
from tilec.ir.types import bits_of, element_name, named
from tilec.layout.registers import Point

_INSTRUCTIONS = {"add": "add.u", "max": "max.s", "min": "min.s", "umax": "max.u", "umin": "min.u", "xchg": "exch.b"}
_INSTRUCTIONS |= {name: f"{name}.b" for name in ("and", "or", "xor")}


def _fence(lower: Context, op: AnyAtomic, is_needed: bool) -> None:
    """One fence on each side of a tile's relaxed atomics orders them all."""
    if is_needed:
        with lower.emit.when(lower.owns(op.result)):
            lower.emit.op("llvm.fence", ordering=ORDERINGS["acq_rel"], **SCOPE_ATTRIBUTES[op.scope])


def _adds_vectors(lower: Context, op: Atomic) -> bool:
    name = element_name(op.result)
    if op.kind != "fadd" or is_used(op.result) or op.vector == 1:
        return False
    return name == "f16" or (lower.gpu.has_vector_atomics and name in ("bf16", "f32"))


def _add_vectors(lower: Context, op: Atomic) -> None:
    pointer, mask, value = addresses_of(lower, op), lower[op.mask], lower[op.value]
    name = element_name(op.result)
    for run in runs_of(op, 16 if lower.gpu.has_vector_atomics else 2):
        values = [value[point] for point in run]
        words = values if name == "f32" else lower.pack.words(values)
        vector = f".v{len(words)}" * (len(words) > 1)
        kind = f"{vector}.f32" if name == "f32" else f".noftz{vector}.{name}x2"
        text = f"red.relaxed.{op.scope}.global.add{kind} [$0], {register_list(1, len(words))};"
        guarded(lower, lower.emit.both(lower.owns(op.result), mask[run[0]]), text, [pointer[run[0]], *words])


def _move_atomically(lower: Context, op: Atomic, pointer: ir.Value, value: ir.Value) -> ir.Value:
    emit, (word,) = lower.emit, lower.pack.words([value])
    held, suffix = in_register(lower, word), f"relaxed.{op.scope}.global.b{8 * width_of(word.type)}"
    if op.kind == "store":
        guarded(lower, True, f"st.{suffix} [$0], $1;", [pointer, held])
        return emit.nullary("llvm.mlir.zero", value.type)
    words = guarded(lower, True, f"ld.{suffix} $0, [$1];", [pointer], [held.type])
    return lower.pack.unpack(
        [emit.pure("arith.trunci", words, emit.i8)] if word.type == emit.i8 else words, value.type
    )[0]


def _instruction(lower: Context, op: Atomic) -> str | None:
    """Its operation and type in PTX. None if it takes a loop of compare-and-swap."""
    name = element_name(op.result)
    if op.kind != "fadd":
        return f"{_INSTRUCTIONS[op.kind]}{bits_of(op.result)}" if op.kind in _INSTRUCTIONS else None
    if name == "bf16" and not lower.gpu.has_vector_atomics:
        return None
    return f"add{'.noftz' * (bits_of(op.result) == 16)}.{name}"


def _update(lower: Context, op: Atomic, order: str, guard: Condition, pointer: ir.Value, value: ir.Value) -> ir.Value:
    (word,) = lower.pack.words([value])
    text, zero = f"{order}.{op.scope}.global.{_instruction(lower, op)}", lower.emit.constant(0, word.type)
    if order == "relaxed" and op.kind != "xchg" and not is_used(op.result):
        guarded(lower, guard, f"red.{text} [$0], $1;", [pointer, word])
        return value
    old = guarded(lower, guard, f"atom.{text} $0, [$1], $2;", [pointer, word], [word.type], [zero])
    return lower.pack.unpack(old, value.type)[0]


def _other_access(lower: Context, op: Atomic | AtomicCas, order: str, pointer: ir.Value, *data: ir.Value) -> ir.Value:
    if isinstance(op, Atomic) and op.kind in ("load", "store"):
        return _move_atomically(lower, op, pointer, *data)
    if isinstance(op, Atomic):
        return lower.emit.read_modify_write(op.kind, pointer, data[0], order, op.scope)
    words = [lower.pack.words([value])[0] for value in data]
    swap = lower.emit.op(
        "llvm.cmpxchg", [pointer, *words], [named(f"!llvm.struct<({words[0].type}, i1)>")],
        success_ordering=ORDERINGS[order], failure_ordering=ORDERINGS[order if order == "relaxed" else "acquire"],
        **SCOPE_ATTRIBUTES[op.scope],
    ).result  # fmt: skip
    return lower.pack.unpack(lower.emit.fields(swap, [words[0].type]), data[0].type)[0]


@lowers(Atomic, AtomicCas)
def _atomic(lower: Context, op: Atomic | AtomicCas) -> None:
    emit, element, access = lower.emit, register_type(op.result), lower.memory.access(op)
    assert access is not None
    pointer, mask, *data = (lower[operand] for operand in op.operands)
    # An instruction that acquires is cheaper than a fence after it, but several would each wait for the one before.
    is_update = isinstance(op, AtomicCas) or op.kind not in ("load", "store")
    is_fenced = not (is_update and access.acquires and len(pointer.points) == 1)
    order = "relaxed" if is_fenced else "acq_rel" if access.releases else "acquire"

    def update(point: Point) -> ir.Value:
        guard, operands = emit.both(lower.owns(op.result), mask[point]), [tile[point] for tile in (pointer, *data)]
        if isinstance(op, Atomic) and _instruction(lower, op):
            return _update(lower, op, order, guard, *operands)
        zero, other = emit.nullary("llvm.mlir.zero", element), partial(_other_access, lower, op, order, *operands)
        return emit.either(guard, lambda: [other()], lambda: [zero], [element])[0]

    _fence(lower, op, is_fenced and access.releases)
    if isinstance(op, Atomic) and _adds_vectors(lower, op) and not access.acquires:
        _add_vectors(lower, op)
        return
    values = {point: update(point) for point in pointer.points}
    _fence(lower, op, is_fenced and access.acquires)
    define_from_owners(lower, op, values)

"""Vectors, structs and bit casts. An aggregate is a tuple of registers, so most of these ops cost nothing to run."""

from __future__ import annotations

from functools import partial

from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.instructions import numerics
from tilec.emulator.simulator.op import Op, Rule
from tilec.emulator.simulator.values import I1, SIGNED, DType, Slot, Unsupported, Value, ValueType


def reinterpret(b: Builder, value: Value, dtype: DType) -> Value:
    """The same bits as a run of `dtype`, little-endian."""
    source = b.dtypes[value[0]]
    if source == dtype:
        return value
    if I1 in (source, dtype):
        raise Unsupported("a bit cast to or from a vector of i1")
    if source.itemsize < dtype.itemsize:
        count = dtype.itemsize // source.itemsize
        whole = SIGNED[dtype.itemsize]
        packed = [b.pure(numerics.pack, whole, *value[start : start + count]) for start in range(0, len(value), count)]
        return reinterpret(b, tuple(packed), dtype)
    if source.itemsize > dtype.itemsize:
        parts = [partial(numerics.unpack, dtype=dtype, index=i) for i in range(source.itemsize // dtype.itemsize)]
        return tuple([b.pure(part, dtype, slot) for slot in value for part in parts])
    return tuple([b.pure(lambda x: x.view(dtype), dtype, slot) for slot in value])


def _member(aggregate: ValueType, position: list[int]) -> slice:
    """Where a nested member lies among an aggregate's registers."""
    start = 0
    for index in position:
        is_flat = len(aggregate.members) == len(aggregate.leaves)
        start += index if is_flat else sum(len(member.leaves) for member in aggregate.members[:index])
        aggregate = aggregate.members[index]
    return slice(start, start + len(aggregate.leaves))


def _extract_value(b: Builder, op: Op) -> Value:
    return op.operands[0][_member(op.operand_type(0), op.integers("position"))]


def _insert_value(b: Builder, op: Op) -> Value:
    aggregate, member = op.operands
    place = _member(op.type, op.integers("position"))
    return aggregate[: place.start] + member + aggregate[place.stop :]


def _select_at(b: Builder, index: Slot, position: int, chosen: Slot, other: Slot) -> Slot:
    return b.pure(lambda i, x, y: numerics.select(i == position, x, y), b.dtypes[chosen], index, chosen, other)


def _extract_element(b: Builder, op: Op) -> Value:
    vector, (index,) = op.operands
    if (known := b.known(index)) is not None:
        return (vector[known],)
    result = vector[0]
    for position in range(1, len(vector)):
        result = _select_at(b, index, position, vector[position], result)
    return (result,)


def _insert_element(b: Builder, op: Op) -> Value:
    vector, (element,), (index,) = op.operands
    if (known := b.known(index)) is not None:
        return (*vector[:known], element, *vector[known + 1 :])
    return tuple(_select_at(b, index, position, element, old) for position, old in enumerate(vector))


def _shuffle_vector(b: Builder, op: Op) -> Value:
    both = op.slots
    return tuple(both[index] for index in op.integers("mask"))


def _bitcast(b: Builder, op: Op) -> Value:
    return reinterpret(b, op.operands[0], op.type.element)


RULES: dict[str, Rule] = {
    "llvm.extractvalue": _extract_value,
    "llvm.insertvalue": _insert_value,
    "llvm.extractelement": _extract_element,
    "llvm.insertelement": _insert_element,
    "llvm.shufflevector": _shuffle_vector,
    "llvm.bitcast": _bitcast,
    "arith.bitcast": _bitcast,
}

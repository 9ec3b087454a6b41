"""Pointer arithmetic, loads, stores and atomics."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np
from mlir import ir

from tilec.emulator.races import Ordering
from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.hardware.addresses import (
    CLUSTER_SHARED,
    GENERIC,
    GLOBAL,
    LOCAL,
    LOCAL_WINDOW,
    RANK_SHIFT,
    SHARED,
    SHARED_START,
    SHARED_WINDOW,
)
from tilec.emulator.simulator.instructions import address_spaces, numerics
from tilec.emulator.simulator.instructions.arithmetic import cast
from tilec.emulator.simulator.instructions.numerics import Function, on_unsigned
from tilec.emulator.simulator.op import Op, Rule
from tilec.emulator.simulator.program import Outcome, Pause, Registers
from tilec.emulator.simulator.values import I1, I64, RAW, Array, DType, Lanes, Slot, Unsupported, Value, unsigned
from tilec.emulator.simulator.warp_batch import Selection, WarpBatch
from tilec.ir.traverse import uses

_DYNAMIC_INDEX = -(2**31)
_WIDEST_ACCESS = 16
_ACQUIRE, _RELEASE, _ACQ_REL = 4, 5, 6  # As MLIR numbers LLVM's orderings.

ATOMICS: dict[str, Function] = {
    "xchg": lambda old, x: x,
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "nand": lambda old, x: ~(old & x),
    "or": operator.or_,
    "xor": operator.xor,
    "max": np.maximum,
    "min": np.minimum,
    "umax": on_unsigned(np.maximum),
    "umin": on_unsigned(np.minimum),
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmax": numerics.max_number,
    "fmin": numerics.min_number,
    "uinc_wrap": lambda old, x: (old + 1) * (unsigned(old) < unsigned(x)),
    "udec_wrap": lambda old, x: numerics.select((old == 0) | (unsigned(old) > unsigned(x)), x, old - 1),
}
"""In the order in which MLIR numbers them."""


def compare_and_swap(old: Lanes, expected: Lanes, new: Lanes) -> Lanes:
    return numerics.select(old == expected, new, old)


def offset_by(b: Builder, address: Slot, offset: int) -> Slot:
    return b.pure(operator.add, I64, address, b.integer(offset)) if offset else address


def _check_space(space: int) -> None:
    if space not in (GENERIC, GLOBAL, SHARED, LOCAL, CLUSTER_SHARED):
        raise Unsupported(f"an access to address space {space}")


def _after_access(batch: WarpBatch, space: int) -> Outcome:
    return Pause.YIELD if space == GLOBAL and batch.block.launch.order_matters else None


def _read_flag(batch: WarpBatch, space: int, lanes: Selection) -> None:
    if space == GLOBAL and (writes := batch.block.launch.global_writes):
        writes.read_flag(batch.block.cluster, batch.lane_warps[lanes])


def load(
    b: Builder,
    space: int,
    address: Slot,
    dtype: DType,
    count: int,
    *,
    where: Slot | None = None,
    others: Value = (),
    ordering: Ordering | None = None,
) -> Value:
    """One access of `count` elements. Lanes where the condition fails get `others`. A plain load has no `ordering`."""
    _check_space(space)
    results, size = b.registers([dtype] * count), dtype.itemsize * count
    condition = b.true if where is None else where
    others = others or (b.integer(-1, dtype),) * count
    if space in (GENERIC, GLOBAL):
        b.note_global_access(address, "read")

    def step(batch: WarpBatch, r: Registers) -> Outcome:
        lanes = batch.select(r[condition])
        if lanes is None:
            for result, other in zip(results, others):
                r[result] = r[other]
            return None
        target, addresses = address_spaces.resolve(space, batch.spread(r[address])[lanes])
        address_spaces.count_traffic(batch, target, lanes, addresses, size)
        # What all lanes load from one global address stays a scalar, and so do the loop bounds made from it.
        is_uniform = target == GLOBAL and not r[address].ndim and not r[condition].ndim
        addresses = addresses[:1] if is_uniform else addresses
        raw = address_spaces.read(batch, target, lanes, addresses, size)
        if target == GLOBAL:
            address_spaces.note_read(batch, lanes, addresses, raw, ordering)
        if ordering:
            _read_flag(batch, target, lanes)
        columns = raw.view(dtype).reshape(-1, count).T
        for index, result in enumerate(results):
            r[result] = columns[index, 0] if is_uniform else batch.scatter(lanes, columns[index], r[others[index]])
        return _after_access(batch, target)

    b.emit(step)
    return results


def gather_rows(batch: WarpBatch, r: Registers, slots: Sequence[Slot], dtype: DType) -> Array:
    """The registers side by side: one row for each lane."""
    rows = np.empty((batch.size, len(slots)), dtype)
    for index, slot in enumerate(slots):
        rows[:, index] = batch.spread(r[slot])
    return rows


def store(
    b: Builder, space: int, address: Slot, value: Value, *, where: Slot | None = None, ordering: Ordering | None = None
) -> None:
    """One access of all the elements of `value`."""
    _check_space(space)
    dtype, condition = b.dtypes[value[0]], b.true if where is None else where
    size = dtype.itemsize * len(value)
    if space in (GENERIC, GLOBAL):
        b.note_global_access(address, "write")

    def step(batch: WarpBatch, r: Registers) -> Outcome:
        lanes = batch.select(r[condition])
        if lanes is None:
            return None
        target, addresses = address_spaces.resolve(space, batch.spread(r[address])[lanes])
        address_spaces.count_traffic(batch, target, lanes, addresses, size)
        values = gather_rows(batch, r, value, dtype).view(RAW[size])[lanes, 0]
        with address_spaces.noting_write(batch, target, lanes, addresses, size, ordering):
            address_spaces.write(batch, target, lanes, addresses, values)
        return _after_access(batch, target)

    b.emit(step)


def atomic(b: Builder, space: int, address: Slot, update: Function, *operands: Value, ordering: Ordering) -> Value:
    """Replaces each element by `update(old, *operands)`, lane after lane, and returns the old elements."""
    _check_space(space)
    dtype, count = b.dtypes[operands[0][0]], len(operands[0])
    results, size = b.registers([dtype] * count), dtype.itemsize * count
    if space in (GENERIC, GLOBAL):
        b.note_global_access(address, "atomic")

    def step(batch: WarpBatch, r: Registers) -> Outcome:
        lanes = batch.select()
        target, addresses = address_spaces.resolve(space, batch.spread(r[address])[lanes])
        address_spaces.count_traffic(batch, target, lanes, addresses, size)
        old = address_spaces.read(batch, target, lanes, addresses, size, atomic=True).view(dtype).reshape(-1, count)
        arguments = [gather_rows(batch, r, operand, dtype)[lanes] for operand in operands]
        new = np.array(update(old, *arguments))
        if len(np.unique(addresses)) < len(addresses):
            latest: dict[int, int] = {}
            for row, cell in enumerate(addresses.tolist()):
                if cell in latest:
                    old[row] = new[latest[cell]]
                    new[row] = update(old[row], *(argument[row] for argument in arguments))
                latest[cell] = row
            new = new[[latest[cell] for cell in addresses.tolist()]]
        with address_spaces.noting_write(batch, target, lanes, addresses, size, ordering):
            address_spaces.write(batch, target, lanes, addresses, new.view(RAW[size])[:, 0], atomic=True)
        _read_flag(batch, target, lanes)
        if ordering.is_observed:
            batch.strand.saw(old, polled=True)
        for result, column in zip(results, old.T):
            r[result] = batch.scatter(lanes, column)
        return _after_access(batch, target)

    b.emit(step)
    return results


def _pieces(b: Builder, op: Op, pointer: Slot, value_index: int | None, mask: Value = ()) -> list[tuple[Slot, slice]]:
    """The address and the elements of each machine access that LLVM makes for one load or store."""
    value_type = op.type if value_index is None else op.operand_type(value_index)
    leaves, step = value_type.leaves, 1
    if len(set(leaves)) == 1 and len(set(mask)) <= 1:
        size = math.gcd(value_type.size, op.get("alignment") or value_type.size, _WIDEST_ACCESS)
        step = max(size // leaves[0].itemsize, 1)
    return [(offset_by(b, pointer, value_type.offsets[i]), slice(i, i + step)) for i in range(0, len(leaves), step)]


def _is_used(value: ir.Value) -> bool:
    """Other than as the result of an `scf.if` that nothing uses, which is how a masked atomic is spelt."""
    return any(
        user.name != "scf.yield" or user.parent.name != "scf.if" or _is_used(user.parent.results[index])
        for user, index in uses(value)
    )


def _ordering(op: Op, name: str = "ordering") -> Ordering | None:
    """None for a plain access."""
    if not (op.has("volatile_") or op.get(name)):
        return None
    order = 0 if op.get("syncscope") == "block" else op.get(name, 0)
    is_observed = any(map(_is_used, op.raw.results))
    return Ordering(order == _ACQUIRE or order >= _ACQ_REL, order >= _RELEASE, is_observed)


def _load(b: Builder, op: Op) -> Value:
    (pointer,), mask, others = (*op.operands, (), ())[:3]
    space, ordering = op.operand_type(0).space, _ordering(op)
    results: Value = ()
    for address, part in _pieces(b, op, pointer, None, mask):
        dtypes, where = op.type.leaves[part], mask[part.start] if mask else None
        results += load(b, space, address, dtypes[0], len(dtypes), where=where, others=others[part], ordering=ordering)
    return results


def _store(b: Builder, op: Op) -> None:
    value, (pointer,), mask = (*op.operands, ())[:3]
    for address, part in _pieces(b, op, pointer, 0, mask):
        store(
            b,
            op.operand_type(1).space,
            address,
            value[part],
            where=mask[part.start] if mask else None,
            ordering=_ordering(op),
        )


def _atomic_rmw(b: Builder, op: Op) -> Value:
    (pointer,), value = op.operands
    if op.get("bin_op") >= len(ATOMICS):
        raise Unsupported(f"llvm.atomicrmw with operation number {op.get('bin_op')}")
    update = list(ATOMICS.values())[op.get("bin_op")]
    return atomic(b, op.operand_type(0).space, pointer, update, value, ordering=_ordering(op) or Ordering())


def _compare_exchange(b: Builder, op: Op) -> Value:
    pointer, expected, new = op.slots
    ordering = _ordering(op, "success_ordering") or Ordering()
    (old,) = atomic(b, op.operand_type(0).space, pointer, compare_and_swap, (expected,), (new,), ordering=ordering)
    return old, b.pure(operator.eq, I1, old, expected)


def _get_element_pointer(b: Builder, op: Op) -> Value:
    address, *dynamic = op.slots
    pointee = op.translator.value_type(op.get("elem_type"))
    for depth, index in enumerate(op.integers("rawConstantIndices")):
        if depth and index != _DYNAMIC_INDEX and pointee.members:
            first_leaf = sum(len(member.leaves) for member in pointee.members[:index])
            address, pointee = offset_by(b, address, pointee.offsets[first_leaf]), pointee.members[index]
            continue
        if depth:
            if not pointee.members:
                raise Unsupported("an index into an array of no elements")
            pointee = pointee.members[0]
        slot = dynamic.pop(0) if index == _DYNAMIC_INDEX else b.integer(index)
        if (known := b.known(slot)) is not None:
            address = offset_by(b, address, int(known) * pointee.size)
            continue
        if pointee.size != 1:
            slot = b.pure(operator.mul, I64, slot, b.integer(pointee.size))
        address = b.pure(operator.add, I64, address, slot)
    return (address,)


def _address_of(b: Builder, op: Op) -> Value:
    if op.type.space != SHARED:
        if op.get("global_name") not in b.symbols:
            raise Unsupported(f"the global @{op.get('global_name')}, which is neither shared memory nor a string")
        return (b.integer(b.symbols[op.get("global_name")]),)
    if math.prod(b.program.cluster) == 1:
        return (b.integer(SHARED_START),)
    result = b.register(I64)

    def step(batch: WarpBatch, r: Registers) -> None:
        r[result] = np.int64(batch.block.shared.start)

    b.emit(step)
    return (result,)


def _allocate_local(b: Builder, op: Op) -> Value:
    count = b.known(op.slots[0])
    if count is None:
        raise Unsupported("llvm.alloca of a size that is not constant")
    start, size = b.program.local_bytes, int(count) * op.translator.value_type(op.get("elem_type")).size
    b.program.local_bytes += size + -size % _WIDEST_ACCESS
    return (b.integer(LOCAL_WINDOW + start),)


def change_space(b: Builder, address: Slot, source: int, target: int) -> Slot:
    if source in (SHARED, CLUSTER_SHARED) and target == GENERIC:
        return offset_by(b, address, SHARED_WINDOW)
    if source == GENERIC and target in (SHARED, CLUSTER_SHARED):
        return offset_by(b, address, -SHARED_WINDOW)
    return address


def map_to_rank(b: Builder, address: Slot, rank: Slot) -> Slot:
    """`mapa`: the same place in the shared memory of another block of the cluster."""
    return b.pure(lambda x, peer: x & ~(0xFF << RANK_SHIFT) | peer.astype(I64) << RANK_SHIFT, I64, address, rank)


RULES: dict[str, Rule] = {
    "llvm.load": _load,
    "llvm.intr.masked.load": _load,
    "llvm.store": _store,
    "llvm.intr.masked.store": _store,
    "llvm.atomicrmw": _atomic_rmw,
    "llvm.cmpxchg": _compare_exchange,
    "llvm.getelementptr": _get_element_pointer,
    "llvm.mlir.addressof": _address_of,
    "llvm.alloca": _allocate_local,
    "llvm.addrspacecast": lambda b, op: (change_space(b, op.slots[0], op.operand_type(0).space, op.type.space),),
    "llvm.ptrtoint": cast(numerics.truncate),
    "llvm.inttoptr": cast(numerics.zero_extend),
    "nvvm.mapa": lambda b, op: (map_to_rank(b, *op.slots),),
}

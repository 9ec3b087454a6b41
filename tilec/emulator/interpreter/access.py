"""Loads, stores and atomics. Each is checked against the argument that its pointer came from, where that is known."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from mlir import ir

from tilec.emulator.interpreter.program import Fault, Meaning, Program, describe_element, meaning_of
from tilec.emulator.memory import BadAccess, GlobalMemory
from tilec.emulator.races import Ordering, ordering_of
from tilec.errors import SourceLocation
from tilec.ir.locations import source_location
from tilec.ir.ops import Access, AnyAtomic, Atomic, AtomicCas, Barrier, GridDependency, Load, Store
from tilec.ir.semantics import Array, Dtype, Operator, numpy_dtype, operator_named, unsigned
from tilec.ir.traverse import owner_of, position_of, sources_of
from tilec.ir.types import is_pointer
from tilec.ir.upstream import Function

_ATOMIC_OPERATORS = {
    "add": "addi", "fadd": "addf", "max": "maxsi", "min": "minsi", "umax": "maxui", "umin": "minui",
    "fmax": "maxnumf", "fmin": "minnumf", "and": "andi", "or": "ori", "xor": "xori",
}  # fmt: skip


def memory_by_argument(
    memory: GlobalMemory, names: Sequence[str], arguments: Sequence[int | float]
) -> dict[int, GlobalMemory]:
    """For each array argument, by position, a memory that holds it alone."""
    return {
        position: memory.only(name)
        for position, name in enumerate(names)
        if name in memory and memory.address(name) == arguments[position]
    }


def _origin(pointer: ir.Value) -> int:
    """The position of the one argument from which every path leads to `pointer`, or -1."""
    origins, seen, pending = set(), {pointer}, [pointer]
    while pending:
        value = pending.pop()
        owner = owner_of(value)
        if isinstance(owner, Function):
            origins.add(position_of(value))
            continue
        sources = sources_of(value) or [operand for operand in owner.operands if is_pointer(operand)]
        if not sources or isinstance(owner, Access):
            return -1
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return origins.pop() if len(origins) == 1 else -1


def _checked(op: Access, access: Callable[..., Sequence[Array]]) -> Meaning:
    """`access` takes the program, the memory, the active addresses as a row, the mask, and the op's other operands."""
    origin = _origin(op.pointer)

    def run(program: Program, pointer: Array, mask: Array, *data: Array) -> Sequence[Array]:
        try:
            return access(
                program, program.memory_of_argument.get(origin, program.memory), _active(pointer, mask), mask, *data
            )
        except BadAccess as bad:
            raise Fault(f"{bad}{describe_element(np.flatnonzero(mask)[bad.position], mask.shape)}") from None

    return run


def _active(tile: Array, mask: Array) -> Array:
    return tile.reshape(-1) if mask.all() else tile[mask]


def _spread(row: Array, mask: Array, other: Array) -> Array:
    if row.size == mask.size:
        return row.reshape(mask.shape)
    tile = other.copy()
    tile[mask] = row
    return tile


def _read(memory: GlobalMemory, addresses: Array, dtype: Dtype) -> Array:
    return memory.read(addresses, np.uint8).astype(dtype) if dtype == np.bool_ else memory.read(addresses, dtype)


def note_read(
    program: Program, where: SourceLocation | None, addresses: Array, values: Array, ordering: Ordering | None = None
) -> None:
    """For the searches for deadlocks and races."""
    program.strand.saw(values, polled=ordering is not None)
    if program.order:
        program.order.read(where, addresses, values.itemsize, ordering)


def noting_write(
    program: Program, where: SourceLocation | None, addresses: Array, size: int, ordering: Ordering | None = None
) -> AbstractContextManager[None]:
    return program.order.writing(where, addresses, size, ordering) if program.order else nullcontext()


def masked_load(op: Access) -> Meaning:
    """From a pointer, a mask and `other` to what is read. It also serves the ops that load into buffers."""
    where, is_volatile = source_location(op), isinstance(op, Load) and op.volatile
    ordering = ordering_of(op) if isinstance(op, AnyAtomic) else Ordering() if is_volatile else None

    def load(program: Program, memory: GlobalMemory, addresses: Array, mask: Array, other: Array) -> Sequence[Array]:
        values = _read(memory, addresses, other.dtype)
        note_read(program, where, addresses, values, ordering)
        return (_spread(values, mask, other),)

    return _checked(op, load)


meaning_of(Load)(masked_load)


@meaning_of(Store)
def _store(op: Store) -> Meaning:
    where = source_location(op)

    def store(program: Program, memory: GlobalMemory, addresses: Array, mask: Array, value: Array) -> Sequence[Array]:
        with noting_write(program, where, addresses, value.itemsize):
            memory.write(addresses, _active(value, mask))
        return ()

    return _checked(op, store)


def _turns(addresses: Array) -> Iterator[Array]:
    """Groups of positions, none of which holds an address twice. Equal addresses keep their order."""
    if len(addresses) == 1:
        yield np.zeros(1, np.int64)
        return
    order = np.argsort(addresses, kind="stable")
    ordered = addresses[order]
    turn = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    yield from np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


def _update(op: AnyAtomic, new_value: Operator) -> Meaning:
    dtype, where, ordering = numpy_dtype(op.result), source_location(op), ordering_of(op)

    def update(program: Program, memory: GlobalMemory, addresses: Array, mask: Array, *data: Array) -> Sequence[Array]:
        memory.check(addresses, dtype.itemsize, write=True)
        rows, old = [_active(tile, mask) for tile in data], np.empty(addresses.shape, dtype)
        with noting_write(program, where, addresses, dtype.itemsize, ordering):
            for turn in _turns(addresses):
                old[turn] = _read(memory, addresses[turn], dtype)
                memory.write(addresses[turn], new_value(old[turn], *(row[turn] for row in rows)))
        if ordering.is_observed:
            program.strand.saw(old, polled=True)
        return (_spread(old, mask, np.zeros(mask.shape, dtype)),)

    return _checked(op, update)


@meaning_of(Atomic)
def _atomic(op: Atomic) -> Meaning:
    if op.kind == "load":
        return masked_load(op)
    if op.kind in ("xchg", "store"):
        return _update(op, lambda old, value: value)
    return _update(op, operator_named(f"arith.{_ATOMIC_OPERATORS[op.kind]}", numpy_dtype(op.result)))


@meaning_of(AtomicCas)
def _atomic_cas(op: AtomicCas) -> Meaning:
    def swap(old: Array, expected: Array, value: Array) -> Array:
        return np.where(unsigned(old) == unsigned(expected), value, old)

    return _update(op, swap)


@meaning_of(Barrier, GridDependency)
def _wait(op: Barrier | GridDependency) -> Meaning:
    """Everything earlier has always finished."""
    return lambda program: ()

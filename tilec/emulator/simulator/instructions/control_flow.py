"""`scf.if`, `scf.for` and `scf.while` as jumps, with lane masks where threads disagree."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice

from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.op import Op, Rule
from tilec.emulator.simulator.program import Label, Outcome, Pause, Registers
from tilec.emulator.simulator.values import I1, I64, InFlight, Slot, Value, ValueType, blend, unsigned
from tilec.emulator.simulator.warp_batch import NOBODY, Frame, WarpBatch, narrow
from tilec.emulator.spin_loops import Loop, deciding_arguments, now


def regroup(slots: Sequence[Slot], types: Sequence[ValueType]) -> list[Value]:
    remaining = iter(slots)
    return [tuple(islice(remaining, len(value_type.leaves))) for value_type in types]


def _flatten(values: Sequence[Value]) -> Value:
    return tuple(chain.from_iterable(values))


def _result_registers(b: Builder, op: Op) -> Value:
    return b.registers(leaf for value_type in op.types for leaf in value_type.leaves)


def _assign(b: Builder, targets: Value, sources: Value) -> None:
    """Copies registers in parallel. Lanes that are in the open `if` or loop, but not active, keep what they have."""
    for target, source in zip(targets, sources, strict=True):
        if b.dtypes[target] == I64:
            b.program.pointers.derive(target, (source,))

    def step(batch: WarpBatch, r: Registers) -> None:
        values = [r[source] for source in sources]
        if batch.active is not batch.frames[-1].outer:
            values = [blend(batch.active, value, r[target]) for value, target in zip(values, targets)]
        for target, value in zip(targets, values):
            r[target] = value

    if targets:
        b.emit(step)


def _open(b: Builder, resume: Label) -> None:
    b.emit(lambda batch, r: batch.frames.append(Frame(batch.active, NOBODY, resume)))


def _keep_lanes(b: Builder, condition: Slot, otherwise: Label) -> None:
    def step(batch: WarpBatch, r: Registers) -> Outcome:
        batch.active = narrow(batch.active, r[condition])
        return otherwise.pc if batch.active is NOBODY else None

    b.emit(step)


def _close(batch: WarpBatch, r: Registers) -> Outcome:
    batch.active = batch.frames.pop().outer
    # After a split, none of this batch's lanes may be in the enclosing region either.
    return batch.frames[-1].resume.pc if batch.active is NOBODY else None


@contextmanager
def guarded(b: Builder, condition: Slot | None) -> Iterator[None]:
    """The steps emitted inside run only in the lanes where the condition, if there is one, holds."""
    if condition is None or condition == b.true:
        yield
        return
    end = Label()
    _open(b, end)
    _keep_lanes(b, condition, end)
    yield
    b.place(end)
    b.emit(_close)


def _if(b: Builder, op: Op) -> Value:
    (condition,) = op.slots
    results, otherwise, end = _result_registers(b, op), Label(), Label()

    def branch(batch: WarpBatch, r: Registers) -> Outcome:
        outer = batch.active
        batch.active = narrow(outer, r[condition])
        deferred = NOBODY if batch.active is outer else outer if batch.active is NOBODY else outer & ~batch.active
        batch.frames.append(Frame(outer, deferred, otherwise))
        return otherwise.pc if batch.active is NOBODY else None

    def switch(batch: WarpBatch, r: Registers) -> Outcome:
        outer, batch.active, _ = batch.frames.pop()
        batch.frames.append(Frame(outer, NOBODY, end))
        return end.pc if batch.active is NOBODY else None

    b.emit(branch)
    _assign(b, results, _flatten(op.translator.region(op, 0)))
    b.place(otherwise)
    b.emit(switch)
    _assign(b, results, _flatten(op.translator.region(op, 1)))
    b.place(end)
    b.emit(_close)
    return results


def _for(b: Builder, op: Op) -> Value:
    start, stop, stride, *initial = op.slots
    index, carried, head, end = b.register(b.dtypes[start]), _result_registers(b, op), Label(), Label()
    below = (lambda x, y: unsigned(x) < unsigned(y)) if op.has("unsignedCmp") else operator.lt

    def advance(batch: WarpBatch, r: Registers) -> Outcome:
        r[index] = r[index] + r[stride]
        return head.pc

    _open(b, end)
    _assign(b, (index, *carried), (start, *initial))
    b.place(head)
    _keep_lanes(b, b.pure(below, I1, index, stop), end)
    _assign(b, carried, _flatten(op.translator.region(op, 0, [(index,), *regroup(carried, op.types)])))
    b.emit(advance)
    b.place(end)
    b.emit(_close)
    return carried


def _while(b: Builder, op: Op) -> Value:
    arguments = [b.registers(b.dtypes[slot] for slot in operand) for operand in op.operands]
    carried, results, head, end = _flatten(arguments), _result_registers(b, op), Label(), Label()

    deciding = _flatten([arguments[index] for index in deciding_arguments(op.raw)])

    def end_trip(batch: WarpBatch, r: Registers) -> Outcome:
        loops = batch.strand.loops
        if head not in loops:  # Not on entry, since a batch may come of a split inside the loop.
            loops[head] = Loop(batch.location())
        state = [now() if type(r[slot]) is InFlight else r[slot].tobytes() for slot in deciding]
        return Pause.SPIN if loops[head].end_trip((batch.active.tobytes(), *state)) else None

    def leave(batch: WarpBatch, r: Registers) -> Outcome:
        batch.strand.loops.pop(head, None)
        return _close(batch, r)

    _open(b, end)
    _assign(b, carried, tuple(op.slots))
    b.place(head)
    (condition,), *forwarded = op.translator.region(op, 0, arguments)
    _assign(b, results, _flatten(forwarded))
    _keep_lanes(b, condition, end)
    _assign(b, carried, _flatten(op.translator.region(op, 1, regroup(results, op.types))))
    b.emit(end_trip)
    b.emit(lambda batch, r: head.pc)
    b.place(end)
    b.emit(leave)
    return results


RULES: dict[str, Rule] = {"scf.if": _if, "scf.for": _for, "scf.while": _while}

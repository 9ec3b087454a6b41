"""`scf.if`, `scf.for` and `scf.while` as jumps, with lane masks where threads disagree."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice

from tilec.emulator.simulator.gang import NOBODY, Frame, Gang, Outcome, Pause, narrow
from tilec.emulator.simulator.op import Op, Rule
from tilec.emulator.simulator.program import Builder, Label, Registers
from tilec.emulator.simulator.values import I1, I64, InFlight, Slot, Value, ValueType, blend, unsigned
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

    def step(gang: Gang, r: Registers) -> None:
        values = [r[source] for source in sources]
        if gang.active is not gang.frames[-1].outer:
            values = [blend(gang.active, value, r[target]) for value, target in zip(values, targets)]
        for target, value in zip(targets, values):
            r[target] = value

    if targets:
        b.emit(step)


def _open(b: Builder, resume: Label) -> None:
    b.emit(lambda gang, r: gang.frames.append(Frame(gang.active, NOBODY, resume)))


def _keep_lanes(b: Builder, condition: Slot, otherwise: Label) -> None:
    def step(gang: Gang, r: Registers) -> Outcome:
        gang.active = narrow(gang.active, r[condition])
        return otherwise.pc if gang.active is NOBODY else None

    b.emit(step)


def _close(gang: Gang, r: Registers) -> Outcome:
    gang.active = gang.frames.pop().outer
    # After a split, none of this gang's lanes may be in the enclosing region either.
    return gang.frames[-1].resume.pc if gang.active is NOBODY else None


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

    def branch(gang: Gang, r: Registers) -> Outcome:
        outer = gang.active
        gang.active = narrow(outer, r[condition])
        deferred = NOBODY if gang.active is outer else outer if gang.active is NOBODY else outer & ~gang.active
        gang.frames.append(Frame(outer, deferred, otherwise))
        return otherwise.pc if gang.active is NOBODY else None

    def switch(gang: Gang, r: Registers) -> Outcome:
        outer, gang.active, _ = gang.frames.pop()
        gang.frames.append(Frame(outer, NOBODY, end))
        return end.pc if gang.active is NOBODY else None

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

    def advance(gang: Gang, r: Registers) -> Outcome:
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

    def end_trip(gang: Gang, r: Registers) -> Outcome:
        loops = gang.strand.loops
        if head not in loops:  # Not on entry, since a gang may come of a split inside the loop.
            loops[head] = Loop(gang.location())
        state = [now() if type(r[slot]) is InFlight else r[slot].tobytes() for slot in deciding]
        return Pause.SPIN if loops[head].end_trip((gang.active.tobytes(), *state)) else None

    def leave(gang: Gang, r: Registers) -> Outcome:
        gang.strand.loops.pop(head, None)
        return _close(gang, r)

    _open(b, end)
    _assign(b, carried, tuple(op.slots))
    b.place(head)
    (condition,), *forwarded = op.translator.region(op, 0, arguments)
    _assign(b, results, _flatten(forwarded))
    _keep_lanes(b, condition, end)
    _assign(b, carried, _flatten(op.translator.region(op, 1, regroup(results, op.types))))
    b.emit(end_trip)
    b.emit(lambda gang, r: head.pc)
    b.place(end)
    b.emit(leave)
    return results


RULES: dict[str, Rule] = {"scf.if": _if, "scf.for": _for, "scf.while": _while}

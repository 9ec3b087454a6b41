"""Translates blocks and `scf` ops into closures, once, so that running a kernel never touches MLIR.

Blocks and control flow are generators, which yield where the program may be waiting for another.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

import numpy as np
from mlir import ir

from tilec.emulator.interpreter.nans import watching_for_nan
from tilec.emulator.interpreter.program import Fault, Meaning, Program, meaning_for
from tilec.emulator.spin_loops import Loop, deciding_arguments
from tilec.errors import KernelFault
from tilec.ir.declare import Op
from tilec.ir.gpu_ops import RingAcquire, RingWait, Role
from tilec.ir.hardware import role_entering, role_of
from tilec.ir.locations import source_location
from tilec.ir.ops import Hint
from tilec.ir.semantics import Array
from tilec.ir.traverse import blocks_of, body_of, is_used, ops_in, values_in, walk
from tilec.ir.upstream import For, If, While

Running: TypeAlias = Generator[None, None, Sequence[Array]]
Block: TypeAlias = Callable[[Program, Sequence[Array]], Running]
"""From a block's arguments to its terminator's operands."""
Control: TypeAlias = Callable[..., Running]
"""The meaning of an op that may wait."""


def _define(program: Program, slots: Sequence[int], contents: Sequence[Array]) -> None:
    for slot, array in zip(slots, contents):
        program.values[slot] = array
        if program.observe:
            program.observe(slot, array)


class Translator:
    """Of one function. If `vectorised`, whole arrays stand in for its scalars, and a branch takes both arms."""

    def __init__(self, function: Op, vectorised: bool = False, checks_nan: bool = False) -> None:
        self.slots = {value: slot for slot, value in enumerate(values_in(function))}
        self._vectorised, self._checks_nan = vectorised, checks_nan

    def _slots_of(self, values: Sequence[ir.Value]) -> list[int]:
        return [self.slots[value] for value in values]

    def block(self, block: ir.Block) -> Block:
        *ops, last = ops_in(block)
        arguments, yielded = self._slots_of(block.arguments), self._slots_of(last.operands)
        steps: list[tuple[Any, ...]] = []
        for op in ops:
            control = self._control(op)
            operands, results = self._slots_of(op.operands), self._slots_of(op.results)
            steps.append((control or self._meaning(op), bool(control), operands, results, source_location(op)))

        def run(program: Program, given: Sequence[Array]) -> Running:
            values = program.values
            _define(program, arguments, given)
            for meaning, may_wait, operands, results, where in steps:
                try:
                    outcome = meaning(program, *[values[slot] for slot in operands])
                    _define(program, results, (yield from outcome) if may_wait else outcome)
                except Fault as fault:
                    raise KernelFault(f"program {program.id}: {fault}", where) from None
            return [values[slot] for slot in yielded]

        return run

    def _control(self, op: Op) -> Control | None:
        if isinstance(op, For):
            return _for_loop(self.block(op.body))
        if isinstance(op, While):
            return _while_loop(op, *map(self.block, blocks_of(op)))
        if role := role_entering(op):
            body = self.block(body_of(op))
            is_alone = sum(is_used(other.result) for other in walk(op.parent, Role)) == 1
            return _producer(body, is_alone) if role.role == "producer" else _consumer(body)
        if isinstance(op, If):
            return (_both_arms if self._vectorised else _one_arm)(*map(self.block, blocks_of(op)))
        if isinstance(op, RingAcquire | RingWait) and (role := role_of(op)):
            return _when_ready(isinstance(op, RingAcquire), role.role == "producer", meaning_for(op))
        return None

    def _meaning(self, op: Op) -> Meaning:
        if isinstance(op, Hint) and self._vectorised:
            return lambda program, source: (source,)
        return watching_for_nan(op, meaning_for(op)) if self._checks_nan else meaning_for(op)


def _for_loop(body: Block) -> Control:
    def run(program: Program, start: Array, stop: Array, step: Array, *initial: Array) -> Running:
        carried: Sequence[Array] = initial
        if start >= stop:
            return carried
        if step <= 0:
            raise Fault(f"a loop from {start} to {stop} never ends, because its step is {step}")
        for index in range(int(start), int(stop), int(step)):
            carried = yield from body(program, [np.array(index, start.dtype), *carried])
        return carried

    return run


def _while_loop(op: While, test: Block, body: Block) -> Control:
    deciding, where = deciding_arguments(op), source_location(op)

    def run(program: Program, *initial: Array) -> Running:
        loop = program.strand.loops[run] = Loop(where)
        goes_on, *results = yield from test(program, initial)
        while goes_on:
            carried = yield from body(program, results)
            if loop.end_trip(tuple(np.asarray(carried[index]).tobytes() for index in deciding)):
                yield
            goes_on, *results = yield from test(program, carried)
        del program.strand.loops[run]
        return results

    return run


def _producer(body: Block, is_alone: bool) -> Control:
    """It runs only when the consumer needs a slot, and then until its rings are full. With no consumer, at once."""

    def run(program: Program, condition: Array) -> Running:
        program.producer = body(program, ())
        return (yield from _consumer(_nothing)(program, condition)) if is_alone else ()

    return run


def _resume_producer(program: Program) -> Generator[None, None, bool]:
    """Whether it has ended."""
    for _ in program.producer:
        if program.producer_is_blocked:
            return False
        yield
    return True


def _consumer(body: Block) -> Control:
    def run(program: Program, condition: Array) -> Running:
        yield from body(program, ())
        if not (yield from _resume_producer(program)):
            raise Fault("deadlock: the producer waits for a slot that is never released")
        return ()

    return run


def _when_ready(is_acquire: bool, in_producer: bool, meaning: Meaning) -> Control:
    def run(program: Program, ring: Any) -> Running:
        while in_producer and is_acquire and ring.acquired - ring.released >= ring.capacity:
            program.producer_is_blocked = True
            yield
            program.producer_is_blocked = False
        if not in_producer and not is_acquire and ring.awaited == ring.published:
            yield from _resume_producer(program)
        return meaning(program, ring)

    return run


def _nothing(program: Program, given: Sequence[Array]) -> Running:
    yield from ()
    return ()


def _one_arm(then: Block, otherwise: Block = _nothing) -> Control:
    return lambda program, condition: (then if condition else otherwise)(program, ())


def _both_arms(then: Block, otherwise: Block = _nothing) -> Control:
    def run(program: Program, condition: Array) -> Running:
        arms = (yield from then(program, ())), (yield from otherwise(program, ()))
        return [np.where(condition, *choices) for choices in zip(*arms)]

    return run


def finish(running: Running) -> Sequence[Array]:
    """Runs a block that waits for nothing, such as a combiner."""
    try:
        while True:
            next(running)
    except StopIteration as stop:
        results: Sequence[Array] = stop.value
        return results

"""Tells a `while` loop that waits from one that makes progress.

A trip is known by what it read from global memory and by the values that it hands to the next trip. A loop whose trips
have all been seen before goes round in a cycle, until something else changes memory.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Hashable, Iterator

from mlir import ir

from tilec.errors import SourceLocation
from tilec.ir.declare import attribute
from tilec.ir.semantics import Array
from tilec.ir.traverse import TERMINATORS, blocks_of, body_of, is_defined_in, owner_of, position_of, terminator, walk

_CYCLES_TO_BE_SURE = 8
_LONGEST_CYCLE = 1024
# A loop that seems to make progress may be waiting all the same, so it too lets others run.
_TRIPS_IN_A_TURN, _POLLS_IN_A_TURN = 1024, 16

now = itertools.count(1).__next__
"""A logical clock: each call gives a later time."""


class Loop:
    """One run of a `while` loop."""

    def __init__(self, location: SourceLocation | None) -> None:
        self.location = location
        self.is_waiting = False
        self.progressed_at = now()
        self.cycled_at: deque[int] = deque(maxlen=_CYCLES_TO_BE_SURE)
        self.polls = False
        self.reads = self._last_reads = 0
        """A hash of what this trip has read."""
        self._seen: dict[int, int] = {}
        self._trips = self._repeats = self._turn_began = 0

    def end_trip(self, carried: Hashable) -> bool:
        """Whether to let others run before the next trip."""
        self._trips += 1
        trip, polled_in_vain = hash((carried, self.reads)), self.polls and self.reads == self._last_reads
        self._last_reads, self.reads = self.reads, 0
        has_cycled = False
        if trip in self._seen:
            self._repeats += 1
            has_cycled = self._repeats >= self._trips - self._seen[trip]
        else:
            self.progressed_at, self._repeats = now(), 0
            self.cycled_at.clear()
            if len(self._seen) == 2 * _LONGEST_CYCLE:
                self._seen.clear()
        self._seen[trip] = self._trips
        if has_cycled:
            self.cycled_at.append(now())
            self._repeats = 0
        self.is_waiting = has_cycled or polled_in_vain
        if self.is_waiting or self._trips - self._turn_began >= (_POLLS_IN_A_TURN if self.polls else _TRIPS_IN_A_TURN):
            self._turn_began = self._trips
        return self._turn_began == self._trips


class Strand:
    """One flow of control: a program, or some warps in lockstep."""

    def __init__(self) -> None:
        self.loops: dict[object, Loop] = {}
        """Those that it is in, outermost first."""
        self.blocked_at: int | None = None
        """Since when it has ended, or cannot run until another strand lets it."""

    def saw(self, values: Array, *, polled: bool = False) -> None:
        """Notes what it read from global memory, and whether by an atomic or a volatile load."""
        if self.loops:
            contents = values.tobytes()
            for loop in self.loops.values():
                loop.reads = hash((loop.reads, contents))
                loop.polls |= polled

    @property
    def is_waiting(self) -> bool:
        return self.blocked_at is not None or any(loop.is_waiting for loop in self.loops.values())

    def idle_spans(self) -> Iterator[tuple[int, float]]:
        """Pairs of times. It has done nothing new since the first, though it had ample turns after the second."""
        if self.blocked_at is not None:
            yield self.blocked_at, math.inf
        for loop in self.loops.values():
            if len(loop.cycled_at) == _CYCLES_TO_BE_SURE:
                yield loop.progressed_at, loop.cycled_at[0]

    def spinning_loop(self) -> Loop | None:
        cycling = [loop for loop in self.loops.values() if loop.cycled_at]
        return max(cycling, key=lambda loop: loop.cycled_at[-1], default=None)


def deciding_arguments(loop: ir.Operation) -> list[int]:
    """Which values carried by an `scf.while` can change what a trip does. A count of spins, or a delay, cannot."""
    pending = [terminator(body_of(loop)).operands[0]]
    for op in filter(_has_effect, walk(loop)):
        pending += [*op.operands, *_control(op, loop)]
    needed = set()
    while pending:
        value = pending.pop()
        if value not in needed and is_defined_in(value, loop):
            needed.add(value)
            pending += _inputs(value)
    return [index for index, argument in enumerate(body_of(loop).arguments) if argument in needed]


def _has_effect(op: ir.Operation) -> bool:
    if op.name in ("llvm.inline_asm", "tile.inline_ptx"):
        return "[" in str(attribute(op, "asm_string", ""))
    if op.name in (*TERMINATORS, "nvvm.nanosleep") or len(op.regions):
        return False
    return not len(op.results) or any(word in op.name for word in ("atomic", "cmpxchg", "call"))


def _deciders(op: ir.Operation) -> list[ir.Value]:
    """The values that decide how often the regions of an `scf` op run."""
    return [terminator(body_of(op)).operands[0]] if op.name == "scf.while" else list(op.operands)[:3]


def _control(op: ir.Operation, loop: ir.Operation) -> Iterator[ir.Value]:
    while (op := op.parent.operation) != loop:
        yield from _deciders(op)


def _inputs(value: ir.Value) -> list[ir.Value]:
    op = owner_of(value)
    if not len(op.regions):
        return list(op.operands)
    index, is_argument = position_of(value), isinstance(value.owner, ir.Block)
    ends = [terminator(block).operands for block in blocks_of(op)]
    if op.name == "scf.while":
        is_carried = is_argument and value.owner == body_of(op)
        passed = [op.operands[index], ends[1][index]] if is_carried else [ends[0][index + 1]]
    elif op.name == "scf.for":
        index -= is_argument  # The first argument is the induction variable.
        passed = [op.operands[3 + index], ends[0][index]] if index >= 0 else []
    else:
        passed = [end[index] for end in ends]
    return [*passed, *_deciders(op)]

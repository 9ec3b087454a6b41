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
from tilec.ir.declare import Op, Trait, attribute, typed
from tilec.ir.semantics import Array
from tilec.ir.traverse import body_of, is_defined_in, owner_of, sources_of, terminator, walk
from tilec.ir.upstream import For, While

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


def deciding_arguments(loop: Op) -> list[int]:
    """Which values carried by an `scf.while` can change what a trip does. A count of spins, or a delay, cannot."""
    loop = typed(loop)
    pending = _deciders(loop)
    for op in filter(_has_effect, walk(loop)):
        pending += [*op.operands, *_control(op, loop)]
    needed = set()
    while pending:
        value = pending.pop()
        if value not in needed and is_defined_in(value, loop):
            needed.add(value)
            pending += _inputs(value)
    return [index for index, argument in enumerate(body_of(loop).arguments) if argument in needed]


def _has_effect(op: Op) -> bool:
    """Of an op of tile IR, or of lowered IR."""
    if op.name == "llvm.inline_asm":
        return "[" in str(attribute(op, "asm_string", ""))
    if op.has(Trait.TERMINATOR) or op.name == "nvvm.nanosleep" or len(op.regions):
        return False
    return not len(op.results) or any(word in op.name for word in ("atomic", "cmpxchg", "call"))


def _deciders(op: Op) -> list[ir.Value]:
    """The values that decide how often the regions of an `scf` op run."""
    if isinstance(op, For):
        return [op.start, op.stop, op.step]
    return list(terminator(op.body).operands)[:1] if isinstance(op, While) else list(op.operands)


def _control(op: Op, loop: Op) -> Iterator[ir.Value]:
    while (op := op.parent) != loop:
        yield from _deciders(op)


def _inputs(value: ir.Value) -> list[ir.Value]:
    op = owner_of(value)
    return [*sources_of(value), *_deciders(op)] if len(op.regions) else list(op.operands)

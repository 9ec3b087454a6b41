"""Turns a `while` loop that only counts into a `for` loop, whose loads can then be prefetched.

    scf.while (%i = %first) { %i < %n }  ->  scf.for %_ = %first to %n step %c64 iter_args(%i = %first)
      do { body; %i + 64 }                     { body; %i + 64 }

The frontend tests the condition once before the loop and again at the end of its body, so both tests must match.
"""

import operator
from typing import NamedTuple

from mlir import ir

from tilec.analysis.ranges import Ranges
from tilec.ir import builder
from tilec.ir.module import kernel_of, remark
from tilec.ir.ops import Load
from tilec.ir.rewrite import erase, replace, replace_uses, sweep
from tilec.ir.traverse import arithmetic_of, body_of, constant_of, is_defined_in, ops_in, producer, terminator, walk
from tilec.ir.types import bits_of
from tilec.ir.upstream import CompareIntegers, While
from tilec.passes.registry import tile_pass

_TESTS = {"slt": operator.lt, "sle": operator.le, "sgt": operator.gt, "sge": operator.ge}
_MIRRORED = {"slt": "sgt", "sle": "sge", "sgt": "slt", "sge": "sle"}


class _Counter(NamedTuple):
    """The loop goes on while `counter PREDICATE limit`, and each trip takes it one `step` nearer."""

    first: ir.Value
    predicate: str
    limit: ir.Value
    step: ir.Value


@tile_pass
def count_whiles(module: ir.Module) -> None:
    """Turn each `while` loop with a counter and a fixed limit into a `for` loop."""
    kernel, has_changed = kernel_of(module), False
    for loop in reversed(walk(kernel, While)):
        if counter := _counter_of(loop, Ranges(module)):
            remark(module, loop, "loop: a `while` that counts, so it is taken as a `for`")
            _replace(loop, counter)
            has_changed = True
        elif walk(loop, Load):
            remark(module, loop, "loop: stays a `while`, as it does not count by a fixed step towards a fixed limit")
    if has_changed:
        sweep(kernel)


def _readings(test: ir.Value) -> list[tuple[ir.Value, str, ir.Value]]:
    """A comparison, each way round, of a counter as it was before any widening."""
    op = producer(test, CompareIntegers)
    if op is None or op.predicate not in _TESTS:
        return []
    left, right = (wide.lhs if (wide := arithmetic_of(each, "extsi")) else each for each in op.operands)
    return [(left, op.predicate, op.rhs), (right, _MIRRORED[op.predicate], op.lhs)]


def _counter_of(loop: While, ranges: Ranges) -> _Counter | None:
    arguments, trip = list(loop.body.arguments), body_of(loop, 1)
    flag, *forwarded = terminator(loop.body).operands
    if len(ops_in(loop.body)) > 1 or not {flag, *forwarded} <= set(arguments):
        return None
    following, initial = list(terminator(trip).operands), list(loop.operands)
    for advanced, predicate, limit in _readings(following[arguments.index(flag)]):
        is_rising = predicate in ("slt", "sle")
        if is_defined_in(limit, loop) or not (advance := arithmetic_of(advanced, "addi" if is_rising else "subi")):
            continue
        counter, step = advance.operands
        if bits_of(counter) < 32:  # Such a counter may be meant to wrap.
            continue
        if counter not in list(trip.arguments) or is_defined_in(step, loop) or ranges[step].least <= 0:
            continue
        place = arguments.index(forwarded[list(trip.arguments).index(counter)])
        found = _Counter(initial[place], predicate, limit, step)
        if following[place] == advanced and _is_first_test(initial[arguments.index(flag)], found):
            return found
    return None


def _is_first_test(test: ir.Value, counter: _Counter) -> bool:
    """Whether the test before the loop asks the same of the counter's first value."""
    first, limit = constant_of(counter.first), constant_of(counter.limit)
    if first is not None and limit is not None:
        return bool(constant_of(test) == _TESTS[counter.predicate](first, limit))
    starts = (start for start, *rest in _readings(test) if rest == [counter.predicate, counter.limit])
    return any(start == counter.first or (first is not None and constant_of(start) == first) for start in starts)


def _replace(loop: While, counter: _Counter) -> None:
    arguments, trip = list(loop.body.arguments), body_of(loop, 1)
    places = [arguments.index(value) for value in list(terminator(loop.body).operands)[1:]]

    def body(_: ir.Value, *carried: ir.Value) -> list[ir.Value]:
        for argument, place in zip(trip.arguments, places, strict=True):
            replace_uses(argument, carried[place])
        return list(carried)

    with builder.before(loop):
        first, predicate, limit, step = counter
        if predicate in ("sle", "sge"):
            limit = builder.arith("addi", limit, 1 if predicate == "sle" else -1)
        if bits_of(limit) > bits_of(first):  # The counter would have to wrap to reach a limit that this changes.
            clamped = builder.arith("minsi", builder.arith("maxsi", limit, -(2**31)), 2**31 - 1)
            limit = builder.resize(clamped, first.type)
        # The counter is still carried, so the bounds need only give the number of trips.
        start, stop = (first, limit) if predicate in ("slt", "sle") else (limit, first)
        counted = builder.for_loop(start, stop, step, list(loop.operands), body)
    *ops, old_end = ops_in(trip)
    end = terminator(counted.body)
    for op in ops:
        op.move_before(end)
    for index, value in enumerate(old_end.operands):
        end.set_operand(index, value)
    replace(loop, [counted.results[place] for place in places])
    erase(loop)

"""Turns a loop that steps through tiles and their depth at once back into two loops, which can then use TMA.

    scf.for { %k = %k == %last ? 0 : %k + 1         scf.for { choose a tile
              scf.if %k == 0 { choose a tile }  ->            scf.for %k { multiply }
              multiply                                        store }
              scf.if %k == %last { store } }

Persistent kernels are written flat so that Triton prefetches across tiles, which producer warps do here anyway. Only
the last step may write, and nothing may use the loop's results, so trips that do not finish a tile can be left out.
"""

from collections.abc import Collection
from typing import NamedTuple

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import Effect, Op
from tilec.ir.hardware import NUM_STAGES
from tilec.ir.module import kernel_of, remark
from tilec.ir.ops import Dot
from tilec.ir.rewrite import ValueMap, clone, erase, inputs_of, sweep
from tilec.ir.traverse import (
    ancestor_in,
    arithmetic_of,
    blocks_of,
    constant_of,
    counts_trips,
    effect_of,
    is_defined_in,
    is_pure,
    is_used,
    ops_in,
    producer,
    terminator,
    users,
    walk,
)
from tilec.ir.types import bits_of, is_tile
from tilec.ir.upstream import CompareIntegers, For, If, Select
from tilec.passes.registry import tile_pass

_FLAT_FORM = "`k = tl.where(k == last, 0, k + 1)` from -1, in 32 bits or more, and its stores under `if k == last`"


class _Flat(NamedTuple):
    step: ir.Value
    """Counts from zero to `last`, again and again."""
    last: ir.Value
    closing: If
    """What the last step does besides."""


@tile_pass
def nest_loops(module: ir.Module) -> None:
    """Split each loop of dots whose counter wraps around into an outer and an inner loop."""
    kernel, has_changed = kernel_of(module), False
    for loop in [loop for loop in walk(kernel, For) if walk(loop, Dot) and not walk(loop, For)]:
        if not (flat := _flat_form(loop)):
            if _looks_flat(loop):
                remark(module, loop, f"loop: not split into tiles and their steps, as that needs {_FLAT_FORM}")
        elif reason := _why_not(loop, flat):
            remark(module, loop, f"loop: not split into tiles and their steps, as {reason}")
        else:
            remark(module, loop, "loop: split into a loop over tiles and a loop over their steps")
            _nest(loop, flat)
            has_changed = True
    if has_changed:
        sweep(kernel)


def _compared_with(condition: ir.Value, counter: ir.Value) -> ir.Value | None:
    test = producer(condition, CompareIntegers)
    is_match = test and test.predicate == "eq" and counter in (test.lhs, test.rhs)
    return (test.rhs if test.lhs == counter else test.lhs) if test and is_match else None


def _looks_flat(loop: For) -> bool:
    """Whether it writes under a test of a counter that it carries."""
    counters = [value for value in (*loop.carried, *terminator(loop.body).operands) if not is_tile(value)]
    return any(
        _follows_from(op.condition, counters, loop) and not _follows_from(op.condition, (), loop)
        for op in ops_in(loop.body)
        if isinstance(op, If) and any(effect_of(inner) is Effect.WRITE for inner in walk(op))
    )


def _is_sum(value: ir.Value, start: ir.Value, number: int) -> bool:
    if (total := constant_of(value)) is not None and (first := constant_of(start)) is not None:
        return total == first + number
    op = arithmetic_of(value, "addi", "subi")
    return op is not None and (op.lhs, constant_of(op.rhs)) == (start, number if op.operator == "addi" else -number)


def _wraps_after(last: ir.Value, counter: ir.Value, step: ir.Value) -> bool:
    """Whether `step` is `counter + 1`, or zero after `last`, and nothing else reads the counter."""
    if wrap := arithmetic_of(step, "remsi"):
        parts, advanced, wraps = [wrap.lhs], wrap.lhs, _is_sum(last, wrap.rhs, -1)
    elif choice := producer(step, Select):
        parts, advanced = [choice.condition, choice.if_false], choice.if_false
        wraps = constant_of(choice.if_true) == 0 and last in {_compared_with(choice.condition, counter)}
    else:
        return False
    is_private = len(users(counter)) == len(parts) and all(users(part) == [producer(step)] for part in parts)
    return wraps and is_private and _is_sum(advanced, counter, 1)


def _flat_form(loop: For) -> _Flat | None:
    branches = [op for op in ops_in(loop.body) if isinstance(op, If)]
    for counter, first, step in zip(loop.carried, loop.initial, terminator(loop.body).operands, strict=True):
        for closing in branches if constant_of(first) == -1 else ():
            last = _compared_with(closing.condition, step)
            if last is None or not _wraps_after(last, counter, step):
                continue
            # A narrow counter may count on through the negative numbers.
            if bits_of(step) >= 32 and _follows_from(last, (), loop):
                return _Flat(step, last, closing)
    return None


def _follows_from(value: ir.Value, known: Collection[ir.Value], loop: For) -> bool:
    """Whether arithmetic gives it from these values and from those outside the loop."""
    if value in known or not is_defined_in(value, loop):
        return True
    op = producer(value)
    return op is not None and is_pure(op) and all(_follows_from(each, known, loop) for each in op.operands)


def _taken_by(choice: If | Select) -> list[ir.Value]:
    return [value for value in inputs_of(choice) if not is_defined_in(value, choice)]


def _passed_over(choice: If | Select) -> list[ir.Value]:
    """Its results when the condition fails."""
    if isinstance(choice, Select):
        return [choice.if_false]
    return list(terminator(blocks_of(choice)[1]).operands) if len(choice.results) else []


def _openings(loop: For, step: ir.Value) -> list[If | Select]:
    """The choices that set carried values in a tile's first step, and keep them in the others."""
    following = set(zip(loop.carried, terminator(loop.body).operands, strict=True))
    known, found = {step, *loop.carried}, list[If | Select]()
    for op in (op for op in ops_in(loop.body) if isinstance(op, If | Select)):
        is_first = (other := _compared_with(op.condition, step)) is not None and constant_of(other) == 0
        keeps = len(op.results) and set(zip(_passed_over(op), op.results, strict=True)) <= following
        if is_first and keeps and all(_follows_from(each, known, loop) for each in _taken_by(op)):
            known.update(op.results)
            found.append(op)
    return found


def _why_not(loop: For, flat: _Flat) -> str | None:
    end, closing = terminator(loop.body), flat.closing
    if not counts_trips(loop) or is_used(loop.index) or any(map(is_used, loop.results)):
        return "its index or its results are used"
    others = (op for op in walk(loop) if ancestor_in(closing.body, op) is None)
    if any(effect_of(op) in (Effect.WRITE, Effect.ORDERED) for op in others):
        return "it has effects before a tile's last step"
    after = ops_in(loop.body)[ops_in(loop.body).index(closing) + 1 :]
    is_last = all(users(result) == [end] for result in closing.results)
    is_last &= all(effect_of(inner) is Effect.NONE for op in after for inner in (op, *walk(op)))
    if not is_last or any(len(ops_in(block)) > 1 for block in blocks_of(closing)[1:]):
        return "its test for a tile's last step has an `else`, or more follows it"
    if not all(_follows_from(each, {*end.operands, *_passed_over(closing)}, loop) for each in _taken_by(closing)):
        return "a tile's last step needs values that the loop does not carry"
    return None


def _nest(loop: For, flat: _Flat) -> None:
    end, (step, last, closing) = terminator(loop.body), flat
    openings = [op for op in _openings(loop, step) if op != closing]
    passed = dict(zip(closing.results, _passed_over(closing), strict=True))
    following = [passed.get(value, value) for value in end.operands]

    def copy(value: ir.Value, values: ValueMap) -> ir.Value:
        if value not in values and is_defined_in(value, loop) and (op := producer(value)):
            for operand in op.operands:
                copy(operand, values)
            clone(op, values)
        return values.get(value, value)

    def take(choice: If | Select, values: ValueMap) -> ValueMap:
        """Its results when the condition holds."""
        for value in _taken_by(choice):
            copy(value, values)
        if isinstance(choice, Select):
            return {choice.result: values.get(choice.if_true, choice.if_true)}
        *ops, results = ops_in(choice.body)
        for op in ops:
            clone(op, values)
        return {old: values.get(new, new) for old, new in zip(choice.results, results.operands, strict=True)}

    def tile(_: ir.Value, *state: ir.Value) -> list[ir.Value]:
        chosen: ValueMap = {}
        for opening in openings:
            chosen |= take(opening, dict(zip(loop.carried, state, strict=True)) | chosen | {step: zero})

        def trip(index: ir.Value, *carried: ir.Value) -> list[ir.Value]:
            values = dict(zip(loop.carried, carried, strict=True)) | chosen | {step: index}
            skipped: tuple[Op | None, ...] = *openings, closing, end, producer(step)
            for op in (op for op in ops_in(loop.body) if op not in skipped):
                clone(op, values)
            return [values.get(value, value) for value in following]

        inner = builder.for_loop(zero, steps, one, state, trip)
        if NUM_STAGES in loop.attributes:
            inner.attributes[NUM_STAGES] = loop.attributes[NUM_STAGES]
        values = dict(zip(following, inner.results, strict=True)) | chosen | {step: final}
        values |= take(closing, values.copy())
        return [values[value] for value in end.operands]

    with builder.before(loop):
        zero, one, final = builder.constant(0, step.type), builder.constant(1, step.type), copy(last, {})
        steps = builder.arith("addi", final, one)
        wide = max(step.type, loop.stop.type, key=bits_of)
        trips, each = (builder.resize(count, wide) for count in (loop.stop, builder.arith("maxsi", steps, one)))
        tiles = builder.resize(builder.arith("divsi", trips, each), loop.stop.type)
        tiles = builder.select(builder.compare("sgt", steps, zero), tiles, 0)
        builder.for_loop(loop.start, tiles, loop.step, loop.initial, tile)
    erase(loop)

"""Contiguity, divisibility and constancy along each axis of a tile, which prove that an access can be a vector."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from tilec.ir.declare import Op
from tilec.ir.gpu_ops import ConvertLayout
from tilec.ir.hardware import OPERAND_NOT_NEGATIVE
from tilec.ir.module import kernel_of, parameters_of
from tilec.ir.ops import AddPtr, Arange, Broadcast, Hint, InlinePtx, Item, Load, Permute, PtrCast, Reshape, Slice, Splat
from tilec.ir.traverse import constant_of, is_elementwise, owners_in, position_of, sources_of
from tilec.ir.types import bits_of, bytes_of, is_integer, is_pointer, is_tile, pointee_of, shape_of, size_of
from tilec.ir.upstream import Arithmetic, CompareIntegers, Constant, Control, For, Function, Select
from tilec.layout.registers import power_of_two_part

MAX_ACCESS_BYTES = 16
_HUGE = 2**30


def _divisor(number: int) -> int:
    return min(power_of_two_part(number) or _HUGE, _HUGE)


def _quotient(divisible: int, divisor: int) -> int:
    """What divides a multiple of `divisible` after a division."""
    return divisible // divisor if divisor > 0 and divisible % divisor == 0 else 1


class Axis(NamedTuple):
    """Each field is a power of two. A *run* is that many neighbours, starting at a multiple of their number."""

    contiguous: int = 1
    """In each run of this length, the values count up by one."""
    divisible: int = 1
    """Divides the first value of each contiguous run; bytes, for pointers."""
    constant: int = 1
    """In each run of this length, the values are equal."""


@dataclass(frozen=True)
class Facts:
    """What is known along each axis of a value. A scalar has one axis, of extent 1."""

    axes: tuple[Axis, ...]
    unit: int = 1
    """The step within a contiguous run: 1 for integers, and the pointee's bytes for pointers."""

    def divisible(self, axis: int, run: int) -> int:
        """What divides the first value of each run of this length."""
        known = self.axes[axis]
        return known.divisible if run >= known.contiguous else min(known.divisible, run * self.unit)

    @functools.cached_property
    def divides_all(self) -> int:
        return max(self.divisible(axis, 1) for axis in range(len(self.axes)))


def _extents(value: ir.Value) -> tuple[int, ...]:
    return shape_of(value) or (1,)


def _facts(value: ir.Value, axes: Iterable[Axis]) -> Facts:
    return _tightened(tuple(axes), bytes_of(pointee_of(value)) if is_pointer(value) else 1)


@functools.lru_cache(maxsize=4096)
def _tightened(axes: tuple[Axis, ...], unit: int) -> Facts:
    """What divides every value divides the first of each run, along any axis."""
    floor = max(Facts(axes, unit).divides_all, unit)
    return Facts(tuple(axis._replace(divisible=min(max(axis.divisible, floor), _HUGE)) for axis in axes), unit)


def _uniform(value: ir.Value, divisible: int) -> Facts:
    return _facts(value, (Axis(1, divisible, power_of_two_part(extent)) for extent in _extents(value)))


def _scattered(value: ir.Value, inputs: list[Facts], divisible: int = 1) -> Facts:
    """Any function of its inputs' elements is constant where they all are."""
    runs = (min((facts.axes[axis].constant for facts in inputs), default=1) for axis in range(len(_extents(value))))
    return _facts(value, (Axis(1, divisible, run) for run in runs))


def _meet(value: ir.Value, choices: list[Facts], condition: Facts | None = None) -> Facts:
    axes = []
    for axis in range(len(_extents(value))):
        same_choice = condition.axes[axis].constant if condition else _HUGE
        run = min(same_choice, *(facts.axes[axis].contiguous for facts in choices))
        constant = min(same_choice, *(facts.axes[axis].constant for facts in choices))
        axes.append(Axis(run, min(facts.divisible(axis, run) for facts in choices), constant))
    return _facts(value, axes)


def _sum(value: ir.Value, left: Facts, right: Facts, subtract: bool) -> Facts:
    axes = []
    for axis, (a, b) in enumerate(zip(left.axes, right.axes, strict=True)):
        run = max(min(a.contiguous, b.constant), 1 if subtract else min(b.contiguous, a.constant))
        divisible = min(left.divisible(axis, run), right.divisible(axis, run) * left.unit)
        axes.append(Axis(run, divisible, min(a.constant, b.constant)))
    return _facts(value, axes)


def _unbroken_runs(counter: Facts, bound: Facts) -> list[int]:
    """Along each axis, the runs of `counter` that no multiple of `bound` can split."""
    pairs = zip(counter.axes, bound.axes, strict=True)
    return [min(a.contiguous, b.constant, min(a.divisible, bound.divides_all) // counter.unit) for a, b in pairs]


def _constant_over(facts: Facts, runs: list[int]) -> Facts:
    return Facts(
        tuple(axis._replace(constant=max(axis.constant, run)) for axis, run in zip(facts.axes, runs, strict=True))
    )


def _reshaped(value: ir.Value, source: ir.Value, facts: Facts) -> Facts:
    old = [(extent, axis) for extent, axis in zip(_extents(source), facts.axes, strict=True) if extent > 1]
    new = [(extent, index) for index, extent in enumerate(_extents(value)) if extent > 1]
    axes = [Axis(1, facts.divides_all, 1)] * len(_extents(value))
    if [extent for extent, _ in old] == [extent for extent, _ in new]:
        for (_, axis), (_, index) in zip(old, new, strict=True):
            axes[index] = axis
    else:
        last, limit = Facts((old[-1][1],), facts.unit), power_of_two_part(new[-1][0])
        run = min(last.axes[0].contiguous, limit)
        axes[new[-1][1]] = Axis(run, last.divisible(0, run), min(last.axes[0].constant, limit))
    return _facts(value, axes)


def _sliced(op: Slice, facts: Facts) -> Facts:
    axes, extent = list(facts.axes), shape_of(op.result)[op.axis]
    limit = math.gcd(op.start, power_of_two_part(extent)) if op.step == 1 else 1
    run = min(axes[op.axis].contiguous, limit)
    axes[op.axis] = Axis(run, facts.divisible(op.axis, run), min(axes[op.axis].constant, limit))
    return _facts(op.result, axes)


def _hinted(value: ir.Value, op: Hint, facts: Facts) -> Facts:
    kind, axes = op.kind, []
    for index, (axis, promise) in enumerate(zip(facts.axes, op.values, strict=True)):
        run = min(_divisor(promise), power_of_two_part(_extents(value)[index]))
        if kind == "multiple_of":
            # The promise is about where runs start, so across the runs it says nothing.
            if axis.contiguous == max(other.contiguous for other in facts.axes):
                axis = axis._replace(divisible=max(axis.divisible, _divisor(promise)))
        elif kind == "constant":
            axis = axis._replace(constant=max(axis.constant, run))
        elif (run := min(run, MAX_ACCESS_BYTES)) > axis.contiguous:
            # Kernels often call a clamped index contiguous, so the hint is trusted only up to a vector's length.
            start = axis.divisible if run >= promise else min(axis.divisible, run * facts.unit)
            axis = axis._replace(contiguous=run, divisible=start)
        axes.append(axis)
    if any(new.contiguous > old.contiguous for new, old in zip(axes, facts.axes, strict=True)):
        # What seemed to divide every value only divides the first of each run.
        axes = [axis if axis.contiguous > 1 else axis._replace(divisible=facts.unit) for axis in axes]
    # Not through `_facts`: `multiple_of` speaks of runs that a later `max_contiguous` may be first to reveal.
    return Facts(tuple(axes), facts.unit)


class Contiguity:
    """The facts about every value of a kernel, as it stood when they were found."""

    def __init__(self, module: ir.Module) -> None:
        kernel = kernel_of(module)
        self._parameters = parameters_of(kernel)
        self._known: dict[ir.Value, Facts] = {}
        self._guessed: set[ir.Value] = set()
        values = [
            (value, op, sources_of(value) if isinstance(op, Control) else [])
            for value, op in owners_in(kernel).items()
            if is_integer(value) or is_pointer(value)
        ]
        # Iterate to a fixed point: a carried value starts with the facts of its first trip, and can only lose them.
        while self._update(values):
            pass

    def __getitem__(self, value: ir.Value) -> Facts:
        return self._known.get(value) or _scattered(value, [])

    def _update(self, values: list[tuple[ir.Value, Op, list[ir.Value]]]) -> bool:
        """Goes over the values once, and tells whether what control flow passes on has changed since."""
        for value, op, sources in values:
            self._known[value] = self._merged(value, sources) if sources else self._derive(value, op)
            if self._is_guessed(value, op, sources):
                self._guessed.add(value)
        return any(
            self._merged(value, sources) != self._known[value]
            or (value not in self._guessed and self._is_guessed(value, op, sources))
            for value, op, sources in values
            if sources
        )

    def _is_guessed(self, value: ir.Value, op: Op, sources: list[ir.Value]) -> bool:
        """Whether it rests on a `multiple_of` of a tile with no known runs, which is then taken for every element.

        That aligns gathered rows, and the GPU faults if it is wrong. No value may be computed from it.
        """
        if isinstance(op, Hint) and is_tile(value) and op.kind != "constant":
            has_runs = any(axis.contiguous > 1 for axis in self[value].axes)
            if has_runs == (op.kind == "contiguous"):
                return not has_runs
        return bool(self._guessed) and not isinstance(op, Load) and not self._guessed.isdisjoint(sources or op.operands)

    def _merged(self, value: ir.Value, sources: list[ir.Value]) -> Facts:
        return _meet(value, [self._known[source] for source in (*sources, value) if source in self._known])

    def _derive(self, value: ir.Value, op: Op) -> Facts:
        if isinstance(op, Function):
            return _uniform(value, self._parameters[position_of(value)].divisibility)
        if isinstance(op, For):
            return _uniform(value, min(self[op.start].divides_all, self[op.step].divides_all))
        if isinstance(op, Constant) and is_integer(value):
            return _uniform(value, _divisor(int(constant_of(value) or 0)))
        if isinstance(op, Arange):
            run = power_of_two_part(extent := size_of(value))
            return _facts(value, [Axis(run, min(_divisor(op.start), run if run < extent else _HUGE))])
        if isinstance(op, Splat | Item):
            return _uniform(value, self[op.operands[0]].divides_all)
        if isinstance(op, Broadcast):
            source = self[op.source]
            pairs = zip(shape_of(op.source), source.axes, _uniform(value, source.divides_all).axes, strict=True)
            return _facts(value, (axis if extent > 1 else grown for extent, axis, grown in pairs))
        if isinstance(op, Reshape):
            return _reshaped(value, op.source, self[op.source])
        if isinstance(op, Slice):
            return _sliced(op, self[op.source])
        if isinstance(op, Permute):
            return _facts(value, (self[op.source].axes[axis] for axis in op.order))
        if isinstance(op, ConvertLayout):
            return self[op.source]
        if isinstance(op, Hint):
            return _hinted(value, op, self[op.source])
        if is_elementwise(op) and not isinstance(op, InlinePtx):
            return self._elementwise(value, op, [self[operand] for operand in op.operands])
        is_plain_load = isinstance(op, Load) and not op.volatile
        return _scattered(value, [self[operand] for operand in op.operands] if is_plain_load else [])

    def _elementwise(self, value: ir.Value, op: Op, inputs: list[Facts]) -> Facts:
        if isinstance(op, Select):
            return _meet(value, inputs[1:], inputs[0])
        if isinstance(op, PtrCast):
            same_unit = inputs[0].unit == _uniform(value, 1).unit
            return inputs[0] if same_unit else _scattered(value, inputs, inputs[0].divides_all)
        if isinstance(op, AddPtr):
            return _sum(value, inputs[0], inputs[1], subtract=False)
        # Narrow integers wrap too soon for their runs to be trusted.
        if not isinstance(op, Arithmetic) or not all(is_integer(item) and bits_of(item) >= 32 for item in op.operands):
            return _scattered(value, inputs)
        name, is_sure = op.operator, self._guessed.isdisjoint(op.operands)
        if name == "extui" and OPERAND_NOT_NEGATIVE not in op.attributes:
            # Zero extension splits a run that passes from -1 to 0, which an aligned run cannot do.
            return _facts(value, (a._replace(contiguous=min(a.contiguous, a.divisible)) for a in inputs[0].axes))
        if name in ("extsi", "extui", "trunci"):
            return inputs[0] if bits_of(value) >= 32 else _scattered(value, inputs)
        if name in ("addi", "subi"):
            return _sum(value, inputs[0], inputs[1], subtract=name == "subi")
        if isinstance(op, CompareIntegers):
            predicate = op.predicate[1:]
            counter, bound = inputs if predicate in ("lt", "ge") else inputs[::-1]
            facts = _scattered(value, inputs)
            return _constant_over(facts, _unbroken_runs(counter, bound)) if len(predicate) == 2 and is_sure else facts
        if name in ("divsi", "divui", "remsi", "remui"):
            return self._division(value, op, inputs) if is_sure else _scattered(value, inputs)
        shift = constant_of(op.rhs) if name in ("shli", "shrsi", "shrui") else None
        shifted_out = 1 << int(shift) if shift and 0 < shift < 30 else 0
        rules: dict[str, Callable[[int, int], int]] = {
            "muli": lambda a, b: a * b,
            "shli": lambda a, _: a << int(shift) if shift and 0 < shift < 32 else a,
            **dict.fromkeys(("shrsi", "shrui"), lambda a, _: _quotient(a, shifted_out)),
            "andi": max,
            **dict.fromkeys(("ori", "xori", "minsi", "maxsi", "minui", "maxui"), min),
        }
        divisible = rules[name](inputs[0].divides_all, inputs[1].divides_all) if name in rules else 1
        facts = _scattered(value, inputs, divisible)
        if name == "shli" or not shifted_out or not is_sure:
            return facts
        return _constant_over(facts, _unbroken_runs(inputs[0], _uniform(value, shifted_out)))

    def _division(self, value: ir.Value, op: Arithmetic, inputs: list[Facts]) -> Facts:
        dividend, divisor = inputs
        runs = _unbroken_runs(dividend, divisor)
        # Signed division rounds towards zero, which shifts the runs of negative numbers off their alignment.
        if op.operator in ("divsi", "remsi") and OPERAND_NOT_NEGATIVE not in op.attributes:
            runs = [min(run, 1) for run in runs]
        if op.operator in ("divsi", "divui"):
            exact = _quotient(dividend.divides_all, int(constant_of(op.rhs) or 0))
            return _constant_over(_scattered(value, inputs, exact), runs)
        plain = _scattered(value, inputs)
        divisible = (min(dividend.divisible(axis, run), divisor.divides_all) for axis, run in enumerate(runs))
        return _facts(value, map(Axis, runs, divisible, (axis.constant for axis in plain.axes)))

    def memory_axis(self, pointer: ir.Value) -> int | None:
        """The axis along which neighbours are neighbours in memory."""
        runs = [axis.contiguous for axis in self[pointer].axes]
        return max(reversed(range(len(runs))), key=runs.__getitem__) if max(runs) > 1 else None

    def vector(self, pointer: ir.Value, mask: ir.Value, axis: int) -> int:
        """How many elements along an axis one access may move: consecutive, aligned, and masked alike."""
        return min(self.aligned_run(pointer, axis), self[mask].axes[axis].constant)

    def aligned_run(self, pointer: ir.Value, axis: int) -> int:
        """The same, whatever the mask."""
        facts = self[pointer]
        known = facts.axes[axis]
        return min(known.contiguous, min(known.divisible, MAX_ACCESS_BYTES) // facts.unit)

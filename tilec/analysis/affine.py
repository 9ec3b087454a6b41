"""Reads a matrix of pointers as base + offset + stride x index, and its mask as bounds on those indices."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from mlir import ir

from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.hardware import OPERAND_NOT_NEGATIVE
from tilec.ir.ops import AddPtr, Arange, Broadcast, Hint, Permute, Reshape, Splat
from tilec.ir.traverse import applies, constant_of, is_defined_in, producer
from tilec.ir.types import bits_of, is_tile, shape_of
from tilec.ir.upstream import CompareIntegers, For, Select

Axes: TypeAlias = tuple[int | None, ...]
"""For each axis of a tile, the axis of the accessed matrix that it runs along."""

_DEEPEST = 100
_MOST_TERMS, _MOST_FACTORS = 64, 16
_MOST_TRIPS = 2**64


class NotAffine(Exception):
    """An address or a mask that is not affine. The message says why, in the user's terms."""


class Term(NamedTuple):
    """A product of scalars, and of the index along `axis` if there is one."""

    axis: int | None
    factors: tuple[ir.Value, ...]


@dataclass(frozen=True)
class Sum:
    """A polynomial that ignores overflow, so it is for strides and alignment. `Corner` gives exact values."""

    terms: dict[Term, int] = field(default_factory=dict)

    @staticmethod
    def of(number: int, axis: int | None = None, *factors: ir.Value) -> Sum:
        return Sum({Term(axis, factors): number} if number else {})

    def __add__(self, other: Sum) -> Sum:
        terms = {term: self.terms.get(term, 0) + other.terms.get(term, 0) for term in (*self.terms, *other.terms)}
        if len(terms) > _MOST_TERMS:
            raise NotAffine("its address has too many terms")
        return Sum({term: count for term, count in terms.items() if count})

    def __sub__(self, other: Sum) -> Sum:
        return self + other * Sum.of(-1)

    def __mul__(self, other: Sum) -> Sum:
        product = Sum()
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                if left.axis is not None and right.axis is not None:
                    raise NotAffine("its address multiplies two indices")
                if len(left.factors) + len(right.factors) > _MOST_FACTORS or abs(a * b) >= 2**64:
                    raise NotAffine("its address has too many factors")
                product += Sum.of(a * b, right.axis if left.axis is None else left.axis, *left.factors, *right.factors)
        return product

    def along(self, axis: int | None) -> Sum:
        """The coefficient of an index; for None, what does not depend on any."""
        return Sum({Term(None, term.factors): count for term, count in self.terms.items() if term.axis == axis})

    @property
    def axes(self) -> set[int]:
        return {term.axis for term in self.terms if term.axis is not None}

    @property
    def number(self) -> int | None:
        return sum(self.terms.values()) if self.terms.keys() <= {Term(None, ())} else None

    def emit(self) -> ir.Value:
        """The low 32 bits of a sum without indices."""
        total = builder.constant(0)
        for term, count in self.terms.items():
            product = builder.constant(count)
            for factor in term.factors:
                product = builder.arith("muli", builder.resize(factor, total.type), product)
            total = builder.arith("addi", total, product)
        return total


class Index(NamedTuple):
    """A tile of integers, with its value as a sum. A tile of None stands for zero."""

    tile: ir.Value | None
    sum: Sum


class Comparison(NamedTuple):
    """`low < high`, or `low <= high`."""

    low: Index
    high: Index
    is_inclusive: bool

    @property
    def slack(self) -> Sum:
        """Positive where it holds."""
        return self.high.sum - self.low.sum + Sum.of(self.is_inclusive)


@dataclass(frozen=True)
class Bound:
    """Holds where the index along `axis` is below `remaining`."""

    axis: int
    remaining: Sum
    comparison: Comparison = field(compare=False)


@dataclass
class Bounds:
    bounds: list[Bound] = field(default_factory=list)
    lower: list[Comparison] = field(default_factory=list)
    """Lower bounds. Each holds for the whole tile if it does for the first element."""
    uniform: list[ir.Value] = field(default_factory=list)


@dataclass
class Conditions:
    """A mask as a conjunction of comparisons, and of scalars that are the same for the whole tile."""

    comparisons: list[Comparison] = field(default_factory=list)
    uniform: list[ir.Value] = field(default_factory=list)
    read: set[tuple[ir.Value, Axes]] = field(default_factory=set, compare=False)
    """The masks already visited. Without this, one that is used twice at each of n steps is visited 2**n times."""

    def by_axis(self) -> Bounds:
        found = Bounds(uniform=self.uniform)
        for comparison in self.comparisons:
            slack = comparison.slack
            if len(slack.axes) != 1 or (slope := slack.along(axis := min(slack.axes)).number) not in (-1, 1):
                raise NotAffine("its mask or its wrapping is not a bound on one index")
            if slope == -1:
                found.bounds.append(Bound(axis, slack.along(None), comparison))
            else:
                found.lower.append(comparison)
        return found


def source_axes(op: Op, axes: Axes) -> Axes | None:
    """Maps the axes of an op's result to those of its operand. None unless the op only moves elements."""
    if isinstance(op, Hint) or applies(op, "extsi"):
        return axes if bits_of(op.operands[0]) >= 32 else None
    if isinstance(op, Broadcast):
        return tuple(axis if extent > 1 else None for axis, extent in zip(axes, shape_of(op.source), strict=True))
    if isinstance(op, Permute):
        return tuple(axes[op.order.index(axis)] for axis in range(len(axes)))
    if isinstance(op, Reshape):
        kept = [(extent, axis) for extent, axis in zip(shape_of(op.result), axes, strict=True) if extent > 1]
        if [extent for extent, _ in kept] == [extent for extent in shape_of(op.source) if extent > 1]:
            return tuple(kept.pop(0)[1] if extent > 1 else None for extent in shape_of(op.source))
    return () if isinstance(op, Splat) else None


class Reader:
    """Reads tiles as sums. It takes `i % n` and `min(i, n)` for `i`, and adds the condition for that to `assumed`."""

    def __init__(self) -> None:
        self._known: dict[tuple[ir.Value, Axes], Sum] = {}
        self.assumed = Conditions()
        self.extended: list[Index] = []
        """The tiles that were widened on the way. The sums hold only if these do not wrap within the tile."""

    def address(self, pointer: ir.Value, loop: Op | None = None) -> tuple[ir.Value, Sum]:
        """A scalar base, defined outside `loop` if possible, and the offset from it in elements."""
        offset, axes = Sum(), tuple[int | None, ...](range(len(shape_of(pointer))))
        while is_tile(pointer):
            op = producer(pointer)
            if isinstance(op, AddPtr):
                offset += self._sum(op.offset, axes, 0)
            elif op and (inner := source_axes(op, axes)) is not None:
                axes = inner
            else:
                raise NotAffine("its pointers are not one base plus offsets")
            pointer = op.operands[0]
        while loop is not None and is_defined_in(pointer, loop) and (step := producer(pointer, AddPtr)):
            pointer, offset = step.pointer, offset + self._sum(step.offset, (), 0)
        return pointer, offset

    def scalar(self, value: ir.Value) -> Sum:
        return self._sum(value, (), 0)

    def mask(self, mask: ir.Value, found: Conditions, axes: Axes | None = None, depth: int = 0) -> Conditions:
        op, axes = producer(mask), tuple(range(len(shape_of(mask)))) if axes is None else axes
        if constant_of(mask) == 1 or (mask, axes) in found.read:
            return found
        found.read.add((mask, axes))
        if not is_tile(mask):
            found.uniform.append(mask)
        elif op is None or depth > _DEEPEST:
            raise NotAffine("its mask is not a set of bounds")
        elif (inner := source_axes(op, axes)) is not None:
            self.mask(op.operands[0], found, inner, depth + 1)
        elif applies(op, "andi"):
            for operand in op.operands:
                self.mask(operand, found, axes, depth + 1)
        elif isinstance(op, CompareIntegers) and (predicate := op.predicate)[0] == "s":
            low, high = (Index(side, self._sum(side, axes, depth)) for side in op.operands)
            sides = (low, high) if predicate[1] == "l" else (high, low)
            found.comparisons.append(Comparison(*sides, is_inclusive=predicate[2] == "e"))
        else:
            raise NotAffine("its mask is not a set of bounds")
        return found

    def _sum(self, value: ir.Value, axes: Axes, depth: int) -> Sum:
        if (value, axes) not in self._known:
            self._known[value, axes] = self._derive(value, axes, depth + 1)
        return self._known[value, axes]

    def _derive(self, value: ir.Value, axes: Axes, depth: int) -> Sum:
        if (number := constant_of(value)) is not None:
            return Sum.of(int(number))
        op = producer(value) if depth < _DEEPEST and bits_of(value) >= 32 else None

        def read(operand: ir.Value) -> Sum:
            return self._sum(operand, axes, depth)

        if (
            isinstance(op, Hint)
            and op.kind == "multiple_of"
            and not is_tile(value)
            and applies(producer(op.source), "divsi")
        ):
            return Sum.of(1, None, value)  # Reading through the hint would lose the alignment that it gives.
        if op and (inner := source_axes(op, axes)) is not None:
            source = self._sum(op.operands[0], inner, depth)
            if applies(op, "extsi") and is_tile(value):
                self.extended.append(Index(op.lhs, source))
            return source
        if applies(op, "addi", "subi"):
            return read(op.lhs) + read(op.rhs) if op.operator == "addi" else read(op.lhs) - read(op.rhs)
        if applies(op, "muli") and (is_tile(value) or constant_of(op.rhs) is not None):
            return read(op.lhs) * read(op.rhs)
        if applies(op, "shli") and 0 < (shift := constant_of(op.rhs) or 0) < 32:
            return read(op.lhs) * Sum.of(1 << int(shift))
        if not is_tile(value):
            return Sum.of(1, None, value)
        if isinstance(op, Arange):
            return Sum.of(op.start) + Sum.of(axes[0] is not None, axes[0])
        if isinstance(op, Select):
            self.mask(op.condition, self.assumed, axes, depth)
            return read(op.if_true)
        if applies(op, "remsi", "minsi") and not read(op.rhs).axes:
            index, limit = Index(op.lhs, read(op.lhs)), Index(op.rhs, read(op.rhs))
            self.assumed.comparisons.append(Comparison(index, limit, is_inclusive=op.operator == "minsi"))
            if op.operator == "remsi" and OPERAND_NOT_NEGATIVE not in op.attributes:
                self.assumed.comparisons.append(Comparison(Index(None, Sum()), index, is_inclusive=True))
            return index.sum
        raise NotAffine("its address is not a sum of strides times indices")


def _trip_stride(base: ir.Value, offset: Sum, loop: Op) -> Sum:
    """The constant by which pointers move on each trip, if that is all that changes; else zero."""
    if not isinstance(loop, For) or constant_of(loop.step) != 1 or is_defined_in(base, loop):
        return Sum()
    changing = [term for term in offset.terms if any(is_defined_in(factor, loop) for factor in term.factors)]
    return Sum.of(offset.terms[changing[0]]) if changing == [Term(None, (loop.index,))] else Sum()


def are_distinct(pointers: ir.Value, loop: Op | None = None) -> bool:
    """Whether no two of a tile's pointers can be equal. With a loop, those of all its trips count.

    A stride that is known only at run time may be zero, or so small that rows overlap.
    """
    reader = Reader()
    try:
        base, offset = reader.address(pointers, loop)
    except NotAffine:
        return False
    steps = [(offset.along(axis), extent) for axis, extent in enumerate(shape_of(pointers)) if extent > 1]
    if loop is not None:
        steps.append((_trip_stride(base, offset, loop), _MOST_TRIPS))
    known = sorted((abs(stride.number or 0), extent) for stride, extent in steps)
    is_nested = all(later >= stride * extent for (stride, extent), (later, _) in pairwise([(1, 1), *known]))
    return is_nested and reader.assumed == Conditions()

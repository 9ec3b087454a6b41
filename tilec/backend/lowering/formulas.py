"""Tiles without a layout, which are functions of their coordinates.

An element is computed when it is first wanted, in the block where its op stands. So a vector of eight elements costs
one address and one mask, and what a loop does not change is computed before the loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeGuard

from mlir import ir

from tilec.backend.lowering.arithmetic import constant_element, operator_for
from tilec.backend.lowering.context import Context, Operator, Tile, no_rule_for
from tilec.backend.lowering.emitter import Index
from tilec.backend.lowering.packing import constraint_of
from tilec.ir.declare import Op
from tilec.ir.ops import Arange, Broadcast, Permute, Rearrangement, Slice, Splat
from tilec.ir.traverse import applies, is_elementwise, producer
from tilec.ir.types import bits_of, is_tile, shape_of
from tilec.ir.upstream import CompareIntegers, Constant, For
from tilec.ir.upstream import Operator as OperatorName
from tilec.layout.registers import RegisterLayout, power_of_two_part, row_major_strides

_REPEATING: tuple[OperatorName, ...] = ("divsi", "divui", "shrsi", "shrui", "cmpi")
"""These can give runs of equal elements from operands that have none."""


class Coordinate(NamedTuple):
    origin: Index
    """What the thread's index adds."""
    offset: int
    aligned: int = 1
    """A power of two, below which `origin` and `offset` have no bit in common."""

    def first_of_run(self, run: int) -> "Coordinate":
        return self._replace(offset=self.offset - self.offset % min(run, self.aligned))


Position: TypeAlias = tuple[Coordinate, ...]


@dataclass(frozen=True, eq=False)
class Formula:
    op: Op
    depth: int
    inputs: list["Formula"]
    operator: Operator | None
    runs: list[int]
    """Along each axis, how many neighbours are equal. Only a thread's first of them is computed."""


def define_formula(lower: Context, op: Op) -> None:
    inputs = [lower[operand] for operand in op.operands if is_tile(operand)]
    operator = operator_for(lower, op) if is_elementwise(op) else None
    runs = [axis.constant for axis in lower.contiguity[op.result].axes] if applies(op, *_REPEATING) else []
    lower.values[op.result] = Formula(op, lower.emit.depth, inputs, operator, runs)


def distribute(lower: Context, formula: Formula, layout: RegisterLayout) -> Tile:
    origin = lower.thread_origin(layout)
    aligned = [n if n.bit_count() == 1 else power_of_two_part(layout.run(axis)) for axis, n in enumerate(layout.shape)]
    return Tile(layout.values, lambda point: _evaluate(lower, formula, tuple(map(Coordinate, origin, point, aligned))))


def element_at(lower: Context, formula: Formula, coordinates: Sequence[Index]) -> ir.Value:
    """Any element, computed in the current block. The formula must not slice, or reshape but for axes of 1."""
    return _evaluate(lower, formula, tuple(Coordinate(each, 0) for each in coordinates), hoists=False)


def _evaluate(lower: Context, root: Formula, position: Position, hoists: bool = True) -> ir.Value:
    emit = lower.emit
    if (value := emit.recall((root, position, hoists))) is not None:
        return value
    # Not recursive: an unrolled loop can chain thousands of ops.
    work = [(root, position, hoists)]
    while work:
        formula, at, _ = key = work[-1]
        if (value := emit.recall(key)) is None:
            inner = at if formula.operator else _source_position(lower, formula.op, at)
            inner = tuple(map(Coordinate.first_of_run, inner, formula.runs)) or inner
            keys = [(source, inner, hoists) for source in formula.inputs]
            inputs = list(map(emit.recall, keys))
            if missing := [each for each, known in zip(keys, inputs) if known is None]:
                work += missing
                continue
            with emit.outside(formula.depth if hoists else emit.depth), formula.op.location:
                value = emit.keep(key, _apply(lower, formula, at, inputs))
        work.pop()
    return value


def _apply(lower: Context, formula: Formula, at: Position, inputs: list[ir.Value]) -> ir.Value:
    op = formula.op
    if applies(op, "addi"):
        bases, displacements = zip(*(lower.emit.recall(("displaced", x)) or (x, 0) for x in inputs), strict=True)
        if any(displacements):
            return _displaced(lower, lower.emit.add(*bases), sum(displacements))
    if applies(op, "extsi") and bits_of(op.lhs) == 32 and formula.operator:
        lower.emit.keep(("narrow", wide := formula.operator(*inputs)), inputs[0])
        return wide
    if _is_equality(op) and (found := _equals_scalar(lower, op, inputs)):
        return found
    # LLVM would rewrite it to compare the loop's index with one value per element, each held in a register.
    if _is_equality(op) and isinstance(op.parent, For):
        inputs = [_opaque(lower, value) for value in inputs]
    if formula.operator:
        return formula.operator(*inputs)
    if isinstance(op, Arange):
        return _displaced(lower, at[0].origin, at[0].offset + op.start)
    if isinstance(op, Constant):
        return constant_element(lower, op)
    return lower.scalar(op.scalar) if isinstance(op, Splat) else inputs[0]


def _is_equality(op: Op) -> TypeGuard[CompareIntegers]:
    return isinstance(op, CompareIntegers) and op.predicate in ("eq", "ne") and bits_of(op.lhs) >= 32


def _equals_scalar(lower: Context, op: CompareIntegers, inputs: list[ir.Value]) -> ir.Value | None:
    """`base + 3 == label` becomes `label - base == 3`, in 32 bits where the index has no more: one instruction."""
    index, scalar = reversed(inputs) if producer(op.lhs, Splat) else inputs
    emit, narrow = lower.emit, lower.emit.recall(("narrow", index))
    displaced = emit.recall(("displaced", narrow or index))
    if not displaced or emit.number(scalar) is not None or not any(producer(each, Splat) for each in op.operands):
        return None
    base, displacement = displaced
    if narrow is None:
        gap = emit.arith("subi", scalar, base)
    else:
        low = emit.pure("arith.trunci", [scalar], emit.i32)
        fits = emit.compare("eq", emit.pure("arith.extsi", [low], emit.i64), scalar)
        # A scalar that does not fit gets a gap with another sign than the displacement's, which cannot be equal to it.
        gap = emit.select(fits, emit.arith("subi", low, base), 0 if displacement & 2**31 else -1)
    return emit.compare(op.predicate, _opaque(lower, gap), displacement)


def _opaque(lower: Context, value: ir.Value) -> ir.Value:
    emit, kind = lower.emit, constraint_of(value.type)
    text = f"mov.b{bits_of(value)} $0, $1;"
    return emit.remember(("opaque", value), lambda: emit.ptx(text, [f"={kind}", kind], [value], [value.type], True)[0])


def _displaced(lower: Context, base: Index, displacement: int) -> ir.Value:
    """The constant is added last, or each element would hold a register of its own throughout a loop."""
    value = lower.emit.value(lower.emit.add(base, displacement))
    if isinstance(base, ir.Value):
        lower.emit.remember(("displaced", value), lambda: (base, displacement))
    return value


def _source_position(lower: Context, op: Op, at: Position) -> Position:
    if isinstance(op, Splat | Arange | Constant):
        return ()
    if not isinstance(op, Rearrangement):
        raise no_rule_for(op)
    emit, before, after = lower.emit, shape_of(op.source), shape_of(op.result)
    if isinstance(op, Broadcast):
        return tuple(place if extent > 1 else Coordinate(0, 0) for place, extent in zip(at, before, strict=True))
    if isinstance(op, Permute):
        return tuple(at[op.order.index(axis)] for axis in range(len(at)))
    with emit.outside(lower.team.depth):
        if isinstance(op, Slice):
            axis, step = op.axis, op.step
            place = Coordinate(emit.mul(at[axis].origin, step), at[axis].offset * step + op.start)
            return (*at[:axis], place, *at[axis + 1 :])
        if [extent for extent in before if extent > 1] == [extent for extent in after if extent > 1]:
            places = iter(place for place, extent in zip(at, after, strict=True) if extent > 1)
            return tuple(next(places) if extent > 1 else Coordinate(0, 0) for extent in before)
        strides = row_major_strides(after)
        flat = emit.add(
            *(emit.mul(part, stride) for place, stride in zip(at, strides, strict=True) for part in place[:2])
        )
        return tuple(
            Coordinate(emit.rem(emit.div(flat, s), n), 0)
            for s, n in zip(row_major_strides(before), before, strict=True)
        )

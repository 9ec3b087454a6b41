"""Masks on a tile of floats, however they are spelt, and a test for the tiles that they leave alone."""

from functools import reduce
from typing import NamedTuple

from mlir import ir

from tilec.analysis.affine import Comparison, Conditions, Index, NotAffine, Reader
from tilec.analysis.corner import Corner
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.rewrite import clone
from tilec.ir.traverse import applies, constant_of, producer, scalar_behind
from tilec.ir.types import bits_of, is_float, is_tile, shape_of
from tilec.ir.upstream import Select


class Mask(NamedTuple):
    """`where(m, x, fill)`, `where(m, fill, x)` or `x + where(m, 0, fill)`."""

    op: Op
    kept: ir.Value
    condition: ir.Value
    keeps_where: bool
    """The value of the condition at the elements that it leaves alone."""

    def applied_to(self, tile: ir.Value) -> ir.Value:
        """Builds the same mask on another tile. A bias that it adds is built again too."""
        copies = {self.kept: tile}
        for operand in self.op.operands:
            if operand != self.kept and applies(self.op, "addf") and (bias := producer(operand, Select)):
                clone(bias, copies)
        return clone(self.op, copies).result


def mask_of(op: Op | None, may_drop_zero: bool) -> Mask | None:
    """Adding zero changes only the sign of a zero. `may_drop_zero` says that this does not matter."""
    if isinstance(op, Select) and is_float(op.result) and is_tile(op.result):
        keeps_where = is_tile(scalar_behind(op.if_true))
        return Mask(op, op.if_true if keeps_where else op.if_false, op.condition, keeps_where)
    if applies(op, "addf") and may_drop_zero:
        for kept, bias in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
            if (where := producer(bias, Select)) and 0 in map(constant_of, (where.if_true, where.if_false)):
                return Mask(op, kept, where.condition, constant_of(where.if_true) == 0)
    return None


def leaves_alone(mask: Mask) -> ir.Value | None:
    """Builds a scalar that is true only if the mask changes no element. None unless it is made of bounds on indices.

    Testing the element that is nearest to failing a comparison decides for the whole tile.
    """
    reader, corner, shape = Reader(), Corner(), shape_of(mask.condition)
    try:
        found = reader.mask(mask.condition, Conditions())
        comparisons, tests = found.comparisons, list(found.uniform)
        if reader.assumed != Conditions() or not comparisons:
            return None
        if not mask.keeps_where:  # A conjunction is false everywhere if its first part is.
            low, high, is_inclusive = comparisons[0]
            comparisons, tests = [Comparison(high, low, not is_inclusive)], []
        for comparison in comparisons:
            (low_fall, low_rise), (high_fall, high_rise) = (_reach(side, shape) for side in comparison[:2])
            tests.append(corner.holds(comparison, margin=low_rise + high_fall))
            # Only the outward directions can overflow: inwards, the test above keeps each side short of the other.
            tests += _stays_in_type(corner, comparison.low, low_fall, 0)
            tests += _stays_in_type(corner, comparison.high, 0, high_rise)
        for index in reader.extended:
            tests += _stays_in_type(corner, index, *_reach(index, shape))
    except NotAffine:
        return None
    return reduce(lambda a, b: builder.arith("andi", a, b), tests)


def _reach(index: Index, shape: tuple[int, ...]) -> tuple[int, int]:
    """How far below and above its first element the others lie."""
    slopes = [index.sum.along(axis).number for axis in range(len(shape))]
    spans = [slope * (extent - 1) for slope, extent in zip(slopes, shape, strict=True) if slope is not None]
    if None in slopes or index.tile is None or sum(map(abs, spans)) >= 2 ** (bits_of(index.tile) - 1):
        raise NotAffine("its indices do not step by small constants")
    return -sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)


def _stays_in_type(corner: Corner, index: Index, fall: int, rise: int) -> list[ir.Value]:
    assert index.tile is not None
    first, half = corner.of(index.tile), 2 ** (bits_of(index.tile) - 1)
    tests = [("sge", fall - half)] * bool(fall) + [("slt", half - rise)] * bool(rise)
    return [builder.compare(predicate, first, limit) for predicate, limit in tests]

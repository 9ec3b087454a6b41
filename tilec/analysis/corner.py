"""Builds the first element (the *corner*) of an affine tile as a scalar, with the kernel's own operations and widths.

A sum that the compiler rearranged could overflow where the kernel's does not: `i <= n` is not `i < n + 1` for the
largest `n`. So values come from here, and two of them are subtracted only once they are known to be in order.
"""

from mlir import ir

from tilec.analysis.affine import Comparison
from tilec.ir import builder
from tilec.ir.declare import Op
from tilec.ir.ops import AddPtr, Arange
from tilec.ir.traverse import applies, constant_of, owner_of
from tilec.ir.types import element_of, is_tile
from tilec.ir.upstream import Select


class Corner:
    """Builds at the current insertion point. As in `Reader`, an index that wraps or is clamped does neither."""

    def __init__(self) -> None:
        self._built: dict[ir.Value, ir.Value] = {}

    def of(self, tile: ir.Value) -> ir.Value:
        work = [tile]  # Not recursive: an unrolled loop can advance a pointer thousands of times.
        while work:
            value = work[-1]
            if missing := [source for source in _inputs(value) if source not in self._built]:
                work += missing
            elif work.pop() not in self._built:
                self._built[value] = _first(value, [self._built[source] for source in _inputs(value)])
        return self._built[tile]

    def sides(self, comparison: Comparison) -> tuple[ir.Value, ir.Value]:
        assert comparison.high.tile is not None
        high = self.of(comparison.high.tile)
        return builder.constant(0, high.type) if comparison.low.tile is None else self.of(comparison.low.tile), high

    def holds(self, comparison: Comparison, margin: int = 0) -> ir.Value:
        """Whether it holds for the first element, and would if the two sides were closer by `margin`."""
        low, high = self.sides(comparison)
        is_in_order = builder.compare("sle" if comparison.is_inclusive else "slt", low, high)
        if not margin:
            return is_in_order
        has_room = builder.compare(
            "uge" if comparison.is_inclusive else "ugt", builder.arith("subi", high, low), margin
        )
        return builder.arith("andi", is_in_order, has_room)

    def count(self, comparison: Comparison, most: int, otherwise: int) -> ir.Value:
        """How many elements satisfy an upper bound, as an i32 of at most `most`; `otherwise` if none does."""
        (low, high), extra = self.sides(comparison), int(comparison.is_inclusive)
        distance = builder.arith("minui", builder.arith("subi", high, low), most - extra)
        count = builder.arith("addi", builder.resize(distance, builder.constant(0).type), extra)
        return builder.select(self.holds(comparison), count, otherwise)


def _computes(op: Op) -> bool:
    """Any other op that `Reader` takes passes an operand on."""
    return isinstance(op, AddPtr) or applies(op, "addi", "subi", "muli", "shli", "extsi")


def _inputs(value: ir.Value) -> list[ir.Value]:
    if not is_tile(value) or constant_of(value) is not None:
        return []
    op = owner_of(value)
    return [op.if_true] if isinstance(op, Select) else list(op.operands)[: None if _computes(op) else 1]


def _first(value: ir.Value, inputs: list[ir.Value]) -> ir.Value:
    if not is_tile(value):
        return value
    op = owner_of(value)
    if not inputs:
        return builder.constant(op.start if isinstance(op, Arange) else constant_of(value) or 0, element_of(value))
    return builder.value(op.name, inputs, element_of(value)) if _computes(op) else inputs[0]

"""Reduces across the lanes of a warp, by a butterfly of shuffles.

Lanes that reduce several items together can halve them at each step: each keeps one half, and sends the other to its
partner. That takes about one shuffle for each item, in place of one for each item and step, and gives the same bits.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from mlir import ir

from tilec.analysis.combiners import commutes, sole_operator
from tilec.backend.lowering.context import FULL_MASK, Context
from tilec.backend.lowering.emitter import Index
from tilec.layout.registers import power_of_two_part
from tilec.targets import WARP_SIZE

Item: TypeAlias = Sequence[ir.Value]
"""One element of each operand."""
Combine: TypeAlias = Callable[[Item, Item], Item]

_REDUX = {
    "addi": "add.s32", "maxsi": "max.s32", "minsi": "min.s32", "maxui": "max.u32", "minui": "min.u32",
    "andi": "and.b32", "ori": "or.b32", "xori": "xor.b32",
}  # fmt: skip
_LEAST_SHUFFLES_TO_GATHER = 3
"""With fewer for each item, the selects, and the shuffles that gather the results, cost what halving saves."""


class Butterfly:
    """`bits` are those of a lane's number in which the lanes that reduce together differ."""

    def __init__(self, lower: Context, combiner: ir.Block, combine: Combine, bits: Sequence[int]) -> None:
        self._lower, self._combiner, self._combine, self._bits = lower, combiner, combine, bits
        self._commutes = commutes(combiner)

    def all_reduce(self, items: list[Item]) -> list[Item]:
        """Every lane gets every result."""
        emit, bits = self._lower.emit, self._bits
        is_whole_warp = sum(bits) == WARP_SIZE - 1 and items[0][0].type == emit.i32
        if is_whole_warp and (operation := _REDUX.get(sole_operator(self._combiner) or "")):
            text = f"redux.sync.{operation} $0, $1, {FULL_MASK};"
            return [emit.ptx(text, ["=r", "r"], item, [emit.i32]) for item in items]
        halvings = self.halvings(len(items)) if len(bits) + (not self._commutes) >= _LEAST_SHUFFLES_TO_GATHER else 0
        kept = self.reduce_scatter(items, halvings)
        if not bits or (self._commutes and not halvings):
            return kept
        holders: list[Index] = [emit.arith("andi", self._lower.lane, ~sum(bits))]
        for bit in bits[:halvings]:
            holders = [emit.add(holder, offset) for holder in holders for offset in (0, bit)]
        return [self._shuffled(item, holder, "idx") for holder in holders for item in kept]

    def halvings(self, count: int) -> int:
        return min(power_of_two_part(count).bit_length() - 1, len(self._bits))

    def reduce_scatter(self, items: list[Item], halvings: int) -> list[Item]:
        """A lane keeps the second half where it has the bit.

        If the combiner does not commute, only the lanes with none of the later bits have the results.
        """
        emit = self._lower.emit
        for bit in self._bits[:halvings]:
            is_upper, half = emit.compare("ne", emit.arith("andi", self._lower.lane, bit), 0), len(items) // 2
            items = [self._traded(*pair, bit, is_upper) for pair in zip(items[:half], items[half:], strict=True)]
        return [self._across(item, self._bits[halvings:]) for item in items]

    def _across(self, item: Item, bits: Sequence[int]) -> Item:
        for bit in bits:
            item = self._combine(item, self._shuffled(item, bit, "bfly"))
        return item

    def _traded(self, first: Item, second: Item, bit: int, is_upper: ir.Value) -> Item:
        def by_lane(upper: Item, lower: Item) -> Item:
            return [self._lower.emit.select(is_upper, *pair) for pair in zip(upper, lower, strict=True)]

        received = self._shuffled(by_lane(first, second), bit, "bfly")
        if self._commutes:
            return self._combine(by_lane(second, first), received)
        return self._combine(by_lane(received, first), by_lane(second, received))

    def _shuffled(self, item: Item, lane: Index, kind: str) -> Item:
        return [self._lower.shuffle(value, lane, kind) for value in item]

"""Matches dimensions symbolically: what an operator demands of the Booleans "p splits this dimension".

Dimensions that an operator lines up have one name, which is how their Booleans are equated. What else is known of one
parallel dimension is a truth table: an integer with a bit for each set of axes that it might split.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilec.superopt.terms import Axes


class Facts(NamedTuple):
    """Two truth tables, for one tensor and one parallel dimension."""

    allowed: int
    """The mappings under which its operators fit together."""
    partial: int
    """The mappings under which it is only a partial result of a reduction."""


class Operand(NamedTuple):
    facts: Facts
    is_maximum: bool
    """No operator may be applied to a partial maximum, although some may to a partial sum."""


class Tables:
    def __init__(self, axes: Axes) -> None:
        names = sorted(axes)
        self._sets = [
            frozenset(axis for bit, axis in enumerate(names) if index >> bit & 1) for index in range(1 << len(names))
        ]
        self._counted: dict[Axes, tuple[int, int]] = {}
        self.size = len(self._sets)
        self.free = Facts((1 << self.size) - 1, 0)

    def cut(self, axes: Axes) -> int:
        return self._count(axes)[0]

    def splitting(self, axes: Axes) -> int:
        """A parallel dimension splits at most one dimension of a tensor."""
        return self._count(axes)[1]

    def solutions(self, table: int) -> Iterator[Axes]:
        return (axes for index, axes in enumerate(self._sets) if table >> index & 1)

    def apply(self, op: str, axis: str | None, axes: Axes, operands: Sequence[Operand]) -> Facts:
        """The facts about an operator's result. It works over `axes`, and reduces `axis`."""
        allowed = self.splitting(axes)
        for each in operands:
            allowed &= each.facts.allowed & ~(each.facts.partial if each.is_maximum else 0)
        first, last = operands[0].facts.partial, operands[-1].facts.partial
        if op in ("add", "subtract"):
            allowed &= ~(first ^ last)
        elif op in ("multiply", "matmul"):
            allowed &= ~(first & last)
        elif op != "sum":
            allowed &= ~last
        # A parallel dimension that leaves a partial result cannot also split one of its axes.
        allowed &= ~((first | last) & self.cut(axes))
        partial = first | last | (self.cut(frozenset([axis])) if axis else 0)
        return Facts(allowed, partial & allowed)

    def _count(self, axes: Axes) -> tuple[int, int]:
        if axes not in self._counted:
            counts = [len(axes & each) for each in self._sets]
            some = sum(1 << index for index, count in enumerate(counts) if count > 0)
            self._counted[axes] = some, sum(1 << index for index, count in enumerate(counts) if count <= 1)
        return self._counted[axes]

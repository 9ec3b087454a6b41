"""A symbolic graph: block operators, and which axes each parallel dimension splits. It holds no sizes."""

from dataclasses import dataclass

from tilec.superopt.terms import Axes, Term, View, walk


@dataclass(frozen=True)
class Graph:
    root: Term
    grid: Axes
    """Axes that each have a grid dimension of their own. They have no order, so one graph stands for any."""
    loop: Axes = frozenset()
    """Axes that the loop steps along, reading one tile in each trip."""
    split: Axes = frozenset()
    """Reduced axes that one more grid dimension splits. A second kernel merges what its blocks leave."""

    @property
    def operators(self) -> int:
        return sum(bool(term.args) for term in walk(self.root))

    def __str__(self) -> str:
        parts = {"grid": self.grid, "loop": self.loop, "split": self.split}
        return "; ".join(f"{name} {', '.join(sorted(axes))}" for name, axes in parts.items() if axes) or "one block"


@dataclass(frozen=True)
class Piece:
    """A part of a program whose result goes to memory, and graphs that each compute it."""

    target: Term
    result: View
    graphs: tuple[Graph, ...]


Plan = tuple[Piece, ...]
"""Computes the whole program, in order."""

"""Tensor expressions over named axes: the one notation of programs, block graphs and kernels.

Operands line up by the names of their axes, so a transpose or a broadcast is no operator.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

Axes = frozenset[str]

READS = ("load", "stream")
"""A load reads all of a block's share of an array. A stream reads one step of it in each trip of the loop."""
UNARY = ("exp", "square", "sqrt", "silu", "gelu", "relu")
BINARY = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
FOLDS = ("sum", "max")
ACCUMULATORS = {"accumulate": "sum", "accumulate_max": "max"}
"""Each combines its operand over the trips of the loop."""
MERGES = {"merge": "sum", "merge_max": "max"}
"""Each combines its operand over the blocks that share a reduction, and so belongs to a second kernel."""


class View(NamedTuple):
    """An array, with a name for each dimension. None stands for one of extent 1."""

    array: str
    axes: tuple[str | None, ...]

    @property
    def named(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.axes if axis)


class Stage(enum.IntEnum):
    BEFORE = 0
    LOOP = 1
    AFTER = 2
    SECOND = 3
    """In the second kernel."""


class Term:
    """Equal terms are one object. `detail` is a read's view, a constant's value, an extent's or a reduction's axis."""

    __slots__ = ("__weakref__", "args", "axes", "detail", "op", "stage")
    _made: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Term]] = weakref.WeakValueDictionary()

    op: str
    args: tuple[Term, ...]
    detail: Any
    axes: Axes
    stage: Stage

    def __new__(cls, op: str, *args: Term, detail: Any = None) -> Term:
        key = op, args, detail.hex() if isinstance(detail, float) else detail  # -0.0 is not 0.0.
        if (term := cls._made.get(key)) is not None:
            return term
        term = super().__new__(cls)
        term.op, term.args, term.detail = op, args, detail
        term.axes = frozenset(detail.named) if op in READS else spanned(term) - {term.reduced_axis}
        term.stage = stage_of(op, [arg.stage for arg in args])
        return cls._made.setdefault(key, term)

    @property
    def reduced_axis(self) -> str | None:
        return self.detail if self.args else None

    def with_args(self, args: Iterable[Term]) -> Term:
        return Term(self.op, *args, detail=self.detail)

    def __repr__(self) -> str:
        if self.op in READS:
            return f"{self.op} {self.detail.array}[{', '.join(self.detail.named)}]"
        if self.op in BINARY:
            return f"({self.args[0]} {BINARY[self.op]} {self.args[1]})"
        if self.op == "constant":
            return f"{self.detail:g}"
        return f"{self.op}({', '.join(map(str, filter(None, [self.detail, *self.args])))})"


def stage_of(op: str, operand_stages: list[Stage]) -> Stage:
    if op == "stream":
        return Stage.LOOP
    if op.startswith("accumulate"):
        return Stage.AFTER
    return Stage.SECOND if op in MERGES else max(operand_stages, default=Stage.BEFORE)


def spanned(term: Term) -> Axes:
    """The axes that its operator works over, including one that it reduces."""
    return term.axes if term.op in READS else frozenset().union(*(arg.axes for arg in term.args))


def walk(*roots: Term) -> list[Term]:
    """Each distinct subterm, after its operands."""
    seen: dict[Term, None] = {}
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        term, is_ready = pending.pop()
        if is_ready:
            seen[term] = None
        elif term not in seen:
            pending += [(term, True), *((arg, False) for arg in reversed(term.args))]
    return list(seen)


def rebuild(root: Term, change: Callable[[Term, Term], Term]) -> Term:
    """From the leaves up. `change` gets each subterm as it was, and with its operands changed."""
    changed: dict[Term, Term] = {}
    for term in walk(root):
        changed[term] = change(term, term.with_args(changed[arg] for arg in term.args))
    return changed[root]


def views_in(*roots: Term) -> list[View]:
    return list(dict.fromkeys(term.detail for term in walk(*roots) if term.op in READS))


def reduced_in(*roots: Term) -> Axes:
    return frozenset(axis for term in walk(*roots) if (axis := term.reduced_axis))


def is_number(term: Term) -> bool:
    """Whether its value follows from the shapes alone."""
    return not term.axes and not views_in(term)


def extent_symbol(axis: str) -> str:
    """Axes that must be equally long share a first letter, as `j` and `j1` do."""
    return axis[0]

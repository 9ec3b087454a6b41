"""Turns a graph into its one or two kernels, and keeps exponentials finite on the way.

A tensor that comes from an exponential is carried as `mantissa * exp(shift)`. Before a sum, the shift is levelled to
its maximum along that axis: a running maximum in the loop, and one over all blocks in a second kernel. A quotient
cancels equal shifts. That makes the online softmax out of the plain one, but knows nothing of softmax.

A sum that weights the exponentials is levelled only where `Levelling` allows it. Elsewhere it takes them as they are.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tilec.superopt.graph import Graph
from tilec.superopt.terms import MERGES, Axes, Stage, Term, View, extent_symbol, views_in, walk

SPLIT = "z"
"""The axis of partial results that tells the blocks of a split reduction apart."""
_ZERO, _ONE = Term("constant", detail=0.0), Term("constant", detail=1.0)


@dataclass(frozen=True)
class Kernel:
    """Has three operators that graphs lack.

    `running_max(x)` is the maximum of this trip and those before. `accumulate_faded(x, running)` scales its total
    down whenever that grows. `finite(x)` raises -inf to the lowest float.
    """

    stores: tuple[tuple[View, Term], ...]
    grid: Axes = frozenset()
    loop: Axes = frozenset()
    split: Axes = frozenset()

    @functools.cached_property
    def terms(self) -> list[Term]:
        """In the order that they run."""
        return sorted(walk(*(term for _, term in self.stores)), key=lambda term: term.stage)

    @functools.cached_property
    def users(self) -> dict[Term, list[Term]]:
        return {term: [user for user in self.terms if term in user.args] for term in self.terms}

    @functools.cached_property
    def reads(self) -> list[View]:
        return views_in(*(term for _, term in self.stores))

    @functools.cached_property
    def axes(self) -> list[str]:
        return sorted({axis for view in self.reads for axis in view.named})


class Levelling(NamedTuple):
    """What `exponentials.py` found in a program. A graph may rearrange an exponent, so each is known by its arrays."""

    allowed: frozenset[tuple[frozenset[str], str]]
    """Exponentials, each with the symbol of an axis along which the program itself scales it to at most 1."""
    bare: frozenset[frozenset[str]]
    """Exponentials that the program uses unscaled."""

    def allows(self, exponent: Term, axis: str) -> bool:
        arrays = arrays_in(exponent)
        is_allowed = any(arrays <= own and symbol == extent_symbol(axis) for own, symbol in self.allowed)
        return is_allowed and not any(arrays <= other for other in self.bare)


def arrays_in(term: Term) -> frozenset[str]:
    return frozenset(view.array for view in views_in(term))


class _Scaled(NamedTuple):
    mantissa: Term
    shift: Term | None = None

    def plain(self) -> Term:
        return _product(self.mantissa, Term("exp", self.shift)) if self.shift else self.mantissa

    def levelled(self, shift: Term) -> "_Scaled":
        assert self.shift
        return _Scaled(_Scaled(self.mantissa, Term("subtract", self.shift, shift)).plain(), shift)


@functools.lru_cache(1024)
def lower(graph: Graph, result: View, levelling: Levelling) -> tuple[Kernel, ...]:
    lowering = _Lowering(graph, result, levelling)
    last = ((result, lowering.scaled[graph.root].plain()),)
    if not lowering.partials:
        return (Kernel(last, graph.grid, graph.loop),)
    partials = tuple((view, term) for term, view in lowering.partials.items())
    grid = graph.grid & frozenset().union(*(term.axes for term in lowering.partials))
    return Kernel(partials, grid, graph.loop, graph.split), Kernel(last, graph.grid)


class _Lowering:
    def __init__(self, graph: Graph, result: View, levelling: Levelling) -> None:
        self._loop, self._order, self._levelling = graph.loop, result.named, levelling
        self.partials: dict[Term, View] = {}
        self.scaled: dict[Term, _Scaled] = {}
        for term in walk(graph.root):
            self.scaled[term] = self._lowered(term, [self.scaled[arg] for arg in term.args])

    def _lowered(self, term: Term, args: list[_Scaled]) -> _Scaled:
        op = term.op
        if op == "exp":
            return _Scaled(_ONE, args[0].plain())
        if op in ("sum", "matmul"):
            return self._summed(op, term.detail, [self._for_sum(arg, [term.detail], op == "matmul") for arg in args])
        if op == "multiply":
            return _Scaled(_product(args[0].mantissa, args[1].mantissa), _total_shift(args))
        if op == "divide":
            return _quotient(*args)
        if op == "accumulate":
            return _accumulated(self._for_sum(args[0], self._loop & term.axes))
        if op == "merge":
            mantissa, shift = args[0]
            return self._summed("sum", SPLIT, [_Scaled(self._passed_on(mantissa), shift and self._passed_on(shift))])
        if op in MERGES:
            return _Scaled(Term("max", self._passed_on(args[0].plain()), detail=SPLIT))
        if op in ("add", "subtract") and args[0].shift is args[1].shift:
            return _Scaled(term.with_args(arg.mantissa for arg in args), args[0].shift)
        return _Scaled(term.with_args(arg.plain() for arg in args))

    def _for_sum(self, operand: _Scaled, axes: Iterable[str], has_weights: bool = False) -> _Scaled:
        """The operand for a sum. It becomes a plain value if subtracting a maximum could flush terms that count."""
        shift = operand.shift
        if shift is None or (operand.mantissa is _ONE and not has_weights):
            return operand
        is_safe = all(self._levelling.allows(shift, axis) for axis in axes if axis in shift.axes)
        return operand if is_safe else _Scaled(operand.plain())

    def _summed(self, op: str, axis: str, args: list[_Scaled]) -> _Scaled:
        level = []
        for arg in args:
            if arg.shift and axis in arg.shift.axes:
                is_running = axis in self._loop and arg.shift.stage == Stage.LOOP
                arg = arg.levelled(Term("running_max" if is_running else "finite", Term("max", arg.shift, detail=axis)))
            level.append(arg)
        return _Scaled(Term(op, *(arg.mantissa for arg in level), detail=axis), _total_shift(level))

    def _passed_on(self, term: Term) -> Term:
        """Stores a value in the first kernel, and gives the term that loads it in the second."""
        axes = (SPLIT, *sorted(term.axes - set(self._order)), *(axis for axis in self._order if axis in term.axes))
        return Term("load", detail=self.partials.setdefault(term, View(f"partial{len(self.partials)}", axes)))


def _product(first: Term, second: Term) -> Term:
    return second if first is _ONE else first if second is _ONE else Term("multiply", first, second)


def _total_shift(args: list[_Scaled]) -> Term | None:
    shifts = [arg.shift for arg in args if arg.shift]
    return Term("add", *shifts) if len(shifts) == 2 else next(iter(shifts), None)


def _quotient(top: _Scaled, bottom: _Scaled) -> _Scaled:
    mantissa = top.mantissa if bottom.mantissa is _ONE else Term("divide", top.mantissa, bottom.mantissa)
    if bottom.shift is None:
        return _Scaled(mantissa, top.shift)
    if top.shift is bottom.shift:
        return _Scaled(mantissa)
    quotient = _Scaled(mantissa, Term("subtract", top.shift or _ZERO, bottom.shift))
    return _Scaled(quotient.plain()) if top.shift else quotient


def _accumulated(share: _Scaled) -> _Scaled:
    if share.shift is None or share.shift.stage != Stage.LOOP:
        return _Scaled(Term("accumulate", share.mantissa), share.shift)
    mantissa, running = share if share.shift.op == "running_max" else share.levelled(Term("running_max", share.shift))
    assert running
    return _Scaled(Term("accumulate_faded", mantissa, running), Term("accumulate_max", running))

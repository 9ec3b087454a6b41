"""Writes what a graph's blocks compute together as one term, with its parallel operators, for the prover."""

from tilec.superopt.graph import Graph
from tilec.superopt.terms import ACCUMULATORS, MERGES, Axes, Stage, Term

_ACROSS = {"sum": "red", "max": "top"}


def parallel_term(graph: Graph) -> Term:
    """No size appears in it, so a proof holds for all."""
    is_split = graph.root.stage == Stage.SECOND
    return _Kernel(graph, "grid", has_split=False, first=_Kernel(graph, "first", True) if is_split else None).stored(
        graph.root
    )


class _Kernel:
    def __init__(self, graph: Graph, name: str, has_split: bool, first: "_Kernel | None" = None) -> None:
        self._graph, self._has_split, self._first = graph, has_split, first
        self._grid = {axis: f"{name} {axis}" for axis in sorted(graph.grid)}
        self._tiles: dict[Term, Term] = {}

    def stored(self, term: Term) -> Term:
        """The array that the blocks write. Where they do not split it, the first writes it."""
        whole = self._tile(term)
        for axis, dimension in reversed(self._grid.items()):
            op, detail = ("comb", (axis, dimension)) if axis in term.axes else ("pick", (dimension,))
            whole = Term(op, whole, detail=detail)
        return whole

    def _tile(self, term: Term) -> Term:
        if term not in self._tiles:
            self._tiles[term] = self._new_tile(term)
        return self._tiles[term]

    def _new_tile(self, term: Term) -> Term:
        if term.op in MERGES and self._first:
            partials = self._over_grid(self._first.stored(term.args[0]), term.axes)
            return Term(_ACROSS[MERGES[term.op]], partials, detail=("split ",))
        if term.op in ACCUMULATORS:
            return Term(_ACROSS[ACCUMULATORS[term.op]], self._in_loop(term.args[0]), detail=("loop ",))
        if term.args:
            return term.with_args(map(self._in_loop if term.stage == Stage.LOOP else self._tile, term.args))
        tile = Term("load", detail=term.detail) if term.op == "stream" else term
        if self._has_split:
            tile = _shared(tile, term.axes & self._graph.split, "split ")
        tile = self._over_grid(tile, term.axes)
        return _shared(tile, term.axes & self._graph.loop, "loop ") if term.op == "stream" else tile

    def _in_loop(self, term: Term) -> Term:
        return self._tile(term) if term.stage == Stage.LOOP else Term("repl", self._tile(term), detail=("loop ",))

    def _over_grid(self, tile: Term, axes: Axes) -> Term:
        for axis, dimension in self._grid.items():
            tile = _shared(tile, axes & {axis}, dimension)
        return tile


def _shared(tile: Term, cut: Axes, dimension: str) -> Term:
    for axis in sorted(cut):
        tile = Term("part", tile, detail=(axis, dimension))
    return tile if cut else Term("repl", tile, detail=(dimension,))

"""Keeps the graphs that are about as accurate as the function, which a proof over the reals cannot tell."""

from collections.abc import Collection
from dataclasses import replace

from tilec import dtypes
from tilec.superopt.graph import Graph, Piece
from tilec.superopt.search import Findings
from tilec.superopt.terms import ACCUMULATORS, MERGES, Term, is_number, rebuild, walk


def as_accurate(findings: Findings, converted: Collection[str] = ()) -> Findings:
    """A plan is dropped if that leaves one of its pieces with no graph.

    `converted` names the inputs whose type is not that of the matmuls.
    """

    def is_accurate(graph: Graph, target: Term) -> bool:
        found, written = _whole(graph.root), _whole(target)
        # (x - mean) @ w loses its digits as x @ w - mean @ w, where x is near its mean.
        if not _reduced_sums(written) <= set(walk(found)):
            return False
        # (x * gain) @ w / norm overflows in fp16 where (x / norm * gain) @ w does not.
        return findings.program.dtype != dtypes.float16 or _rounded(found, converted) <= _rounded(written, converted)

    def filtered(piece: Piece) -> Piece:
        return replace(piece, graphs=tuple(graph for graph in piece.graphs if is_accurate(graph, piece.target)))

    plans = (tuple(map(filtered, plan)) for plan in findings.plans)
    return replace(findings, plans=tuple(plan for plan in plans if all(piece.graphs for piece in plan)))


def _whole(root: Term) -> Term:
    """As it would be with no loop and no split, and with the operands of sums and products in one order."""

    def whole(_: Term, term: Term) -> Term:
        if term.op in ACCUMULATORS or term.op in MERGES:
            return term.args[0]
        if term.op in ("add", "multiply", "matmul"):
            return term.with_args(sorted(term.args, key=repr))
        return Term("load", detail=term.detail) if term.op == "stream" else term

    return rebuild(root, whole)


def _reduced_sums(root: Term) -> set[Term]:
    """The sums and differences of arrays whose elements are then reduced."""
    return {
        term
        for reduction in walk(root)
        for term in (walk(*reduction.args) if reduction.reduced_axis else ())
        if term.op in ("add", "subtract") and reduction.reduced_axis in term.axes and not any(map(is_number, term.args))
    }


def _rounded(root: Term, converted: Collection[str]) -> set[Term]:
    """The operands of its matmuls that are computed or converted."""
    operands = (arg for term in walk(root) if term.op == "matmul" for arg in term.args)
    return {arg for arg in operands if arg.args or (arg.op == "load" and arg.detail.array in converted)}

"""Cuts a program into pieces, each of whose results goes to memory."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from tilec import dtypes
from tilec.ops.operands import Operand, dense
from tilec.runtime.machine import machine_for
from tilec.superopt.evaluation import shape_of
from tilec.superopt.graph import Graph, Piece, Plan
from tilec.superopt.program import RESULT, Program
from tilec.superopt.terms import READS, Term, View, is_number, rebuild, walk
from tilec.superopt.tiling import Setting


def cut(target: Term, result: View, cuts: Collection[Term]) -> list[tuple[Term, View]]:
    """What each piece computes, and where it puts that."""
    pieces, place = [], {term: index for index, term in enumerate(walk(target))}
    suffix = "" if result.array == RESULT else f"_of_{result.array}"

    def stored(original: Term, term: Term) -> Term:
        if original not in cuts or original is target:
            return term
        pieces.append((term, View(f"tmp{place[original]}{suffix}", tuple(sorted(term.axes)))))
        return Term("load", detail=pieces[-1][1])

    last = rebuild(target, stored)
    return [*pieces, (last, result)]


def operators_of(target: Term) -> list[Term]:
    return [term for term in walk(target) if term.args and not is_number(term)]


def natural_cuts(target: Term) -> list[Term]:
    """Where to cut: around reductions, since a kernel has one loop, and at values that pieces would recompute."""
    operators = operators_of(target)
    operands = {arg for term in operators if term.op == "matmul" for arg in term.args}
    uses = Counter(arg for term in operators for arg in set(term.args))
    return [term for term in operators[:-1] if term.reduced_axis or term in operands or uses[term] > 1]


def unfused(target: Term, result: View) -> Plan:
    """A kernel for each operator, which needs no search."""
    return tuple(Piece(term, view, (_alone(term),)) for term, view in cut(target, result, operators_of(target)))


def _alone(term: Term) -> Graph:
    if not term.reduced_axis:
        return Graph(term, term.axes)
    share = term.with_args(Term("stream", detail=arg.detail) for arg in term.args)
    return Graph(
        Term("accumulate_max" if term.op == "max" else "accumulate", share), term.axes, frozenset([term.detail])
    )


def setting_for(program: Program, inputs: Sequence[Operand], pieces: Mapping[View, Term]) -> Setting:
    """A result that only matmuls read is rounded as they would round it. Any other stays in fp32."""
    extents, types = program.bind([each.shape for each in inputs]), {each.dtype for each in inputs}
    dtype = program.dtype or (types.pop() if len(types) == 1 else dtypes.float32)
    others = (term for term in walk(*pieces.values()) if term.op != "matmul")
    wide = {arg.detail.array for term in others for arg in term.args if arg.op in READS}
    arrays = {each.name: each for each in inputs}
    for view in pieces:
        element = dtypes.float32 if view.array in wide else dtype
        arrays[view.array] = dense(view.array, inputs[0], element, shape_of(view, extents))
    return Setting(extents, arrays, dtype, machine_for(inputs[0].device))

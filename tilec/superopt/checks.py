"""Tests a graph independently of its proof, by running the kernels that it lowers to on random arrays."""

from typing import Any

import numpy as np

from tilec.superopt.arithmetics import Arithmetic, Fields, Floats
from tilec.superopt.evaluation import PIECES, evaluate, shape_of
from tilec.superopt.exponentials import levelling_of
from tilec.superopt.graph import Graph
from tilec.superopt.lowering import Kernel, lower
from tilec.superopt.program import Extents
from tilec.superopt.terms import Term, View, extent_symbol, views_in, walk

_LARGEST_FP16 = 65504.0
_RANGES = ((-1, 1), (0, 1), (-16, 16), (-200, 200))
"""At 200, an exponential overflows fp32, and the product of two values just fits in fp16."""
_OFFSET_RANGES = ((95, 105), (-105, -95), (40, 50), (-50, -40))
"""Large values that lie close together, for exponentials from which no maximum is subtracted."""
_TOLERANCE = 1e-2
_TRUSTED_ERROR = 1e-3
_UNSPLIT_EXTENT = 3


def agrees_over_fields(graph: Graph, target: Term, result: View) -> bool:
    nesting: dict[Term, int] = {}
    for term in walk(target):
        nesting[term] = (term.op == "exp") + max((nesting[arg] for arg in term.args), default=0)
    extents, fields, generator = _extents(graph, target), Fields(nesting[target]), np.random.default_rng(0)
    arrays = {view.array: fields.random(generator, shape_of(view, extents)) for view in views_in(target)}
    exact = evaluate([Kernel(((result, target),))], arrays, extents, fields)
    got = _result(graph, target, result, arrays, extents, fields)
    return got is not None and fields.agree(got, exact)


def agrees_in_floats(graph: Graph, target: Term, result: View) -> bool:
    """It must be right wherever the target, as it is written, is right in fp32."""
    extents, generator, as_written = _extents(graph, target), np.random.default_rng(0), [Kernel(((result, target),))]
    for low, high in _RANGES + _OFFSET_RANGES * bool(levelling_of(target).bare):
        shapes = {view.array: shape_of(view, extents) for view in views_in(target)}
        arrays = {name: generator.uniform(low, high, shape).astype(np.float32) for name, shape in shapes.items()}
        exact = evaluate(as_written, {n: x.astype(float) for n, x in arrays.items()}, extents, Floats(np.float64))
        for floats in (Floats(np.float32), Floats(np.float32, _LARGEST_FP16)):
            with np.errstate(all="ignore"):
                trusted = abs(evaluate(as_written, arrays, extents, floats) - exact) <= _TRUSTED_ERROR * abs(exact)
            trusted &= np.isfinite(exact)
            got = _result(graph, target, result, arrays, extents, floats)
            if got is None or not _is_close(got[trusted], exact[trusted]):
                return False
    return True


def _result(
    graph: Graph, target: Term, result: View, arrays: dict[str, Any], extents: Extents, arithmetic: Arithmetic
) -> Any:
    """None if its tiles do not line up."""
    try:
        return evaluate(lower(graph, result, levelling_of(target)), arrays, extents, arithmetic)
    except ValueError:
        return None


def _is_close(got: Any, exact: Any) -> bool:
    return bool(np.linalg.norm(got - exact) <= _TOLERANCE * np.linalg.norm(exact))


def _extents(graph: Graph, target: Term) -> dict[str, int]:
    """No piece has extent 1, at which broadcasting would hide a mismatch."""
    extents = {term.detail: _UNSPLIT_EXTENT for term in walk(target) if term.op == "extent"}
    cuts: dict[str, int] = {}
    for axis in {axis for view in views_in(target) for axis in view.named}:
        count = sum(axis in axes for axes in (graph.grid, graph.loop, graph.split))
        cuts[extent_symbol(axis)] = max(count, cuts.get(extent_symbol(axis), 0))
    return extents | {symbol: 2 * PIECES**count if count else _UNSPLIT_EXTENT for symbol, count in cuts.items()}

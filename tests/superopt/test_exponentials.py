"""A running maximum must lose nothing that the function, as it is written, keeps."""

import numpy as np
import pytest

from tests.superopt.programs import attention, findings_of
from tilec import superopt
from tilec.superopt import saved, softmax
from tilec.superopt.counts import Counts
from tilec.superopt.exponentials import levelling_of
from tilec.superopt.graph import Graph, Piece
from tilec.superopt.lowering import lower
from tilec.superopt.optimized import Optimized, find
from tilec.superopt.search import Findings
from tilec.superopt.terms import Term, rebuild
from tilec.superopt.tracing import trace


def by_hand(x, w):
    weights = np.exp((x - x.max(-1, keepdims=True)) * 0.5)
    return weights @ w / weights.sum(-1, keepdims=True)


BARE = {
    "matmul": lambda x, w: np.exp(x) @ w,
    "weighted sum": lambda x, w: (np.exp(x) * w.sum(-1)).sum(-1),
    "reciprocal": lambda x, w: (w.sum(-1) / np.exp(-x)).sum(-1),
    "ratio": lambda x, w: (np.exp(x) @ w) / (np.exp(x) @ (w * w)),
    "beside a softmax": lambda x, w: softmax(x) @ w + np.exp(x) @ w,
}
LEVELLED = {
    "softmax": lambda x, w: softmax(x) @ w,
    "by hand": by_hand,
    "with no maximum": lambda x, w: np.exp(x) / np.exp(x).sum(-1, keepdims=True) @ w,
}


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")


def each_graph(function, *arrays):
    """Every mapping that the search keeps for large arrays, as a function."""
    pytest.importorskip("egglog")
    findings = find(function, [np.empty((8, 4096), np.float32), np.empty((4096, 64), np.float32)], 600, None)
    assert findings.plans
    for plan in findings.plans:
        for graph in {(each.grid, each.loop, each.split): each for each in plan[-1].graphs}.values():
            only = (*plan[:-1], Piece(plan[-1].target, plan[-1].result, (graph,)))
            yield Optimized(Findings(findings.program, (only,), findings.counts, True))(*arrays)


@pytest.mark.parametrize("name", BARE)
def test_small_terms_count_where_the_largest_has_no_weight(name):
    x, w = np.full((3, 40), -40, np.float32), np.ones((40, 2), np.float32)
    x[:, 7], w[7] = 75, 0
    for got in each_graph(BARE[name], x, w):
        np.testing.assert_allclose(got, BARE[name](x, w), rtol=1e-4)


@pytest.mark.parametrize("name", LEVELLED)
def test_a_normalised_exponential_stays_finite(name, rng):
    x, w = rng.uniform(300, 304, (3, 40)).astype(np.float32), rng.uniform(1, 2, (40, 2)).astype(np.float32)
    for got in each_graph(LEVELLED[name], x, w):
        np.testing.assert_allclose(got, LEVELLED[name](x.astype(float), w), rtol=1e-4)


def test_attention_keeps_its_running_maximum():
    (piece,) = next(plan for plan in findings_of(attention).plans if len(plan) == 1)
    graph = next(graph for graph in piece.graphs if "l" in graph.loop)
    ops = [term.op for term in lower(graph, piece.result, levelling_of(piece.target))[0].terms]
    assert (ops.count("running_max"), ops.count("exp")) == (1, 1)


def test_a_saved_graph_that_relied_on_levelling_is_not_used(tmp_path):
    def shifted(x, w):
        return np.exp(x - 100) @ w / np.exp(x - 100).sum(-1, keepdims=True)

    program = trace(shifted, [(3, 8), (8, 2)])
    unshifted = rebuild(target := program.targets[0], lambda _, term: term.args[0] if term.op == "subtract" else term)
    piece = Piece(target, program.result, (Graph(unshifted, frozenset("i")),))
    saved.write(Findings(program, ((piece,),), Counts(), True), tmp_path / "search")
    x, w = np.full((3, 8), 100, np.float32), np.ones((8, 2), np.float32)
    np.testing.assert_allclose(superopt.load(tmp_path / "search")(x, w), 1, rtol=1e-5)


def test_the_two_zeros_are_two_terms():
    assert Term("constant", detail=0.0) is not Term("constant", detail=-0.0)

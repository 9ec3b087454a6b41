"""The proof and the two checks accept right graphs, and each rejects wrong ones by itself."""

import functools
import math

import pytest

from tilec.superopt import checks
from tilec.superopt.counts import Counts
from tilec.superopt.egraph import Prover
from tilec.superopt.graph import Graph
from tilec.superopt.lowering import Kernel
from tilec.superopt.proof import parallel_term
from tilec.superopt.search import is_verified
from tilec.superopt.terms import Term, View

pytest.importorskip("egglog")

OUT = View("out", ("i", "k"))
add, multiply, divide, exp, sqrt, square, accumulate, merge = (
    functools.partial(Term, op) for op in ("add", "multiply", "divide", "exp", "sqrt", "square", "accumulate", "merge")
)
total, peak, matmul = (functools.partial(Term, op, detail="j") for op in ("sum", "max", "matmul"))
VIEWS = View("x", ("i", "j")), View("w", ("j", "k")), View("gain", ("j",)), View("bias", ("k",))
X, W, GAIN, BIAS = (Term("load", detail=view) for view in VIEWS)
x, w, gain, _ = (Term("stream", detail=view) for view in VIEWS)

NORMED = matmul(divide(X, sqrt(total(square(X)))), W)
BIASED = add(matmul(X, W), BIAS)
WEIGHTS = exp(Term("subtract", X, peak(X)))
SOFTMAX = matmul(divide(WEIGHTS, total(WEIGHTS)), W)
PRODUCT, SQUARES = accumulate(matmul(x, w)), accumulate(total(square(x)))
EXPONENTIALS = accumulate(matmul(exp(x), w)), accumulate(total(exp(x)))


def graph(root, grid="ik", loop="j", split=""):
    return Graph(root, frozenset(grid), frozenset(loop), frozenset(split))


RIGHT = {
    "divisor after the loop": (NORMED, graph(divide(PRODUCT, sqrt(SQUARES)))),
    "split": (NORMED, graph(divide(merge(PRODUCT), sqrt(merge(SQUARES))), split="j")),
    "whole rows beside a stream": (NORMED, graph(accumulate(matmul(divide(x, sqrt(total(square(X)))), w)))),
    "online softmax": (SOFTMAX, graph(divide(*EXPONENTIALS))),
    "nested exponentials": (
        matmul(exp(divide(WEIGHTS, total(WEIGHTS))), W),
        graph(accumulate(matmul(exp(divide(exp(x), total(exp(X)))), w))),
    ),
    "split softmax": (SOFTMAX, graph(divide(*map(merge, EXPONENTIALS)), split="j")),
}
WRONG = {
    "root of each trip's sum": (NORMED, graph(divide(PRODUCT, accumulate(sqrt(total(square(x))))))),
    "each trip normalised alone": (NORMED, graph(accumulate(matmul(divide(x, sqrt(total(square(x)))), w)))),
    "each split normalised alone": (NORMED, graph(merge(divide(PRODUCT, sqrt(SQUARES))), split="j")),
    "no root": (NORMED, graph(divide(PRODUCT, SQUARES))),
    "grid splits the contraction": (NORMED, graph(NORMED, grid="ijk", loop="")),
    "loop splits nothing": (BIASED, graph(add(PRODUCT, BIAS), loop="")),
    "bias in every trip": (BIASED, graph(accumulate(add(matmul(x, w), BIAS)))),
    "bias in every split": (BIASED, graph(merge(add(PRODUCT, BIAS)), split="j")),
    "a step against a whole axis": (BIASED, graph(add(accumulate(matmul(x, W)), BIAS))),
    "divisor varies along the contraction": (
        matmul(divide(X, GAIN), W),
        graph(divide(PRODUCT, accumulate(total(gain)))),
    ),
    "maxima added": (divide(matmul(X, W), peak(X)), graph(divide(PRODUCT, accumulate(peak(x))))),
}


@functools.cache
def prover_of(target):
    return Prover(target, math.inf)


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_graph_passes(name):
    target, candidate = RIGHT[name]
    assert is_verified(candidate, target, OUT, prover_of(target), Counts())


@pytest.mark.parametrize("name", WRONG)
def test_a_planted_graph_is_rejected_three_times(name):
    target, candidate = WRONG[name]
    assert not prover_of(target).proves(parallel_term(candidate))
    assert not checks.agrees_over_fields(candidate, target, OUT)
    assert not checks.agrees_in_floats(candidate, target, OUT)


def test_a_softmax_without_its_maximum_is_exact_but_overflows(monkeypatch):
    def as_it_stands(graph, result, levelling):
        return (Kernel(((result, graph.root),), graph.grid, graph.loop),)

    monkeypatch.setattr(checks, "lower", as_it_stands)
    counts = Counts()
    assert not is_verified(RIGHT["online softmax"][1], SOFTMAX, OUT, prover_of(SOFTMAX), counts)
    assert +counts.pruned == {"float": 1}


def test_an_operand_that_outgrows_fp16_is_rejected():
    target = matmul(divide(multiply(square(X), GAIN), total(square(X))), W)
    candidate, counts = graph(divide(accumulate(matmul(multiply(square(x), gain), w)), SQUARES)), Counts()
    assert not is_verified(candidate, target, OUT, prover_of(target), counts)
    assert +counts.pruned == {"float": 1}

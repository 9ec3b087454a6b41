from dataclasses import replace

import pytest

from tilec import dtypes
from tilec.superopt.counts import Counts
from tilec.superopt.graph import Graph, Piece
from tilec.superopt.rounding import as_accurate
from tilec.superopt.search import Findings
from tilec.superopt.tracing import trace


def written(x, y, gain, w):
    return ((x + y) / x.sum(-1, keepdims=True) * gain) @ w


def reordered(x, y, gain, w):
    return (gain * ((y + x) / x.sum(-1, keepdims=True))) @ w


def divided_later(x, y, gain, w):
    return ((x + y) * gain) @ w / x.sum(-1, keepdims=True)


def distributed(x, y, gain, w):
    return ((x * gain) @ w + (y * gain) @ w) / x.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "form, kept_in", [(reordered, ["float16", "bfloat16"]), (divided_later, ["bfloat16"]), (distributed, [])]
)
def test_a_form_that_may_overflow_or_cancel_is_dropped(form, kept_in):
    program, other = (trace(each, [(4, 8), (4, 8), (8,), (8, 16)]) for each in (written, form))
    plan = (Piece(program.targets[0], program.result, (Graph(other.targets[0], frozenset()),)),)

    def is_kept(name):
        return as_accurate(Findings(replace(program, dtype=getattr(dtypes, name)), (plan,), Counts(), True)).plans

    assert list(filter(is_kept, ["float16", "bfloat16"])) == kept_in

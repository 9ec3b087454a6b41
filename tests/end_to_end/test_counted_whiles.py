"""`while` loops that only count become `for` loops, and loads that a loop does not change leave it."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, says, small_integers


@tilec.jit
def visit(out, limits, first, FORM: tl.constexpr):
    limit, at, total = tl.load(limits), first, 0
    if FORM == "below":
        while at < limit:
            total, at = total * 3 + at, at + 4
    elif FORM == "up to":
        while limit >= at:
            at += tl.num_programs(0)
            total = total * 3 + at
    elif FORM == "above":
        while at > limit:
            total, at = total * 3 + at, at - 3
    elif FORM == "down to":
        while at >= limit:
            total, at = total * 3 + at, at - 3
    elif FORM == "moving limit":
        while at < limit:
            total, at, limit = total * 3 + at, at + 4, limit - 1
    elif FORM == "changing step":
        while at < limit:
            total, at = total * 3 + at, at + 1 + (total & 1)
    else:
        while at < limit:
            total, at = total * 3 + at, at + 4
            if total > 50:
                break
    tl.store(out, total)
    tl.store(out + 1, at)


COUNTED = ["below", "up to", "above", "down to"]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("form", [*COUNTED, "moving limit", "changing step", "break"])
def test_a_while_makes_the_same_trips(backend, monkeypatch, form, dtype):
    far = 2**40 if dtype == np.int64 else 2**31 - 2
    never = far if form in ("above", "down to") else -far
    for first, limit in ((2, 14), (2, 15), (-7, -7), (9, -3), (9, -4), (5, never)):
        out, expected, limits = np.zeros(2, np.int32), np.zeros(2, np.int32), np.array([limit], dtype)
        compiled = visit[(1,)](out, limits, first, form)
        with monkeypatch.context() as plain:
            plain.setenv("TILEC_BACKEND", "interp")
            visit[(1,)](expected, limits, first, form)
        assert_equal(out, expected)
    assert says(compiled, "taken as a `for`") == (form in COUNTED)


@tilec.jit
def project(x, w, scale, out, rows, REWRITES: tl.constexpr):
    side, first = tl.arange(0, 32), 0
    square, total = side[:, None] * 32 + side, tl.zeros((32, 32), tl.float32)
    while first < rows:
        total += tl.dot(tl.load(x + first * 32 + square), tl.load(w + square).T) * tl.load(scale)
        if REWRITES:
            tl.store(scale, 3.0)
        first += 32
    tl.store(out + square, total)


@pytest.mark.parametrize("rewrites", [False, True])
def test_what_a_loop_does_not_change_is_loaded_once(backend, rng, rewrites):
    x, w = small_integers(rng, (3, 32, 32), np.float16), small_integers(rng, (32, 32), np.float16)
    compiled = project[(1,)](x, w, np.array([2], np.float32), out := np.zeros((32, 32), np.float32), 96, rewrites)
    scales = np.array([2, 3, 3] if rewrites else [2, 2, 2])[:, None, None]
    assert_equal(out, (x.astype(float) @ w.T * scales).sum(0))
    assert sum("done once" in remark for remark in compiled.remarks) == 2 - rewrites and says(compiled, "prefetched")


def test_a_loop_of_no_trips_loads_nothing(backend):
    nothing, out = np.zeros(1, np.float16), np.ones((32, 32), np.float32)
    project[(1,)](nothing, nothing, np.zeros(1, np.float32), out, 0, False)
    assert not out.any()


@tilec.jit
def two_layers(x, w, out, count, EACH_ITS_OWN: tl.constexpr):
    rows, side, item = tl.arange(0, 64)[:, None], tl.arange(0, 256), 0
    while item < count:
        at = (item * 64 + rows) * 256 + side
        hidden = tl.load(x + at)
        for layer in tl.static_range(2):
            matrix = item * 2 + layer if EACH_ITS_OWN else layer
            hidden = tl.dot(hidden, tl.load(w + (matrix * 256 + side[:, None]) * 256 + side)).to(tl.float16)
        tl.store(out + at, hidden)
        item += 1


@pytest.mark.parametrize("planning", ["model", "given"])
@pytest.mark.parametrize("each_its_own", [False, True])
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_while_whose_operands_fit_only_one_at_a_time(monkeypatch, target, each_its_own, planning):
    monkeypatch.setenv("TILEC_TARGET", target)
    compiled = two_layers.warmup(*[tl.float16] * 3, 4, each_its_own, grid=(1,), num_warps=8, planning=planning)
    assert compiled.plan.shared_bytes < 2 * 256 * 256 * 2 and not says(compiled, "done once")

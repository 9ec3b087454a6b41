"""Reductions, scans, sorting and histograms against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilec

X = np.random.default_rng(1).integers(-9, 9, (5, 12), np.int32)
EXPECTED = {
    "tl.sum(x)": X.sum(),
    "x.sum(-1, keep_dims=True)": X.sum(1, keepdims=True),
    "tl.max(x, 0)": X.max(0),
    "tl.min(x, keep_dims=True)": X.min(keepdims=True),
    "tl.argmax(x, 1)": X.argmax(1),
    "x.argmin(0, keep_dims=True)": X.argmin(0, keepdims=True),
    "tl.argmax(x)": X.argmax(),
    "tl.join(*tl.min(x, 1, return_indices=True))": np.c_[X.min(1), X.argmin(1)],
    "tl.xor_sum(x, 1)": np.bitwise_xor.reduce(X, 1),
    "tl.reduce_or(x > 7, 0)": (X > 7).any(0),
    "tl.reduce(x, 0, tl.minimum)": X.min(0),
    "tl.cumsum(x, 1)": X.cumsum(1),
    "x.cumsum(reverse=True)": X[::-1].cumsum(0)[::-1],
    "tl.cumprod(x)": X.cumprod(0),
    "tl.sort(x)": np.sort(X),
    "tl.sort(x, 0, descending=True)": -np.sort(-X, 0),
    "tl.topk(x, 3)": -np.sort(-X)[:, :3],
    "tl.bitonic_merge(tl.abs(tl.arange(-3, 5)))": [0, 1, 1, 2, 2, 3, 3, 4],
    "tl.histogram(x, 6, mask=x != 2)": np.bincount(X[(X >= 0) & (X != 2)])[:6],
}


@pytest.mark.parametrize("expression", EXPECTED)
def test_against_numpy(compute, expression):
    got = compute(expression, x=X)
    assert got.shape == np.shape(EXPECTED[expression])
    assert_array_equal(got, EXPECTED[expression])


def test_extremes_ignore_nan_and_sorting_puts_it_last(compute):
    x = np.array([np.nan, -1.5, 2, -np.nan, 2, -np.inf, 0], np.float32)
    assert compute("tl.join(tl.max(x), tl.argmax(x, 0))", x=x).tolist() == [2, 2]
    assert_array_equal(compute("tl.sort(x)", x=x), np.sort(x))


def test_a_histogram_with_many_bins(compute, rng):
    x = rng.integers(0, 100, 256, np.uint8)
    assert_array_equal(compute("tl.histogram(x, 100)", x=x), np.bincount(x, minlength=100))


@pytest.mark.parametrize("size, bins", [(1, 1), (7, 3), (931, 931), (4096, 5), (256, 65536)])
def test_a_histogram_counts_each_element_once_and_only_within_its_bins(compute, rng, size, bins):
    x = rng.integers(-2, bins + 2, size) + (rng.random(size) < 0.2) * 2**32
    expected = np.bincount(x[(x >= 0) & (x < bins)], minlength=bins)
    assert_array_equal(compute(f"tl.histogram(x, {bins})", x=x), expected)


def test_the_place_of_an_extreme_is_the_first_and_0_among_nans(compute):
    x = np.array([[np.nan] * 3, [np.nan, -np.inf, -np.inf], [0.0, -0.0, np.nan]], np.float16)
    assert compute("tl.join(tl.argmax(x, 1), tl.argmin(x, 1))", x=x).tolist() == [[0, 0], [1, 1], [0, 0]]


def test_softmax_normalises_the_axis_that_is_named(compute):
    weights = np.exp(X.astype(np.float64))
    assert_allclose(compute("tl.softmax(x, 1)", x=X.astype(np.float32)), weights / weights.sum(1)[:, None], rtol=1e-5)


@tilec.jit
def compose(scale, shift, later_scale, later_shift):
    return scale * later_scale, shift * later_scale + later_shift


def test_a_scan_of_two_tiles_that_does_not_commute(compute):
    state, expected = 0, []
    for scale, shift in zip(X[0] % 3, X[1]):
        expected.append(state := state * scale + shift)
    assert compute("tl.associative_scan((a, b), 0, f)[1]", a=X[0] % 3, b=X[1], f=compose).tolist() == expected


@tilec.jit
def farther(a, b):
    if abs(a) == abs(b):
        return max(a, b)
    return a if abs(a) > abs(b) else b


def test_a_combiner_that_branches(compute):
    expected = [max(row, key=lambda v: (abs(v), v)) for row in X.tolist()]
    assert compute("tl.reduce(x, 1, f)", x=X, f=farther).tolist() == expected

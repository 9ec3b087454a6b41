"""Programs to optimize, and arrays for them."""

import functools

import numpy as np
import pytest

from tilec.superopt import gelu, rms_norm, silu, softmax
from tilec.superopt.optimized import find


def norm_matmul(x, w):
    return rms_norm(x) @ w


def norm_gated(x, w1, w2):
    return (rms_norm(x) @ w1) * (rms_norm(x) @ w2)


def swiglu(x, w1, w2):
    return silu(x @ w1) * (x @ w2)


def attention(q, k, v):
    return softmax(q @ k.mT / np.sqrt(q.shape[-1])) @ v


def norm_attention(q, k, v):
    return attention(rms_norm(q), k, v)


def lora(x, w, down, up):
    return x @ w + x @ down @ up


def residual(x, w, bias):
    return x + gelu(x @ w + bias)


def layer_norm_matmul(x, w):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) @ w


def row_maximum(x, w):
    return (x @ w).max(-1)


# A letter for each dimension.
SIGNATURES = {
    norm_matmul: "mk kn",
    norm_gated: "mk kn kn",
    swiglu: "mk kn kn",
    attention: "bmd bld bld",
    norm_attention: "bmd bld bld",
    lora: "mk kn kr rn",
    residual: "mk kk k",
    layer_norm_matmul: "mk kn",
    row_maximum: "md dl",
}
LARGE = {"b": 2, "m": 8, "k": 4096, "n": 4096, "d": 128, "l": 8192, "r": 16}
RAGGED = {"b": 2, "m": 5, "k": 72, "n": 24, "d": 24, "l": 100, "r": 3}


def shapes_of(function, extents):
    return [tuple(extents[letter] for letter in word) for word in SIGNATURES[function].split()]


def random_arrays(function, rng, dtype=np.float16, **changed):
    return [(rng.standard_normal(shape) / 2).astype(dtype) for shape in shapes_of(function, RAGGED | changed)]


def large_examples(function):
    return [np.empty(shape, np.float16) for shape in shapes_of(function, LARGE)]


@functools.cache
def findings_of(function):
    """One search for all tests, at shapes that none of them runs."""
    pytest.importorskip("egglog")
    return find(function, large_examples(function), 600, None)


def error(function, arrays, got):
    exact = function(*(array.astype(np.float64) for array in arrays))
    assert got.shape == exact.shape
    return np.linalg.norm(got.astype(np.float64) - exact) / np.linalg.norm(exact)

"""Softmax and the norms against NumPy in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tilec import ops

LONGER_THAN_A_TILE = {"sm_80": 16_400, "sm_90a": 131_088}


def softmax(x):
    x = x.astype(np.float64)
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x, eps=1e-6):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def layer_norm(x, eps=1e-5):
    return rms_norm(x - x.astype(np.float64).mean(-1, keepdims=True), eps)


each_op = pytest.mark.parametrize(
    "op, exact",
    [(ops.softmax, softmax), (ops.layer_norm, layer_norm), (ops.rms_norm, rms_norm)],
    ids=["softmax", "layer_norm", "rms_norm"],
)


def long_width(backend):
    return LONGER_THAN_A_TILE[backend.partition("-")[2] or "sm_90a"]


def test_whole_rows(backend, normal, assert_close):
    x, weight, bias = normal(3, 5, 200, dtype=bfloat16).swapaxes(0, 1), normal(200), normal(400)[::2]
    assert_close(ops.softmax(x), softmax(x))
    assert_close(ops.layer_norm(x, weight, bias, eps=0.5), layer_norm(x, 0.5) * weight + bias)
    assert_close(ops.rms_norm(x, weight, eps=0.5), rms_norm(x, 0.5) * weight)


def test_a_row_that_hopper_spreads_over_a_cluster(backend, normal, assert_close):
    x = normal(2, 16_400)
    assert_close(ops.layer_norm(x), layer_norm(x))


def test_softmax_in_chunks_that_begin_masked(backend, normal, assert_close):
    x = normal(1, long_width(backend), dtype=np.float32)
    x[:, :10_000] = -np.inf
    assert_close(ops.softmax(x), softmax(x))


def test_layer_norm_in_chunks_with_a_large_drifting_mean(backend, normal, assert_close):
    width = long_width(backend)
    x = normal(1, width, dtype=np.float32) + np.linspace(200, 210, width, dtype=np.float32)
    weight, bias = normal(width), normal(width)
    assert_close(ops.layer_norm(x, weight, bias), layer_norm(x) * weight + bias)


@each_op
@pytest.mark.parametrize("shape", [(1,), (700, 3), (2, 3, 931), (1, 131_072), (2, 131_073)], ids=str)
def test_shapes(interp, normal, assert_close, op, exact, shape):
    x = normal(*shape, dtype=np.float32)
    assert_close(op(x), exact(x))


@each_op
def test_strided_input(interp, normal, assert_close, op, exact):
    x = normal(20, 3, 4, 6).transpose(2, 1, 3, 0)[:, ::-1, ::2]
    assert_close(op(x), exact(x))


@each_op
@pytest.mark.parametrize("shape", [(0, 8), (8, 0)], ids=str)
def test_empty_input(normal, op, exact, shape):
    got = op(normal(*shape))
    assert (got.shape, got.dtype) == (shape, np.float16)

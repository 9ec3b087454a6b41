"""`ops.attention` against NumPy in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tilec import ops
from tilec.ops import _attention
from tilec.ops.kernels.attention import choose_config
from tilec.runtime.machine import machine_for


def attention(q, k, v, causal=False, scale=None):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    weights = np.exp(q.astype(np.float64) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale))
    if causal:
        weights = np.tril(weights, k.shape[2] - q.shape[2])
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


def test_grouped_heads_and_ragged_keys(backend, normal, assert_close):
    q, k, v = normal(2, 2, 20, 64), normal(2, 1, 70, 64), normal(2, 1, 70, 64)
    assert_close(ops.attention(q, k, v), attention(q, k, v))


def test_tall_causal_tiles_where_the_first_queries_see_no_key(backend, normal, assert_close):
    q, k, v = (normal(1, length, 2, 96, dtype=bfloat16).swapaxes(1, 2) for length in (290, 150, 150))
    config = choose_config(64, 4096, 96, True, machine_for(None))
    got = _attention.attention_with(config, q, k, v, causal=True)
    assert_close(got, attention(q, k, v, causal=True))
    assert not got[:, :, :140].any()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "queries, keys, head_size", [(1, 1, 64), (1, 130, 128), (128, 128, 96), (65, 191, 64), (130, 3, 64), (5, 0, 64)]
)
def test_lengths(interp, normal, assert_close, queries, keys, head_size, causal):
    q, k, v = normal(1, 4, queries, head_size), normal(1, 2, keys, head_size), normal(1, 2, keys, head_size)
    assert_close(ops.attention(q, k, v, causal=causal), attention(q, k, v, causal))


@pytest.mark.parametrize("scale", [0.5, 0, -0.25])
def test_scale(interp, normal, assert_close, scale):
    q, k, v = (normal(1, 2, 70, 64) for _ in range(3))
    assert_close(ops.attention(q, k, v, causal=True, scale=scale), attention(q, k, v, True, scale))


def test_packed_unaligned_input_and_strided_output(interp, normal, assert_close):
    q, k, v = normal(2, 30, 3, 2, 65)[..., 1:].transpose(2, 0, 3, 1, 4)
    out = np.empty((2, 30, 2, 64), np.float16).swapaxes(1, 2)
    assert ops.attention(q, k, v, out=out) is out
    assert_close(out, attention(q, k, v))


def test_a_batch_longer_than_the_grid_takes_several_launches(interp, normal, assert_close, monkeypatch):
    monkeypatch.setattr(_attention, "_MOST_ON_GRID_AXIS", 2)
    q, k, v = (normal(5, 2, 3, 64) for _ in range(3))
    assert_close(ops.attention(q, k, v), attention(q, k, v))


@pytest.mark.parametrize("shape", [(0, 2, 4, 64), (1, 0, 4, 64), (1, 2, 0, 64)], ids=str)
def test_empty_queries(normal, shape):
    x = normal(*shape)
    assert ops.attention(x, x, x).shape == shape

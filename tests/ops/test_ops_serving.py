"""Decoding over pages, packed weights, and the mixture of experts."""

import ml_dtypes
import numpy as np
import pytest

import tilec
from tilec import ops
from tilec.ops import fp8


def exact_decoding(q, keys, values, table, lengths, scale, window=None, softcap=None):
    out, page = np.zeros((*q.shape[:2], values.shape[-1])), keys.shape[1]
    for row, length in enumerate(np.clip(lengths, 0, table.shape[1] * page)):
        tokens = np.arange(length)[-window if window else 0 :]
        tokens = tokens[np.isin(table[row, tokens // page], range(len(keys)))]
        k, v = (
            np.repeat(x[table[row, tokens // page], tokens % page], q.shape[1] // x.shape[2], 1) for x in (keys, values)
        )
        scores = np.einsum("hd,thd->ht", q[row], k, dtype=float) * scale
        weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
        out[row] = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), v)
    return out


@pytest.mark.parametrize(("page", "pages", "options"), [(16, 17, {}), (5, 20, {"window": 30, "softcap": 2.0})])
def test_paged_attention(backend, rng, normal, assert_close, page, pages, options):
    q, keys, values = normal(3, 6, 32), normal(40, page, 2, 32), normal(40, 2, page, 32).swapaxes(1, 2)
    table, lengths = rng.integers(0, 40, (3, pages)), np.array([77, -3, 10**6], np.int32)
    table[2, -2], table[2, -3] = 40, -(2**40)
    got = ops.paged_attention(q, keys, values, table, lengths, **options)
    assert_close(got, exact_decoding(q, keys, values, table, lengths, 32**-0.5, **options))


@pytest.mark.parametrize(("heads", "latent", "extra"), [(20, 32, 16), (64, 512, 64)])
def test_latent_attention(backend, rng, normal, assert_close, heads, latent, extra):
    q, cache = normal(1, heads, latent + extra), normal(5, 64, latent + extra)
    table, lengths = np.array([[3, 1]], np.int32), np.array([70], np.int32)
    got = ops.latent_attention(q, cache, table, lengths, scale=0.04, latent_size=latent)
    assert_close(got, exact_decoding(q, cache[:, :, None], cache[:, :, None, :latent], table, lengths, 0.04))


def unpacked(packed, scales, bits):
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1) if bits == 4 else packed
    return (codes - 2.0 ** (bits - 1)) * np.repeat(scales, codes.shape[1] // scales.shape[1], 1)


@pytest.mark.parametrize(("bits", "group", "shape"), [(4, 128, (3, 2048)), (4, 32, (2, 33, 64)), (8, 256, (16, 512))])
def test_packed_weights(backend, normal, assert_close, bits, group, shape):
    a, weights, bias = normal(*shape), normal(72, shape[-1]), normal(72)
    weights[5] = 0
    packed, scales = ops.pack_weights(weights, bits=bits, group_size=group)
    rounded = unpacked(packed, scales, bits)
    assert (abs(rounded - weights) <= 0.51 * np.repeat(scales, group, 1)).all()
    assert_close(ops.packed_matmul(a, packed, scales, bias=bias), a @ rounded.T + bias)


def exact_experts(x, gate_up, down, experts, shares):
    out = np.zeros(x.shape)
    for (token, rank), expert in np.ndenumerate(experts):
        if 0 <= expert < len(down):
            gate, up = np.split(gate_up[expert].astype(float) @ x[token].astype(float), 2)
            out[token] += shares[token, rank] * (down[expert].astype(float) @ (gate / (1 + np.exp(-gate)) * up))
    return out


@pytest.mark.parametrize(("tokens", "in_fp8"), [(9, False), (100, False), (170, False), (9, True), (100, True)])
def test_mixture_of_experts(backend, rng, normal, tokens, in_fp8):
    width, inner = (128, 128) if in_fp8 else (72, 40)
    x = normal(tokens, width, dtype=ml_dtypes.bfloat16)
    weights = [(normal(3, *shape) / 10).astype(x.dtype) for shape in ((2 * inner, width), (width, inner))]
    experts, shares = rng.choice([0, 0, 0, 2, 3, -1], (tokens, 2)), rng.random((tokens, 2), np.float32)
    got = ops.mixture_of_experts(x, *map(fp8.per_block_cast_to_fp8, weights) if in_fp8 else weights, experts, shares)
    exact = exact_experts(x, *weights, experts, shares)
    assert np.linalg.norm(got.astype(float) - exact) < (0.08 if in_fp8 else 0.006) * np.linalg.norm(exact)


def half(*shape):
    return np.zeros(shape, np.float16)


def indices(*shape):
    return np.zeros(shape, np.int32)


CACHES = half(2, 4, 2, 16), half(2, 4, 2, 16)
MISTAKES = {
    "'page_table' must hold int32 or int64": lambda: ops.paged_attention(
        half(1, 2, 16), *CACHES, half(1, 2), indices(1)
    ),
    r"'lengths' must have shape \(1,\)": lambda: ops.paged_attention(
        half(1, 2, 16), *CACHES, indices(1, 2), indices(3)
    ),
    "heads of 'k_cache' must divide": lambda: ops.paged_attention(half(1, 3, 16), *CACHES, indices(1, 2), indices(1)),
    "'latent_size' is 512": lambda: ops.latent_attention(
        half(1, 2, 32), half(2, 4, 32), indices(1, 1), indices(1), scale=1
    ),
    "'window' must be an integer of at least 1": lambda: ops.attention(*[half(1, 1, 4, 16)] * 3, window=0),
    "'softcap' must be positive": lambda: ops.attention(*[half(1, 1, 4, 16)] * 3, softcap=0),
    "tokens, heads, head size": lambda: ops.attention(*[half(1, 1, 4, 16)] * 3, cu_seqlens_q=indices(2)),
    "'bits' must be 4 or 8": lambda: ops.pack_weights(half(2, 128), bits=3),
    "'scales' must be": lambda: ops.packed_matmul(half(1, 128), np.zeros((2, 64), np.uint8), half(2, 3)),
    "'targets' must have shape": lambda: ops.cross_entropy(half(2, 8), indices(3)),
    "'gate_up' must have shape": lambda: ops.mixture_of_experts(
        half(1, 8), half(2, 8, 8), half(2, 8, 8), indices(1, 1), half(1, 1)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_argument_is_refused_by_name(interp, message):
    with pytest.raises(tilec.LaunchError, match=message):
        MISTAKES[message]()


def test_no_tokens(interp):
    assert ops.paged_attention(half(0, 2, 16), *CACHES, indices(0, 2), indices(0)).shape == (0, 2, 16)
    assert ops.packed_matmul(half(0, 128), *ops.pack_weights(half(2, 128))).shape == (0, 2)
    assert ops.mixture_of_experts(half(0, 8), half(2, 16, 8), half(2, 8, 8), indices(0, 1), half(0, 1)).shape == (0, 8)

"""A mixture-of-experts layer in fp8: route, sort the tokens by expert, two grouped products, and a weighted sum."""

import numpy as np
from ml_dtypes import bfloat16

import tilec
from tilec.ops import fp8

ALIGNMENT = 128


def route(logits, top_k):
    """Each token's experts, and their shares of its result."""
    chosen = np.argsort(-logits, axis=1)[:, :top_k]
    best = np.take_along_axis(logits, chosen, axis=1)
    shares = np.exp(best - best[:, :1])
    return chosen, shares / shares.sum(axis=1, keepdims=True)


def sort_by_expert(chosen):
    """The row that each choice goes to, and the expert of each row. An expert's rows start on a multiple of 128."""
    rows, m_indices = np.empty_like(chosen), []
    for expert, count in zip(*np.unique(chosen, return_counts=True)):
        rows[chosen == expert] = len(m_indices) + np.arange(count)
        m_indices += [expert] * (tilec.cdiv(count, ALIGNMENT) * ALIGNMENT)
    return rows, np.array(m_indices, np.int32)


def swiglu(both):
    gate, value = np.split(both, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * value


def linear(x, weights, m_indices):
    out = np.empty((len(x), weights[0].shape[1]), bfloat16)
    fp8.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(fp8.per_token_cast_to_fp8(x), weights, out, m_indices)
    return out.astype(np.float32)


def mixture_of_experts(x, router, up, down, top_k):
    """`up` is (experts, 2 * hidden, width) and `down` is (experts, width, hidden), both quantised beforehand."""
    chosen, shares = route(x @ router, top_k)
    rows, m_indices = sort_by_expert(chosen)
    gathered = np.zeros((len(m_indices), x.shape[1]), x.dtype)
    gathered[rows] = x[:, None]
    results = linear(swiglu(linear(gathered, up, m_indices)), down, m_indices)
    return (results[rows] * shares[..., None]).sum(axis=1)


def error_against_numpy(tokens=200, width=256, hidden=128, experts=4, top_k=2):
    """Against the layer with no quantisation, so it shows what e4m3's three bits of mantissa cost."""
    rng = np.random.default_rng(0)
    x, router = rng.standard_normal((tokens, width), np.float32), rng.standard_normal((width, experts)) / width**0.5
    up = rng.standard_normal((experts, 2 * hidden, width), np.float32) / width**0.5
    down = rng.standard_normal((experts, width, hidden), np.float32) / hidden**0.5
    got = mixture_of_experts(x, router, fp8.per_block_cast_to_fp8(up), fp8.per_block_cast_to_fp8(down), top_k)

    chosen, shares = route(x @ router, top_k)
    by_every_expert = swiglu(x.astype(np.float64) @ up.mT) @ down.mT
    exact = (by_every_expert[chosen, np.arange(tokens)[:, None]] * shares[..., None]).sum(axis=1)
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


if __name__ == "__main__":
    print(f"mixture of experts: relative error {error_against_numpy():.1e}")

"""Flash attention (Dao et al., 2022), forward and backward. The matrix of scores never reaches memory.

The forward pass keeps a running softmax, and saves the logarithm of each row's denominator. From that, the backward
pass can rebuild any block of probabilities. It is two kernels, so that no gradient needs atomics.
"""

import numpy as np

import tilec
import tilec.language as tl

BLOCK = 64
LOG2_E = 1.4426950408889634  # Scores are in base 2, since exp2 is one instruction.


@tilec.jit
def load_rows(matrix, rows, length, D: tl.constexpr):
    return tl.load(matrix + rows[:, None] * D + tl.arange(0, D)[None, :], mask=rows[:, None] < length, other=0.0)


@tilec.jit
def store_rows(matrix, rows, length, tile):
    D = tile.shape[1]
    tl.store(matrix + rows[:, None] * D + tl.arange(0, D)[None, :], tile, mask=rows[:, None] < length)


@tilec.jit
def masked(scores, queries, keys, length, CAUSAL: tl.constexpr):
    return tl.where(keys <= queries if CAUSAL else keys < length, scores, -float("inf"))


@tilec.jit
def forward_kernel(out_ptr, lse_ptr, q_ptr, k_ptr, v_ptr, length, scale, D: tl.constexpr, CAUSAL: tl.constexpr):
    head, first = tl.program_id(1) * length, tl.program_id(0) * BLOCK
    queries = first + tl.arange(0, BLOCK)
    q = load_rows(q_ptr + head * D, queries, length, D)
    peak, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    out = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, first + BLOCK if CAUSAL else length, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k, v = load_rows(k_ptr + head * D, keys, length, D), load_rows(v_ptr + head * D, keys, length, D)
        scores = masked(tl.dot(q, k.T) * (scale * LOG2_E), queries[:, None], keys[None, :], length, CAUSAL)
        # When a row's peak rises, all that it has summed so far fades by the same factor.
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        out = tl.dot(weights.to(v.dtype), v, out * fade[:, None])
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
    store_rows(out_ptr + head * D, queries, length, out / total[:, None])
    tl.store(lse_ptr + head + queries, peak + tl.log2(total), mask=queries < length)


@tilec.jit
def query_gradient_kernel(
    dq_ptr, mean_ptr, dout_ptr, out_ptr, lse_ptr, q_ptr, k_ptr, v_ptr, length, scale,
    D: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """Also saves each row's mean of `dout . v` under its probabilities, which softmax's derivative subtracts."""
    head, first = tl.program_id(1) * length, tl.program_id(0) * BLOCK
    queries = first + tl.arange(0, BLOCK)
    q, dout = load_rows(q_ptr + head * D, queries, length, D), load_rows(dout_ptr + head * D, queries, length, D)
    lse = tl.load(lse_ptr + head + queries, mask=queries < length, other=0.0)
    mean = tl.sum(dout.to(tl.float32) * load_rows(out_ptr + head * D, queries, length, D), 1)
    tl.store(mean_ptr + head + queries, mean, mask=queries < length)
    dq = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, first + BLOCK if CAUSAL else length, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k, v = load_rows(k_ptr + head * D, keys, length, D), load_rows(v_ptr + head * D, keys, length, D)
        scores = masked(tl.dot(q, k.T) * (scale * LOG2_E), queries[:, None], keys[None, :], length, CAUSAL)
        dscores = tl.exp2(scores - lse[:, None]) * (tl.dot(dout, v.T) - mean[:, None])
        dq = tl.dot(dscores.to(k.dtype), k, dq)
    store_rows(dq_ptr + head * D, queries, length, dq * scale)


@tilec.jit
def key_gradient_kernel(
    dk_ptr, dv_ptr, mean_ptr, dout_ptr, lse_ptr, q_ptr, k_ptr, v_ptr, length, scale,
    D: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """Its scores are transposed, keys by queries, so that they are the left operand of both products."""
    head, first = tl.program_id(1) * length, tl.program_id(0) * BLOCK
    keys = first + tl.arange(0, BLOCK)
    k, v = load_rows(k_ptr + head * D, keys, length, D), load_rows(v_ptr + head * D, keys, length, D)
    dk, dv = tl.zeros((BLOCK, D), tl.float32), tl.zeros((BLOCK, D), tl.float32)
    for start in range(first if CAUSAL else 0, length, BLOCK):
        # Queries past the end load as zero, and so add nothing.
        queries = start + tl.arange(0, BLOCK)
        q, dout = load_rows(q_ptr + head * D, queries, length, D), load_rows(dout_ptr + head * D, queries, length, D)
        lse = tl.load(lse_ptr + head + queries, mask=queries < length, other=0.0)
        mean = tl.load(mean_ptr + head + queries, mask=queries < length, other=0.0)
        scores = masked(tl.dot(k, q.T) * (scale * LOG2_E), queries[None, :], keys[:, None], length, CAUSAL)
        probabilities = tl.exp2(scores - lse[None, :])
        dv = tl.dot(probabilities.to(dout.dtype), dout, dv)
        dk = tl.dot((probabilities * (tl.dot(v, dout.T) - mean[None, :])).to(q.dtype), q, dk)
    store_rows(dk_ptr + head * D, keys, length, dk * scale)
    store_rows(dv_ptr + head * D, keys, length, dv)


def forward(q, k, v, causal):
    """Of NumPy arrays of 16-bit floats, shaped (heads, length, head size). Also returns what `backward` needs."""
    if not q.shape == k.shape == v.shape:
        raise ValueError(f"q, k and v must have one shape, not {q.shape}, {k.shape} and {v.shape}")
    q, k, v = map(np.ascontiguousarray, (q, k, v))
    heads, length, size = q.shape
    out, lse = np.empty_like(q), np.empty((heads, length), np.float32)
    forward_kernel[tilec.cdiv(length, BLOCK), heads](out, lse, q, k, v, length, size**-0.5, size, causal)
    return out, (out, lse, q, k, v, causal)


def backward(dout, saved):
    """The gradients of q, k and v."""
    (out, lse, q, k, v, causal), dout = saved, np.ascontiguousarray(dout)
    heads, length, size = q.shape
    dq, dk, dv, mean = map(np.empty_like, (q, k, v, lse))
    grid, common = (tilec.cdiv(length, BLOCK), heads), (lse, q, k, v, length, size**-0.5, size, causal)
    query_gradient_kernel[grid](dq, mean, dout, out, *common)
    key_gradient_kernel[grid](dk, dv, mean, dout, *common)
    return dq, dk, dv


def error_against_numpy(heads=2, length=200, size=64, causal=True):
    """The worst of the output's and the three gradients'."""
    inputs = np.random.default_rng(0).standard_normal((4, heads, length, size)).astype(np.float16)
    out, saved = forward(*inputs[:3], causal)
    q, k, v, dout = inputs.astype(np.float64)
    weights = np.exp(q @ k.mT * size**-0.5) * (np.tri(length) if causal else 1)
    p, dp = weights / weights.sum(2, keepdims=True), dout @ v.mT
    dscores = p * (dp - (p * dp).sum(2, keepdims=True)) * size**-0.5
    pairs = zip((out, *backward(inputs[3], saved)), (p @ v, dscores @ k, dscores.mT @ q, p.mT @ dout))
    return max(np.linalg.norm(got - exact) / np.linalg.norm(exact) for got, exact in pairs)


if __name__ == "__main__":
    print(f"attention, forward and backward: relative error {error_against_numpy():.1e}")

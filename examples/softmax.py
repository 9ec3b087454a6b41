"""A fused softmax: each program reads one row once, and writes it once."""

import numpy as np

import tilec
import tilec.language as tl


@tilec.jit
def softmax_kernel(out_ptr, x_ptr, out_stride, x_stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(x_ptr + row * x_stride + columns, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, axis=0))
    tl.store(out_ptr + row * out_stride + columns, weights / tl.sum(weights, axis=0), mask=inside)


def softmax(x):
    """Along the rows of a NumPy matrix."""
    x = np.ascontiguousarray(x)
    rows, width = x.shape
    out = np.empty_like(x)
    block = tilec.next_power_of_2(width)
    softmax_kernel[(rows,)](out, x, width, width, width, BLOCK=block, num_warps=4 if block <= 2048 else 8)
    return out


def error_against_numpy(rows=64, width=931):
    x = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    weights = np.exp(x.astype(np.float64))
    exact = weights / weights.sum(axis=1, keepdims=True)
    return np.linalg.norm(softmax(x) - exact) / np.linalg.norm(exact)


if __name__ == "__main__":
    print(f"softmax: relative error {error_against_numpy():.1e}")

"""A matrix product with masked pointer loads and no hints. The compiler finds the pipeline and the tensor cores."""

import numpy as np

import tilec
import tilec.language as tl


@tilec.jit
def matmul_kernel(
    a_ptr, b_ptr, c_ptr, M, N, K, a_row, a_column, b_row, b_column,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + rows * a_row + ks[None, :] * a_column, mask=(rows < M) & (ks[None, :] < K), other=0.0)
        b = tl.load(b_ptr + ks[:, None] * b_row + columns * b_column, mask=(ks[:, None] < K) & (columns < N), other=0.0)
        total = tl.dot(a, b, total)
    tl.store(c_ptr + rows * N + columns, total, mask=(rows < M) & (columns < N))


def matmul(a, b):
    """Of two NumPy matrices of one floating type, in any memory order."""
    (M, K), (rows_of_b, N) = a.shape, b.shape
    if rows_of_b != K:
        raise ValueError(f"cannot multiply {a.shape} by {b.shape}")
    c = np.empty((M, N), a.dtype)
    strides = [stride // a.itemsize for stride in a.strides + b.strides]
    grid = tilec.cdiv(M, 128), tilec.cdiv(N, 128)
    matmul_kernel[grid](a, b, c, M, N, K, *strides, BLOCK_M=128, BLOCK_N=128, BLOCK_K=64, num_warps=8, num_stages=3)
    return c


def error_against_numpy(M=200, N=256, K=320):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((M, K)).astype(np.float16), rng.standard_normal((K, N)).astype(np.float16)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    return np.linalg.norm(matmul(a, b) - exact) / np.linalg.norm(exact)


if __name__ == "__main__":
    print(f"matmul: relative error {error_against_numpy():.1e}")

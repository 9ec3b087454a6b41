"""The matmul that the compiler makes of a plain kernel on Hopper, scheduled by hand with `tilec.language.hopper`."""

import numpy as np

import tilec
import tilec.language as tl
from tilec.language import hopper


@tilec.jit
def scheduled_matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SLOTS: tl.constexpr):
    """Of row-major matrices. Two neighbouring programs take tiles one above the other, so they share their B."""
    dtype = a.dtype.element_ty
    ring = hopper.ring(SLOTS, hopper.shared((BM, BK), dtype), hopper.shared((BK, BN), dtype))
    pairs_down, across = tl.cdiv(M, 2 * BM), tl.cdiv(N, BN)
    for pair in range(tl.program_id(0) // 2, pairs_down * across, tl.num_programs(0) // 2):
        down, right = tl.swizzle2d(pair // across, pair % across, pairs_down, across, 4)
        rows = (2 * down + tl.program_id(0) % 2) * BM + tl.arange(0, BM)[:, None]
        columns = right * BN + tl.arange(0, BN)[None, :]
        if hopper.is_producer():
            for start in range(0, K, BK):
                ks = start + tl.arange(0, BK)
                left, top = ring.acquire()
                hopper.tma_load(left, a + rows * K + ks[None, :], (rows < M) & (ks[None, :] < K))
                hopper.tma_load(top, b + ks[:, None] * N + columns, (ks[:, None] < K) & (columns < N), multicast=True)
                ring.publish()
        else:
            total = tl.zeros((BM, BN), tl.float32)
            for _ in range(0, K, BK):
                left, top = ring.wait()
                total = hopper.mma(left, top, total, grid=(BM // 64, 1))
                ring.release()
            hopper.tma_store(c + rows * N + columns, total, (rows < M) & (columns < N))


def error_against_numpy(M=600, N=520, K=200, programs=4):
    """`programs` is even. For speed, it is the GPU's count of multiprocessors."""
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((M, K)).astype(np.float16), rng.standard_normal((K, N)).astype(np.float16)
    c, exact = np.empty((M, N), np.float16), a.astype(np.float64) @ b.astype(np.float64)
    scheduled_matmul[(programs,)](a, b, c, M, N, K, BM=128, BN=256, BK=64, SLOTS=4, num_warps=8)
    return np.linalg.norm(c - exact) / np.linalg.norm(exact)


if __name__ == "__main__":
    print(f"scheduled matmul: relative error {error_against_numpy():.1e}")

"""The growth of resident memory over a million launches, each with a size that is new."""

import numpy as np

import tilec
import tilec.language as tl
from benchmarks import kernels
from benchmarks.runtime.rows import emit, resident_megabytes

LAUNCHES, SETTLING = 1_000_000, 100_000
_MATMUL_EVERY = 200


@tilec.jit
def count(total, n):
    tl.store(total, tl.load(total) + 1, mask=n > 0)


def main() -> None:
    total = tilec.to_device(np.zeros(1, np.int32))
    a, b, out = (tilec.to_device(np.ones((128, 64), tl.bfloat16.numpy)) for _ in range(3))

    def megabytes_after(sizes: range) -> float:
        for n in sizes:
            count[(1,)](total, 16 * n)
            if n % _MATMUL_EVERY == 0:  # One row, so its stride may be anything. Each gives a new tensor map.
                kernels.matmul[(2,)](a, b, out, 1, 64, 64, 16 * (n // 10), 1, 64, 1, 64, 1, BM=64, BN=32, BK=64)
        return resident_megabytes()

    before = megabytes_after(range(1, SETTLING))
    after = megabytes_after(range(SETTLING, SETTLING + LAUNCHES))
    emit("Growth over a million launches", "MiB", after - before, note=f"from {before:.0f} MiB")
    assert np.asarray(total) == SETTLING + LAUNCHES - 1, "a launch was lost"

"""The growth of resident memory over a thousand compiles to a cubin, of kernels that are then dropped. Needs no GPU."""

import gc

import tilec
import tilec.language as tl
from benchmarks.runtime.rows import emit, resident_megabytes

COMPILES, SETTLING = 1000, 100


def scaled_softmax(x, out, SCALE: tl.constexpr):
    i = tl.arange(0, 256)
    weights = tl.exp(tl.load(x + i) * SCALE)
    tl.store(out + i, weights / tl.sum(weights, 0))


def megabytes_after(scales: range) -> float:
    for scale in scales:
        tilec.jit(scaled_softmax).warmup(tl.float32, tl.float32, scale)
    gc.collect()
    return resident_megabytes()


def main() -> None:
    before = megabytes_after(range(SETTLING))
    after = megabytes_after(range(SETTLING, SETTLING + COMPILES))
    emit("Growth over a thousand compiles", "MiB", after - before, note=f"from {before:.0f} MiB")

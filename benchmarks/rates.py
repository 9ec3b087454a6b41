"""Microbenchmarks of the GPU, from which the rates in `tilec/targets/rates.py` are set. Needs PyTorch and a GPU.

Each figure is the difference between a long and a short run, so that the launch itself drops out.
"""

import torch

import tilec
import tilec.language as tl
from tilec.testing import do_bench

GIVEN = {"planning": "given"}


@tilec.jit
def _nothing(x):
    tl.store(x, 0, mask=tl.program_id(0) < 0)


@tilec.jit
def _stream(x, trips, span, SIZE: tl.constexpr):
    total = tl.zeros((SIZE,), tl.int32)
    for trip in range(trips):
        # Each address waits for the load before it, so a thread has one trip's bytes in flight.
        start = tl.multiple_of((trip * tl.num_programs(0) + tl.program_id(0)) * SIZE & (span - 1), 16)
        total += tl.load(x + start + tl.arange(0, SIZE), cache_modifier=".cg")
        tl.debug_barrier()
    tl.store(x + tl.arange(0, SIZE), total, mask=total == 1)


@tilec.jit
def _copy(x, y, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(y + at, tl.load(x + at))


@tilec.jit
def _chain(x, trips, SIZE: tl.constexpr, REDUCES: tl.constexpr):
    at = x + tl.arange(0, SIZE)
    value = tl.load(at)
    for _ in range(trips):
        value = value * (tl.sum(value) if REDUCES else value) + 0.5
    tl.store(at, value)


@tilec.jit
def _dots(x, trips, M: tl.constexpr, N: tl.constexpr):
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)
    a, b = tl.load(x + rows * N + columns[None, :]), tl.load(x + columns[:, None] * N + columns[None, :])
    for _ in range(trips):
        a = tl.dot(a, b).to(tl.float16)
    tl.store(x + rows * N + columns[None, :], a)


def _nanoseconds(launch, count):
    """For each of `count` more of whatever `launch(count)` counts."""
    short, long = (do_bench(lambda n=n: launch(n), warmup=1, rep=4, return_mode="min") for n in (count, 2 * count))
    return (long - short) * 1e6 / count


def main():
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    x, floats = torch.zeros(1 << 28, dtype=torch.int32, device="cuda"), torch.zeros(1 << 16, device="cuda")
    print(torch.cuda.get_device_name())
    for warps in (1, 4, 8, 16):
        each = _nanoseconds(lambda n, w=warps: _nothing[(n,)](x, num_warps=w, **GIVEN), 1 << 16)
        print(f"starting a block of {warps} warps: {each * processors:.0f} ns of a multiprocessor")
    for name, span in (("L2", 1 << 17), ("DRAM", 1 << 28)):
        for blocks, size in ((1, 512), (1, 16384), *((processors * n, 1024) for n in (1, 2, 4, 8, 16))):
            span = max(span, 1 << 22) if blocks > 1 else span
            each = _nanoseconds(
                lambda n, b=blocks, s=size, span=span: _stream[(b,)](x, n, span, s, **GIVEN),
                max(64, 8192 // blocks if name == "DRAM" else 512),
            )
            rate = blocks * size * 4 / each
            print(f"{name}, {blocks} blocks with {size * 4} bytes in flight: {each:.0f} ns a trip, {rate:.0f} GB/s")
    for warps, size in ((1, 128), (2, 256), (4, 512), (4, 256), (8, 256), (8, 512), (16, 512), (32, 1024), (4, 2048)):
        each = _nanoseconds(
            lambda n, w=warps, s=size: _copy[(n,)](x, x[1 << 27 :], s, num_warps=w, **GIVEN), (1 << 25) // size
        )
        print(f"copying {size * 4} bytes in each block of {warps} warps: {size * 8 / each:.0f} GB/s")
    for reduces, warps in ((False, 1), (True, 1), (True, 4), (True, 8), (True, 32)):
        each = _nanoseconds(
            lambda n, r=reduces, w=warps: _chain[(1,)](floats, n, 32 * w, r, num_warps=w, **GIVEN), 2048
        )
        print(f"a dependent {'sum' if reduces else 'multiply-add'} over {warps} warps: {each:.1f} ns")
    for warps, m, n in ((1, 16, 16), (1, 16, 64), (4, 16, 64), (2, 64, 64), (4, 64, 16), (4, 64, 64), (4, 64, 128)):
        for blocks in (1, 4 * processors):
            each = _nanoseconds(
                lambda t, w=warps, m=m, n=n, b=blocks: _dots[(b,)](floats.half(), t, m, n, num_warps=w, **GIVEN), 512
            )
            print(f"a dependent {m} x {n} x {n} dot on {warps} warps, in {blocks} blocks: {each:.1f} ns")


if __name__ == "__main__":
    main()

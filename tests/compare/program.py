"""A program for Triton: a kernel that is fine, a tuned one, and those that each test asks for."""

import sys

import torch
import triton
import triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALE = tl.constexpr(3)


@triton.jit
def scaled(x):
    return x * SCALE


@triton.jit
def accumulate(total, x, n, BLOCK: tl.constexpr, KIND: tl.constexpr = tl.float32):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, at < n) + scaled(tl.load(x + at, at < n).to(KIND)), at < n)


@triton.autotune([triton.Config({"K": size}) for size in (128, 16, 32)], [])
@triton.jit
def square(x, out, K: tl.constexpr):
    tl.static_assert(K <= 64)
    side, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, 64, K):
        k = start + tl.arange(0, K)
        total += tl.dot(tl.load(x + side[:, None] * 64 + k[None, :]), tl.load(x + k[:, None] * 64 + side[None, :]))
    tl.store(out + side[:, None] * 64 + side[None, :], total)


@triton.jit
def through_table(table):
    target = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(target, tl.load(target) + 1)


@triton.jit
def unlike(out):
    tl.store(out, len(tl.__name__))


@triton.jit
def unknown(out):
    tl.store(out, tl.core._unwrap_if_constexpr(1) + tl.core.TRITON_BUILTIN.count("_"))


if __name__ == "__main__":
    buffer = torch.ones(2, 1000, device=DEVICE)
    for _ in range(2):
        accumulate[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](buffer[0], buffer[1], 1000, BLOCK=256)
    square[(1,)](torch.ones(64, 64, device=DEVICE, dtype=torch.float16), out := torch.zeros(64, 64, device=DEVICE))
    through_table[(1,)](torch.tensor([buffer.data_ptr()], device=DEVICE))
    print("the program has", buffer[0, :2].tolist(), out[0, 0].item())
    if "trouble" in sys.argv:
        unknown[(1,)](out)
        unlike[(1,)](out)
        raise RuntimeError("the program's own fault")

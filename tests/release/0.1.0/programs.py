"""Programs written against this release, with their inputs and results. The stored files are made from these."""

from typing import NamedTuple

import numpy as np

import tilec
import tilec.language as tl
from tilec.language import hopper


class Call(NamedTuple):
    """Its first argument receives the result."""

    grid: tuple
    arguments: tuple
    expected: np.ndarray
    tolerance: float = 0

    def check(self, kernel, **keywords):
        compiled = kernel[self.grid](*self.arguments, **keywords)
        np.testing.assert_allclose(self.arguments[0], self.expected, rtol=0, atol=self.tolerance)
        return compiled


def aligned(values):
    storage = np.empty(values.nbytes + 16, np.uint8)
    array = storage[-storage.ctypes.data % 16 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def integers(*shape, dtype=np.float16):
    return aligned((np.arange(np.prod(shape)) ** 2 % 11 % 5 - 2).reshape(shape).astype(dtype))


@tilec.jit
def matmul(c, a, b, M, K, a_stride):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 32), tl.float32)
    for start in range(0, K, 32):
        ks = start + tl.arange(0, 32)
        x = tl.load(a + rows[:, None] * a_stride + ks[None, :], mask=(rows[:, None] < M) & (ks[None, :] < K), other=0)
        total += tl.dot(x, tl.load(b + ks[:, None] * 32 + columns[None, :], mask=ks[:, None] < K, other=0))
    tl.store(c + rows[:, None] * 32 + columns[None, :], total, mask=rows[:, None] < M)


def matmul_call(rows=360, stride=80):
    a, b, c = integers(rows, 80), integers(80, 32), integers(rows, 32, dtype=np.float32)
    expected = np.broadcast_to(a if stride else a[0], a.shape).astype(np.float32) @ b.astype(np.float32)
    return Call((tilec.cdiv(rows, 64),), (c, a, b, rows, 80, stride), expected)


@tilec.jit
def attention(out, q, k, v):
    rows, d = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 32)
    query = tl.load(q + rows[:, None] * 32 + d[None, :])
    peak, total = tl.full((128,), -float("inf"), tl.float32), tl.zeros((128,), tl.float32)
    mixed = tl.zeros((128, 32), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * 128, 64):
        keys = start + tl.arange(0, 64)
        at = keys[:, None] * 32 + d[None, :]
        scores = tl.where(keys[None, :] <= rows[:, None], tl.dot(query, tl.load(k + at).T) * 0.125, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mixed = tl.dot(weights.to(tl.float16), tl.load(v + at), mixed * fade[:, None])
        total, peak = total * fade + tl.sum(weights, 1), new_peak
    tl.store(out + rows[:, None] * 32 + d[None, :], mixed / total[:, None])


def attention_call():
    q, k, v = integers(3, 128, 32)
    weights = np.tril(np.exp(q.astype(float) @ k.T.astype(float) * 0.125))
    expected = weights @ v / weights.sum(1, keepdims=True)
    # Each weight is rounded to fp16, by up to 2**-11 of itself, and no element of v is above 2.
    return Call((1,), (integers(128, 32, dtype=np.float32), q, k, v), expected, 2**-10)


@tilec.jit
def row_sums(out, x, first, width):
    """Its `%` is faster if `first` is not negative, which a launch has to check."""
    total = tl.zeros((256,), tl.float32)
    for start in range(0, width, 256):
        columns = start + tl.arange(0, 256)
        total += tl.load(x + (tl.program_id(0) + 1) * width + (first + columns) % width, mask=columns < width, other=0)
    tl.store(out + tl.program_id(0), tl.sum(total) + tl.max(tl.cumsum(total, 0)) * 0)


def row_sums_call(first=16, width=400):
    x, at = integers(4, width, dtype=np.float32), np.fmod(first + np.arange(width), width)
    expected = np.array([x.ravel()[(row + 1) * width + at].sum() for row in range(3)])
    return Call((3,), (integers(3, dtype=np.float32), x, first, width), expected)


@tilec.jit
def gram(out, x, steps):
    i = tl.arange(0, 64)
    square = i[:, None] * 64 + i[None, :]
    ring = hopper.ring(2, hopper.shared((64, 64), tl.float16))
    if hopper.is_producer():
        for step in range(steps):
            (slot,) = ring.acquire()
            hopper.tma_load(slot, x + step * 4096 + square)
            ring.publish()
    else:
        total = tl.zeros((64, 64), tl.float32)
        for _ in range(steps):
            (rows,) = ring.wait()
            total = hopper.mma(rows.transposed(), rows, total, grid=(1, 1))
            ring.release()
        hopper.tma_store(out + square, total)


@tilec.jit
def warp_gram(out, x, steps):
    i = tl.arange(0, 64)
    square = i[:, None] * 64 + i[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        rows = hopper.to_shared(tl.load(x + step * 4096 + square))
        total = hopper.mma(rows.transposed(), rows, total, grid=(2, 2), atom="mma.sync")
        total += rows.load()
        total -= tl.load(x + step * 4096 + square)
    tl.store(out + square, total)


def gram_call():
    x = integers(192, 64)
    return Call((1,), (integers(64, 64, dtype=np.float32), x, 3), x.T.astype(np.float32) @ x.astype(np.float32))


_MATMUL = "matmul", ["-s", "*fp32:16, *fp16:16, *fp16:16, i32, i32:16, i32:16"], matmul_call
_ATTENTION = "attention", ["-s", "*fp32:16, *fp16:16, *fp16:16, *fp16:16", "--num-warps=8"], attention_call
_ROW_SUMS = "row_sums", ["-s", "*fp32:16, *fp32:16, i32:16, i32:16"], row_sums_call
_GRAM = ["-s", "*fp32:16, *fp16:16, i32"], gram_call
KERNELS = {
    "sm_90a": {"matmul": _MATMUL, "attention": _ATTENTION, "reduction": _ROW_SUMS, "explicit": ("gram", *_GRAM)},
    "sm_80": {
        "matmul": _MATMUL,
        "attention": _ATTENTION,
        "reduction": _ROW_SUMS,
        "explicit": ("warp_gram", *_GRAM),
    },
}
"""By target and kind: the function, the flags that compile it, and what makes a call of it."""

SAVED = {
    "matmul": ("matmul", [], [{}, {"rows": 150}, {"rows": 100, "stride": 0}]),
    "matmul-without-tma": ("matmul", ["--no-tma", "--persistent"], [{"rows": 150}]),
    "reduction": ("reduction", [], [{}, {"first": -64}]),
}
"""The kind, more flags, and calls that reach each variant in the file."""

STAGES = {
    "frontend": ["--print-debuginfo"],
    "rings": ["--up-to=make-persistent"],
    "roles": ["--up-to=spend-registers"],
    "layouts": ["--up-to=load-ahead"],
    "scheduled": ["--up-to=lower-to-nvvm"],
    "lowered": ["--emit=nvvm"],
}

LAUNCH_OPTIONS = {
    "num_warps": 2, "num_stages": 2, "maxnreg": 64, "enable_fp_fusion": False, "debug": True, "pipeline": None,
    "tma": False, "warp_specialize": False, "persistent": True, "multicast": False, "ping_pong": False,
    "overlap": False, "launch_pdl": False, "launch_cooperative_grid": True, "num_ctas": 1, "stream": None,
}  # fmt: skip


def increment(out, x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + 1, mask=i < n)


def increment_call():
    x = integers(256, dtype=np.float32)
    return Call(lambda given: (256 // given["BLOCK"],), (aligned(x), x, 256), x + 1)


def tuned(timer):
    configs = [tilec.Config({"BLOCK": size}, num_warps=1) for size in (32, 128, 64)]
    return tilec.autotune(configs, key=["n"], do_bench=timer)(tilec.jit(increment))


def searched(x, w):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1) @ w


def graphs(torch):
    """For torch.compile: functions of one GEMM each, with their inputs. All their results are exact."""
    x, w = (torch.from_numpy(integers(*shape)) for shape in ((32, 64), (48, 64)))
    bias, batch = w[:, 0].clone(), torch.from_numpy(integers(2, 32, 32)).bfloat16()
    return {
        "linear": (lambda x, w, bias: torch.relu(torch.nn.functional.linear(x, w, bias)) * 0.5, (x, w, bias)),
        "batched": (lambda a, b: torch.bmm(a, b).clamp(-8, 8).float(), (batch, batch.flip(0))),
    }

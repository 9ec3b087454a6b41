"""One matmul in three steps from slow to fast, to run under `tilec profile --timeline`."""

import torch

import tilec
import tilec.language as tl


@tilec.jit
def multiply(a, b, c, size, pitch, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, size, 64):
        ks = start + tl.arange(0, 64)
        total += tl.dot(tl.load(a + rows * pitch + ks[None, :]), tl.load(b + ks[:, None] * pitch + columns))
    tl.store(c + rows * size + columns, total)


if __name__ == "__main__":
    device, size = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 256)
    for padding, tile, warps in [(1, (64, 64), 4), (0, (64, 64), 4), (0, (128, 256), 8)]:
        a, b = torch.randn(2, size, size + padding, dtype=torch.bfloat16, device=device)[..., :size]
        c = a.new_empty(size, size)
        multiply[size // tile[0], size // tile[1]](a, b, c, size, a.stride(0), *tile, num_warps=warps)
        torch.testing.assert_close(c, a @ b, atol=1, rtol=0.02)
    print("All three agree with PyTorch.")

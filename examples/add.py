"""The first kernel: each program adds one block of two vectors, and a mask keeps the last block inside them."""

import numpy as np

import tilec
import tilec.language as tl


@tilec.autotune([tilec.Config({"BLOCK": size}) for size in (1024, 4096)], key=["n"])
@tilec.jit
def add_kernel(out_ptr, x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=inside) + tl.load(y_ptr + at, mask=inside), mask=inside)


def add(x, y):
    """Of two NumPy arrays of one shape."""
    if x.shape != y.shape:
        raise ValueError(f"cannot add {x.shape} and {y.shape}")
    x, y = np.ascontiguousarray(x), np.ascontiguousarray(y)
    out = np.empty_like(x)
    # The autotuner picks BLOCK, so the grid is a function of the arguments.
    add_kernel[lambda arguments: (tilec.cdiv(x.size, arguments["BLOCK"]),)](out, x, y, x.size)
    return out


def error_against_numpy(n=100_003):
    x, y = np.random.default_rng(0).standard_normal((2, n), np.float32)
    return np.linalg.norm(add(x, y) - (x + y)) / np.linalg.norm(x + y)


if __name__ == "__main__":
    print(f"add: relative error {error_against_numpy():.1e}")

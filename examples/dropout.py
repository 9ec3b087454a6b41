"""Dropout that stores no mask.

`tl.rand` is a function of a seed and an index. So the backward pass is the same kernel with the same seed, applied to
the gradient.
"""

import numpy as np

import tilec
import tilec.language as tl


@tilec.jit(do_not_specialize=["seed"])  # Otherwise a seed of 1, or a multiple of 2, 4, 8 or 16, would compile anew.
def dropout_kernel(out_ptr, x_ptr, n, rate, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    is_kept = tl.rand(seed, at) >= rate
    tl.store(out_ptr + at, tl.where(is_kept, x / (1 - rate), 0.0), mask=at < n)


def dropout(x, rate, seed):
    """Zeroes each element of a NumPy array with probability `rate`, and scales the rest to keep the mean."""
    if not 0 <= rate < 1:
        raise ValueError(f"the rate must be at least 0 and below 1, not {rate}")
    x = np.ascontiguousarray(x)
    out = np.empty_like(x)
    dropout_kernel[(tilec.cdiv(x.size, 1024),)](out, x, x.size, float(rate), seed, BLOCK=1024)
    return out


if __name__ == "__main__":
    ones = np.ones(100_000, np.float32)
    first, again, other = (dropout(ones, 0.25, seed) == 0 for seed in (7, 7, 8))
    print(f"dropout: {first.mean():.1%} dropped at a rate of 25%")
    print(f"the same seed agrees on {(first == again).mean():.1%}, and another on {(first == other).mean():.1%}")

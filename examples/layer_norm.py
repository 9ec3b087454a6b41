"""Layer normalisation, forward and backward.

The gradient of the input needs sums along a row, and those of the gain and the bias need sums down all rows. Each
program of the backward pass keeps the latter for its own rows in registers, and adds them to the result once.
"""

import numpy as np

import tilec
import tilec.language as tl

BACKWARD_PROGRAMS = 256


@tilec.jit
def forward_kernel(y_ptr, mean_ptr, scale_ptr, x_ptr, gain_ptr, bias_ptr, width, epsilon, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(x_ptr + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    mean = tl.sum(x) / width
    centred = tl.where(inside, x - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    gain, bias = tl.load(gain_ptr + columns, mask=inside), tl.load(bias_ptr + columns, mask=inside)
    tl.store(y_ptr + row * width + columns, centred * scale * gain + bias, mask=inside)
    tl.store(mean_ptr + row, mean)
    tl.store(scale_ptr + row, scale)


@tilec.jit
def backward_kernel(
    dx_ptr, dgain_ptr, dbias_ptr, dy_ptr, x_ptr, gain_ptr, mean_ptr, scale_ptr, rows, width, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    gain = tl.load(gain_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    dgain, dbias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at, scale = row * width + columns, tl.load(scale_ptr + row)
        normal = (tl.load(x_ptr + at, mask=inside, other=0.0) - tl.load(mean_ptr + row)) * scale
        dy = tl.load(dy_ptr + at, mask=inside, other=0.0).to(tl.float32)
        # Normalising removes the mean and the length, so the gradient loses its parts along those two directions.
        dnormal = dy * gain
        along_both = (tl.sum(dnormal) + normal * tl.sum(dnormal * normal)) / width
        tl.store(dx_ptr + at, (dnormal - along_both) * scale, mask=inside)
        dgain += dy * normal
        dbias += dy
    tl.atomic_add(dgain_ptr + columns, dgain, mask=inside, sem="relaxed")
    tl.atomic_add(dbias_ptr + columns, dbias, mask=inside, sem="relaxed")


def forward(x, gain, bias, epsilon=1e-5):
    """Normalises the rows of a NumPy matrix. Also returns what `backward` needs."""
    x, gain, bias = map(np.ascontiguousarray, (x, gain, bias))
    rows, width = x.shape
    y, mean, scale = np.empty_like(x), np.empty(rows, np.float32), np.empty(rows, np.float32)
    forward_kernel[(rows,)](y, mean, scale, x, gain, bias, width, epsilon, BLOCK=tilec.next_power_of_2(width))
    return y, (x, gain, mean, scale)


def backward(dy, saved):
    """The gradients of the input, the gain and the bias."""
    x = saved[0]
    rows, width = x.shape
    dx, dgain, dbias = np.empty_like(x), np.zeros(width, np.float32), np.zeros(width, np.float32)
    grid, block = (min(rows, BACKWARD_PROGRAMS),), tilec.next_power_of_2(width)
    backward_kernel[grid](dx, dgain, dbias, np.ascontiguousarray(dy), *saved, rows, width, BLOCK=block)
    return dx, dgain, dbias


def error_against_numpy(rows=300, width=200):
    """The worst of the output's and the three gradients'."""
    rng = np.random.default_rng(0)
    (x, dy), (gain, bias) = (rng.standard_normal(shape, np.float32) for shape in ((2, rows, width), (2, width)))
    y, saved = forward(x, gain, bias)

    def normalised(x):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(np.mean((x - x.mean(1, keepdims=True)) ** 2, 1)[:, None] + 1e-5)

    # A tiny imaginary step gives each column's derivative exactly, with no formula to get wrong in the same way.
    normal = normalised(x.astype(np.float64))
    dx = np.stack([(normalised(x + 1e-20j * step).imag * gain * dy).sum(1) * 1e20 for step in np.eye(width)], axis=1)
    pairs = zip((y, *backward(dy, saved)), (normal * gain + bias, dx, (dy * normal).sum(0), dy.sum(0, np.float64)))
    return max(np.linalg.norm(got - exact) / np.linalg.norm(exact) for got, exact in pairs)


if __name__ == "__main__":
    print(f"layer norm, forward and backward: relative error {error_against_numpy():.1e}")

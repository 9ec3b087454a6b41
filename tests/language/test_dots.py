"""Matrix products in each type and precision."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilec
import tilec.language as tl


@pytest.mark.parametrize(
    "dtype, call, result",
    [
        (tl.int8, "tl.dot(a, b)", tl.int32),
        (tl.float8e4nv, "tl.dot(a, b.to(tl.float8e5))", tl.float32),
        (tl.float16, "tl.dot(a, b, out_dtype=tl.float16)", tl.float16),
        (tl.bfloat16, "a @ b", tl.float32),
        (tl.float32, "tl.dot(a, b, tl.full((16, 8), 3, tl.float32), allow_tf32=False) - 3", tl.float32),
        (tl.float64, "tl.dot(a, b)", tl.float64),
    ],
)
def test_small_integers_multiply_exactly(compute, rng, dtype, call, result):
    a, b = rng.integers(-3, 4, (16, 32)), rng.integers(-3, 4, (32, 8))
    got = compute(call, a=a.astype(dtype.numpy), b=b.astype(dtype.numpy))
    assert_array_equal(got, (a @ b).astype(result.numpy), strict=True)


@pytest.mark.parametrize("batch", [(2,), (2, 3)])
def test_leading_axes_are_a_batch(compute, rng, batch):
    a, b = (rng.integers(-3, 4, (*batch, 16, 16)).astype(np.float16) for _ in range(2))
    assert_array_equal(compute("tl.dot(a, b)", a=a, b=b), a @ b)


@pytest.mark.parametrize("precision, low, high", [("tf32", 1e-5, 3e-3), ("tf32x3", 0, 3e-6), ("ieee", 0, 3e-7)])
def test_the_precision_of_fp32(compute, rng, precision, low, high):
    a, b = rng.standard_normal((2, 16, 16), np.float32)
    exact = a.astype(np.float64) @ b
    got = compute("tl.dot(a, b, input_precision=precision)", a=a, b=b, precision=precision)
    assert low <= np.linalg.norm(got - exact) / np.linalg.norm(exact) < high


def test_a_scaled_dot(compute, rng):
    packed, b = rng.integers(0, 256, (16, 32), np.uint8), rng.integers(-3, 4, (64, 8))
    a_scale, b_scale = rng.integers(125, 130, (16, 2), np.uint8), rng.integers(125, 130, (8, 2), np.uint8)
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    a = np.r_[magnitudes, -magnitudes][np.stack([packed & 15, packed >> 4], -1).reshape(16, 64)]
    expected = (a * 2.0 ** (a_scale.repeat(32, 1) - 127.0)) @ (b * 2.0 ** (b_scale.repeat(32, 1).T - 127.0))
    got = compute(
        "tl.dot_scaled(a, s, 'e2m1', b, t, 'e4m3')", a=packed, s=a_scale, b=b.astype(tl.float8e4nv.numpy), t=b_scale
    )
    assert_array_equal(got, expected)


@pytest.mark.parametrize(("most", "sums"), [(None, 1), (0, 4), (70, 2), (128, 1)])
def test_fp8_products_are_summed_in_runs(backend, rng, most, sums):
    @tilec.jit
    def product(c, a, b, MOST: tl.constexpr):
        rows, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        for start in range(0, 256, 128):
            at = rows[:, None] * 256 + start + tl.arange(0, 128)[None, :]
            total += tl.dot(tl.load(a + at), tl.load(b + at).T, max_num_imprecise_acc=MOST)
        tl.store(c + rows[:, None] * 64 + rows[None, :], total)

    (a, b), c = rng.integers(-3, 4, (2, 64, 256)).astype(tl.float8e4nv.numpy), np.zeros((64, 64), np.float32)
    compiled = product[(1,)](c, a, b, most)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32).T)
    if backend.endswith("sm_90a"):
        assert compiled.asm["tile"].count('"tile.dot"') == sums
        assert sum("load: prefetched" in remark for remark in compiled.remarks) >= 2
        assert ("fma" in compiled.asm["nvvm"]) == (most is not None)

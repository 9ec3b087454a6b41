"""Philox against a plain-integer model and NumPy's, and the distributions made from it."""

import numpy as np
from numpy.testing import assert_array_equal


def philox_4x32(seed, offset):
    (a, b, c, d), (k0, k1) = (offset % 2**32, offset >> 32, 0, 0), (seed % 2**32, seed >> 32)
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = high_c ^ b ^ k0, low_c, high_a ^ d ^ k1, low_a
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def test_the_32_bit_stream(compute):
    seed, offsets = 2**40 + 123, [0, 1, 2**31, 2**35 + 9]
    words = "tl.join(tl.join((w := tl.randint4x(seed, x))[0], w[2]), tl.join(w[1], w[3]))"
    got = compute(words, seed=np.int64(seed), x=np.array(offsets))
    assert got.reshape(4, 4).tolist() == [philox_4x32(seed, offset) for offset in offsets]


def test_the_64_bit_stream_is_numpys(compute):
    counters = np.arange(1, 5, dtype=np.uint64)
    got = compute("tl.philox(77, x, x * 0, x * 0, x * 0)[0]", x=counters)
    assert_array_equal(got, np.random.Philox(key=77).random_raw(16)[::4])


def test_uniform_values_stay_below_one(compute):
    got = compute("tl.uint_to_uniform_float(x)", x=np.array([0, 2**31 - 1, 2**31, 2**32 - 1], np.uint32))
    assert got.tolist() == [0, 1 - 2**-24, 1 - 2**-24, 0]


def test_the_distributions(compute):
    uniform, normal = compute("tl.join(tl.rand(5, x), tl.randn(6, x))", x=np.arange(1024, dtype=np.int32)).T
    assert abs(uniform.mean() - 0.5) < 0.03 and abs(uniform.var() - 1 / 12) < 0.01
    assert abs(normal.mean()) < 0.1 and abs(normal.var() - 1) < 0.15

"""Work that is shared among the lanes of a warp, or between the halves of a register."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import BF16, E4M3, assert_equal, case_id, small_integers


@tilec.jit
def cells(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@tilec.jit
def pick(x, index, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AXIS: tl.constexpr):
    at = cells(ROWS, COLUMNS)
    tl.store(out + at, tl.gather(tl.load(x + at), tl.load(index + at), AXIS))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "by_shuffles"),
    [
        ((1, 32), 1, np.float32, True),
        ((4, 64), 1, np.int64, True),
        ((32, 8), 1, np.int8, True),
        ((2, 8), 0, BF16, True),
        ((1, 256), 1, np.float32, False),
    ],
    ids=case_id,
)
def test_gather(backend, rng, shape, axis, dtype, by_shuffles):
    x, index = rng.integers(-99, 99, shape).astype(dtype), rng.integers(-2, shape[axis] + 2, shape, np.int32)
    compiled = pick[(1,)](x, index, out := np.empty_like(x), *shape, axis)
    assert_equal(out, np.take_along_axis(x, index.clip(0, shape[axis] - 1), axis))
    assert ("bar.sync" not in compiled.asm["ptx"]) == by_shuffles


@tilec.jit
def best(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, K: tl.constexpr, AXIS: tl.constexpr, DOWN: tl.constexpr):
    found = tl.topk(tl.load(x + cells(ROWS, COLUMNS)), K, AXIS, DOWN)
    tl.store(out + cells(found.shape[0], found.shape[1]), found)


@pytest.mark.parametrize(
    ("shape", "k", "axis", "descending", "dtype"),
    [
        ((2, 256), 8, 1, True, np.uint64),
        ((4, 40), 3, 1, False, np.float16),
        ((32, 4), 1, 0, True, np.uint8),
        ((16, 2), 5, 0, False, np.int64),
    ],
    ids=case_id,
)
def test_top_k(backend, rng, shape, k, axis, descending, dtype):
    x = rng.integers(-99, 99, shape).astype(dtype)
    expected = np.take(np.flip(np.sort(x, axis), axis) if descending else np.sort(x, axis), range(k), axis)
    best[(1,)](x, out := np.empty(expected.shape, dtype), *shape, k, axis, descending)
    assert_equal(out, expected)


@tilec.jit
def compare_widened(x, steps, extremes):
    wide = tl.load(x + cells(16, 128)).to(tl.float32)
    size = tl.abs(wide)
    found = (size <= 0.25) + 2 * (wide > 1.5) + 4 * (wide != 2.0) + 8 * (size < 0.3) + 16 * (wide < 1e30)
    tl.store(steps + cells(16, 128), found)
    tl.store(extremes + cells(16, 2), tl.join(tl.max(size, 1), tl.min(wide, 1)))


@pytest.mark.parametrize("dtype", [np.float16, BF16], ids=case_id)
def test_widened_floats_are_compared_in_pairs(backend, rng, dtype):
    x = rng.choice([0.25, -0.25, 0.3, 1.5, 1.51, 2, -7, 0, 6e-8], (16, 128)).astype(dtype)
    x[0, 1], x[1, 4], x[2, :9], x[3] = np.inf, -np.inf, np.nan, np.nan
    steps, extremes = np.empty(x.shape, np.int32), np.empty((16, 2), np.float32)
    compiled = compare_widened[(1,)](x, steps, extremes)
    wide = x.astype(np.float32)
    size = np.abs(wide)
    assert_equal(steps, (size <= 0.25) + 2 * (wide > 1.5) + 4 * (wide != 2) + 8 * (size < 0.3) + 16 * (wide < 1e30))
    assert_equal(extremes, np.stack([np.fmax.reduce(size, 1), np.fmin.reduce(wide, 1)], 1))
    assert dtype is BF16 or all(text in compiled.asm["ptx"] for text in ("setp.le.f16x2", "max.f16x2"))


@tilec.jit
def convert(x, out):
    tl.store(out + cells(8, 128), tl.load(x + cells(8, 128)).to(out.dtype.element_ty))


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32], ids=case_id)
def test_every_e4m3_is_widened_exactly(backend, rng, dtype):
    x = (rng.permutation(1024) % 256).astype(np.uint8).view(E4M3)
    convert[(1,)](x, out := np.empty(1024, dtype))
    assert_equal(out, x)


@tilec.jit
def outer_sums(left, right, out):
    a = tl.load(left + cells(64, 16)).reshape(16, 4, 16, 1)
    b = tl.load(right + cells(64, 64)).reshape(16, 4, 1, 64)
    tl.store(out + cells(256, 64), tl.sum(a * b, 1).reshape(256, 64))


@tilec.jit
def recurrence(keys, values, out, steps):
    i, state = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        key = tl.load(keys + step * 64 + i)
        state += key[:, None] * tl.load(values + step * 64 + i)[None, :]
        tl.store(out + step * 64 + i, tl.sum(state * key[:, None], 0))


def test_threads_go_along_the_axes_that_spare_repeats_and_barriers(backend, rng):
    left, right = (small_integers(rng, (16, 4, n), np.float32) for n in (16, 64))
    compiled = outer_sums[(1,)](left, right, out := np.empty((16, 16, 64), np.float32), planning="given")
    assert_equal(out, np.einsum("bhn,bhd->bnd", left, right))
    assert not compiled.n_spills
    keys, values = small_integers(rng, (2, 5, 64), np.float32)
    compiled = recurrence[(1,)](keys, values, out := np.empty_like(keys), 5, planning="given")
    assert_equal(out, np.einsum("tkv,tk->tv", np.cumsum(keys[:, :, None] * values[:, None, :], 0), keys))
    assert "bar.sync" not in compiled.asm["ptx"]


@tilec.jit
def reverse_fours(x, out, FROM_A_DOT: tl.constexpr):
    tile = tl.load(x + cells(64, 64))
    if FROM_A_DOT:
        tile = tl.dot(tile, (cells(64, 64) % 65 == 0).to(tl.int8)).to(tl.int8)
    turned = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x0123;", "=r,r", [tile], tl.int8, True, 4)
    tl.store(out + tl.trans(cells(64, 64)), turned)


@pytest.mark.parametrize("from_a_dot", [False, True])
def test_inline_ptx_gets_neighbours(backend, rng, from_a_dot):
    x = rng.integers(-99, 99, (64, 64), np.int8)
    reverse_fours[(1,)](x, out := np.empty_like(x), from_a_dot)
    assert_equal(out.T, x.reshape(64, 16, 4)[:, :, ::-1].reshape(64, 64))

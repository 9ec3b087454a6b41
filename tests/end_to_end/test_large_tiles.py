"""Tiles that shared memory cannot hold at once."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, case_id, on_hopper, product, row_major, says, small_integers
from tilec.language import hopper


@tilec.jit
def pick(out, x, index, M: tl.constexpr, N: tl.constexpr, AXIS: tl.constexpr):
    at = row_major(M, N)
    tl.store(out + at, tl.gather(tl.load(x + at), tl.load(index + at), AXIS))


@on_hopper
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((256, 256), 0, np.float32), ((8, 4096), 1, np.float64), ((1, 65536), 1, np.int32)]
)
def test_a_gather_runs_in_rounds(backend, rng, shape, axis, dtype):
    x, out = rng.permutation(np.prod(shape)).reshape(shape).astype(dtype), np.zeros(shape, dtype)
    index = rng.integers(-9, shape[axis] + 9, shape, dtype=np.int32)
    assert says(pick[(1,)](out, x, index, *shape, axis, num_warps=32), "in rounds")
    assert_equal(out, np.take_along_axis(x, index.clip(0, shape[axis] - 1), axis))


@on_hopper
def test_a_gather_that_fits_takes_one_round(backend, rng):
    x, index = rng.integers(0, 128, (2, 128, 256), dtype=np.int32)
    out = np.zeros_like(x)
    assert not says(pick[(1,)](out, x, index, 128, 256, 0, num_warps=32), "in rounds")
    assert_equal(out, np.take_along_axis(x, index, 0))


@on_hopper
def test_a_flip_runs_in_rounds(backend):
    @tilec.jit
    def upside_down(out, x):
        at = row_major(256, 256)
        tl.store(out + at, tl.flip(tl.load(x + at), 0))

    x = np.arange(65536, dtype=np.float32).reshape(256, 256)
    out = np.zeros_like(x)
    assert says(upside_down[(1,)](out, x, num_warps=32), "in rounds")
    assert_equal(out, x[::-1])


@tilec.jit
def down_columns(sums, places, running, x, COLUMNS: tl.constexpr, LAYOUT: tl.constexpr):
    at, columns = row_major(32, COLUMNS), tl.arange(0, COLUMNS)
    tile = hopper.pin(tl.load(x + at), LAYOUT)
    tl.store(sums + columns, tl.sum(tile, 0))
    tl.store(places + columns, tl.argmax(tile, 0))
    tl.store(running + at, tl.cumsum(tile, 0))


@on_hopper
@pytest.mark.parametrize("layout", ["((32,32),64):((1,2048),32)", "((32,32),64):((64,2048),1)"])
def test_reductions_and_scans_with_a_row_to_each_warp_run_in_rounds(backend, rng, layout):
    columns = 2048
    x, (sums, places) = small_integers(rng, (32, columns), np.int32), np.zeros((2, columns), np.int32)
    compiled = down_columns[(1,)](sums, places, running := np.zeros_like(x), x, columns, layout, num_warps=32)
    assert says(compiled, "in rounds")
    assert_equal(sums, x.sum(0))
    assert_equal(places, x.argmax(0))
    assert_equal(running, x.cumsum(0))


@on_hopper
def test_a_conversion_between_layouts_that_never_repeat_runs_in_rounds(backend):
    @tilec.jit
    def convert(out, x):
        at = row_major(256, 256)
        by_rows = hopper.pin(tl.load(x + at), "((4,256),64):((64,256),1)")
        tl.store(out + at, hopper.pin(by_rows, "((256,4),64):((1,16384),256)"))

    x = np.arange(65536, dtype=np.int32).reshape(256, 256)
    out = np.zeros_like(x)
    assert says(convert[(1,)](out, x, num_warps=32), "in rounds")
    assert_equal(out, x)


@tilec.jit
def multiply(out, a, b, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TYPE: tl.constexpr, HOW: tl.constexpr):
    right, total = tl.load(b + row_major(K, N)).to(TYPE), tl.zeros((M, N), tl.float32)
    for step in range(2):
        left = tl.load(a + step * M * K + row_major(M, K)).to(TYPE) * 2
        total = tl.dot(left, right, total, input_precision=HOW)
    tl.store(out + row_major(M, N), total)


@on_hopper
@pytest.mark.parametrize(
    ("shape", "dtype", "precision", "warps"),
    [
        ((256, 32, 256), tl.float32, "tf32", 16),
        ((128, 128, 512), tl.float16, "tf32", 8),
        ((128, 128, 128), tl.float32, "tf32x3", 8),
        ((16, 64, 1024), tl.float32, "tf32", 16),
    ],
    ids=case_id,
)
def test_a_stays_in_registers_where_both_operands_do_not_fit(backend, rng, shape, dtype, precision, warps):
    m, n, k = shape
    a, b = small_integers(rng, (2, m, k), np.float16), small_integers(rng, (k, n), np.float16)
    out = np.zeros((m, n), np.float32)
    compiled = multiply[(1,)](out, a, b, m, n, k, dtype, precision, num_warps=warps, num_stages=1)
    assert says(compiled, "A from registers")
    assert_equal(out, 2 * product(a, b).sum(0))


@on_hopper
def test_operands_that_fit_only_once_narrowed(backend, rng):
    a, b = small_integers(rng, (2, 256, 256), np.float32), small_integers(rng, (256, 64), np.float32)
    out = np.zeros((256, 64), np.float32)
    multiply[(1,)](out, a, b, 256, 64, 256, tl.float16, "tf32", num_warps=8)
    assert_equal(out, 2 * product(a, b).sum(0))


def test_a_producer_is_given_up_before_anything_runs_in_rounds(monkeypatch):
    @tilec.jit
    def gated(out, a, b, K):
        rows, total = tl.program_id(0) * 128 + tl.arange(0, 128), tl.zeros((128, 256), tl.float32)
        for k in range(0, K, 128):
            left = tl.load(a + rows[:, None] * K + k + tl.arange(0, 128))
            total = tl.dot(left, tl.load(b + k * 256 + row_major(128, 256)), total)
        tl.store(out + rows[:, None] * 128 + tl.arange(0, 128), total[:, ::2] * total[:, 1::2])

    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    compiled = gated.warmup(np.float32, np.float16, np.float16, 4096, num_warps=8, planning="model", grid=(1000,))
    assert says(compiled, "no producer warps, as shared memory has no room")
    assert not says(compiled, "in rounds")

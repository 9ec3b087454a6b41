"""Kernels at the edge of what a rewrite assumes give what the source says."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper, product, says, small_integers


@tilec.jit
def square(base, pitch: tl.constexpr, top=0, ROWS: tl.constexpr = 64):
    return base + (top + tl.arange(0, ROWS))[:, None] * pitch + tl.arange(0, pitch)[None, :]


@tilec.jit
def below_wrapped_rows(out, period):
    rows = tl.multiple_of((tl.program_id(0) * 32 + 32 + tl.arange(0, 32)) % period, 32)
    tl.store(square(out, 64, ROWS=32), tl.where(tl.arange(0, 64)[None, :] < rows[:, None], 1.0, 0.0))


def test_a_hint_about_where_runs_start_says_nothing_of_their_insides(backend):
    out = np.zeros((32, 64), np.float32)
    below_wrapped_rows[(1,)](out, 37)
    assert_equal(out, np.arange(64) < (np.arange(32, 64) % 37)[:, None])


@tilec.jit
def scaled_unless_skipped(a, b, scales, out, trips, skipped):
    total = tl.zeros((64, 64), tl.float32)
    for trip in range(trips):
        part = tl.dot(tl.load(square(a, 64, trip * 64)), tl.load(square(b, 64, trip * 64)))
        by_row, overall = tl.load(scales + trip * 64 + tl.arange(0, 64)), tl.load(scales + trip)
        if trip != skipped:
            total += part * by_row[:, None] * overall
    tl.store(square(out, 64), total)


def test_scales_under_a_branch(backend, rng):
    a, b = small_integers(rng, (2, 6, 64, 64), np.float16)
    scales, out = small_integers(rng, (6, 64), np.float32), np.zeros((64, 64), np.float32)
    scaled_unless_skipped[(1,)](a, b, scales, out, 6, 2)
    assert_equal(out, sum(product(a[i], b[i]) * scales[i, :, None] * scales[0, i] for i in (0, 1, 3, 4, 5)))


@tilec.jit
def scaled_by_blocks(a, scales, out, rows, columns, trips, COPIES: tl.constexpr):
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    inside = (i < rows) & (j < columns)
    for trip in range(trips):
        tile = tl.load(square(a, 64, trip * 64))
        scaled = tl.dot(tile, tile) * tl.load(scales + trip * 256 + i // 2 * 8 + j // 8, mask=inside, other=0.0)
        if COPIES:
            copies = tl.arange(0, COPIES)[:, None, None] * 8192
            tl.store(copies + square(out, 64, trip * 64)[None], scaled[None], mask=inside[None])
        else:
            tl.store(square(out, 64, trip * 64), scaled, mask=inside)


@pytest.mark.parametrize("copies", [0, 2])
def test_repeated_scales_are_not_read_past_their_mask(backend, rng, copies):
    a, scales = small_integers(rng, (2, 64, 64), np.float16), small_integers(rng, (512,), np.float32)
    out, expected = np.zeros((2, max(copies, 1), 2, 64, 64), np.float32)
    scaled_by_blocks[(1,)](a, scales[: 256 + 23 * 8 + 2].copy(), out, 48, 9, 2, copies)
    expected[..., :48, :9] = (product(a, a) * scales.reshape(2, 32, 8).repeat(2, 1).repeat(8, 2))[:, :48, :9]
    assert_equal(out, expected)


@tilec.jit
def plus_the_last_trip(a, b, out, trips):
    last = tl.zeros((16, 128), tl.float32)
    for trip in range(trips):
        weights = tl.load(square(b, 64, trip * 128, ROWS=128).T).to(tl.float16)
        tl.store(square(out, 128, trip * 16, ROWS=16), tl.dot(tl.load(square(a, 64, ROWS=16)), weights) + last)
        last = tl.full((16, 128), 1.0, tl.float32) * trip


def test_a_swapped_dot_meets_a_carried_formula(backend, rng):
    a, b = small_integers(rng, (16, 64), np.float16), small_integers(rng, (3, 128, 64), np.int8)
    out = np.zeros((3, 16, 128), np.float32)
    plus_the_last_trip[(1,)](a, b, out, 3)
    assert_equal(out, [product(a, b[trip].T) + last for trip, last in enumerate((0, 0, 1))])


@tilec.jit
def add_squares(a, out, trips, stride):
    total = tl.zeros((64, 64), tl.float32)
    for trip in range(trips):
        total += tl.dot(tl.load(square(a, 64, trip * 64)), tl.load(square(a, 64)))
    tl.atomic_add(out + tl.arange(0, 64)[:, None] * stride + tl.arange(0, 64)[None, :], total)


@on_hopper
def test_a_sum_by_tma_into_rows_that_overlap(backend, rng):
    a, (out, expected) = small_integers(rng, (2, 64, 64), np.float16), np.zeros((2, 4096), np.float32)
    compiled = add_squares[(1,)](a, out, 2, 16, planning="given")
    np.add.at(expected, np.arange(64)[:, None] * 16 + np.arange(64), product(a, a[0]).sum(0))
    assert_equal(out, expected)
    assert says(compiled, "atomic: TMA")


@tilec.jit
def twice_on_even_trips(a, out, trips):
    total = tl.zeros((128, 128), tl.float32)
    for trip in range(trips):
        total += tl.dot(
            tl.load(square(a, 128, trip * 128, ROWS=128)), tl.load(square(a, 128, 128 - trip * 128, ROWS=128))
        )
        if trip % 2 == 0:
            total += tl.dot(
                tl.load(square(a, 128, trip * 64 + 256, ROWS=128)), tl.load(square(a, 128, trip + 256, ROWS=128))
            )
    tl.store(square(out, 128, ROWS=128), total)


@on_hopper
def test_a_ring_under_a_branch_shrinks_to_fit(backend, rng):
    a, out = small_integers(rng, (3, 128, 128), np.float16), np.zeros((128, 128), np.float32)
    twice_on_even_trips[(1,)](a, out, 2, num_warps=8, warp_specialize=True, planning="given")
    assert_equal(out, product(a[0], a[1]) + product(a[1], a[0]) + product(a[2], a[2]))

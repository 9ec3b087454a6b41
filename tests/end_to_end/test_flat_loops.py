"""Persistent kernels that go through tiles and their steps in one loop, which becomes two."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, product, small_integers


@tilec.jit
def flat_matmul(a, b, c, depth, trips, steps, LATE_COUNTER: tl.constexpr, SPARE: tl.constexpr = None):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    step, rows = -1, i
    tile = stored = tl.program_id(0) - tl.num_programs(0)
    for _ in range(trips):
        step = tl.where(step == steps - 1, 0, step + 1) if SPARE is None else (step + 1) % (steps + SPARE)
        if step == 0:
            tile += tl.num_programs(0)
            rows = tile * 64 + i
        k = step * 64 + i
        left = tl.load(a + rows[:, None] * depth + k[None, :], k[None, :] < depth, 0.0)
        total = tl.dot(left, tl.load(b + k[:, None] * 64 + i[None, :], k[:, None] < depth, 0.0), total)
        if step == steps - 1:
            stored += tl.num_programs(0)
            at = stored * 64 + i if LATE_COUNTER else rows
            tl.store(c + at[:, None] * 64 + i[None, :], total + step)
            total = tl.zeros_like(total)


@pytest.mark.parametrize(
    ("trips", "steps", "late_counter"), [(6, 3, False), (5, 3, True), (2, 1, True), (3, 0, False), (3, -3, False)]
)
def test_only_finished_tiles_are_stored(backend, rng, trips, steps, late_counter):
    a, b = small_integers(rng, (256, 176), np.float16), small_integers(rng, (176, 64), np.float16)
    c, expected = np.zeros((2, 256, 64), np.float32)
    compiled = flat_matmul[(2,)](a, b, c, 176, trips, steps, late_counter)
    if steps > 0:
        rows = trips // steps * 128
        expected[:rows] = product(a[:rows, : steps * 64], b[: steps * 64]) + steps - 1
    assert_equal(c, expected)
    assert steps == 1 or any("split into a loop over tiles" in remark for remark in compiled.remarks)


@pytest.mark.parametrize(("trips", "steps", "spare"), [(6, 3, 0), (4, 2, 0), (3, -3, 0), (2, 2, 1)])
def test_a_counter_that_wraps_by_a_remainder(backend, rng, trips, steps, spare):
    a, b = small_integers(rng, (256, 176), np.float16), small_integers(rng, (176, 64), np.float16)
    c, expected = np.zeros((2, 256, 64), np.float32)
    compiled = flat_matmul[(2,)](a, b, c, 176, trips, steps, False, spare)
    if steps > 0:
        rows = trips // steps * 128
        expected[:rows] = product(a[:rows, : steps * 64], b[: steps * 64]) + steps - 1
    assert_equal(c, expected)
    wanted = "as that needs `k = " if spare else "split into a loop over tiles"
    assert any(wanted in remark for remark in compiled.remarks)


@tilec.jit
def flat_sums(a, c, trips, steps, COUNTER: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    step, last, total = tl.full((), -1, tl.int64).to(COUNTER), (steps - 1).to(COUNTER), tl.zeros((32, 32), tl.float32)
    for _ in range(trips):
        step = tl.where(step == last, 0, step + 1)
        total = tl.dot(tl.load(a + at), tl.load(a + at), total)
        if step == last:
            tl.store(c + at, total)


@pytest.mark.parametrize(
    ("trips", "steps", "counter", "expected"), [(3, 2**32, tl.int64, 0), (130, 130, tl.uint8, 130), (5, 2, tl.int64, 4)]
)
def test_a_counter_of_another_width_than_the_trips(backend, trips, steps, counter, expected):
    c = np.zeros((32, 32), np.float32)
    flat_sums[(1,)](np.eye(32, dtype=np.float16), c, trips, steps, counter)
    assert_equal(c, np.eye(32, dtype=np.float32) * expected)


@tilec.jit
def flat_read_back(a, c, counts, trips, steps):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    step, tile, seen, total = -1, 0, 0, tl.zeros((32, 32), tl.float32)
    for _ in range(trips):
        step = tl.where(step == steps - 1, 0, step + 1)
        total = tl.dot(tl.load(a + at), tl.load(a + at), total + seen)
        if step == steps - 1:
            tile += 1
            tl.store(c + at, total)
            tl.store(counts, tile)
        seen = tl.load(counts)


def test_a_load_after_the_last_step_sees_what_that_stored(backend):
    c = np.zeros((32, 32), np.float32)
    flat_read_back[(1,)](np.zeros((32, 32), np.float16), c, np.zeros(1, np.int32), 4, 2)
    assert_equal(c, np.full_like(c, 2))


def test_a_store_in_some_trips_of_a_plain_loop_gets_no_remark(backend):
    @tilec.jit
    def checkpoints(a, c, trips):
        at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        total = tl.zeros((32, 32), tl.float32)
        for trip in range(trips):
            total = tl.dot(tl.load(a + at), tl.load(a + at), total)
            if trip % 2 == 1:
                tl.store(c + at, total)
                c += 1024

    c = np.zeros((2, 32, 32), np.float32)
    compiled = checkpoints[(1,)](np.eye(32, dtype=np.float16), c, 4)
    assert_equal(c[:, 0, 0], np.float32([2, 4]))
    assert not any("split into" in remark for remark in compiled.remarks)

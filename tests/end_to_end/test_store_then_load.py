"""A program reads what it wrote, whichever of its threads wrote it and in whatever order its warps run."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper, product, small_integers

N = 256


@pytest.fixture
def warp_orders(monkeypatch):
    def orders():
        for seed in range(4):
            monkeypatch.setenv("TILEC_SIM_SEED", str(seed))
            yield seed

    return orders()


def test_through_scratch_memory_and_around_a_loop(backend, warp_orders):
    @tilec.jit
    def reverse(scratch, out, trips):
        at = tl.arange(0, N)
        tile = at
        for _ in range(trips):
            tl.store(scratch + at, tile + 1)
            tile = tl.load(scratch + N - 1 - at)
        tl.store(out + at, tile)

    for seed in warp_orders:
        out = np.zeros(N, np.int32)
        reverse[(1,)](np.full(N, -999, np.int32), out, 3, num_warps=8)
        assert_equal(out, np.arange(N)[::-1] + 3, seed)


@on_hopper
def test_through_two_arguments_that_overlap(backend, warp_orders):
    @tilec.jit
    def shift(target, source):
        at = tl.arange(0, N)
        for _ in range(3):
            tl.store(target + at, tl.load(source + at))

    for seed in warp_orders:
        x = np.arange(N + 40, dtype=np.int32)
        expected = x.copy()
        for _ in range(3):
            expected[40:] = expected[:N].copy()
        shift[(1,)](x[40:], x, num_warps=8)
        assert_equal(x, expected, seed)


@pytest.mark.parametrize(("hop", "barriers"), [(N, 0), (N - 32, 1)])
def test_trips_need_a_barrier_only_if_they_overlap(backend, warp_orders, hop, barriers):
    @tilec.jit
    def overlap_add(x, size, HOP: tl.constexpr):
        for start in range(0, size, HOP):
            at = x + start + tl.arange(0, N)
            tl.store(at, tl.load(at) + 1)

    expected = sum(np.roll(np.arange(3 * N) < N, trip * hop) * 1 for trip in range(3))
    for seed in warp_orders:
        x = np.zeros(3 * N, np.int32)
        compiled = overlap_add[(1,)](x, 3 * hop, hop, num_warps=8)
        assert_equal(x, expected, seed)
    assert backend == "interp" or compiled.asm["ptx"].count("bar.sync") == barriers


def test_a_scalar_that_one_thread_writes_and_all_read(backend, warp_orders):
    @tilec.jit
    def count(cell, out, trips):
        for trip in range(trips):
            if trip != 1:
                tl.store(cell, tl.load(cell) + 1)
            tl.store(out + trip * N + tl.arange(0, N), tl.load(cell))

    for seed in warp_orders:
        out = np.zeros((4, N), np.int32)
        count[(1,)](np.zeros(1, np.int32), out, 4, num_warps=8)
        assert_equal(out, np.array([1, 1, 2, 3])[:, None].repeat(N, 1), seed)


@on_hopper
@pytest.mark.parametrize("bins", ["loaded", "computed"])
def test_one_tile_of_pointers_may_name_an_element_twice(backend, warp_orders, bins):
    @tilec.jit
    def tally(counts, index, before, after, LOADED: tl.constexpr):
        at = tl.arange(0, N)
        places = counts + (tl.load(index + at) if LOADED else at % 8)
        tl.store(before + at, tl.load(places))
        tl.atomic_add(places, 1, sem="relaxed")
        tl.store(after + at, tl.load(places))

    for seed in warp_orders:
        before, after = np.full(N, -1, np.int32), np.zeros(N, np.int32)
        tally[(1,)](
            np.zeros(8, np.int32), np.arange(N, dtype=np.int32) % 8, before, after, bins == "loaded", num_warps=8
        )
        assert_equal(before, 0, seed)
        assert_equal(after, N // 8, seed)


def test_a_product_is_stored_and_read_back_transposed(backend, rng, warp_orders):
    @tilec.jit
    def round_trip(a, scratch, out):
        i = tl.arange(0, 64)
        at = i[:, None] * 64 + i[None, :]
        x = tl.load(a + at)
        tl.store(scratch + at, tl.dot(x, x))
        tl.store(out + at, tl.load(scratch + tl.trans(at)))

    a = small_integers(rng, (64, 64), np.float16)
    for seed in warp_orders:
        out = np.zeros((64, 64), np.float16)
        round_trip[(1,)](a, np.full((64, 64), np.nan, np.float16), out, tma=True)
        assert_equal(out, product(a, a).T, seed)


def test_an_operand_is_overwritten_between_its_load_and_its_dot(backend, rng, warp_orders):
    @tilec.jit
    def consume(a, out):
        i = tl.arange(0, 32)
        at = i[:, None] * 32 + i[None, :]
        x = tl.load(a + at)
        tl.store(a + tl.trans(at), 0.0)
        tl.store(out + at, tl.dot(x, x))

    for seed in warp_orders:
        a, out = small_integers(rng, (32, 32), np.float16), np.zeros((32, 32), np.float32)
        expected = product(a, a)
        consume[(1,)](a, out)
        assert_equal(out, expected, seed)


def test_programs_add_to_one_row_under_a_lock(backend, warp_orders):
    @tilec.jit
    def add_in_turn(lock, total):
        at = (tl.arange(0, N) + 37 * tl.program_id(0)) % N
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(total + at, tl.load(total + at, cache_modifier=".cg") + at)
        tl.atomic_xchg(lock, 0)

    for seed in warp_orders:
        total = np.zeros(N, np.int32)
        add_in_turn[(5,)](np.zeros(1, np.int32), total)
        assert_equal(total, 5 * np.arange(N), seed)


@pytest.mark.parametrize(("rows", "columns"), [(0, 1), (1, 2), (3, 0), (2, 1)])
def test_run_time_strides_may_make_pointers_meet(backend, warp_orders, rows, columns):
    @tilec.jit(do_not_specialize=["rows", "columns"])
    def bump(x, trips, rows, columns):
        for trip in range(trips):
            at = x + tl.arange(0, 4)[:, None] * rows + tl.arange(0, 64)[None, :] * columns + trip * 256
            tl.store(at, tl.load(at) + 1)
        for trip in range(trips):
            at = x + 1024 + tl.arange(0, N) * (columns + 1) + trip
            tl.store(at, tl.load(at) + 1)

    expected = np.zeros(2048, np.int32)
    for trip in range(3):
        expected[np.arange(4)[:, None] * rows + np.arange(64) * columns + trip * 256] += 1
        expected[1024 + np.arange(N) * (columns + 1) + trip] += 1
    for seed in warp_orders:
        x = np.zeros(2048, np.int32)
        bump[(1,)](x, 3, rows, columns, num_warps=8)
        assert_equal(x, expected, seed)


@on_hopper
def test_a_deep_nest_of_loops_is_visited_a_few_times(backend):
    @tilec.jit
    def nest(x, trips, DEPTH: tl.constexpr):
        if DEPTH:
            for _ in range(trips):
                nest(x, trips, DEPTH - 1)
        else:
            at = tl.arange(0, N)
            tl.store(x + N - 1 - at, tl.load(x + at) + 1)

    x = np.arange(N, dtype=np.int32)
    nest[(1,)](x, np.int64(1), 1)
    assert "nvvm.barrier0" in nest.warmup(x, 2, 30).asm["nvvm"]
    assert_equal(x, N - np.arange(N))

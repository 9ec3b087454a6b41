"""Loops of several dots, with stores, atomics and branches, give the source's result however they are scheduled."""

import re

import numpy as np
import pytest

import tilec
import tilec.language as tl
from benchmarks.loops.kernels import attention_backward, four_bit
from tests.end_to_end.support import BF16, assert_equal, on_hopper, product, says, small_integers
from tests.end_to_end.test_pipelines import square

WITH_PRODUCER = {"warp_specialize": True}


@on_hopper
@pytest.mark.parametrize("spelling", ["keys down", "queries down"])
def test_five_dots_and_an_atomic_sum(backend, rng, spelling):
    length, head = 128, 64
    q, k, v, dout = (rng.standard_normal((length, head)).astype(BF16) for _ in range(4))
    scores = product(q, k.T) / 8
    lse = np.log(np.exp(scores).sum(1))
    weights = np.exp(scores - lse[:, None])
    mean = (product(weights, v) * dout).sum(1)
    slopes = weights * (product(dout, v.T) - mean[:, None]) / 8
    found = np.zeros((3, length, head), np.float32)
    statistics = (lse * np.log2(np.e)).astype(np.float32), mean.astype(np.float32)
    compiled = attention_backward[(1, 1)](
        q, k, v, dout, *statistics, *found, length, 1 / 8, spelling, head, 64, 128, num_warps=8, **WITH_PRODUCER
    )
    expected = product(slopes, k), product(slopes.T, q), product(weights.T, dout)
    np.testing.assert_allclose(found, expected, atol=0.02)
    assert says(compiled, "atomic: TMA") and "red.relaxed" not in compiled.asm["ptx"]
    assert says(compiled, "operands swapped") == (spelling == "queries down")
    assert says(compiled, "started early") or says(compiled, "overlapped")


@tilec.jit(do_not_specialize=["trips"])
def twice_through(q, k, out, trips):
    """Both dots read one slot, so the delayed one holds it into the next trip."""
    queries, total = tl.load(square(q, 32, ROWS=128)), tl.zeros((128, 32), tl.float32)
    for trip in range(trips):
        keys = tl.load(square(k, 32, trip * 64))
        weights = tl.exp2(tl.clamp(tl.dot(queries, keys.T), 0, 3))
        total += tl.dot(tl.floor(weights + 0.5).to(tl.float16), keys)
    tl.store(square(out, 32, ROWS=128), total)


@on_hopper
def test_a_delayed_dot_keeps_its_slot(backend, rng):
    q, k = small_integers(rng, (128, 32), np.float16), small_integers(rng, (5 * 64, 32), np.float16)
    for trips in 0, 1, 2, 5:
        out, keys = np.ones((128, 32), np.float32), k[: trips * 64]
        compiled = twice_through[(1,)](q, k, out, trips, num_warps=8, num_stages=2, persistent=False, **WITH_PRODUCER)
        assert_equal(out, product(2 ** product(q, keys.T).clip(0, 3), keys))
    assert says(compiled, "overlapped with the next trip")


@tilec.jit
def irregular(a, b, wanted, out, count, FORM: tl.constexpr):
    total = tl.zeros((64, 32), tl.float32)
    if FORM == "if":
        for trip in range(count):
            if tl.load(wanted + trip) > 0:
                total += tl.dot(tl.load(square(a, 32, trip * 64)), tl.load(square(b, 32, trip * 32, ROWS=32)))
    else:
        trip = 0
        while tl.load(wanted + trip) > 0:
            total += tl.dot(tl.load(square(a, 32, trip * 64)), tl.load(square(b, 32, trip * 32, ROWS=32)))
            trip += 1
    tl.store(square(out, 32), total)


@on_hopper
@pytest.mark.parametrize(("form", "taken"), [("if", [0, 1, 2, 3, 5]), ("while", [0, 1, 2, 3])])
def test_a_producer_prefetches_under_any_control_flow(backend, rng, form, taken):
    a, b = small_integers(rng, (6, 64, 32), np.float16), small_integers(rng, (6, 32, 32), np.float16)
    out = np.zeros((64, 32), np.float32)
    compiled = irregular[(1,)](a, b, np.array([1, 1, 1, 1, 0, 1], np.int32), out, 6, form, **WITH_PRODUCER)
    assert_equal(out, product(a[taken], b[taken]).sum(0))
    assert says(compiled, "prefetched by producer warps") and says(compiled, "load: TMA")


@tilec.jit
def two_halves(a, b, out, pitch, trips):
    total = tl.zeros((64, 32), tl.float32)
    for trip in range(trips):
        total += tl.dot(tl.load(square(a, 32, trip * 64)), tl.load(square(b, 32, ROWS=32)))
    tl.store(square(out, pitch), total)
    tl.store(square(out, pitch, left=32), -total)


@on_hopper
@pytest.mark.parametrize("pitch", [64, 48])
def test_two_stores_to_one_array_keep_tma_only_if_they_are_apart(backend, rng, pitch):
    a, b = small_integers(rng, (2, 64, 32), np.float16), small_integers(rng, (32, 32), np.float16)
    out, expected = np.zeros((2, 65 * pitch), np.float32)
    compiled = two_halves[(1,)](a, b, out, pitch, 2, **WITH_PRODUCER)
    at = np.arange(64)[:, None] * pitch + np.arange(32)
    expected[at], expected[at + 32] = product(a, b).sum(0), -product(a, b).sum(0)
    assert_equal(out, expected)
    assert says(compiled, "store: TMA") == (pitch == 64)


@tilec.jit
def scaled_twice(a, b, rows, gain, out):
    total = tl.zeros((64, 32), tl.float32)
    for trip in range(2):
        products = tl.dot(tl.load(square(a, 32, trip * 64)), tl.load(square(b, 32, ROWS=32)))
        total += products * tl.load(rows + tl.arange(0, 64))[:, None] * gain
    tl.store(square(out, 32), total)


@on_hopper
def test_two_scales_become_one_unless_their_product_leaves_the_range(backend, rng):
    a, b = small_integers(rng, (2, 64, 32), BF16), small_integers(rng, (32, 32), BF16)
    for size, first, second in (0, 3, -1), (-100, 100, 100), (100, -100, -100):
        rows, out = np.full(64, 2.0**first, np.float32), np.zeros((64, 32), np.float32)
        compiled = scaled_twice[(1,)]((a * 2.0**size).astype(BF16), b, rows, 2.0**second, out)
        assert_equal(out, product(a, b).sum(0) * 2.0 ** (size + first + second))
    assert "vote.sync.all" in compiled.asm["ptx"]


@tilec.jit
def masked_peaks(q, k, out, first, second, lead, FORM: tl.constexpr):
    rows, peak = tl.arange(0, 64), tl.full((64,), -float("inf"), tl.float32)
    for trip in range(3):
        keys = (trip * 64 + rows)[None, :]
        scores = tl.dot(tl.load(square(q, 32)), tl.load(square(k, 32, trip * 64)).T) * first
        if FORM == "between":
            scores = tl.where(keys <= rows[:, None] + lead, scores, -float("inf")) * second
        elif FORM == "inverted":
            scores = tl.where(keys > rows[:, None] + lead, -1e6, scores * second)
        else:
            scores = scores * second + tl.where(keys <= rows[:, None] + lead, 0, -(2.0**20))
        peak = tl.maximum(peak, tl.max(scores, 1))
    tl.store(out + rows, peak)


@on_hopper
@pytest.mark.parametrize("form", ["between", "inverted", "added"])
def test_scales_and_masks_in_any_spelling(backend, rng, form):
    q, k = small_integers(rng, (64, 32), np.float16), small_integers(rng, (192, 32), np.float16)
    for first, second, lead in (0.5, 4.0, 70), (-0.5, 4.0, 70), (-2.0, -0.25, 70), (0.5, 4.0, -10):
        compiled = masked_peaks[(1,)](q, k, out := np.zeros(64, np.float32), first, second, lead, form)
        scores, is_seen = product(q, k.T) * first * second, np.arange(192) <= np.arange(64)[:, None] + lead
        fills = {"between": -np.inf * second, "inverted": -1e6, "added": scores - 2**20}
        assert_equal(out, np.where(is_seen, scores, fills[form]).max(1))
    assert says(compiled, "applied after the maximum")


@tilec.jit(do_not_specialize=["length"])
def recurrence(x, out, length):
    at, state, last = tl.arange(0, 64), tl.zeros((64,), tl.float32), tl.zeros((64,), tl.float32)
    for _ in range(length):
        state, last = last + tl.load(x + at), state
        tl.store(out + at, state)
        at += 64


def test_the_loads_of_several_trips_start_together(backend, rng):
    x = small_integers(rng, (19, 64), np.float32)
    for length in 0, 3, 8, 19:
        compiled = recurrence[(1,)](x, out := np.zeros_like(x), length, num_warps=2, planning="model")
        for parity in 0, 1:
            assert_equal(out[parity:length:2], x[parity:length:2].cumsum(0))
        assert not out[length:].any()
    assert backend == "interp" or says(compiled, "trips start together")


def test_an_unrolled_loop_carries_the_result_of_another(backend, rng):
    @tilec.jit
    def centred_peaks(x, out):
        at, total, peak = tl.arange(0, 64), tl.zeros((64,), tl.float32), tl.zeros((64,), tl.float32)
        for row in range(16):
            total += tl.load(x + row * 64 + at)
        centre = peak
        for row in range(16):
            peak, centre = tl.maximum(peak, tl.load(x + row * 64 + at) - centre), total
        tl.store(out + at, peak)

    x = small_integers(rng, (16, 64), np.float32)
    compiled = centred_peaks[(1,)](x, out := np.zeros(64, np.float32), num_warps=2, planning="model")
    assert_equal(out, np.maximum(x[0], (x[1:] - x.sum(0)).max(0)).clip(0))
    assert backend == "interp" or sum("trips start together" in remark for remark in compiled.remarks) == 2


def test_a_long_branch_counts_against_unrolling():
    @tilec.jit
    def square_some(x, lengths, rows):
        for row in range(rows):
            if tl.load(lengths + row) > 1:
                tile = tl.load(x + row * 64 + tl.arange(0, 64))
                for _ in tl.static_range(100):
                    tile = tile * tile + 1
                tl.store(x + row * 64 + tl.arange(0, 64), tile)

    assert not says(square_some.warmup(tl.float32, tl.int32, 100, num_warps=1, arch=90), "trips start together")


@on_hopper
@pytest.mark.parametrize(("depth", "width"), [(128, 16), (80, 8)])
def test_packed_rows_are_read_as_widely_as_their_length_allows(backend, rng, depth, width):
    a, scales = small_integers(rng, (16, depth), BF16), small_integers(rng, 64, BF16)
    packed, out = rng.integers(0, 256, (64, depth // 2), np.uint8), np.zeros((16, 64), np.float32)
    step = 64 if depth == 128 else 16
    compiled = four_bit[(1, 1)](a, packed, scales, out, 16, 64, depth, "interleaved", 16, 64, step, planning="given")
    codes = np.stack([packed & 15, packed >> 4], 2).reshape(64, depth)
    assert_equal(out, product(a, ((codes - 8.0) * scales[:, None]).T))
    assert bool(compiled.plan.not_negative) == (width == 16)


@on_hopper
def test_tiles_are_multicast_beside_what_threads_copy(backend, rng):
    @tilec.jit
    def gathered(a, b, indices, out, K: tl.constexpr):
        own, ks, columns = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 32), tl.arange(0, 64)[None, :]
        rows, total = tl.load(indices + own)[:, None], tl.zeros((128, 64), tl.float32)
        for k in range(0, K, 32):
            total += tl.dot(tl.load(a + rows * K + k + ks[None, :]), tl.load(b + (k + ks[:, None]) * 64 + columns))
        tl.store(out + own[:, None] * 64 + columns, total)

    a, b = small_integers(rng, (40, 320), np.float16), small_integers(rng, (320, 64), np.float16)
    indices, out = rng.integers(0, 40, 512, np.int32), np.zeros((512, 64), np.float32)
    assert gathered[(4,)](a, b, indices, out, 320, num_warps=8).plan.cluster == 2
    assert_equal(out, product(a[indices], b))


@on_hopper
@pytest.mark.parametrize("order", [None, "relaxed"])
def test_only_relaxed_sums_to_listed_tiles_overlap(backend, rng, order):
    @tilec.jit
    def scatter(a, b, places, out, count, ORDER: tl.constexpr):
        square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
        for step in range(count):
            total = tl.dot(tl.load(a + step * 4096 + square), tl.load(b + square))
            tl.atomic_add(out + tl.load(places + step) * 4096 + square, total, sem=ORDER)

    a, b = rng.integers(-2, 3, (2, 3, 64, 64)).astype(np.float16)
    out = np.zeros((2, 64, 64), np.float32)
    compiled = scatter[(1,)](a, b, np.int32([1, 1, 0]), out, 3, order, **WITH_PRODUCER)
    np.testing.assert_array_equal(out, [product(a[2], b[0]), product(a[0] + a[1], b[0])])
    assert says(compiled, "atomic: TMA")
    assert bool(re.search(r"bulk\.wait_group\s+0;.*cp\.reduce", compiled.asm["ptx"], re.DOTALL)) == (order is None)

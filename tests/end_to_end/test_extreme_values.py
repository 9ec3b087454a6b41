"""The compiler's own arithmetic neither overflows nor changes sign where the kernel's does not."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper, product, small_integers

INT32, INT64 = np.iinfo(np.int32), np.iinfo(np.int64)


@tilec.jit
def bounded_product(a, b, c, limits, INCLUSIVE: tl.constexpr):
    """Rows are numbered from `first`. Those up to one limit are read, and those up to another written."""
    first, read, written = tl.load(limits), tl.load(limits + 1), tl.load(limits + 2)
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    rows = (first + i)[:, None]
    for k in range(0, 128, 64):
        x = tl.load(a + i[:, None] * 128 + k + i[None, :], mask=rows <= read if INCLUSIVE else rows < read)
        total = tl.dot(x, tl.load(b + (k + i)[:, None] * 64 + i[None, :]), total)
    tl.store(c + i[:, None] * 64 + i[None, :], total, mask=written >= rows if INCLUSIVE else written > rows)


@on_hopper
@pytest.mark.parametrize("is_inclusive", [False, True])
@pytest.mark.parametrize("kind", [INT32, INT64], ids=["int32", "int64"])
def test_tensor_maps_take_any_bound(backend, rng, kind, is_inclusive):
    a, b = small_integers(rng, (64, 128), np.float16), small_integers(rng, (128, 64), np.float16)
    low, high = kind.min, kind.max
    cases = [(0, high, high), (-5, high, 40), (low, high, low + 9), (5, low, high), (high - 63, high - 9, high)]
    for first, read, written in [*cases, (high - 63, 7, low)]:
        c = np.full((64, 64), -1, np.float32)
        compiled = bounded_product[(1,)](a, b, c, np.array([first, read, written], kind.dtype), is_inclusive)
        is_read, is_written = (np.array([[first + i < n + is_inclusive] for i in range(64)]) for n in (read, written))
        assert_equal(c, np.where(is_written, product(a * is_read, b), -1), (first, read, written))
        assert len(compiled.plan.tensor_maps) == 3


@tilec.jit
def masked_scores(a, c, limits, STEP: tl.constexpr):
    first, limit = tl.load(limits), tl.load(limits + 1)
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for k in range(0, 128, 64):
        x = tl.load(a + (k + i)[:, None] * 64 + i[None, :])
        total += tl.where(limit <= (first + i * STEP)[None, :], tl.dot(x, x), 0.0)
    tl.store(c + i[:, None] * 64 + i[None, :], total)


@on_hopper
@pytest.mark.parametrize(("kind", "step"), [(INT32, 1), (INT32, -3), (INT64, 1), (INT32, 40503)], ids=str)
def test_a_mask_is_skipped_only_where_it_holds_throughout(backend, rng, kind, step):
    a = small_integers(rng, (2, 64, 64), np.float16)
    low, high = kind.min, kind.max
    for first, limit in [(high - 63, low), (low + 200, high), (high - 9, 0), (low + 9, low + 5), (100, 60), (0, 0)]:
        c, limits = np.zeros((64, 64), np.float32), np.array([first, limit], kind.dtype)
        compiled = masked_scores[(1,)](a, c, limits, step)
        indices = limits[:1] + np.arange(64, dtype=kind.dtype) * step  # Which may wrap, as a hash does.
        assert_equal(c, product(a, a).sum(0) * (limit <= indices), (first, limit))
        assert any("where: skipped" in line for line in compiled.remarks)


@on_hopper
def test_a_view_far_from_its_base_pointer(backend, rng):
    @tilec.jit
    def there_and_back(a, c, far):
        i, total, base = tl.arange(0, 64), tl.zeros((64, 64), tl.float32), a - far
        for k in range(0, 128, 64):
            x = tl.load(base + (far + (k + i)[:, None] * 64 + i[None, :]))
            total = tl.dot(x, x, total)
        tl.store(c + i[:, None] * 64 + i[None, :], total)

    a = small_integers(rng, (2, 64, 64), np.float16)
    for far in (2**33 + 2**31, -(2**40), 2**32 + 64):
        c = np.zeros((64, 64), np.float32)
        assert there_and_back[(1,)](a, c, far).plan.tensor_maps
        assert_equal(c, product(a, a).sum(0), far)


@on_hopper
def test_an_unsigned_argument_as_a_signed_stride(backend, rng):
    @tilec.jit
    def strided(a, c, pitch: tl.uint32):
        i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        for k in range(0, 128, 64):
            x = tl.load(a + 128 * 64 + (k + i)[:, None] * tl.minimum(pitch.to(tl.int32), 64) + i[None, :])
            total = tl.dot(x, x, total)
        tl.store(c + i[:, None] * 64 + i[None, :], total)

    a = small_integers(rng, (256, 64), np.float16)
    for pitch, rows in [(64, a[128:]), (2**32 - 64, a[128:0:-1])]:
        c, tiles = np.zeros((64, 64), np.float32), rows.reshape(2, 64, 64)
        assert bool(strided[(1,)](a, c, pitch).plan.tensor_maps) == (pitch == 64)
        assert_equal(c, product(tiles, tiles).sum(0), pitch)


@tilec.jit
def remainders(out, table, start, scale, trips):
    i = tl.arange(0, 128)
    index = start.to(tl.int32) + tl.program_id(0) * scale + i
    for trip in range(trips):
        tl.store(out + (tl.program_id(0) * trips + trip) * 128 + i, tl.load(table + 64 + index % 32))
        index += scale


@on_hopper
@pytest.mark.parametrize(
    ("start", "scale", "programs", "trips", "is_proved"),
    [
        (np.uint32(64), 32, 3, 3, True),
        (np.uint32(2**32 - 64), 32, 1, 2, False),
        (2**31 - 64, 32, 1, 2, False),
        (0, 2**29 + 32, 6, 2, False),
        (0, 2**28 + 32, 1, 12, False),
    ],
)
def test_an_index_that_wraps_is_not_taken_for_natural(backend, start, scale, programs, trips, is_proved):
    out, table = np.zeros((programs, trips, 128), np.int32), np.arange(-64, 64, dtype=np.int32)
    compiled = remainders[(programs,)](out, table, start, scale, trips, num_warps=1)
    program, trip, i = np.indices(out.shape)
    assert_equal(out, np.fmod((int(start) + (program + trip) * scale + i).astype(np.int32), 32))
    assert ("ld.global.v4" in compiled.asm["ptx"]) == is_proved


@on_hopper
def test_an_index_up_to_a_loaded_bound_is_natural(backend):
    @tilec.jit
    def cycle(out, table, length):
        i = tl.arange(0, 128)
        for start in range(0, tl.load(length), 128):
            tl.store(out + start + i, tl.load(table + (start + i) % 48))

    out = np.zeros(256, np.int32)
    compiled = cycle[(1,)](out, np.arange(48, dtype=np.int32), np.array([256], np.int32), num_warps=1)
    assert_equal(out, np.arange(256) % 48)
    assert "ld.global.v4" in compiled.asm["ptx"] and not compiled.plan.not_negative


@pytest.mark.parametrize(
    ("kind", "start", "stop", "step"),
    [
        (np.int32, INT32.min + 5, INT32.min, -2),
        (np.int32, INT32.min, 0, -1),
        (np.int32, INT32.max, INT32.min, INT32.min),
        (np.int32, INT32.min, INT32.max, 2**30),
        (np.uint64, 2**63 - 2, 2**63 + 2, 1),
    ],
)
def test_a_range_at_the_ends_of_its_type(backend, kind, start, stop, step):
    @tilec.jit
    def list_range(out, ends, STEP: tl.constexpr):
        count = 0
        for index in range(tl.load(ends), tl.load(ends + 1), STEP):
            tl.store(out + count, index)
            count += 1

    out, expected = np.zeros(5, kind), list(range(start, stop, step))
    list_range[(1,)](out, np.array([start, stop], kind), step)
    assert out.tolist() == expected + [0] * (5 - len(expected))


def test_a_loop_that_ends_early_may_be_endless(backend):
    @tilec.jit
    def count_down(out, start):
        for index in range(start, -(2**31), -1):
            tl.store(out + index, index)
            if index == 1:
                break

    out = np.zeros(5, np.int32)
    count_down[(1,)](out, 4)
    assert_equal(out, range(5))


@on_hopper
def test_a_mask_that_is_reused_is_read_once(backend, rng):
    @tilec.jit
    def tangled(a, c, rows):
        i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        inside = i[:, None] < rows
        for step in tl.static_range(40):
            inside = (inside & (i[:, None] < rows + step)) & (inside & (i[:, None] <= rows + step))
        for k in range(0, 128, 64):
            x = tl.load(a + (k + i)[:, None] * 64 + i[None, :], mask=inside)
            total += tl.where(inside, tl.dot(x, x), 0.0)
        tl.store(c + i[:, None] * 64 + i[None, :], total)

    a, c = small_integers(rng, (2, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    assert tangled[(1,)](a, c, 50).plan.tensor_maps
    a[:, 50:] = 0
    assert_equal(c, product(a, a).sum(0))

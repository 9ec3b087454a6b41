"""A tile smaller than its block has copies in several threads. Only one may count, and all must learn the result."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import BF16, assert_equal, case_id, on_hopper, small_integers

COPIES = 8
UPDATES = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "xchg": lambda old, new: new,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@tilec.jit
def store_from_many_threads(out, row):
    tl.store(out + tl.arange(0, COPIES)[:, None] * row.shape[0] + tl.arange(0, row.shape[0])[None, :], row[None, :])


@tilec.jit
def update(memory, values, olds, N: tl.constexpr, ATOMICS: tl.constexpr):
    at = tl.arange(0, N)
    value = tl.load(values + at)
    for row, atomic in enumerate(ATOMICS):
        store_from_many_threads(olds + row * COPIES * N, atomic(memory + row * N + at, value, mask=at != 2))


@pytest.mark.parametrize(
    ("dtype", "count", "warps", "kinds"),
    [
        (np.int32, 1, 8, 7),
        (np.uint32, 64, 4, 3),
        (np.int64, 3, 1, 7),
        (np.uint64, 16, 2, 3),
        (np.float32, 33, 8, 4),
        (np.float64, 8, 4, 4),
        (np.float16, 5, 4, 1),
        (BF16, 32, 2, 1),
    ],
    ids=case_id,
)
def test_each_atomic_happens_once_and_every_copy_gets_the_old_value(backend, rng, dtype, count, warps, kinds):
    names = list(UPDATES)[:kinds]
    before, values = rng.integers(-99, 99, (kinds, count)).astype(dtype), rng.integers(-99, 99, count).astype(dtype)
    memory, olds, is_on = before.copy(), np.ones((kinds, COPIES, count), dtype), np.arange(count) != 2
    update[(1,)](memory, values, olds, count, tuple(getattr(tl, f"atomic_{name}") for name in names), num_warps=warps)
    for row, name in enumerate(names):
        assert_equal(memory[row], np.where(is_on, UPDATES[name](before[row], values), before[row]), name)
        assert_equal(olds[row], np.tile(np.where(is_on, before[row], dtype(0)), (COPIES, 1)), name)


def test_compare_and_swap_of_each_width(backend):
    @tilec.jit
    def swap(memories, olds):
        at = tl.arange(0, 4)
        for memory, old in zip(memories, olds):
            type_: tl.constexpr = memory.dtype.element_ty
            store_from_many_threads(old, tl.atomic_cas(memory + at, (at & 1).to(type_), (at + 5).to(type_)))

    types = [np.int16, np.float16, np.int32, np.float32, np.int64]
    memories = tuple(np.array([0, 0, 1, 1], dtype) for dtype in types)
    olds = tuple(np.zeros((COPIES, 4), dtype) for dtype in types)
    swap[(1,)](memories, olds)
    for memory, old in zip(memories, olds):
        assert_equal(memory, [5, 0, 1, 8], memory.dtype)
        assert_equal(old, np.tile([0, 0, 1, 1], (COPIES, 1)), memory.dtype)


@pytest.mark.parametrize(("count", "warps"), [(2, 8), (512, 2)])
def test_sums_whose_old_values_nothing_reads(backend, rng, count, warps):
    @tilec.jit
    def accumulate(totals, values, N: tl.constexpr):
        at = tl.arange(0, N)
        for total in totals:
            tl.atomic_add(total + at, tl.load(values + at).to(total.dtype.element_ty), sem="relaxed")

    totals = tuple(np.ones(count, dtype) for dtype in (np.float16, BF16, np.float32, np.float64, np.int32))
    values = small_integers(rng, count, np.float32)
    accumulate[(3,)](totals, values, count, num_warps=warps)
    for total in totals:
        assert_equal(total, 1 + 3 * values, total.dtype)


def test_each_program_draws_one_ticket(backend):
    @tilec.jit
    def draw(counter, out):
        ticket = tl.atomic_add(counter, 1)
        tl.store(out + ticket * 256 + tl.arange(0, 256), ticket)

    counter, out = np.zeros(1, np.int32), np.full((5, 256), -1, np.int32)
    draw[(5,)](counter, out, num_warps=8)
    assert counter[0] == 5
    assert_equal(out, np.arange(5)[:, None].repeat(256, 1))


@tilec.jit
def compose(first_scale, first_shift, second_scale, second_shift):
    """Of affine maps, which do not commute."""
    return first_scale * second_scale, first_shift * second_scale + second_shift


def composed_prefixes(values):
    shifts = [int(values[0])]
    for value in values[1:]:
        shifts.append((shifts[-1] * 3 + int(value)) % 2**32)
    return np.array(shifts).astype(np.int32)


@tilec.jit
def fold(out, x, SHAPE: tl.constexpr, AXIS: tl.constexpr):
    at = tl.arange(0, SHAPE[0])[:, None] * SHAPE[1] + tl.arange(0, SHAPE[1])[None, :]
    tile = tl.load(x + at)
    threes, whole = tl.full(SHAPE, 3, tl.int32), tile.to(tl.int32)
    results = (
        tl.sum(tile, AXIS, keep_dims=True),
        tl.max(tile, AXIS, keep_dims=True),
        tl.argmax(tile, AXIS, keep_dims=True),
        tl.cumsum(tile, AXIS),
        tl.associative_scan((threes, whole), AXIS, compose)[1],
        tl.associative_scan((threes, whole), AXIS, compose, reverse=True)[1],
    )
    for number, result in enumerate(results):
        tl.store(out + number * SHAPE[0] * SHAPE[1] + at, result)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "warps"),
    [
        ((1, 1), 1, np.float32, 8),
        ((1, 3), 1, np.int8, 2),
        ((1, 33), 1, np.float16, 1),
        ((1, 64), 1, np.int64, 8),
        ((8, 4), 0, np.float64, 4),
        ((96, 4), 0, np.int32, 12),
        ((1, 931), 1, np.float32, 8),
    ],
    ids=case_id,
)
def test_reductions_and_scans(backend, rng, shape, axis, dtype, warps):
    # All negative, so that a zero from the padding would win; and few, so that there are ties.
    x, out = rng.integers(-9, 0, shape).astype(dtype), np.zeros((6, *shape), np.int64)
    fold[(1,)](out, x, shape, axis, num_warps=warps)
    expected = {
        "sum": x.sum(axis, keepdims=True),
        "max": x.max(axis, keepdims=True),
        "argmax": x.argmax(axis, keepdims=True),
        "cumsum": x.cumsum(axis),
        "scan": np.apply_along_axis(composed_prefixes, axis, x),
        "reverse scan": np.flip(np.apply_along_axis(composed_prefixes, axis, np.flip(x, axis)), axis),
    }
    for found, (name, wanted) in zip(out, expected.items(), strict=True):
        assert_equal(found, np.broadcast_to(wanted, shape), name)


@on_hopper
def test_every_thread_rounds_a_sum_alike(backend, rng):
    @tilec.jit
    def squares(out, x):
        at = tl.arange(0, 256)
        tile = tl.load(x + tl.program_id(0) * 256 + at)
        tl.store(out + tl.program_id(0) * 256 + at, tl.sum(tile * tile))

    x, out = rng.standard_normal((8, 256), np.float32), np.zeros((8, 256), np.float32)
    squares[(8,)](out, x, num_warps=8)
    assert_equal(out, out[:, :1].repeat(256, 1))
    np.testing.assert_allclose(out[:, 0], (x.astype(np.float64) ** 2).sum(1), rtol=1e-6)


def test_folds_of_a_product_that_spare_warps_repeat(backend, rng):
    @tilec.jit
    def folds(a, rows, columns, prefixes):
        i = tl.arange(0, 16)
        at = i[:, None] * 16 + i[None, :]
        square = tl.dot(tl.load(a + at), tl.load(a + at))
        tl.atomic_add(rows + i, tl.sum(square, 1))
        tl.atomic_add(columns + i, tl.sum(square, 0))
        tl.atomic_add(prefixes + at, tl.cumsum(square, 1) + tl.cumsum(square, 0, reverse=True))

    a = small_integers(rng, (16, 16), np.float16)
    rows, columns, prefixes = (np.zeros(shape, np.float32) for shape in (16, 16, (16, 16)))
    folds[(1,)](a, rows, columns, prefixes, num_warps=8)
    square = a.astype(np.float64) @ a
    assert_equal(rows, square.sum(1))
    assert_equal(columns, square.sum(0))
    assert_equal(prefixes, square.cumsum(1) + square[::-1].cumsum(0)[::-1])

"""Kernels along rows: masks that end within a vector, reductions that share a barrier, and what loops carry."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper, says, small_integers


@tilec.jit
def shift_rows(x, out, first, width, stride, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = tl.arange(0, ROWS)[:, None] * stride + columns, (columns >= first) & (columns < width)
    tl.store(out + at, tl.load(x + at, inside & (columns > first), 5) + 1, inside)


@on_hopper
@pytest.mark.parametrize("dtype", [np.int8, np.float16])
def test_a_vector_in_which_the_mask_ends_is_peeled(backend, rng, dtype):
    for first, width in ((3, 2051), (1027, 1031)):
        x, out = small_integers(rng, 2064 + width, dtype), np.zeros(2064 + width, dtype)
        compiled = shift_rows[(3,)](x, out, first, width, 2064, 2, 1024)
        expected = np.zeros_like(out)
        for start in (0, 2064):
            expected[start + first : start + width] = [6, *x[start + first + 1 : start + width] + 1]
        assert_equal(out, expected)
    assert "ld.global.v4.b32" in compiled.asm["ptx"] and "st.global.v4.b32" in compiled.asm["ptx"]


def test_an_aligned_vector_beside_unaligned_rows_is_not_peeled():
    @tilec.jit
    def scale_rows(x, gain, width):
        columns = tl.arange(0, 1024)
        at, inside = x + tl.program_id(0) * width + columns, columns < width
        tl.store(at, tl.load(at, inside) * tl.load(gain + columns, inside), inside)

    compiled = scale_rows.warmup(tl.float16, tl.float16, 931, grid=(8,), num_warps=1)
    assert "in which the mask ends" not in "\n".join(compiled.remarks)


def test_a_mask_that_may_cut_every_vector_is_not_peeled():
    @tilec.jit
    def thin_out(x, step):
        at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(x + at, 0.0, at % step == 0)

    assert "st.global.v4" not in thin_out.warmup(tl.float16, 3, grid=(1,)).asm["ptx"]


@tilec.jit
def moments(x, y, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    left, right = tl.load(x + at), tl.load(y + at)
    total = tl.sum(left)
    tl.store(out, total)
    tl.store(out + 1, tl.argmax(left * right, 0))
    tl.store(out + 2, tl.max(right.to(tl.int64)))
    tl.store(out + 3, tl.sum(left * total))


@on_hopper
@pytest.mark.parametrize("block", [1024, 32768])
def test_independent_reductions_share_a_barrier(backend, rng, block):
    x, y, out = small_integers(rng, block, np.float32), small_integers(rng, block, np.float32), np.zeros(4, np.float32)
    compiled = moments[(1,)](x, y, out, block)
    assert_equal(out, [x.sum(), (x * y).argmax(), y.max(), x.sum() ** 2])
    assert any("shares the barrier" in remark for remark in compiled.remarks)


def test_reductions_with_large_exchanges_take_turns_in_shared_memory():
    @tilec.jit
    def columns(x, y):
        tile = tl.load(x + tl.arange(0, 32)[:, None] * 512 + tl.arange(0, 512)).to(tl.float32)
        tl.store(y + tl.arange(0, 512), tl.sum(tile, 0) + tl.max(tile, 0) + tl.min(tile, 0) + tl.sum(tile * tile, 0))

    assert columns.warmup(tl.int8, tl.float32, grid=(1,), num_warps=32, planning="given").metadata.shared <= 65536


@on_hopper
def test_a_carried_count_of_whole_vectors(backend, rng):
    @tilec.jit
    def count(x, out, width):
        at, counts, totals = tl.arange(0, 1024), tl.zeros((1024,), tl.int32), tl.zeros((1024,), tl.float32)
        for start in range(0, width, 1024):
            totals += tl.load(x + start + at, start + at < width, 0.0)
            counts += start + at < width
        tl.store(out + at, totals * counts)

    x, out = small_integers(rng, 2064, np.float16), np.zeros(1024, np.float32)
    count[(1,)](x, out, 2064)
    assert_equal(out, np.pad(x, (0, 1008)).reshape(3, 1024).sum(0) * (2 + (np.arange(1024) < 16)))


def test_a_sigmoid_keeps_its_subnormal_results(backend):
    @tilec.jit
    def sigmoid(x, out):
        tl.store(out + tl.arange(0, 8), tl.sigmoid(tl.load(x + tl.arange(0, 8))))

    x, out = np.array([-np.inf, -100, -88, -80, 0, 100, np.inf, np.nan], np.float32), np.zeros(8, np.float32)
    sigmoid[(1,)](x, out)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(out, 1 / (1 + np.exp(-x)), rtol=1e-4)


@tilec.jit
def add_rows(x, y, out, sums, first, width, rows, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, total = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        at, inside = first + row * width + columns, (row < rows) & (columns < width)
        values = tl.load(x + at, inside, 3).to(tl.float32) + tl.load(y + at + 1, inside, 0).to(tl.float32)
        total += tl.sum(values, 1, keep_dims=True)
        tl.store(out + at, values, inside)
    tl.store(sums + row, total, row < rows)


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "width", "rows", "block", "warps"),
    [
        (np.float16, 931, 1, 1024, 2),
        (np.int8, 1029, 4, 1024, 2),
        (np.float32, 3, 1, 2048, 1),
        (np.int16, 515, 2, 512, 2),
    ],
)
def test_unaligned_rows_move_as_vectors(backend, rng, dtype, width, rows, block, warps):
    x, y = small_integers(rng, 5 + 9 * width, dtype), small_integers(rng, 6 + 9 * width, dtype)
    sums, expected = np.zeros(9, np.float32), x.copy()
    expected[5:] += y[6:]
    launch = add_rows[(tilec.cdiv(9, rows),)]
    compiled = launch(x, y, out := x.copy(), sums, 5, width, 9, rows, block, num_warps=warps, planning="given")
    assert_equal(out, expected)
    assert_equal(sums, expected[5:].reshape(9, width).sum(1) + 3 * (-width % block))
    assert "ld.global.v4.b32" in compiled.asm["ptx"] and "st.global.v4.b32" in compiled.asm["ptx"]


@on_hopper
def test_the_sum_of_an_unaligned_row_is_the_same_wherever_it_lies(backend, rng):
    x, sums = np.tile(rng.standard_normal(931).astype(np.float16), 10), np.zeros(9, np.float32)
    add_rows[(9,)](x, np.zeros_like(x), x.copy(), sums, 0, 931, 9, 1, 1024, num_warps=2, planning="given")
    assert len(set(sums)) == 1


@on_hopper
def test_an_odd_number_of_unaligned_rows_in_a_loop(backend, rng):
    @tilec.jit
    def copy_rows(x, out, rows, width):
        row = tl.arange(0, 3)[:, None]
        for start in range(0, width, 1024):
            columns = start + tl.arange(0, 1024)[None, :]
            at, inside = row * width + columns, (row < rows) & (columns < width)
            tl.store(out + at, tl.load(x + at, inside), inside)

    x, out = small_integers(rng, (2, 1501), np.float16), np.zeros((2, 1501), np.float16)
    compiled = copy_rows[(1,)](x, out, 2, 1501, num_warps=1, planning="given")
    assert "through shared memory" in "\n".join(compiled.remarks)
    assert_equal(out, x)


def test_staging_makes_way_for_a_gather():
    @tilec.jit
    def look_up(table, indices, out, first):
        at = first + tl.arange(0, 16384)
        tl.store(out + at, tl.gather(tl.load(table + tl.arange(0, 32768)), tl.load(indices + at), 0))

    compiled = look_up.warmup(tl.float32, tl.int32, tl.float32, 3, num_warps=16, arch=80)
    assert "no room to stage them" in "\n".join(compiled.remarks) and compiled.shared_bytes == 4 * 32768


@tilec.jit
def centre_kept(x, scales, keep, out, rows, width):
    i = tl.arange(0, 1024)
    for row in range(rows):
        kept = tl.load(keep + row * 1024 + i, row * 1024 + i < width, 1) != 0
        values = tl.where(kept, tl.load(x + row * 1024 + i) * tl.load(scales + (row * 1024 + i) * 2), 0).to(tl.float32)
        tl.store(out + row * 1024 + i, values - tl.sum(values))


def test_narrow_loads_that_start_a_trip_early(backend, rng):
    x, scales = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((3, 1024), (3, 1024, 2)))
    keep, out = rng.integers(0, 2, (3, 1024), np.int8), np.zeros((3, 1024), np.float32)
    compiled = centre_kept[(1,)](x, scales, keep, out, 3, 2560)
    keep[2, 512:] = 1
    values = (x * scales[..., 0] * keep).astype(np.float32)
    np.testing.assert_array_equal(out, values - values.sum(1, keepdims=True))
    assert backend == "interp" or sum("one trip early" in remark for remark in compiled.remarks) == 3


@tilec.jit
def two_results(x, first, second):
    at = tl.arange(0, 4096)
    row = tl.load(x + at).to(tl.float32)
    shared = row * row + 1
    later = shared * row
    tl.store(first + at, shared - row)
    tl.store(second + at, later + tl.load(first + at))


def test_arithmetic_that_two_stores_share(backend, rng):
    x, (first, second) = rng.integers(-3, 4, 4096).astype(np.float32), np.zeros((2, 4096), np.float32)
    two_results[(1,)](x.astype(np.float16), first, second)
    np.testing.assert_array_equal([first, second], [x * x + 1 - x, (x * x + 1) * (x + 1) - x])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_indices_are_compared_with_a_label_of_any_size(backend, dtype):
    @tilec.jit
    def one_hot(labels, out, first):
        label = tl.load(labels + tl.program_id(0))
        for start in range(0, 512, 256):
            columns = first + start + tl.arange(-128, 128)
            at = out + tl.program_id(0) * 512 + start + tl.arange(0, 256)
            tl.store(at, (columns == label).to(tl.int32) + 2 * (label != columns).to(tl.int32))

    for first in (5, 2**31 - 200):
        columns = (first + np.arange(-128, 384)).astype(np.int32)
        labels = np.array([columns[0], columns[129], columns[-1], -1, 0, 2**32 + 7, 2**31, -(2**32)]).astype(dtype)
        one_hot[(len(labels),)](labels, out := np.zeros((len(labels), 512), np.int32), first, num_warps=1)
        assert_equal(out, np.where(columns == labels[:, None], 1, 2))


@tilec.jit
def last_nonzero(left, right):
    return tl.where(right != 0, right, left)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("rows", "columns", "warps"), [(32, 64, 1), (24, 128, 2), (16, 1024, 4), (64, 16, 8)])
def test_lanes_that_reduce_several_rows_halve_them(backend, rng, rows, columns, warps, axis):
    @tilec.jit
    def fold(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AXIS: tl.constexpr):
        tile = tl.load(x + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS))
        count: tl.constexpr = ROWS if AXIS else COLUMNS
        at = out + tl.arange(0, count)
        tl.store(at, tl.sum(tile.to(tl.float32), AXIS))
        tl.store(at + count, tl.argmax(tile, AXIS))
        tl.store(at + 2 * count, tl.min(tile, AXIS))
        tl.store(at + 3 * count, tl.max(tile.to(tl.uint32), AXIS).to(tl.int32))
        tl.store(at + 4 * count, tl.reduce(tl.where(tile == tl.max(tile), tile, 0), AXIS, last_nonzero))

    x = rng.integers(-9, 9, (rows, columns), np.int32)
    fold[(1,)](
        x, out := np.zeros((5, x.shape[1 - axis]), np.int32), rows, columns, axis, num_warps=warps, planning="given"
    )
    unsigned = x.view(np.uint32).max(axis).view(np.int32)
    assert_equal(out, [x.sum(axis), x.argmax(axis), x.min(axis), unsigned, (x == x.max()).any(axis) * x.max()])


def test_halving_takes_about_two_shuffles_a_row(monkeypatch):
    monkeypatch.setattr("tilec.passes.schedule.assign_layouts.reordered_if_cheaper", lambda layout, _: layout)

    @tilec.jit
    def sums(x, out):
        tl.store(out + tl.arange(0, 16), tl.sum(tl.load(x + tl.arange(0, 16)[:, None] * 128 + tl.arange(0, 128)), 1))

    floats, integers = (
        sums.warmup(each, each, grid=(1,), num_warps=1, planning="given") for each in (tl.float32, tl.int32)
    )
    assert floats.asm["ptx"].count("shfl.sync") <= 33 and integers.asm["ptx"].count("redux.sync") == 16


@pytest.mark.parametrize("warps", [1, 4])
def test_lanes_deal_out_a_costly_vector_that_they_would_all_hold(backend, rng, warps):
    @tilec.jit
    def weigh(x, gates, out, sums):
        side = tl.arange(0, 64)
        tile = tl.load(x + side[:, None] * 64 + side)
        weights = tl.exp(tl.cumsum(tl.log(tl.sigmoid(tl.load(gates + side))), 0) / 64)
        tl.store(out + side[:, None] * 64 + side, tile * weights[:, None])
        tl.store(sums + side, tl.log(tl.sum(tile * tile, 1)))

    x, gates = rng.standard_normal((64, 64), np.float32), rng.standard_normal(64, np.float32)
    out, sums = np.zeros_like(x), np.zeros_like(gates)
    compiled = weigh[(1,)](x, gates, out, sums, num_warps=warps, planning="given")
    np.testing.assert_allclose(out, x * np.exp(np.cumsum(-np.log1p(np.exp(-gates))) / 64)[:, None], rtol=1e-5)
    np.testing.assert_allclose(sums, np.log((x * x).sum(1)), rtol=1e-5)
    assert compiled.asm["ptx"].count("ex2.approx") <= 4


@on_hopper
def test_exchanges_alternate_between_buffers_and_take_one_barrier_each(backend, rng):
    @tilec.jit
    def reverse_often(x, TIMES: tl.constexpr):
        at = tl.arange(0, 256)
        row = tl.load(x + at)
        for _ in tl.static_range(TIMES):
            row = tl.gather(row, 255 - at, 0) + at
        tl.store(x + at, row)

    x = small_integers(rng, 256, np.int32)
    expected, compiled = x + 3 * 255, reverse_often[(1,)](x, 6)
    assert_equal(x, expected)
    assert compiled.asm["ptx"].count("bar.sync") == 6


@on_hopper
def test_a_reduction_across_unaligned_rows_stays_within_each_warp(backend, rng):
    @tilec.jit
    def best_row(x, out, width, BLOCK: tl.constexpr):
        columns = tl.arange(0, BLOCK)
        tile = tl.load(x + tl.arange(0, 8)[:, None] * width + columns, columns < width, 0)
        tl.store(out + columns, tl.argmax(tile, 0), columns < width)

    x, out = rng.standard_normal((8, 8191), np.float32), np.zeros(8191, np.int32)
    compiled = best_row[(1,)](x, out, 8191, 8192)
    assert_equal(out, x.argmax(0))
    assert "bar.sync" not in compiled.asm["ptx"] and not any("no room" in remark for remark in compiled.remarks)


@on_hopper
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_the_layout_that_stages_rows_suits_later_reductions_too(backend, rng, in_a_loop):
    @tilec.jit
    def column_sums(x, out, width, steps, IN_A_LOOP: tl.constexpr):
        columns, rows = tl.arange(0, 4096), tl.arange(0, 8)[:, None]
        if IN_A_LOOP:
            total = tl.zeros((8, 4096), tl.float32)
            for step in range(steps):
                total += tl.load(x + (step * 8 + rows) * width + columns, columns < width, 0)
        else:
            step = tl.arange(0, 2)[:, None, None]
            total = tl.sum(tl.load(x + (step * 8 + rows) * width + columns, columns < width, 0), 0)
        tl.store(out + columns, tl.sum(total, 0), columns < width)

    x, out = rng.integers(-9, 9, (16, 4095)).astype(np.float32), np.zeros(4095, np.float32)
    compiled = column_sums[(1,)](x, out, 4095, 2, in_a_loop, num_warps=8)
    assert_equal(out, x.sum(0))
    assert "bar.sync" not in compiled.asm["ptx"] and not any("no room" in remark for remark in compiled.remarks)


@on_hopper
def test_staging_is_given_up_where_its_layout_leaves_another_op_no_room(backend, rng):
    @tilec.jit
    def flip_rows(x, out, width):
        columns = tl.arange(0, 2048)
        at = tl.arange(0, 32)[:, None] * width + columns
        tl.store(out + at, tl.flip(tl.load(x + at, columns < width, 0), 0), columns < width)

    x, out = rng.standard_normal((32, 2047), np.float32), np.zeros((32, 2047), np.float32)
    compiled = flip_rows[(1,)](x, out, 2047, num_warps=16)
    assert_equal(out, x[::-1])
    assert says(compiled, "not staged, as shared memory has no room")

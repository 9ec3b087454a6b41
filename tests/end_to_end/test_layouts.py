"""Tiles that hold their own index go through every change of shape, so a misplaced element names itself."""

import itertools
import re

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, case_id, on_hopper, product, small_integers
from tilec.backend.pass_manager import remaining_passes, run_passes
from tilec.ir.context import ir_scope
from tilec.ir.module import kernel_of
from tilec.ir.ops import Load
from tilec.ir.parse import parse_module
from tilec.ir.traverse import walk
from tilec.ir.types import layout_of


def indices(shape, dtype):
    """Narrow types count modulo a prime, which no stride of a layout divides."""
    counted = np.arange(np.prod(shape)).reshape(shape)
    if dtype is np.bool_:
        return counted * counted % 251 % 2 == 1
    return (counted % {1: 251, 2: 2039}.get(np.dtype(dtype).itemsize, 2**23)).astype(dtype)


@tilec.jit
def places(shape: tl.constexpr):
    return tl.reshape(tl.arange(0, np.prod(shape).item()), shape)


@tilec.jit
def put(out, tile):
    tl.store(out + places(tile.shape), tile)


def check(kernel, x, expected, *arguments, **options):
    outputs = tuple(np.zeros(item.shape, x.dtype) for item in expected)
    kernel[(1,)](outputs, x, x.shape, *arguments, **options)
    for number, (found, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert_equal(found, wanted, f"output {number}")


@tilec.jit
def transpose(out, x, SHAPE: tl.constexpr):
    rows, columns = tl.arange(0, SHAPE[0]), tl.arange(0, SHAPE[1])
    tile = tl.load(x + rows[:, None] * SHAPE[1] + columns[None, :])
    tl.store(out[0] + columns[:, None] * SHAPE[0] + rows[None, :], tl.trans(tile))


@pytest.mark.parametrize(
    ("shape", "dtype", "warps"),
    [
        ((64, 64), np.uint8, 4),
        ((32, 64), np.bool_, 2),
        ((56, 96), np.float16, 12),
        ((112, 32), np.float32, 8),
        ((16, 32), np.int64, 1),
        ((2, 4), np.int16, 4),
        ((3, 931), np.int32, 8),
        ((128, 128), np.float32, 16),
    ],
    ids=case_id,
)
def test_transpose(backend, shape, dtype, warps):
    x = indices(shape, dtype)
    check(transpose, x, [x.T], num_warps=warps)


@tilec.jit
def reshape_and_permute(out, x, SHAPE: tl.constexpr, MIDDLE: tl.constexpr, ORDER: tl.constexpr):
    tile = tl.permute(tl.reshape(tl.load(x + places(SHAPE)), MIDDLE), ORDER)
    put(out[0], tile)
    put(out[1], tl.trans(tl.reshape(tile, SHAPE)))


@pytest.mark.parametrize(
    ("shape", "middle", "order", "dtype", "warps"),
    [
        ((16, 32), (4, 8, 16), (2, 0, 1), np.float16, 4),
        ((6, 56), (7, 4, 12), (1, 2, 0), np.int32, 2),
        ((9, 22), (11, 2, 9), (2, 1, 0), np.uint8, 4),
        ((96, 8), (2, 3, 4, 32), (3, 1, 0, 2), np.int64, 12),
    ],
    ids=case_id,
)
def test_reshape_and_permute(backend, shape, middle, order, dtype, warps):
    x = indices(shape, dtype)
    moved = x.reshape(middle).transpose(order)
    check(reshape_and_permute, x, [moved, moved.reshape(shape).T], middle, order, num_warps=warps)


@tilec.jit
def cut_and_join(out, x, SHAPE: tl.constexpr, CUT: tl.constexpr):
    tile = tl.load(x + places(SHAPE))
    put(out[0], tl.cat(tile[:, CUT:], tile[:, :CUT], dim=1))
    put(out[1], tl.cat(tile[1::2, :], tile[:1, :], dim=0))
    put(out[2], tile[:, ::-1])
    even, odd = tl.split(tl.reshape(tile, (SHAPE[0], SHAPE[1] // 2, 2)))
    put(out[3], tl.interleave(odd, even))


@pytest.mark.parametrize(
    ("shape", "cut", "dtype", "warps"),
    [
        ((16, 64), 32, np.float16, 4),
        ((4, 112), 96, np.uint8, 1),
        ((3, 22), 9, np.float32, 12),
        ((2, 4), 1, np.int64, 8),
    ],
    ids=case_id,
)
def test_slices_and_concatenation(backend, shape, cut, dtype, warps):
    x = indices(shape, dtype)
    swapped = x.reshape(shape[0], -1, 2)[:, :, ::-1].reshape(shape)
    expected = [np.roll(x, -cut, 1), np.concatenate([x[1::2], x[:1]]), x[:, ::-1], swapped]
    check(cut_and_join, x, expected, cut, num_warps=warps)


@tilec.jit
def gather(out, x, SHAPE: tl.constexpr, index):
    tile, at = tl.load(x + places(SHAPE)), tl.load(index + places(SHAPE))
    put(out[0], tl.gather(tile, at[:2, :], 0))
    put(out[1], tl.gather(tile, at, 1))


@pytest.mark.parametrize(
    ("shape", "dtype", "warps"), [((8, 32), np.uint8, 4), ((3, 931), np.float16, 8), ((9, 2), np.int64, 2)], ids=case_id
)
def test_gather_clamps_to_the_tile_and_not_to_its_padding(backend, rng, shape, dtype, warps):
    x, index = indices(shape, dtype), rng.integers(-2, max(shape) + 4, shape).astype(np.int32)
    down = np.take_along_axis(x, index[:2].clip(0, shape[0] - 1), 0)
    check(gather, x, [down, np.take_along_axis(x, index.clip(0, shape[1] - 1), 1)], index, num_warps=warps)


@on_hopper
def test_a_tile_that_a_loop_and_a_branch_carry_changes_layout_in_each_trip(backend):
    @tilec.jit(do_not_specialize=["trips"])
    def turn(out, x, SHAPE: tl.constexpr, trips):
        tile = tl.load(x + places(SHAPE))
        for trip in range(trips):
            if trip % 2 == 0:
                tile = tl.trans(tile)
            else:
                tile = tl.flip(tile, 0) + 1
        put(out[0], tile)

    x = expected = indices((24, 24), np.int16)
    for trips in range(5):
        check(turn, x, [expected], trips)
        expected = expected[::-1] + 1 if trips % 2 else expected.T


@on_hopper
def test_a_tile_of_pointers_changes_layout(backend, rng):
    @tilec.jit
    def follow(out, x, SHAPE: tl.constexpr, index):
        pointers = x + tl.load(index + places(SHAPE))
        put(out[0], tl.load(tl.trans(tl.cat(pointers[3:, :], pointers[:3, :], dim=0))))

    x, index = indices((16, 16), np.float32), rng.permutation(256).astype(np.int32).reshape(16, 16)
    check(follow, x, [np.roll(x.ravel()[index], -3, 0).T], index)


@pytest.mark.parametrize("rows, columns", [(8, 128), (16, 64)])
def test_a_sum_down_columns_spreads_over_the_banks(rows, columns, monkeypatch):
    @tilec.jit
    def add_rows(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
        at = tl.arange(0, COLUMNS)
        tl.store(out + at, tl.sum(tl.load(x + tl.arange(0, ROWS)[:, None] * COLUMNS + at[None, :]), 0))

    monkeypatch.setenv("TILEC_BACKEND", "sim")
    monkeypatch.setenv("TILEC_SIM_PROFILE", "1")
    x, out = indices((rows, columns), np.float32), np.zeros(columns, np.float32)
    counts = add_rows[(1,)](x, out, rows, columns, num_warps=8).profile.total
    assert_equal(out, x.sum(0))
    assert counts.bank_conflicts <= 3 * counts.shared_requests


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64], ids=case_id)
def test_a_transpose_spreads_over_the_banks(dtype, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    monkeypatch.setenv("TILEC_SIM_PROFILE", "1")
    x, out = indices((128, 128), dtype), np.zeros((128, 128), dtype)
    counts = transpose[(1,)]((out,), x, x.shape, num_warps=8).profile.total
    assert_equal(out, x.T)
    assert counts.bank_conflicts < counts.shared_requests


def test_loads_that_are_only_broadcast_stay_wide(monkeypatch):
    @tilec.jit
    def multiply_rows(a, b, out):
        rows, ks = tl.arange(0, 4), tl.arange(0, 1024)[None, None, :]
        x, y = tl.load(a + rows[:, None, None] * 1024 + ks), tl.load(b + rows[None, :, None] * 1024 + ks)
        put(out, tl.sum(x.to(tl.float32) * y.to(tl.float32), 2))

    monkeypatch.setenv("TILEC_BACKEND", "sim")
    a, out = indices((4, 1024), np.float16) % 7, np.zeros((4, 4), np.float32)
    loads = re.findall(r"ld\.global\S*", multiply_rows[(1,)](a, a[::-1].copy(), out).asm["ptx"])
    assert_equal(out, product(a, a[::-1].T))
    assert set(loads) == {"ld.global.v4.b32"}


@pytest.mark.parametrize("shape, reverse", [((64, 64), False), ((96, 16), True), ((6, 256), False)], ids=case_id)
def test_a_scan_down_columns_stays_mostly_within_threads(backend, shape, reverse):
    @tilec.jit
    def accumulate(x, out, SHAPE: tl.constexpr, REVERSE: tl.constexpr):
        put(out, tl.cumsum(tl.load(x + places(SHAPE)), 0, REVERSE))

    x, out, order = indices(shape, np.int32), np.zeros(shape, np.int32), slice(None, None, -1 if reverse else 1)
    compiled = accumulate[(1,)](x, out, shape, reverse)
    assert_equal(out, x[order].cumsum(0)[order])
    if backend != "interp":
        assert compiled.asm["ptx"].count("shfl") <= 24


def test_a_load_of_repeated_values_is_read_again_in_odd_runs(backend, rng):
    @tilec.jit
    def scaled(x, scales, wide, tall):
        i = tl.arange(0, 24)
        scale = tl.load(scales + i // 8)
        at = tl.arange(0, 128)[:, None] * 24 + i[None, :]
        tl.store(wide + at, tl.load(x + at) * scale[None, :])
        at = i[:, None] * 32 + tl.arange(0, 32)[None, :]
        tl.store(tall + at, tl.cumsum(tl.load(x + at) * scale[:, None], 0))

    x, scales = rng.integers(1, 9, (128, 24)).astype(np.float32), np.float32([1, 2, 3])
    wide, tall = np.zeros_like(x), np.zeros((24, 32), np.float32)
    scaled[(1,)](x, scales, wide, tall)
    assert_equal(wide, x * scales.repeat(8))
    assert_equal(tall, (x[:32].reshape(24, 32) * scales.repeat(8)[:, None]).cumsum(0))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(8, 8), (4, 32), (16, 8), (2, 4)])
def test_a_small_tile_is_transposed_within_its_warp(backend, rng, shape, dtype):
    @tilec.jit
    def transpose(x, out, M: tl.constexpr, N: tl.constexpr):
        i, j = tl.arange(0, M), tl.arange(0, N)
        at = i[:, None] * N + j[None, :]
        tl.store(out + at, tl.load(x + at) + tl.trans(tl.cumsum(tl.load(x + j[:, None] * M + i[None, :]), 0)))

    x = small_integers(rng, shape, dtype)
    compiled = transpose[(1,)](x, out := np.zeros_like(x), *shape, num_warps=1)
    assert_equal(out, x + x.reshape(shape[::-1]).cumsum(0).T)
    assert backend == "interp" or dtype != np.float32 or compiled.shared_bytes == 0


def test_random_numbers_are_drawn_once_for_a_mask_and_its_data(backend):
    @tilec.jit
    def dropout(x, mask, STORES_MASK: tl.constexpr):
        at = tl.arange(0, 2048)
        keep = tl.rand(5, at) > 0.5
        tl.store(x + at, tl.where(keep, tl.load(x + at), 0))
        if STORES_MASK:
            tl.store(mask + at, keep)

    x, mask = np.ones(2048, np.float16), np.zeros(2048, bool)
    compiled = [dropout[(1,)](x, mask, stores_mask) for stores_mask in (False, True)]
    assert_equal(x, mask.astype(np.float16))
    if backend != "interp":
        without, with_mask = (kernel.asm["ptx"].count("xor.b32") for kernel in compiled)
        assert with_mask == without > 0 == compiled[1].shared_bytes


def test_lanes_follow_addresses_that_are_near_without_being_contiguous():
    @tilec.jit
    def pixels(x, out, width, row_stride, channel_stride):
        pixel, channel = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :]
        at = pixel // width * row_stride + pixel % width + channel * channel_stride
        tl.store(out + at, tl.load(x + at))

    with ir_scope():
        module = parse_module(pixels.warmup(tl.float32, tl.float32, 7, 9, 784, grid=(1,)).asm["tile"])
        run_passes(module, list(itertools.takewhile("fuse-reductions".__ne__, remaining_passes(module))))
        (load,) = walk(kernel_of(module), Load)
        assert layout_of(load.result).threads[0] == (64, 0, 1)


@pytest.mark.parametrize(("dtype", "warps"), [(np.float16, 1), (np.int64, 2)])
def test_a_split_across_lanes_trades_elements_by_shuffles(backend, dtype, warps):
    @tilec.jit
    def hadamard(x):
        row = tl.load(x + tl.arange(0, 256))
        for stage in tl.static_range(8):
            low, high = tl.split(row.reshape(1 << stage, 2, 128 >> stage).permute(0, 2, 1))
            row = tl.join(low + high, low - high).permute(0, 2, 1).reshape(256)
        tl.store(x + tl.arange(0, 256), row)

    x, signs = indices((256,), dtype) % 5, np.ones((1, 1))
    for _ in range(8):
        signs = np.block([[signs, signs], [signs, -signs]])
    expected, compiled = signs @ x, hadamard[(1,)](x, num_warps=warps, planning="given")
    assert_equal(x, expected)
    assert backend == "interp" or compiled.asm["ptx"].count("st.shared") <= 12


def test_column_sums_are_spread_over_threads_before_their_atomics(backend):
    @tilec.jit
    def column_sums(a, out):
        tile = tl.load(a + places((64, 64)))
        tl.atomic_add(out + tl.arange(0, 64) * 2, tl.sum(tl.dot(tile, tile), 0))

    a, out = indices((64, 64), np.float16) % 3, np.zeros(128, np.float32)
    compiled = column_sums[(1,)](a, out, planning="given")
    assert_equal(out[::2], product(a, a).sum(0))
    assert backend == "interp" or compiled.asm["ptx"].count("red.relaxed") <= 2


@pytest.mark.parametrize("rows", [32, 128])
def test_an_odd_factor_of_the_warps_stays_out_of_the_lanes(backend, rows):
    @tilec.jit
    def transpose(x, out, ROWS: tl.constexpr):
        at = tl.arange(0, ROWS * 3)
        tl.store(out + at, tl.load(x + at).reshape(ROWS, 3).trans().reshape(ROWS * 3))

    x, out = indices((rows, 3), np.int32), np.zeros((3, rows), np.int32)
    transpose[(1,)](x, out, rows, num_warps=12, planning="given")
    assert_equal(out, x.T)

"""Arrays of 2**31 elements and more, under kernels whose indices are of 32 bits."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper, product, small_integers


@pytest.fixture
def sparse_bytes(tmp_path):
    """Only the pages that a test touches take any room."""
    path = tmp_path / "sparse"
    yield lambda count: np.asarray(np.memmap(path, np.int8, "w+", shape=count))
    path.unlink()


def spaced_rows(whole, rows, columns, pitch):
    return np.lib.stride_tricks.as_strided(whole, (rows, columns), (pitch, 1))


def test_a_product_of_index_and_stride_passes_two_to_the_32(backend, rng, sparse_bytes):
    @tilec.jit
    def read_three_ways(out, x, pitch):
        row, column = tl.program_id(0), tl.arange(0, 64)
        by_product = tl.load(x + row * pitch + column)
        offset, pointer = 0, x
        for _ in range(row):
            offset += pitch
            pointer += pitch
        tl.store(out[0] + row * 64 + column, by_product)
        tl.store(out[1] + row * 64 + column, tl.load(x + (offset + column)))
        tl.store(out[2] + row * 64 + column, tl.load(pointer + column))

    pitch = 2**30 - 4
    x = spaced_rows(sparse_bytes(4 * pitch + 64), 5, 64, pitch)
    x[:] = rng.integers(1, 100, x.shape)
    outputs = tuple(np.zeros(x.shape, np.int8) for _ in range(3))
    read_three_ways[(5,)](outputs, x, pitch)
    assert_equal(outputs, [x] * 3)


def test_a_mask_and_a_division_see_the_whole_offset(backend, sparse_bytes):
    @tilec.jit
    def mark_the_end(x, first_block, count):
        at = (first_block + tl.program_id(0)) * 128 + tl.arange(0, 128)
        tl.store(x + at, at // 3 % 100 + 1, mask=at < count)

    whole, count = sparse_bytes(2**31 + 256), 2**31 + 100
    mark_the_end[(3,)](whole, 2**24 - 1, count)
    at = np.arange(2**31 - 256, 2**31 + 256)
    assert_equal(whole[-512:], np.where((at >= 2**31 - 128) & (at < count), at // 3 % 100 + 1, 0))


@on_hopper
def test_a_tensor_map_slides_past_two_to_the_32(backend, rng, sparse_bytes):
    @tilec.jit
    def batched(a, b, c, batch_stride):
        i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.int32)
        for k in range(0, 128, 64):
            x = tl.load(a + tl.program_id(0) * batch_stride + i[:, None] * 128 + k + i[None, :])
            total = tl.dot(x, tl.load(b + i[None, :] * 128 + k + i[:, None]), total)
        tl.store(c + (tl.program_id(0) * 64 + i[:, None]) * 64 + i[None, :], total)

    stride = 3 * 2**29
    a = spaced_rows(sparse_bytes(3 * stride + 8192), 4, 8192, stride)
    a[:], b, c = (
        small_integers(rng, a.shape, np.int8),
        small_integers(rng, (64, 128), np.int8),
        np.zeros((256, 64), "i4"),
    )
    assert batched[(4,)](a, b, c, stride).plan.tensor_maps
    assert_equal(c, product(a.reshape(256, 128), b.T))


def test_an_empty_grid_runs_nothing(backend):
    @tilec.jit
    def mark(x):
        tl.store(x, 1)

    x = np.zeros(1, np.int32)
    for grid in [(0, 2, 2), (2, 0, 2), (2, 2, 0)]:
        mark[grid](x)
    assert x[0] == 0


@tilec.jit
def spellings(out, x, row, pitch, count, align):
    """Each reads the 16 bytes at `row * pitch`."""
    i = tl.arange(0, 16)
    for start in range(row * pitch, row * pitch + 16, 16):
        tl.store(out + i, tl.load(x + start + i))
    for at in range(row * pitch + 15, row * pitch - 1, -1):
        tl.store(out + 16 + at % 16, tl.load(x + at))
    cursor = row * pitch
    while cursor < row * pitch + 16:
        tl.store(out + 32 + (cursor & 15), tl.load(x + cursor))
        cursor += 1
    for start in range(0, row * pitch + 1, pitch * 2**18):
        tl.store(out + 240 + i, tl.load(x + start + row % 2 * pitch + i))
    top = tl.full((), 2**31 - 1, tl.uint32)
    places = (
        (row * pitch * 2 + 2 * i) // 2,
        (row * pitch * 4 + 4 * i) >> 2,
        row * pitch | i,
        row * pitch ^ i,
        ((row * pitch + 7) & -16) + i,
        ((row * pitch + 7) & ~(align - 1)) + i,
        (row * pitch + i) % count,
        tl.abs(-row * pitch) + i,
        row * pitch + (top + 2 - top).to(tl.int32) + i - 2,
        tl.cdiv(row * pitch, align) * align + i,
        (row * pitch + tl.arange(0, 32))[:16],
    )
    for number, place in enumerate(places):
        tl.store(out + 48 + number * 16 + i, tl.load(x + place))
    tl.store(out + 224 + i, tl.load(x + row * pitch + i, mask=row * pitch + i + 8 < count, other=-1))


@pytest.mark.parametrize("row", [2**19, 2**19 + 1, 2**20 + 1])
def test_wide_offsets_pass_through_loops_quotients_and_bits(backend, sparse_bytes, row):
    x, out, first = sparse_bytes(2**32 + 2**13), np.zeros((16, 16), np.int8), row * 4096
    x[first : first + 16] = expected = np.arange(1, 17)
    spellings[(1,)](out, x, row, 4096, first + 16, 16)
    assert_equal(out, [expected] * 14 + [np.where(expected <= 8, expected, -1), expected])


def test_a_hash_still_wraps_beside_a_huge_array(backend, sparse_bytes):
    @tilec.jit
    def look_up(out, table, size):
        i = tl.arange(0, 64)
        mixed = (i + 12345) * 1103515245
        mixed ^= mixed >> 13
        for number, slot in enumerate((mixed & (size - 1), mixed % size + size, mixed.to(tl.uint32) >> 24)):
            tl.store(out + number * 64 + i, tl.load(table + slot + i))

    table, out, i = sparse_bytes(2**31 + 64), np.zeros((3, 64), np.int8), np.arange(64, dtype=np.int32)
    table[:1024] = np.arange(1024) % 101
    look_up[(1,)](out, table, 256)
    mixed = (i + 12345) * np.int32(1103515245)
    mixed ^= mixed >> 13
    assert_equal(out, table[np.array([mixed & 255, np.fmod(mixed, 256) + 256, mixed.view(np.uint32) >> 24]) + i])


@on_hopper
def test_a_tensor_map_at_the_far_end_of_an_array_that_runs_backwards(backend, rng, sparse_bytes):
    @tilec.jit
    def last_matrix(a, c, first, rows):
        i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.int32)
        for k in range(0, 128, 64):
            x = tl.load(a + (first + i[:, None] * 128 + k + i[None, :]), mask=i[:, None] < rows)
            total = tl.dot(x, x.T, total)
        tl.store(c + i[:, None] * 64 + i[None, :], total)

    whole, c = sparse_bytes(2**31 - 15), np.zeros((64, 64), np.int32)
    whole[:1024] = rows = small_integers(rng, 1024, np.int8)
    assert last_matrix[(1,)](whole[::-1], c, 16 - 2**31, 8).plan.tensor_maps
    assert_equal(c[:8, :8], product(rows.reshape(8, 128), rows.reshape(8, 128).T))


@tilec.jit
def divide_wide(dividends, divisors, out, SHIFT: tl.constexpr):
    i = tl.arange(0, 8)
    a, b = tl.load(dividends + i).to(tl.int64) >> SHIFT, tl.load(divisors + i).to(tl.int64)
    tl.store(out + i, a // b)
    tl.store(out + 8 + i, a % b)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_wide_division_is_narrowed_only_where_it_fits(backend, shift):
    a, b = np.int32([-(2**31), -(2**31), 2**31 - 1, -7, 7, 9, 0, 5]), np.int32([-1, 3, -1, 2, -2, -(2**31), 4, 5])
    compiled = divide_wide[(1,)](a, b, out := np.zeros((2, 8), np.int64), shift)
    remainders = np.fmod(wide := a.astype(np.int64) >> shift, b)
    np.testing.assert_array_equal(out, [(wide - remainders) // b, remainders])
    assert backend == "interp" or ("div.s64" in compiled.asm["ptx"]) == (not shift)


def test_a_loop_may_be_capped_at_the_largest_integer(backend):
    @tilec.jit
    def count(out, end):
        for _ in range(-1, tl.minimum(end.to(tl.int64), 2**63 - 1)):
            tl.store(out, tl.load(out) + 1)

    count[(1,)](out := np.zeros(1, np.int32), 3)
    assert out[0] == 4

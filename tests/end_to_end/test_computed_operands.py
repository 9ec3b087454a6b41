"""Dots in a loop whose operands are converted, unpacked or scaled first, or whose results meet a loaded tile."""

import re

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import BF16, E4M3, assert_equal, case_id, element_strides, product, small_integers

K = 192


@tilec.jit
def tile_at(base, strides, top, left, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    return base + rows * strides[0] + columns * strides[1]


@tilec.jit
def converted(a, b, c, strides, K, M: tl.constexpr, N: tl.constexpr, TYPE: tl.constexpr):
    total = tl.zeros((M, N), c.dtype.element_ty)
    for k in range(0, K, 64):
        left, right = tl.load(tile_at(a, strides[0], 0, k, M, 64)), tl.load(tile_at(b, strides[1], k, 0, 64, N))
        total += tl.dot(left.to(TYPE), right.to(TYPE))
    tl.store(tile_at(c, (N, 1), 0, 0, M, N), total)


def multiply(rng, shape, dtypes, orders, working, **options):
    (m, n), (a_type, b_type) = shape, dtypes
    a = np.asarray(small_integers(rng, (m, K), a_type), order=orders[0])
    b = np.asarray(small_integers(rng, (K, n), b_type), order=orders[1])
    c = np.zeros(shape, np.int32 if working == tl.int8 else np.float32)
    compiled = converted[(1,)](a, b, c, (element_strides(a), element_strides(b)), K, m, n, working, **options)
    assert_equal(c, product(a, b))
    return compiled


@pytest.mark.parametrize(
    "shape, dtypes, orders, working, warps",
    [
        ((128, 64), (BF16, np.int8), "CF", tl.bfloat16, 8),
        ((64, 64), (BF16, np.int8), "CF", tl.bfloat16, 4),
        ((80, 256), (np.float16, E4M3), "FF", tl.float16, 8),
        ((96, 64), (np.float32, np.float32), "CC", tl.float32, 4),
        ((64, 32), (np.float32, np.float32), "FF", tl.float32, 4),
        ((16, 64), (np.float16, np.int8), "CC", tl.float16, 4),
        ((64, 32), (BF16, E4M3), "CF", tl.bfloat16, 4),
        ((128, 32), (np.float32, BF16), "CC", tl.bfloat16, 8),
        ((64, 32), (np.int8, np.float16), "FC", tl.float16, 4),
        ((64, 32), (np.float32, np.float32), "CC", tl.float32, 4),
        ((64, 64), (np.int8, np.int8), "FC", tl.int8, 4),
        ((16, 32), (E4M3, E4M3), "CF", tl.float8e4nv, 4),
    ],
    ids=case_id,
)
def test_converted_operands(backend, rng, shape, dtypes, orders, working, warps):
    multiply(rng, shape, dtypes, orders, working, num_warps=warps)


@pytest.mark.parametrize(
    "dtypes, orders, working",
    [((BF16, np.int8), "CF", tl.bfloat16), ((BF16, np.int8), "CC", tl.bfloat16), ((np.float32,) * 2, "CC", tl.float32)],
    ids=case_id,
)
def test_an_operand_is_staged_in_whole_chunks(monkeypatch, rng, dtypes, orders, working):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    monkeypatch.setenv("TILEC_SIM_PROFILE", "1")
    compiled = multiply(rng, (128, 64), dtypes, orders, working, num_warps=8)  # Too narrow to be swapped.
    dot = converted.fn.__code__.co_firstlineno + 5
    counts = [each for (_, line), each in compiled.profile.lines.items() if line in (dot - 1, dot)]
    assert sum(each.shared_requests for each in counts) and not any(each.bank_conflicts for each in counts)


def test_integers_are_summed_in_place(monkeypatch, rng):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    assert multiply(rng, (128, 256), (np.int8, np.int8), "CF", tl.int8, num_warps=8).spill_bytes == 0


@tilec.jit
def widen(x, out, MASK: tl.constexpr, OFFSET: tl.constexpr, SHIFT: tl.constexpr):
    at = tl.arange(0, 1024)
    values = tl.load(x + at) if MASK is None else tl.load(x + at) & MASK
    tl.store(out + at, ((values - OFFSET) >> SHIFT).to(out.dtype.element_ty))


@pytest.mark.parametrize("half", [np.float16, BF16], ids=case_id)
@pytest.mark.parametrize(
    "dtype, mask, offset, shift, is_a_byte",
    [
        (np.int8, None, 0, 0, True),
        (np.uint8, None, 0, 0, True),
        (np.int32, 15, 8, 0, True),
        (np.int64, None, 0, 56, True),
        (np.uint32, None, 0, 24, True),
        (np.int16, 255, 129, 0, False),
        (np.int32, 255, -1, 0, False),
        (np.uint16, 15, 8, 6, False),
    ],
    ids=case_id,
)
def test_small_integers_become_halves_exactly(backend, rng, half, dtype, mask, offset, shift, is_a_byte):
    x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 1024, dtype, endpoint=True)
    x[:256], out = np.arange(256).astype(dtype), np.zeros(1024, half)
    compiled = widen[(1,)](x, out, mask, offset, shift)
    exact = ((x if mask is None else x & mask) - offset) >> shift
    assert out.tobytes() == exact.astype(np.float32).astype(half).tobytes()
    if backend == "sim-sm_90a":
        assert bool(re.search(r"cvt\.rn\.b?f16\.[su]", compiled.asm["ptx"])) != is_a_byte


@pytest.mark.parametrize("rows, warps", [(16, 4), (64, 4), (128, 8)])
def test_nibbles_with_scales(backend, rng, rows, warps):
    @tilec.jit
    def unpacked(a, packed, scales, c, K, M: tl.constexpr):
        total = tl.zeros((M, 64), tl.float32)
        for k in range(0, K, 64):
            pairs = tl.load(tile_at(packed, (K // 2, 1), 0, k // 2, 64, 32))
            scale = tl.load(scales + k + tl.arange(0, 64))
            weights = tl.interleave(pairs & 15, pairs >> 4).to(tl.float16) * scale[:, None]
            total += tl.dot(tl.load(tile_at(a, (K, 1), 0, k, M, 64)), weights.T)
        tl.store(tile_at(c, (64, 1), 0, 0, M, 64), total)

    a, scales = (small_integers(rng, shape, np.float16) for shape in ((rows, K), (K // 64, 64)))
    nibbles, c = rng.integers(0, 16, (64, K), np.uint8), np.zeros((rows, 64), np.float32)
    compiled = unpacked[(1,)](a, nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales, c, K, rows, num_warps=warps)
    assert_equal(c, product(a, (nibbles * scales.T.repeat(64, 1)).T))
    if backend != "interp":
        assert "ld.global.b8" not in compiled.asm["ptx"]


@pytest.mark.parametrize("trips", [0, 1, 4])
@pytest.mark.parametrize("dtype, stages", [(np.float16, 3), (np.int8, 2), (np.float64, 6)], ids=case_id)
def test_a_bias_is_fetched_if_there_is_room(backend, rng, trips, dtype, stages):
    @tilec.jit
    def biased(q, k, bias, out, trips):
        query, total = tl.load(tile_at(q, (32, 1), 0, 0, 64, 32)), tl.zeros((64, 128), tl.float32)
        for trip in range(trips):
            scores = tl.dot(query, tl.load(tile_at(k, (512, 1), 0, trip * 128, 32, 128)))
            total += tl.abs(scores + tl.load(tile_at(bias, (512, 1), 0, trip * 128, 64, 128)).to(tl.float32))
        tl.store(tile_at(out, (128, 1), 0, 0, 64, 128), total)

    q, k = small_integers(rng, (64, 32), np.float16), small_integers(rng, (32, 512), np.float16)
    bias, out = small_integers(rng, (64, 512), dtype), np.ones((64, 128), np.float32)
    biased[(1,)](q, k, bias, out, trips, num_stages=stages)
    assert_equal(out, np.abs(product(q, k) + bias).reshape(64, 4, 128)[:, :trips].sum(1))


@pytest.mark.parametrize("backend, stages", [("sim-sm_80", 6), ("sim-sm_90a", 8)], indirect=["backend"])
def test_a_reshaped_operand_is_fetched_only_if_there_is_room(backend, rng, stages):
    @tilec.jit
    def reshaped(a, b, c, K):
        total = tl.zeros((16, 128), tl.float32)
        for k in range(0, K, 128):
            weights = tl.reshape(tl.load(tile_at(b, (256, 1), k // 2, 0, 64, 256)), (128, 128))
            total += tl.dot(tl.load(tile_at(a, (K, 1), 0, k, 16, 128)), weights)
        tl.store(tile_at(c, (128, 1), 0, 0, 16, 128), total)

    a, b = (small_integers(rng, shape, np.float16) for shape in ((16, 256), (256, 128)))
    c = np.zeros((16, 128), np.float32)
    reshaped[(1,)](a, b, c, 256, num_stages=stages, planning="model", maxnreg=255)
    assert_equal(c, product(a, b))


@pytest.mark.parametrize("backend", ["sim-sm_80"], indirect=True)
def test_a_bias_makes_way_for_a_gather(backend, rng):
    @tilec.jit
    def gathered(q, k, bias, table, out, trips):
        query, total = tl.load(tile_at(q, (32, 1), 0, 0, 64, 32)), tl.zeros((64, 128), tl.float32)
        entries = tl.load(table + tl.arange(0, 16384))
        for trip in range(trips):
            scores = tl.dot(query, tl.load(tile_at(k, (256, 1), 0, trip * 128, 32, 128)))
            scores -= tl.load(tile_at(bias, (256, 1), 0, trip * 128, 64, 128))
            total += tl.gather(entries, tl.abs(scores).to(tl.int32).ravel(), 0).reshape(64, 128)
        tl.store(tile_at(out, (128, 1), 0, 0, 64, 128), total)

    q, k = small_integers(rng, (64, 32), np.float16), small_integers(rng, (32, 256), np.float16)
    bias, table = (small_integers(rng, shape, np.float32) for shape in ((64, 256), 16384))
    out = np.zeros((64, 128), np.float32)
    remarks = "\n".join(gathered[(1,)](q, k, bias, table, out, 2, num_warps=8).remarks)
    assert "load: not prefetched, as shared memory has no room" in remarks
    assert_equal(out, table[np.abs(product(q, k) - bias).astype(int)].reshape(64, 2, 128).sum(1))

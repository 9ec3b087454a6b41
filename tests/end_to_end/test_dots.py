"""Products of small integers are exact on every unit, so each layout of each instruction is compared bit for bit."""

import re

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import (
    BF16,
    E4M3,
    E5M2,
    assert_equal,
    case_id,
    element_strides,
    on_hopper,
    product,
    small_integers,
)


@tilec.jit
def window(base, strides, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return base + tl.arange(0, ROWS)[:, None] * strides[0] + tl.arange(0, COLUMNS)[None, :] * strides[1]


@tilec.jit
def multiply_add(a, b, c, strides, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    left, right = tl.load(window(a, strides[0], M, K)), tl.load(window(b, strides[1], K, N))
    place = window(c, strides[2], M, N)
    tl.store(place, tl.dot(left, right, tl.load(place), input_precision=PRECISION))


def check(rng, shape, dtype, orders, precision="tf32", b_dtype=None, c_dtype=None, **options):
    """`orders` has NumPy's letter for each of A, B and C."""
    m, n, k = shape
    c_dtype = c_dtype or {np.int8: np.int32, np.float64: np.float64}.get(dtype, np.float32)
    a, b, c = (
        np.asarray(small_integers(rng, extents, type_), order=order)
        for extents, type_, order in zip([(m, k), (k, n), (m, n)], [dtype, b_dtype or dtype, c_dtype], orders)
    )
    expected = product(a, b) + c
    compiled = multiply_add[(1,)](a, b, c, tuple(map(element_strides, (a, b, c))), m, n, k, precision, **options)
    assert_equal(c, expected)
    return compiled


@pytest.mark.parametrize(
    ("dtype", "shape", "orders", "on_sm_90a", "on_sm_80"),
    [
        (np.float16, (64, 32, 32), "CCC", "m64n32k16.f32.f16.f16", "m16n8k16.row.col.f32.f16.f16"),
        (BF16, (64, 32, 32), "FFF", "m64n32k16.f32.bf16.bf16", "m16n8k16.row.col.f32.bf16.bf16"),
        (np.float32, (64, 16, 16), "CFC", "m64n16k8.f32.tf32.tf32", "m16n8k8.row.col.f32.tf32.tf32"),
        (np.float32, (64, 16, 32), "FCF", "m64n16k8.f32.tf32.tf32", "m16n8k8.row.col.f32.tf32.tf32"),
        (np.int8, (64, 16, 64), "CFC", "m64n16k32.s32.s8.s8", "m16n8k32.row.col.s32.s8.s8"),
        (np.int8, (64, 32, 32), "FCC", "m64n32k32.s32.s8.s8", "m16n8k32.row.col.s32.s8.s8"),
        (E4M3, (64, 16, 128), "CFC", "m64n16k32.f32.e4m3.e4m3", "m16n8k16.row.col.f32.f16.f16"),
        (E5M2, (64, 16, 32), "CCC", "m64n16k32.f32.e5m2.e5m2", "m16n8k16.row.col.f32.f16.f16"),
        (np.float64, (32, 16, 16), "CCC", "row.col.f64.f64.f64.f64", "row.col.f64.f64.f64.f64"),
    ],
    ids=case_id,
)
def test_each_type_reaches_its_instruction(backend, rng, dtype, shape, orders, on_sm_90a, on_sm_80):
    compiled = check(rng, shape, dtype, orders)
    if backend != "interp":
        assert (on_sm_90a if backend.endswith("sm_90a") else on_sm_80) in compiled.asm["ptx"]


@on_hopper
@pytest.mark.parametrize("tma", [False, True])
@pytest.mark.parametrize(
    ("shape", "orders", "warps"),
    [
        # K-major, in swizzles of 32 and 64 bytes, and of 128 in two panels.
        ((64, 8, 16), "CFC", 4),
        ((128, 16, 32), "CFC", 4),
        ((64, 32, 128), "CFC", 8),
        # MN-major, in three panels of 16, 32 and 64 bytes, and in panels of 128 that two warpgroups share.
        ((64, 24, 32), "FCC", 4),
        ((64, 48, 32), "FCF", 4),
        ((128, 96, 32), "FCC", 8),
        ((64, 128, 32), "CCF", 8),
    ],
    ids=case_id,
)
def test_wgmma_descriptors(backend, rng, shape, orders, warps, tma):
    ptx = check(rng, shape, np.float16, orders, num_warps=warps, tma=tma).asm["ptx"]
    assert "wgmma.mma_async" in ptx
    assert ("cp.async.bulk.tensor" in ptx) == tma


@pytest.mark.parametrize(
    ("shape", "dtype", "orders", "warps"),
    [
        ((16, 8, 16), np.float16, "CFC", 8),
        ((56, 112, 40), BF16, "CCC", 4),
        ((192, 24, 16), np.float16, "CCC", 12),
        ((3, 5, 7), np.float16, "CFF", 2),
        ((1, 20, 1), np.float32, "CCC", 1),
        ((20, 1, 20), np.int8, "CCC", 4),
    ],
    ids=case_id,
)
def test_awkward_extents(backend, rng, shape, dtype, orders, warps):
    check(rng, shape, dtype, orders, num_warps=warps)


@on_hopper
@pytest.mark.parametrize(
    ("shape", "warps"), [((64, 320, 16), 4), ((64, 32, 16), 12), ((64, 64, 16), 16), ((64, 40, 16), 8)], ids=case_id
)
def test_wgmma_wider_than_an_instruction_or_narrower_than_its_warps(backend, rng, shape, warps):
    check(rng, shape, np.float16, "CCC", num_warps=warps, tma=True)


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "b_dtype", "c_dtype"), [(E4M3, E5M2, np.float32), (np.float16, np.float16, np.float16)], ids=case_id
)
def test_mixed_types(backend, rng, dtype, b_dtype, c_dtype):
    check(rng, (64, 16, 32), dtype, "CFC", b_dtype=b_dtype, c_dtype=c_dtype)


@pytest.mark.parametrize(("shape", "orders"), [((32, 16, 8), "CCC"), ((5, 24, 3), "FFC")], ids=case_id)
def test_ieee_keeps_the_bits_that_tf32_drops(backend, rng, shape, orders):
    m, n, k = shape
    a = np.asarray(rng.integers(2**15, 2**16, (m, k)), np.float32, order=orders[0])
    b, c = np.asarray(small_integers(rng, (k, n), np.float32), order=orders[1]), np.zeros((m, n), np.float32)
    multiply_add[(1,)](a, b, c, tuple(map(element_strides, (a, b, c))), m, n, k, "ieee")
    assert_equal(c, product(a, b))


def test_batched(backend, rng):
    @tilec.jit
    def batched(a, b, c):
        at = tl.reshape(tl.arange(0, 3 * 16 * 16), (3, 16, 16))
        tl.store(c + at, tl.dot(tl.load(a + at), tl.permute(tl.load(b + at), (0, 2, 1))))

    a, b = small_integers(rng, (2, 3, 16, 16), np.float16)
    c = np.zeros((3, 16, 16), np.float32)
    batched[(1,)](a, b, c)
    assert_equal(c, product(a, b.transpose(0, 2, 1)))


@tilec.jit
def matrices(pointer, BATCHES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.arange(0, BATCHES)[:, None, None] * ROWS + tl.arange(0, ROWS)[:, None]
    return pointer + rows * COLUMNS + tl.arange(0, COLUMNS)


@tilec.jit
def batches(a, b, c, trips, SHAPE: tl.constexpr, TURNED: tl.constexpr, PRECISION: tl.constexpr):
    B, M, N, K = SHAPE
    total = tl.zeros((B, M, N), c.dtype.element_ty)
    for trip in range(trips):
        first = b + trip * B * K * N
        right = tl.load(matrices(first, B, N, K)).permute(0, 2, 1) if TURNED else tl.load(matrices(first, B, K, N))
        total = tl.dot(tl.load(matrices(a + trip * B * M * K, B, M, K)), right, total, PRECISION)
    tl.store(matrices(c, B, M, N), total)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape", "warps", "precision"),
    [
        (np.float16, (8, 16, 32, 64), 4, "tf32"),
        (np.float16, (2, 64, 16, 16), 2, "tf32"),
        (np.float16, (2, 32, 32, 16), 8, "tf32"),
        (np.float16, (5, 3, 1, 24), 4, "tf32"),
        (np.int8, (4, 16, 16, 16), 2, "tf32"),
        (np.float32, (4, 16, 16, 8), 2, "tf32x3"),
        (np.float32, (4, 16, 16, 16), 4, "ieee"),
    ],
)
def test_each_warp_multiplies_batches_of_its_own(backend, rng, dtype, shape, warps, precision, turned):
    count, m, n, k = shape
    a, b = small_integers(rng, (3, count, m, k), dtype), small_integers(rng, (3, count, k, n), dtype)
    c = np.zeros((count, m, n), np.int32 if dtype == np.int8 else np.float32)
    stored = np.ascontiguousarray(b.swapaxes(2, 3)) if turned else b
    compiled = batches[(1,)](a, stored, c, 3, shape, turned, precision, num_warps=warps)
    assert_equal(c, (a.astype(float) @ b.astype(float)).sum(0))
    if shape == (8, 16, 32, 64):
        assert sum("prefetched through" in remark for remark in compiled.remarks) == 2


def test_batches_that_do_not_fit_together_are_halved():
    compiled = batches.warmup(*[tl.float16] * 2, tl.float32, 3, (8, 16, 16, 512), False, "tf32", grid=(1,))
    assert compiled.shared_bytes <= compiled.options.shared_bytes and "mma.sync" in compiled.asm["ptx"]


@tilec.jit
def chain(a, b, c, out, N: tl.constexpr):
    first = tl.dot(tl.load(window(a, (32, 1), 64, 32)), tl.load(window(b, (1, 32), 32, N)))
    kept = tl.minimum(tl.maximum(first, -4), 4).to(a.dtype.element_ty)
    tl.store(window(out, (16, 1), 64, 16), tl.dot(kept, tl.load(window(c, (1, N), N, 16))))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, E4M3], ids=case_id)
def test_a_dot_takes_another_dots_result_from_registers(backend, rng, dtype):
    a, b, c = (small_integers(rng, shape, dtype) for shape in [(64, 32), (32, 32), (16, 32)])
    out = np.zeros((64, 16), np.float32)
    compiled = chain[(1,)](a, b, c, out, 32)
    assert_equal(out, product(product(a, b.T).clip(-4, 4), c.T))
    assert backend == "interp" or any("A from registers" in remark for remark in compiled.remarks)


@on_hopper
def test_a_result_is_transposed_through_matrix_loads_and_stores(backend, rng):
    @tilec.jit
    def both_ways(a, out):
        x = tl.load(window(a, (32, 1), 32, 32))
        square = tl.dot(x, x).to(tl.float16)
        first = tl.dot(x, square)
        tl.store(window(out, (32, 1), 32, 32), (first + tl.trans(square)).to(tl.float16))

    a, out = rng.integers(-1, 2, (32, 32)).astype(np.float16), np.zeros((32, 32), np.float16)
    ptx = both_ways[(1,)](a, out, num_warps=2).asm["ptx"]
    assert_equal(out, product(a, product(a, a)) + product(a, a).T)
    forms = {(name, ".trans" in rest) for name, rest in re.findall(r"(ld|st)matrix(\S*)", ptx)}
    assert forms == {("ld", False), ("ld", True), ("st", False), ("st", True)}


def test_a_maximum_of_scaled_products_is_exact_for_any_scale(backend, rng):
    @tilec.jit
    def scaled_peaks(a, b, scores, peaks, scale):
        i = tl.arange(0, 64)
        at = i[:, None] * 64 + i[None, :]
        seen = tl.where(i[None, :] <= i[:, None], tl.dot(tl.load(a + at), tl.load(b + at)) * scale, -float("inf"))
        tl.store(peaks + i, tl.max(seen, 1))
        tl.store(scores + at, seen)

    a, b = (small_integers(rng, (64, 64), np.float16) for _ in range(2))
    scores, peaks = np.zeros((64, 64), np.float32), np.zeros(64, np.float32)
    for scale in (0.3, -0.3, 0.0, 1e-40, np.inf, np.nan):
        scaled_peaks[(1,)](a, b, scores, peaks, scale)
        with np.errstate(invalid="ignore"):
            expected = np.where(np.tri(64), product(a, b).astype(np.float32) * np.float32(scale), -np.inf)
        assert_equal(scores, expected, scale)
        assert_equal(peaks, np.fmax.reduce(expected, 1), scale)


@pytest.mark.parametrize(
    "m, n, k, orders",
    [*((64, 64, 64, orders) for orders in ("CC", "CF", "FC", "FF")), (20, 128, 96, "FC"), (128, 32, 160, "CF")],
)
def test_a_large_ieee_dot_loops_over_k(backend, rng, m, n, k, orders):
    @tilec.jit
    def exact(a, b, out, a_row, a_column, b_row, b_column, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
        i, j, step = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
        left, right = (
            tl.load(a + i * a_row + step[None, :] * a_column),
            tl.load(b + step[:, None] * b_row + j * b_column),
        )
        tl.store(out + i * N + j, tl.dot(left, right, input_precision="ieee"))

    a, b = (
        np.asarray(small_integers(rng, shape, np.float32), order=order)
        for shape, order in zip([(m, k), (k, n)], orders)
    )
    out = np.zeros((m, n), np.float32)
    compiled = exact[(1,)](a, b, out, *element_strides(a), *element_strides(b), m, n, k)
    assert_equal(out, product(a, b))
    assert backend == "interp" or m == 20 or compiled.asm["ptx"].count("fma.rn") <= 1024


@on_hopper
@pytest.mark.parametrize(
    ("precision", "b_dtype", "depth"), [("tf32", np.float16, 16), ("tf32", BF16, 8), ("ieee", np.float16, 0)]
)
def test_factors_that_were_only_widened_stay_narrow(backend, rng, precision, b_dtype, depth):
    @tilec.jit
    def widened(a, b, out, PRECISION: tl.constexpr):
        at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        left, right = tl.load(a + at).to(tl.float32), tl.load(b + at).to(tl.float32)
        tl.store(out + at, tl.dot(left, right.T, input_precision=PRECISION))

    a, b = small_integers(rng, (64, 64), np.float16), small_integers(rng, (64, 64), b_dtype)
    compiled = widened[(1,)](a, b, out := np.zeros((64, 64), np.float32), precision)
    assert_equal(out, product(a, b.T))
    assert any((f"m64n64k{depth}" if depth else "dot: fma") in remark for remark in compiled.remarks)


@tilec.jit
def rearranged(a, b, out, rows, FORM: tl.constexpr):
    side, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    square = side[:, None] * 64 + side
    for trip in range(3):
        first, right = a + trip * 4096, tl.load(b + trip * 4096 + square)
        if FORM == "descriptor":
            left = tl.make_tensor_descriptor(a, [3, rows, 64], [4096, 64, 1], [1, 64, 64]).load([trip, 0, 0])
        elif FORM == "groups":
            row = tl.arange(0, 4)[:, None, None] * 16 + tl.arange(0, 16)[:, None]
            left = tl.load(first + row * 64 + side, row < rows, 0)
        elif FORM == "flat":
            left = tl.load(first + tl.arange(0, 4096), tl.arange(0, 4096) < rows * 64, 0).to(tl.float32).to(tl.float16)
        else:
            left = tl.load(first + square, side[:, None] < rows, 0)
        if FORM == "halves":
            total = tl.dot(left[:, 32:], right[32:], tl.dot(left[:, :32], right[:32], total))
        elif FORM == "every other":
            total = tl.dot(left[:, 1::2], right[1::2], tl.dot(left[:, ::2], right[::2], total))
        else:
            total = tl.dot(left.reshape(64, 64), right, total)
    tl.store(out + square[None], total[None].to(tl.int32), side[:, None] < rows + 1)


@pytest.mark.parametrize("form", ["descriptor", "groups", "flat", "halves", "every other"])
def test_a_load_that_is_only_rearranged_for_dots_is_prefetched(backend, rng, form):
    (a, b), out = small_integers(rng, (2, 3, 64, 64), np.float16), np.ones((64, 64), np.float32)
    remarks = "\n".join(rearranged[(1,)](a, b, out, 50, form).remarks)
    assert_equal(out, np.concatenate([product(a, b).sum(0)[:50], np.zeros((1, 64)), np.ones((13, 64))]))
    assert ("into registers" in remarks) == ("rearranged in registers" in remarks) == (form == "every other")


def test_dots_are_chained_through_a_batch_of_one(backend, rng):
    @tilec.jit
    def twice(a, out):
        x = tl.load(matrices(a, 1, 64, 64))
        tl.store(matrices(out, 1, 64, 64), tl.dot(tl.clamp(tl.dot(x, x), -4, 4).to(tl.float16), x))

    a, out = small_integers(rng, (64, 64), np.float16), np.zeros((64, 64), np.float32)
    compiled = twice[(1,)](a, out)
    assert_equal(out, product(product(a, a).clip(-4, 4), a))
    assert any("A from registers" in remark for remark in compiled.remarks)


def test_an_operand_that_a_loop_carries_keeps_the_order_of_its_memory(backend, rng):
    @tilec.jit
    def by_hand(a, out, trips):
        side, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        at = a + side[:, None] + side * 64
        tile = tl.load(at)
        for trip in range(1, trips):
            total, tile = tl.dot(tile, tile, total), tl.load(at + trip * 4096)
        tl.store(out + side[:, None] * 64 + side, total)

    a, out = small_integers(rng, (3, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    compiled = by_hand[(1,)](a, out, 3)
    assert_equal(out, product(a[:2], a[:2]).sum(0).T)
    assert not re.search(r"st\.shared\.[bu]16", compiled.asm["ptx"])

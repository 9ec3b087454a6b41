"""A loop that scales each trip's dot gives the same result however its scales travel and its dots are rearranged."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, case_id, on_hopper, product, small_integers

STEP, PITCH = 16, 272


@tilec.jit(do_not_specialize=["trips"])
def scaled_gemm(a, b, of_rows, of_trips, c, M, trips, ROWS: tl.constexpr = 64, COLUMNS: tl.constexpr = 16):
    rows, columns, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :], tl.arange(0, STEP)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for trip in range(trips):
        factors = tl.load(of_rows + trip * 2 * PITCH + rows, mask=rows < M, other=0.0)
        x = tl.load(a + rows[:, None] * PITCH + trip * STEP + k[None, :], mask=rows[:, None] < M, other=0.0)
        term = tl.dot(x, tl.load(b + (trip * STEP + k[:, None]) * COLUMNS + columns))
        total += term * (factors * tl.load(of_trips, mask=trip != 1, other=0.0))[:, None]
        of_trips += 1
    tl.store(c + rows[:, None] * COLUMNS + columns, total, mask=rows[:, None] < M)


def check(rng, m, trips, **options):
    """Gives the remarks."""
    n = options.get("COLUMNS", 16)
    a, b = small_integers(rng, (m, PITCH), np.float16), small_integers(rng, (PITCH, n), np.float16)
    of_rows, of_trips = (small_integers(rng, shape, np.float32) for shape in ((trips + 1, 2 * PITCH), trips + 1))
    of_rows[:, m:], c = np.nan, np.full((m, n), np.nan, np.float32)
    compiled = scaled_gemm[(tilec.cdiv(m, options.get("ROWS", 64)),)](a, b, of_rows, of_trips, c, m, trips, **options)
    factors = (of_rows[:trips, :m] * (of_trips[:trips] * (np.arange(trips) != 1))[:, None]).T.repeat(STEP, 1)
    assert_equal(c, product(a[:, : trips * STEP] * factors, b[: trips * STEP]), f"{trips} trips")
    remarks = "\n".join(compiled.remarks)
    assert "load: into registers" not in remarks
    return remarks


@on_hopper
@pytest.mark.parametrize(
    "options, is_interleaved",
    [
        ({"multicast": True, "ping_pong": True}, True),
        ({"persistent": False, "num_stages": 2}, True),
        ({"num_stages": 1, "warp_specialize": True}, False),
        ({"warp_specialize": False}, False),
    ],
    ids=lambda value: case_id(value) if isinstance(value, dict) else "",
)
def test_any_count_of_trips(backend, rng, options, is_interleaved):
    for trips in (0, 1, 4, 9):
        check(rng, 123, trips, **options)
    assert ("started before" in check(rng, 6 * 64 - 5, 5, **options)) == is_interleaved


@on_hopper
def test_three_warpgroups_have_no_registers_for_a_second_product(backend, rng):
    assert "started before" not in check(rng, 187, 4, ROWS=192, COLUMNS=128, num_warps=12)


@tilec.jit
def folded_scales(a, b, scales, c, n, kept, FOLD: tl.constexpr, AXIS: tl.constexpr):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    folded = i % n if FOLD == "wrap" else tl.minimum(i, n) if FOLD == "clamp" else tl.where(i < n, i, 0)
    for trip in range(3):
        at = (trip * 64 + i[:, None]) * 64 + i[None, :]
        factors = tl.expand_dims(tl.load(scales + trip * 64 + folded), 1 - AXIS)
        total += tl.dot(tl.load(a + at), tl.load(b + at)) * factors
    tl.store(c + i[:, None] * 64 + i[None, :], total, mask=i[None, :] < (n if kept is None else kept))


@on_hopper
@pytest.mark.parametrize(
    "fold, axis, kept", [("wrap", 1, 64), ("clamp", 1, 48), ("select", 0, None), ("wrap", 1, None)]
)
def test_scales_whose_index_folds_are_gathered_unless_the_rest_is_not_stored(backend, rng, fold, axis, kept):
    a, b = (small_integers(rng, (3, 64, 64), np.float16) for _ in range(2))
    scales, c, i = small_integers(rng, (3, 64), np.float32), np.zeros((64, 64), np.float32), np.arange(64)
    compiled = folded_scales[(1,)](a, b, scales, c, 30, kept, fold, axis)
    folded = {"wrap": i % 30, "clamp": np.minimum(i, 30), "select": i * (i < 30)}[fold]
    assert_equal(c, (product(a, b) * np.expand_dims(scales[:, folded], 2 - axis)).sum(0) * (i < (kept or 30)))
    assert "not prefetched" not in (remarks := "\n".join(compiled.remarks))
    assert ("cp.async" not in remarks) == (axis == 1 and kept is None)


@tilec.jit
def rescaling_gemm(a, b, scale, c):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for trip in range(4):
        at = (trip * 64 + i[:, None]) * 64 + i[None, :]
        factor = tl.load(scale)
        total += tl.dot(tl.load(a + at), tl.load(b + at)) * factor
        tl.store(scale, factor + 1)
    tl.store(c + i[:, None] * 64 + i[None, :], total)


@on_hopper
def test_a_scale_that_the_loop_writes_is_not_prefetched(backend, rng):
    a, b = (small_integers(rng, (4, 64, 64), np.float16) for _ in range(2))
    rescaling_gemm[(1,)](a, b, np.ones(1, np.float32), c := np.zeros((64, 64), np.float32))
    assert_equal(c, np.tensordot([1, 2, 3, 4], product(a, b), 1))


@on_hopper
@pytest.mark.parametrize("warp_specialize", [False, True])
def test_vectors_follow_a_list_of_blocks_as_the_operands_do(backend, rng, warp_specialize):
    @tilec.jit
    def listed(a, b, scales, jumps, out, count):
        side = tl.arange(0, 64)
        left, rows = tl.load(a + side[:, None] * 64 + side[None, :]), side
        total = tl.zeros((64, 64), tl.float32)
        for trip in range(count):
            right, scale = tl.load(b + rows[:, None] * 64 + side[None, :]), tl.load(scales + rows)
            total += tl.dot(left, tl.trans(right)) * scale[None, :]
            rows += (tl.load(jumps + trip + 1) - tl.load(jumps + trip)) * 64
        tl.store(out + side[:, None] * 64 + side[None, :], total)

    a, b = small_integers(rng, (64, 64), np.float16), small_integers(rng, (9, 64, 64), np.float16)
    scales, blocks = small_integers(rng, (9, 64), np.float32), np.array([0, 7, 2, 3, 8, 1, 0], np.int32)
    out = np.zeros((64, 64), np.float32)
    compiled = listed[(1,)](a, b, scales, blocks, out, 6, warp_specialize=warp_specialize)
    assert_equal(out, sum(product(a, b[block].T) * scales[block] for block in blocks[:6]))
    assert sum("load: TMA" in remark for remark in compiled.remarks) == 3

"""Loops of loads and dots give the same result for any count of trips, whatever runs ahead and whoever runs it."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import BF16, assert_equal, case_id, on_hopper, product, says, small_integers

STEP = 32
NO_FEATURES = {"tma": False, "warp_specialize": False, "persistent": False}


@tilec.jit(do_not_specialize=["M", "trips"])
def gemm(a, b, c, M, N, K, lda, ldb, ldc, trips, TRIPS: tl.constexpr = None, ROWS: tl.constexpr = 64):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns, k = tl.program_id(1) * 32 + tl.arange(0, 32), tl.arange(0, STEP)
    left, right = a + rows[:, None] * lda + k[None, :], b + k[:, None] * ldb + columns[None, :]
    total = tl.zeros((ROWS, 32), tl.float32)
    for trip in range(trips if TRIPS is None else TRIPS):
        remaining = K - trip * STEP
        x = tl.load(left, mask=(rows[:, None] < M) & (k[None, :] < remaining), other=0.0)
        y = tl.load(right, mask=(k[:, None] < remaining) & (columns[None, :] < N), other=0.0)
        total += tl.dot(x, y)
        left += STEP
        right += STEP * ldb
    tl.store(c + rows[:, None] * ldc + columns[None, :], total, mask=(rows[:, None] < M) & (columns[None, :] < N))


def embedded(matrix, pitch, fill):
    """The matrix in the corner of a larger array. NaN around an operand shows any read past its mask."""
    whole = np.full((len(matrix) + 1, pitch), fill, matrix.dtype)
    whole[:-1, : matrix.shape[1]] = matrix
    return whole


def check_gemm(rng, m, n, k, padding=16, **options):
    a, b = small_integers(rng, (m, k), np.float16), small_integers(rng, (k, n), np.float16)
    lda, ldb = (-(-extent // 16) * 16 + padding for extent in (k, n))
    c, grid = np.full((m + 1, ldb), 0.5, np.float32), (-(-m // options.get("ROWS", 64)), -(-n // 32))
    operands = embedded(a, lda, np.nan), embedded(b, ldb, np.nan)
    compiled = gemm[grid](*operands, c, m, n, k, lda, ldb, ldb, -(-k // STEP), **options)
    assert_equal(c, embedded(product(a, b), ldb, 0.5), f"{m} x {n} x {k}")
    return compiled


def sweep_gemm(rng, stages=3, **options):
    """Grids are even, as multicast needs. The last has more programs than the simulator has blocks."""
    rows = options.get("ROWS", 64)
    for trips in range(2 * stages + 2):
        check_gemm(rng, 2 * rows - 5, 16, max(trips * STEP - 16 * (trips % 2), 0), num_stages=stages, **options)
    check_gemm(rng, 3 * rows, 48, 0, num_stages=stages, **options)
    return check_gemm(rng, 5 * rows - 1, 48, 3 * STEP, num_stages=stages, **options)


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_gemm_with_threads_that_copy(backend, rng, stages):
    compiled = sweep_gemm(rng, stages, **NO_FEATURES)
    assert says(compiled, f"prefetched through {stages} stages") == (stages > 1) or backend == "interp"


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_gemm_with_a_constant_count_of_trips(backend, rng, trips):
    check_gemm(rng, 128, 32, trips * STEP, TRIPS=trips)


@on_hopper
@pytest.mark.parametrize(
    "options",
    [
        {"tma": True, "warp_specialize": True, "persistent": True, "multicast": True, "ping_pong": True},
        {"tma": True, "warp_specialize": True, "persistent": True, "multicast": False, "ping_pong": False},
        {"tma": True, "warp_specialize": True, "persistent": False},
        {"tma": True, "warp_specialize": False, "persistent": True},
        {"tma": True, "warp_specialize": False, "persistent": False},
        {"tma": False, "warp_specialize": True, "persistent": True, "ping_pong": True},
        {"tma": False, "warp_specialize": False, "persistent": True},
        {"multicast": True, "ping_pong": False, "num_warps": 8, "ROWS": 128},
        {"tma": True, "warp_specialize": True, "stages": 1},
    ],
    ids=case_id,
)
def test_gemm_with_each_feature_on_and_off(backend, rng, options):
    compiled = sweep_gemm(rng, **options)
    found = {
        "tma": bool(compiled.plan.tensor_maps),
        "warp_specialize": compiled.plan.threads > 32 * options.get("num_warps", 4),
        "persistent": compiled.plan.persistent,
        "multicast": compiled.plan.cluster > 1,
        "ping_pong": says(compiled, "take turns"),
    }
    assert all(found[name] == wanted for name, wanted in options.items() if name in found), found


@on_hopper
def test_gemm_on_an_odd_grid_goes_without_multicast(backend, rng):
    for m in (64, 5 * 64):
        assert check_gemm(rng, m, 32, 4 * STEP, multicast=True).plan.cluster == 1


@on_hopper
def test_gemm_with_more_programs_than_a_gpu_has_multiprocessors(backend, rng):
    """The simulator holds few blocks at once, so a few rows of programs do there. 18 is more than one patch."""
    check_gemm(rng, 18 * 64, 64 if backend.startswith("sim") else 2048, 2 * STEP)


@on_hopper
def test_gemm_whose_rows_end_between_multiples_of_16_bytes(backend, rng):
    for k in (1 + 2 * STEP, 7, STEP - 1):
        assert says(check_gemm(rng, 128, 21, k), "load: TMA")


@pytest.mark.parametrize("padding", [4, 1])
def test_gemm_with_unaligned_rows(backend, rng, padding):
    compiled = check_gemm(rng, 70, 48, 4 * STEP, padding)
    assert backend == "interp" or not says(compiled, "load: TMA")


@tilec.jit(do_not_specialize=["length"])
def attention(q, k, v, out, length, ROWS: tl.constexpr, CAUSAL: tl.constexpr):
    rows, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    d, step = tl.arange(0, 32), tl.arange(0, STEP)
    at = (head * tl.num_programs(0) * ROWS + rows[:, None]) * 32 + d[None, :]
    queries = tl.load(q + at)
    most, weight = tl.full((ROWS,), -1000.0, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, 32), tl.float32)
    for start in range(0, tl.minimum(length, (tl.program_id(0) + 1) * ROWS) if CAUSAL else length, STEP):
        keys = start + step
        place = (head * length + keys[:, None]) * 32 + d[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + place, mask=keys[:, None] < length, other=0.0)))
        scores = tl.where((keys[None, :] < length) & (keys[None, :] <= rows[:, None] or not CAUSAL), scores, -2000.0)
        new_most = tl.maximum(most, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_most[:, None]), tl.exp2(most - new_most)
        values = tl.load(v + place, mask=keys[:, None] < length, other=0.0)
        total = tl.dot(weights.to(tl.bfloat16), values, total * shrink[:, None])
        most, weight = new_most, weight * shrink + tl.sum(weights, 1)
    tl.store(out + at, total / tl.maximum(weight, 1.0)[:, None])


def check_attention(rng, grid, length, rows, causal, **options):
    """Scores are integers, so the weights are powers of two and lose nothing in bf16."""
    q, k = (rng.integers(-1, 2, (grid[1], count, 32)).astype(BF16) for count in (grid[0] * rows, length))
    v, out = small_integers(rng, k.shape, BF16), np.full(q.shape, np.nan, np.float32)
    operands = (np.append(x, np.full(32, np.nan, BF16)) for x in (k, v))
    compiled = attention[grid](q, *operands, out, length, rows, causal, **options)
    weights = np.exp2(product(q, k.transpose(0, 2, 1)))
    weights = np.tril(weights) if causal else weights
    np.testing.assert_allclose(out, product(weights / weights.sum(2, keepdims=True), v), atol=1e-5, rtol=0)
    return compiled


def sweep_attention(rng, rows=64, causal=False, **options):
    for trips in range(6):
        check_attention(rng, (2, 1), max(trips * STEP - 3, 0), rows, causal, num_stages=2, **options)
    return check_attention(rng, (3, 2), 3 * rows if causal else 70, rows, causal, num_stages=2, **options)


def test_attention(backend, rng):
    sweep_attention(rng, causal=True)


@on_hopper
@pytest.mark.parametrize(
    "options",
    [
        {"rows": 128, "num_warps": 8, "causal": True, "warp_specialize": True, "overlap": True},
        {"rows": 192, "num_warps": 12, "overlap": False, "multicast": True},
        {"warp_specialize": True, "overlap": False, "multicast": True, "ping_pong": False},
        {"warp_specialize": True, "overlap": True, "multicast": True, "ping_pong": True},
        {"warp_specialize": True, "overlap": True, "tma": False, "persistent": False},
        NO_FEATURES,
    ],
    ids=case_id,
)
def test_attention_with_each_feature_on_and_off(backend, rng, options):
    compiled = sweep_attention(rng, **options)
    assert says(compiled, "overlapped") == options.get("overlap", False)
    assert (compiled.plan.cluster > 1) == options.get("multicast", False)


@tilec.jit
def square(base, pitch, top=0, left=0, ROWS: tl.constexpr = 64):
    return base + (top + tl.arange(0, ROWS))[:, None] * pitch + (left + tl.arange(0, STEP))[None, :]


def operands(rng, rows=128, depth=128):
    a, b = small_integers(rng, (rows, depth), np.float16), small_integers(rng, (depth, STEP), np.float16)
    return a, b, np.full((rows, STEP), 0.5, np.float32)


def test_rows_and_blocks_that_tables_name(backend, rng):
    @tilec.jit(do_not_specialize=["trips"])
    def gathered(a, b, c, row_table, block_table, trips):
        top = tl.program_id(0) * 64
        rows = tl.load(row_table + top + tl.arange(0, 64))
        total = tl.zeros((64, STEP), tl.float32)
        for trip in range(trips):
            start = tl.load(block_table + trip) * STEP
            x = tl.load(a + rows[:, None] * 128 + start + tl.arange(0, STEP)[None, :])
            total += tl.dot(x, tl.load(square(b, STEP, start, ROWS=STEP)))
        tl.store(square(c, STEP, top), total)

    a, b, c = operands(rng)
    rows = rng.permutation(128).astype(np.int32)
    for blocks in ([2], [3, 0], [1, 1, 3, 0, 2]):
        # The table is as long as the loop, so reading ahead of its end is a fault.
        gathered[(2,)](a, b, c, rows, np.array(blocks, np.int32), len(blocks))
        ks = np.concatenate([np.arange(STEP) + block * STEP for block in blocks])
        assert_equal(c, product(a[rows][:, ks], b[ks]), blocks)


@tilec.jit
def ragged_groups(a, b, c, offsets, depths):
    group = tl.program_id(0)
    first, end, depth = tl.load(offsets + group), tl.load(offsets + group + 1), tl.load(depths + group)
    if first == end:
        return
    is_mine = (first + tl.arange(0, 64))[:, None] < end
    total = tl.zeros((64, STEP), tl.float32)
    for k in range(0, depth, STEP):
        x = tl.load(square(a, 128, first, k), mask=is_mine, other=0.0)
        total += tl.dot(x, tl.load(square(b + group.to(tl.int64) * 128 * STEP, STEP, k, ROWS=STEP)))
    tl.store(square(c, STEP, first), total, mask=is_mine)


def check_ragged_groups(rng, **options):
    offsets, depths = (
        np.array([0, 5, 5, 69, 70, 70, 100, 103, 120], np.int32),
        np.array([4, 1, 0, 2, 3, 1, 4, 3]) * STEP,
    )
    (a, _, c), b = operands(rng, 120), small_integers(rng, (8, 128, STEP), np.float16)
    ragged_groups[(8,)](a, b, c, offsets, depths.astype(np.int32), **options)
    for group, (first, end, depth) in enumerate(zip(offsets, offsets[1:], depths)):
        assert_equal(c[first:end], product(a[first:end, :depth], b[group, :depth]), f"group {group}")


def test_bounds_from_memory_a_batch_offset_and_an_early_return(backend, rng):
    check_ragged_groups(rng)


@on_hopper
def test_a_persistent_consumer_passes_its_turn_when_it_returns_early(backend, rng):
    check_ragged_groups(rng, persistent=True, ping_pong=True, multicast=True)


@tilec.jit(do_not_specialize=["M", "stored_rows"])
def wrapped(a, b, c, M, stored_rows, HOW: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    inside = rows % M if HOW.startswith("wrap") else tl.where(rows < M, rows, 0)
    total = tl.zeros((64, STEP), tl.float32)
    for k in range(0, 128, STEP):
        x = tl.load(a + inside[:, None] * 128 + k + tl.arange(0, STEP)[None, :])
        total += tl.dot(x, tl.load(square(b, STEP, k, ROWS=STEP)))
    is_stored = rows[:, None] < (M if HOW.endswith("unseen") else stored_rows)
    tl.store(c + rows[:, None] * STEP + tl.arange(0, STEP)[None, :], total, mask=is_stored)


@on_hopper
@pytest.mark.parametrize("how", ["wrap", "clamp", "wrap-unseen"])
def test_indices_that_wrap_or_clamp(backend, rng, how):
    for m in (256, 150, 7):
        (a, b, _), c = operands(rng, m), np.zeros((256, STEP), np.float32)
        compiled = wrapped[(4,)](a, b, c, m, 256, how)
        rows = np.arange(256)
        expected = product(a[rows % m if how.startswith("wrap") else np.where(rows < m, rows, 0)], b)
        expected[m if how.endswith("unseen") else 256 :] = 0
        assert_equal(c, expected, m)
    assert says(compiled, "except in tiles that wrap") != how.endswith("unseen")


@tilec.jit(do_not_specialize=["shift"])
def shifted(a, b, c, shift, pitch, FILL: tl.constexpr):
    top = tl.program_id(0) * 64
    rows = (top + shift + tl.arange(0, 64))[:, None]
    total = tl.zeros((64, STEP), tl.float32)
    for k in range(96, -1, -STEP):
        x = tl.load(square(a, pitch, top + shift, k), mask=(rows >= 0) & (rows < 128), other=FILL)
        total += tl.dot(x, tl.load(square(b, STEP, k, ROWS=STEP)))
    tl.store(square(c, STEP, top), total)


def check_shifted(a, b, c, shift, fill):
    shifted[(2,)](a, b, c, shift, a.strides[0] // 2, fill)
    assert_equal(c, product(np.pad(a, ((200, 200), (0, 0)), constant_values=fill)[200 + shift :][:128], b), shift)


def test_a_fill_that_is_not_zero(backend, rng):
    check_shifted(*operands(rng), 9, 2.0)


@on_hopper
def test_negative_arguments_take_another_variant(backend, rng):
    a, b, c = operands(rng)
    for shift in (3, -3, -130, 130):
        check_shifted(a, b, c, shift, 0.0)
    check_shifted(a[::-1], b, c, 3, 0.0)


@pytest.mark.parametrize("through", ["the same argument", "an overlapping argument"])
def test_nothing_is_fetched_ahead_of_a_store_that_feeds_it(backend, rng, through):
    @tilec.jit
    def powers(x, y, b, trips, SAME: tl.constexpr):
        for trip in range(trips):
            step = tl.dot(tl.load(square(x, STEP, trip * 64)), tl.load(square(b, STEP, ROWS=STEP)))
            tl.store(square(x + 64 * STEP if SAME else y, STEP, trip * 64), step + 1)

    x, b = small_integers(rng, (6, 64, STEP), np.float16), rng.permutation(np.eye(STEP, dtype=np.float16))
    expected = [x[0].copy()]
    for _ in range(5):
        expected.append(product(expected[-1], b) + 1)
    powers[(1,)](x, x[1:], b, 5, through == "the same argument")
    assert_equal(x, expected)


def test_nested_loops_with_a_dot_under_a_branch_and_a_dequantised_operand(backend, rng):
    @tilec.jit(do_not_specialize=["tiles"])
    def nested(a, b, c, tiles):
        for tile in range(tiles):
            total = tl.zeros((64, STEP), tl.float32)
            for trip in range(tile):
                x = tl.load(square(a, 128, tile * 64, trip * STEP))
                y = tl.load(square(b, STEP, trip * STEP, ROWS=STEP)).to(tl.float16) * 2
                if trip != 1:
                    total = tl.dot(x, y, total)
            tl.store(square(c, STEP, tile * 64), total)

    a, b, c = operands(rng, 5 * 64)
    nested[(1,)](a, b.astype(np.int8), c, 5)
    b[STEP : 2 * STEP] = 0
    for tile in range(5):
        rows, depth = slice(tile * 64, tile * 64 + 64), tile * STEP
        assert_equal(c[rows], 2 * product(a[rows, :depth], b[:depth]), f"tile {tile}")


def test_two_loops_and_two_accumulators(backend, rng):
    @tilec.jit(do_not_specialize=["middle"])
    def halves(a, b, c, middle):
        top = tl.program_id(0) * 64
        first, second = tl.zeros((64, STEP), tl.float32), tl.zeros((64, STEP), tl.float32)
        for k in tl.range(0, middle * STEP, STEP, num_stages=2):
            x = tl.load(square(a, 128, top, k))
            first += tl.dot(x, tl.load(square(b, STEP, k, ROWS=STEP)))
            second += tl.dot(x, tl.trans(tl.load(square(b, STEP, k, ROWS=STEP))))
        for k in range(middle * STEP, 128, STEP):
            first += tl.dot(tl.load(square(a, 128, top, k)), tl.load(square(b, STEP, k, ROWS=STEP)))
        tl.store(square(c, STEP, top), first - second)

    a, b, c = operands(rng, 6 * 64)
    turned = b.reshape(-1, STEP, STEP).transpose(0, 2, 1).reshape(b.shape)
    for middle in (0, 1, 4):
        halves[(6,)](a, b, c, middle)
        assert_equal(c, product(a, b) - product(a[:, : middle * STEP], turned[: middle * STEP]), middle)


@tilec.jit
def one_tile(a, b, c, flags, M, K, shift, ROWS: tl.constexpr = 64, COLUMNS: tl.constexpr = 32):
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    rolled, total = (rows + shift) % M, tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a + rolled * K + k[None, :], mask=rolled < M, other=0.0)
        total = tl.dot(left, tl.load(b + k[:, None] * COLUMNS + columns), total)
    tl.store(c + rows * COLUMNS + columns, total)
    if flags is not None:
        tl.debug_barrier()
        tl.atomic_add(flags + tl.arange(0, 2), 1)


@on_hopper
@pytest.mark.parametrize("signals", [False, True])
def test_a_bound_on_a_wrapped_index_masks_nothing_and_stores_land_before_a_signal(backend, rng, signals):
    a, b = small_integers(rng, (64, 64), BF16), small_integers(rng, (64, 32), BF16)
    c = np.zeros((64, 32), np.float32)
    compiled = one_tile[(1,)](a, b, c, np.zeros(2, np.int32) if signals else None, 64, 64, 5)
    assert_equal(c, product(np.roll(a, -5, 0), b))
    assert says(compiled, "load: TMA") and says(compiled, "store: TMA")
    assert ("cp.async.bulk.wait_group 0;" in " ".join(compiled.asm["ptx"].split())) == signals


@pytest.mark.parametrize("rows, options", [(192, {"num_warps": 12}), (128, {"num_warps": 8, "ping_pong": True})])
def test_added_warps_leave_a_wgmma_its_registers(monkeypatch, rows, options):
    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    a, c = np.zeros(64, BF16), np.zeros(64, np.float32)
    assert one_tile.warmup(a, a, c, None, 64, 64, 5, ROWS=rows, COLUMNS=256, grid=(1,), **options).asm["cubin"]


@pytest.mark.parametrize("signals_first", [False, True])
def test_a_signal_only_holds_back_the_loads_that_follow_it(backend, rng, signals_first):
    @tilec.jit
    def product(a, b, out, done, K, SIGNALS_FIRST: tl.constexpr):
        i, ks = tl.arange(0, 64), tl.arange(0, 32)
        if SIGNALS_FIRST:
            tl.atomic_add(done, 1)
        total = tl.zeros((64, 64), tl.float32)
        for k in range(0, K, 32):
            left, right = (
                tl.load(a + i[:, None] * K + k + ks[None, :]),
                tl.load(b + (k + ks[:, None]) * 64 + i[None, :]),
            )
            total = tl.dot(left, right, total)
        tl.store(out + i[:, None] * 64 + i[None, :], total)
        tl.atomic_add(done, 1)

    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((64, 160), (160, 64)))
    out, done = np.zeros((64, 64), np.float32), np.zeros(1, np.int32)
    compiled = product[(1,)](a, b, out, done, 160, signals_first)
    assert np.array_equal(out, a.astype(np.float32) @ b) and done[0] == 1 + signals_first
    if backend.endswith("sm_90a"):
        assert any("load: TMA" in remark for remark in compiled.remarks) != signals_first


@on_hopper
def test_a_warpgroup_does_not_keep_its_turn_at_a_barrier(backend, rng):
    """The kernel writes `gathered`, so the consumer fetches it, and waits for it between two dots."""

    @tilec.jit
    def two_part_scores(q, keys, gathered, out, trips):
        i, j = tl.arange(0, 128)[:, None], tl.arange(0, 16)
        tl.store(gathered + j, 1.0)
        queries, total = tl.load(q + i * 16 + j[None, :]), tl.zeros((128, 16), tl.float32)
        for trip in range(trips):
            rows = trip * 16 + j[:, None]
            k, g = tl.load(keys + rows * 16 + j[None, :]), tl.load(gathered + (rows ^ 1) * 16 + j[None, :])
            total = tl.dot(tl.dot(queries, g, tl.dot(queries, k)).to(k.dtype), k, total)
        tl.store(out + i * 16 + j[None, :], total)

    q, keys, gathered = (small_integers(rng, shape, np.float16) for shape in ((128, 16), (3, 16, 16), (3, 16, 16)))
    out = np.zeros((128, 16), np.float32)
    compiled = two_part_scores[(1,)](q, keys, gathered, out, 3, num_warps=8, warp_specialize=True)
    assert_equal(out, product(product(q, keys + gathered[:, np.arange(16) ^ 1]), keys).sum(0))
    assert says(compiled, "in turn")


def test_a_wgmma_too_large_for_the_registers_is_blamed_on_its_dot(monkeypatch):
    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    a, c = np.zeros(64, BF16), np.zeros(64, np.float32)
    assert one_tile.warmup(a, a, c, None, 64, 64, 5, ROWS=256, COLUMNS=256, grid=(1,), num_warps=16).asm["cubin"]
    with pytest.raises(tilec.OutOfResources, match=r"(?s)test_pipelines.py:\d+.*more registers.*total = tl.dot\(left"):
        one_tile.warmup(a, a, c, None, 64, 64, 5, ROWS=64, COLUMNS=256, grid=(1,), maxnreg=128).asm["cubin"]

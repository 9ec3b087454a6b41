"""Whatever plan the model chooses, the results are the same, and what a kernel can observe stays as given."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper, product, small_integers
from tilec.analysis.plan.pricing import Model


@pytest.fixture(autouse=True)
def by_the_model(pin_warps_and_stages, monkeypatch):
    monkeypatch.delenv("TILEC_PLANNING")


@tilec.jit
def tiny(x, out, TRANSPOSES: tl.constexpr):
    program = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    if program % 5 == 3:
        return
    at = program * 128 + tl.arange(0, 16)[:, None] * 8 + tl.arange(0, 8)[None, :]
    tile = tl.load(x + at)
    if TRANSPOSES:  # Through shared memory, of which each program of a block needs its own.
        tile = tl.gather(tile, tl.broadcast_to(15 - tl.arange(0, 16)[:, None], (16, 8)), 0)
    tl.store(out + at, tile - tl.sum(tile))


def launch_tiny(rng, grid, transposes=False, **options):
    x = small_integers(rng, (np.prod(grid), 16, 8), np.float32)
    out = np.zeros_like(x)
    compiled = tiny[grid](x, out, transposes, **options)
    expected = (x[:, ::-1] if transposes else x) - x.sum((1, 2), keepdims=True)
    expected[3::5] = 0
    assert_equal(out, expected)
    return compiled


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("grid", [(1,), (19,), (3, 5), (2, 3, 7)])
def test_tiny_programs_share_a_block(backend, rng, grid, transposes):
    compiled = launch_tiny(rng, grid, transposes)
    assert backend == "interp" or compiled.plan.programs_per_block == compiled.plan.threads // 32 > 1


@on_hopper
def test_a_launch_can_pin_its_warps_or_refuse_to_share_blocks(backend, rng, monkeypatch):
    assert launch_tiny(rng, (9,), planning="given").plan.threads == 128
    assert launch_tiny(rng, (9,), persistent=False).plan.threads == 32, "the warps, and so the sums, stay the same"
    monkeypatch.setenv("TILEC_PLANNING", "given")
    assert launch_tiny(rng, (9,), num_warps=2).plan.threads == 64


def test_an_unknown_planning_is_refused(rng):
    with pytest.raises(tilec.CompilationError, match="planning must be one of 'model', 'given', 'timed', not 'fast'"):
        launch_tiny(rng, (1,), planning="fast")


@on_hopper
def test_races_between_programs_of_one_block_are_found(backend, monkeypatch):
    @tilec.jit
    def count(total):
        tl.store(total, tl.load(total) + 1 + tl.program_id(0))

    monkeypatch.setenv("TILEC_BACKEND", "sim")
    monkeypatch.setenv("TILEC_CHECK", "races")
    with pytest.raises(tilec.KernelFault, match="race"):
        count[(2,)](np.zeros(1, np.int32))


@on_hopper
def test_a_kernel_that_asks_for_its_thread_keeps_its_warps(backend):
    @tilec.jit
    def threads(out):
        at = tl.program_id(0) * 128 + tl.arange(0, 128)
        tl.store(out + at, tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [at], tl.int32, True, 1))

    compiled = threads[(2,)](out := np.zeros(256, np.int32))
    assert_equal(out, np.arange(256) % 128)
    assert any("as the launch gives it, since its inline PTX" in remark for remark in compiled.remarks)


@tilec.jit
def two_products(a, b, out, K: tl.constexpr, STEP: tl.constexpr, SIDE: tl.constexpr):
    side, step = tl.arange(0, SIDE), tl.arange(0, STEP)
    for _ in range(2):
        total = tl.zeros((SIDE, SIDE), tl.float32)
        for k in range(0, K, STEP):
            left = tl.load(a + side[:, None] * K + (k + step)[None, :])
            total = tl.dot(left, tl.load(b + (k + step)[:, None] * SIDE + side[None, :]), total)
        square = tl.load(a + side[:, None] * K + side[None, :])
        total += tl.dot(square, tl.trans((total % 2).to(tl.float16)))
        tl.store(out + side[:, None] * SIDE + side[None, :], total)


def launch_products(rng, depth, step, side, **options):
    a, b = small_integers(rng, (side, depth), np.float16), small_integers(rng, (depth, side), np.float16)
    compiled = two_products[(1,)](a, b, out := np.zeros((side, side), np.float32), depth, step, side, **options)
    assert_equal(out, product(a, b) + product(a[:, :side], np.fmod(product(a, b), 2).T))
    return compiled


@pytest.mark.parametrize(("depth", "rank"), [(64, 0), (64, 1), (128, 0), (128, 2), (448, 1), (448, 2)])
def test_each_of_the_best_plans_is_right(backend, rng, depth, rank):
    launch_products(rng, depth, 64, 64, plan_rank=rank)


@on_hopper
def test_a_ring_has_no_more_slots_than_trips_and_lends_its_bytes(backend, rng):
    compiled = launch_products(rng, 256, 128, 64, num_stages=5, maxnreg=255)
    assert 2 * 32768 <= compiled.shared_bytes <= 2 * 32768 + 2 * 16384 + 256  # The other ring, and the store's staging.


@on_hopper
def test_stages_that_do_not_fit_are_given_up_with_a_remark(backend, rng):
    compiled = launch_products(rng, 1024, 256, 128, num_stages=4)
    assert any("in place of 4 warps, 4 stages" in text and "of shared memory" in text for text in compiled.remarks)
    with pytest.raises(tilec.OutOfResources, match="lower num_stages"):
        launch_products(rng, 1024, 256, 128, num_stages=4, planning="given")


def test_timed_planning_gives_the_results_of_one_launch(backend):
    @tilec.jit
    def bump(x):
        at = x + tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(at, tl.load(at) + 1)

    x = np.zeros(2560, np.float32)
    for _ in range(2):
        bump[lambda meta: (10,)](x, planning="timed")
    assert_equal(x, np.full(2560, 2))
    assert not backend.startswith("cuda") or len(bump._plan_tuner.configs_timings) == 3


@tilec.jit
def running_products(a, b, out, trips):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for trip in range(trips):
        total = tl.dot(tl.load(a + trip * 4096 + at), tl.load(b + trip * 4096 + at), total)
        tl.store(out + trip * 4096 + at, total)


@on_hopper
@pytest.mark.parametrize("has_producer", [False, True])
def test_a_loop_stores_by_tma_only_beside_a_producer(backend, rng, has_producer):
    a, b = (small_integers(rng, (3, 64, 64), np.float16) for _ in range(2))
    compiled = running_products[(1,)](a, b, out := np.zeros((3, 64, 64), np.float32), 3, warp_specialize=has_producer)
    assert_equal(out, np.cumsum([product(x, y) for x, y in zip(a, b)], axis=0))
    assert any("store: TMA" in remark for remark in compiled.remarks) == has_producer
    assert any("load: TMA" in remark for remark in compiled.remarks)


@tilec.jit
def exact_then_fast(a, b, halves, out, trips):
    rows, columns = tl.arange(0, 64), tl.arange(0, 16)
    tall = rows[:, None] * 16 + columns[None, :]
    total = tl.dot(tl.load(a + rows[:, None] * 64 + rows[None, :]), tl.load(b + tall), input_precision="ieee")
    for trip in range(trips):
        square = tl.load(halves + trip * 1024 + columns[:, None] * 16 + columns[None, :])
        total = tl.dot(tl.load(halves + trip * 1024 + tall), square, total)
    tl.store(out + tall, total)


@on_hopper
def test_an_fma_dot_ends_before_the_loop_that_follows_it(backend, rng):
    a, b = small_integers(rng, (64, 64), np.float32), small_integers(rng, (64, 16), np.float32)
    halves, out = small_integers(rng, (2, 64, 16), np.float16), np.zeros((64, 16), np.float32)
    compiled = exact_then_fast[(1,)](a, b, halves, out, 2, planning="given", tma=False)
    assert_equal(out, product(a, b) + sum(product(each, each[:16]) for each in halves))
    ptx = compiled.asm["ptx"]
    assert "bra" not in ptx[ptx.index("ld.shared") : ptx.rindex("fma.rn")] and compiled.spill_bytes == 0


@on_hopper
def test_blocks_give_way_when_the_estimate_of_registers_is_low(backend, rng, monkeypatch):
    @tilec.jit
    def column_sums(x, out, rows):
        at, total = tl.arange(0, 8192), tl.zeros((8192,), tl.float32)
        for row in range(rows):
            total += tl.load(x + row * 8192 + at)
        tl.store(out + at, total)

    monkeypatch.setattr(Model, "_registers", lambda self, warps, is_pressed=False: 24)
    x = small_integers(rng, (3, 8192), np.float32)
    compiled = column_sums[(1,)](x, out := np.zeros(8192, np.float32), 3)
    assert_equal(out, x.sum(0))
    assert compiled.plan.budget != "fixed" and compiled.spill_bytes == 0 and compiled.registers > 32


@tilec.jit
def chunk(a, b, c, out):
    """No loop, and a program that leaves early."""
    if tl.program_id(0) == 1:
        return
    at = tl.program_id(0) * 128 * 64 + tl.arange(0, 128)[:, None] * 64 + tl.arange(0, 64)[None, :]
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    first = tl.dot(tl.load(a + at), tl.load(b + square))
    tl.store(out + at, tl.dot(first.to(tl.float16), tl.load(c + square)))


@on_hopper
def test_a_producer_fetches_for_the_programs_that_follow(backend, rng):
    a, b, c = (small_integers(rng, shape, np.float16) for shape in ((11, 128, 64), (64, 64), (64, 64)))
    out, expected = np.zeros(a.shape, np.float32), product(product(a, b), c)
    compiled = chunk[(11,)](a, b, c, out, num_warps=8, warp_specialize=True)
    expected[1] = 0
    assert_equal(out, expected)
    assert compiled.plan.persistent and sum("prefetched by producer warps" in x for x in compiled.remarks) == 3


@on_hopper
def test_rows_that_would_spill_together_get_a_cluster(backend, rng):
    @tilec.jit
    def blend(x, out, ROWS: tl.constexpr):
        at = tl.program_id(0) * ROWS * 16384 + tl.arange(0, 16384)
        rows = [tl.load(x + row * 16384 + at) for row in range(ROWS)]
        peak = tl.max(rows[0] + rows[1] + rows[2] + rows[3] + rows[4] + rows[5])
        for row in tl.static_range(ROWS):
            tl.store(out + row * 16384 + at, rows[row] - peak)

    x = small_integers(rng, (6, 16384), np.float32)
    compiled = blend[(1,)](x, out := np.zeros_like(x), 6, num_warps=8)
    assert_equal(out, x - x.sum(0).max())
    assert compiled.plan.blocks_per_program > 1 and any("plan: 8 warps" in x for x in compiled.remarks)


def test_only_a_loop_can_wait_for_other_programs():
    @tilec.jit
    def count(x, total, WAITS: tl.constexpr):
        arrived = tl.atomic_add(total, 1)
        while WAITS and arrived < tl.num_programs(0):
            arrived = tl.atomic_add(total, 0)
        tl.store(x + tl.program_id(0), arrived)

    for waits in (False, True):
        remarks = count.warmup(tl.int32, tl.int32, waits, grid=(8,)).remarks
        assert any("may wait for one another" in remark for remark in remarks) == waits


@pytest.mark.parametrize("poll", ["load", "atomic"])
def test_a_weak_poll_before_an_acquire_may_wait(poll):
    @tilec.jit
    def meet(flag, POLL: tl.constexpr):
        seen = tl.atomic_add(flag, 1, sem="release")
        if POLL == "load":
            while tl.load(flag, cache_modifier=".cv") < tl.num_programs(0):
                tl.debug_barrier()
        else:
            for _ in range(1_000_000):
                if seen < tl.num_programs(0):
                    seen = tl.atomic_add(flag, 0, sem="relaxed")
        tl.atomic_add(flag, 0, sem="acquire")

    assert any("may wait for one another" in remark for remark in meet.warmup(tl.int32, poll, grid=(6,)).remarks)


def test_tiles_that_are_sure_to_spill_get_no_producer(monkeypatch):
    @tilec.jit
    def in_runs(a, b, out, trips):
        rows, columns, k = tl.arange(0, 128)[:, None], tl.arange(0, 256), tl.arange(0, 128)
        total = tl.zeros((128, 256), tl.float32)
        for trip in range(trips):
            left = tl.load(a + rows * 4096 + trip * 128 + k)
            right = tl.load(b + columns * 4096 + trip * 128 + k[:, None])
            total = tl.dot(left, right, total, max_num_imprecise_acc=32)
        tl.store(out + rows * 256 + columns, total.to(tl.bfloat16))

    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    assert in_runs.warmup(*[tl.float8e4nv] * 2, tl.bfloat16, 32, grid=(1,), num_warps=8).plan.threads == 256


def test_loads_that_are_widened_do_not_count_as_spills(monkeypatch):
    @tilec.jit
    def subtract(x, y, width):
        for start in range(0, width, 32768):
            at = tl.program_id(0) * width + start + tl.arange(0, 32768)
            tl.store(x + at, tl.load(x + at).to(tl.float32) - tl.load(y + at))

    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    assert subtract.warmup(tl.bfloat16, tl.float32, 32768, grid=(1,), num_warps=32).plan.threads == 1024


def test_consumers_take_turns_only_if_the_buffers_of_two_fit(monkeypatch):
    @tilec.jit
    def three_products(x, out, trips):
        side, wide = tl.arange(0, 64), tl.arange(0, 256)
        total = tl.zeros((64, 64), tl.float32)
        for trip in range(trips):
            first = (tl.program_id(0) * trips + trip) * 16384
            left = tl.load(x + first + side[:, None] * 256 + wide)
            for power in tl.static_range(3):
                total = tl.dot(left, tl.exp2((wide[:, None] + side + trip + power) / 512).to(tl.float16), total)
        tl.store(out + tl.program_id(0) * 4096 + side[:, None] * 64 + side, total)

    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    remarks = "\n".join(three_products.warmup(*[tl.float16] * 2, 8, grid=(512,), warp_specialize=True).remarks)
    assert "no room for the buffers of two" in remarks


def test_batched_dots_fit_under_a_pinned_plan(monkeypatch):
    @tilec.jit
    def attend(q, k, v, out, trips):
        batch, depth = tl.arange(0, 4)[:, None, None], tl.arange(0, 128)
        queries, keys = [(batch * rows + tl.arange(0, rows)[:, None]) * 128 + depth for rows in (16, 64)]
        x, total = tl.load(q + queries), tl.zeros((4, 16, 128), tl.float32)
        for trip in range(trips):
            scores = tl.dot(x, tl.load(k + trip * 32768 + keys).permute(0, 2, 1))
            total = tl.dot(tl.exp(scores).to(x.dtype), tl.load(v + trip * 32768 + keys), total)
        tl.store(out + queries, total)

    monkeypatch.setenv("TILEC_TARGET", "sm_90a")
    assert "mma.sync" in attend.warmup(*[tl.float16] * 3, tl.float32, 4, grid=(1,), maxnreg=255).asm["ptx"]


def test_a_tile_that_the_epilogue_loads_is_not_expected_to_spill():
    @tilec.jit
    def add_product(a, b, c, depth):
        i, k, total = tl.arange(0, 128), tl.arange(0, 64), tl.zeros((128, 128), tl.float32)
        rows = tl.program_id(0) * 128 + i[:, None]
        for start in range(0, depth, 64):
            right = tl.load(b + (start + k[:, None]) * 128 + i[None, :])
            total = tl.dot(tl.load(a + rows * depth + start + k[None, :]), right, total)
        tl.store(c + rows * 128 + i[None, :], total + tl.load(c + rows * 128 + i[None, :]))

    compiled = add_product.warmup(tl.float16, tl.float16, tl.float16, 4096, num_warps=4, arch="sm90")
    assert not compiled.n_spills and not any("would spill" in remark for remark in compiled.remarks)

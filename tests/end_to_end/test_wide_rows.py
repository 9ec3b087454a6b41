"""Rows too wide for one block's registers, which Hopper spreads over a cluster."""

import numpy as np

import tilec
import tilec.language as tl
from tests.end_to_end.support import assert_equal, on_hopper, small_integers


@tilec.jit
def softmax(out, x, columns, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * columns + j
    row = tl.load(x + at, mask=j < columns, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), mask=j < columns)


def check_softmax(rng, columns, block):
    x, out = rng.standard_normal((2, columns), np.float32), np.zeros((2, columns), np.float32)
    compiled = softmax[(2,)](out, x, columns, block)
    weights = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True), rtol=1e-5)
    return compiled


def test_softmax(backend, rng):
    for columns in (32768, 48):
        compiled = check_softmax(rng, columns, 32768)
    assert backend == "interp" or (compiled.plan.blocks_per_program > 1) == backend.endswith("sm_90a")


@on_hopper
def test_softmax_of_a_width_that_needs_padding(backend, rng):
    assert check_softmax(rng, 50000, 50000).plan.blocks_per_program > 2


@on_hopper
def test_a_narrow_row_is_widened_again_after_each_reduction(backend, rng):
    @tilec.jit
    def normalize(out, x, gain):
        j = tl.arange(0, 32768)
        row = tl.load(x + j).to(tl.float32)
        row -= tl.sum(row) / 32768
        tl.store(out + j, row * tl.rsqrt(tl.sum(row * row) / 32768) * tl.load(gain + j))

    x, gain = (rng.standard_normal(32768).astype(np.float16) for _ in range(2))
    out, wide = np.zeros(32768, np.float32), x.astype(np.float64)
    compiled = normalize[(1,)](out, x, gain)
    np.testing.assert_allclose(out, (wide - wide.mean()) / wide.std() * gain, rtol=1e-5, atol=1e-6)
    assert backend == "interp" or (compiled.registers <= 80 and compiled.spill_bytes == 0)


@on_hopper
def test_a_sum_over_the_largest_cluster(backend, rng):
    @tilec.jit
    def total(out, x):
        tl.store(out, tl.sum(tl.load(x + tl.arange(0, 262144))))

    x, out = small_integers(rng, 262144, np.int8), np.zeros(1, np.int32)
    assert total[(1,)](out, x).plan.blocks_per_program > 8
    assert out[0] == x.sum()


@on_hopper
def test_reductions_in_a_loop_reuse_their_scratch(backend, rng):
    @tilec.jit
    def statistics(sums, places, total, x, rows):
        j = tl.arange(0, 32768)
        for row in range(tl.program_id(0), rows, tl.num_programs(0)):
            tile = tl.load(x + row * 32768 + j)
            tl.store(sums + row, tl.sum(tile.to(tl.int64)))
            if row != 2:
                tl.store(places + row, tl.argmax(tile, 0))
            tl.atomic_add(total, 1, sem="relaxed")

    x, peaks = small_integers(rng, (7, 32768), np.int32), rng.integers(0, 32768, 7)
    x[np.arange(7), peaks] = 9
    sums, places, total = np.zeros(7, np.int64), np.zeros(7, np.int32), np.zeros(1, np.int32)
    assert statistics[(2,)](sums, places, total, x, 7).plan.blocks_per_program > 1
    assert_equal(sums, x.sum(1))
    assert_equal(places, np.where(np.arange(7) == 2, 0, peaks))
    assert total[0] == 7


@on_hopper
def test_one_block_reads_what_another_of_its_cluster_wrote(backend):
    @tilec.jit
    def reverse(x):
        j = tl.arange(0, 32768)
        tl.store(x + j, tl.load(x + (j + 16384) % 32768) + 1)

    x = np.arange(32768, dtype=np.int32)
    assert reverse[(1,)](x).plan.blocks_per_program > 1
    assert_equal(x, np.roll(np.arange(32768), 16384) + 1)


@on_hopper
def test_a_loop_of_reductions_across_a_cluster_needs_no_barrier(backend, rng):
    @tilec.jit
    def row_sums(sums, x, rows):
        for row in range(rows):
            tl.store(sums + row, tl.sum(tl.load(x + row * 32768 + tl.arange(0, 32768))))

    x, sums = small_integers(rng, (5, 32768), np.float32), np.zeros(5, np.float32)
    compiled = row_sums[(1,)](sums, x, 5)
    assert_equal(sums, x.sum(1))
    assert compiled.plan.blocks_per_program > 1 and compiled.asm["ptx"].count("barrier.cluster.wait") == 1

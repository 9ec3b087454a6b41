"""A tiling gives each unit the operands of the results that it holds, and each result an owner."""

import numpy as np
import pytest

from tilec.layout.tiling import FMA, MMA_SYNC, WGMMA, Tiling, wgmma_width

UNIT_THREADS = {WGMMA: 128, MMA_SYNC: 32, FMA: 1}
each_tiling = pytest.mark.parametrize(
    "tiling",
    [
        Tiling(WGMMA, "f16", (128, 112, 32), (2, 1), 256),
        Tiling(WGMMA, "f32", (64, 128, 8), (1, 2), 512),
        Tiling(WGMMA, "i8", (192, 320, 32), (3, 1), 384),
        Tiling(MMA_SYNC, "bf16", (64, 48, 16), (2, 2), 128),
        Tiling(MMA_SYNC, "f32", (16, 8, 8), (1, 1), 384),
        Tiling(MMA_SYNC, "i8", (32, 32, 64), (1, 4), 128),
        Tiling(MMA_SYNC, "f64", (32, 16, 8), (2, 1), 64),
        Tiling(FMA, "f32", (32, 24, 8), (8, 4), 64),
    ],
    ids=lambda tiling: f"{tiling.unit}-{tiling.element}",
)


def coordinates(layout, unit_threads=1):
    """Rows and columns, each by unit."""
    indices = layout.mapping.table().reshape(-1, layout.thread_count).T
    return np.divmod(indices.reshape(layout.thread_count // unit_threads, -1), layout.shape[1])


def pairs(rows, columns):
    return set(zip(rows.tolist(), columns.tolist()))


@each_tiling
def test_the_grid_covers_the_result_once_and_spare_units_repeat_it(tiling):
    (m, n, _), size = tiling.shape, UNIT_THREADS[tiling.unit]
    rows, columns = coordinates(tiling.accumulator, size)
    working = tiling.grid[0] * tiling.grid[1]
    assert tiling.accumulator.thread_count == tiling.threads
    assert sorted((rows * n + columns)[:working].ravel()) == list(range(m * n))
    assert ((rows * n + columns).reshape(-1, m * n) == (rows * n + columns)[:working].ravel()).all()


@each_tiling
def test_a_unit_holds_the_operands_of_its_results(tiling):
    depth, size = tiling.depth, UNIT_THREADS[tiling.unit]
    results = list(zip(*coordinates(tiling.accumulator, size)))
    for (rows, _), a in zip(results, zip(*coordinates(tiling.a(depth), size)), strict=True):
        assert pairs(*a) == {(row, k) for row in rows.tolist() for k in range(depth)}
    if tiling.unit != WGMMA:
        for (_, columns), b in zip(results, zip(*coordinates(tiling.b(depth), size)), strict=True):
            assert pairs(*b) == {(k, column) for column in columns.tolist() for k in range(depth)}


@pytest.mark.parametrize(("unit", "grid"), [(WGMMA, (1, 1)), (MMA_SYNC, (4, 1))])
def test_a_result_of_halves_is_already_laid_out_as_the_next_dots_a(unit, grid):
    tiling = Tiling(unit, "f16", (64, 32, 32), grid, 128)
    assert tiling.a(32) == tiling.accumulator


def test_the_accumulator_is_the_isas():
    rows, columns = coordinates(Tiling(WGMMA, "f16", (64, 8, 16), (1, 1), 128).accumulator)
    for thread in range(128):
        top, left = thread // 32 * 16 + thread % 32 // 4, thread % 4 * 2
        assert pairs(rows[thread], columns[thread]) == {(top + i, left + j) for i in (0, 8) for j in (0, 1)}


@pytest.mark.parametrize(("columns", "width"), [(8, 8), (112, 112), (512, 256), (384, 192), (320, 64), (288, None)])
def test_wgmma_width(columns, width):
    assert wgmma_width(columns) == width

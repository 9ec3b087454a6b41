"""Tiled MMAs and copies, checked by running them: each instruction acts on what the partitions give its threads."""

import numpy as np
import pytest

from tilec.errors import LayoutError
from tilec.layout import (
    Layout,
    Swizzle,
    SwizzledLayout,
    TiledCopy,
    TiledMma,
    cp_async_atom,
    flat_product,
    ldmatrix_atom,
    mma_sync_atom,
    stmatrix_atom,
    wgmma_atom,
    zipped_product,
)

MMA = TiledMma(mma_sync_atom("f16"), (2, 2))


def row_major(rows, columns):
    return Layout((rows, columns), (columns, 1))


def places(partition, tensor, threads):
    """By [thread, value, repeat down, repeat across]."""
    parts = [partition(tensor, thread) for thread in range(threads)]
    return np.stack([part.table().reshape([mode.size for mode in part.layout], order="F") for part in parts])


def by_thread(fragment):
    return fragment.table().reshape(fragment[0].size, -1, order="F")


def test_flat_product_is_the_zipped_one_ungrouped():
    block, tiler = Layout((2, 5), (5, 1)), (3, 4)
    within, copies = zipped_product(block, tiler)
    assert list(flat_product(block, tiler)) == [*within, *copies]


@pytest.mark.parametrize(
    "element, grid", [("f16", (2, 2)), ("tf32", Layout((3, 2), (2, 1))), ("s8", (1, 1, 2)), ("f64", (2,))], ids=str
)
def test_a_tiled_mma_multiplies(element, grid, rng):
    mma = TiledMma(atom := mma_sync_atom(element), grid)
    (m, n, k), (M, N, K) = atom.shape, (2 * mma.shape[0], 3 * mma.shape[1], 2 * mma.shape[2])
    a, b, c = rng.integers(-4, 5, (M, K)), rng.integers(-4, 5, (N, K)), np.zeros(M * N, int)
    held_a = a.ravel()[places(mma.partition_a, row_major(M, K), mma.threads)]
    held_b = b.ravel("F")[places(mma.partition_b, Layout((N, K)), mma.threads)]
    at_c = places(mma.partition_c, row_major(M, N), mma.threads)
    for warp, i, j, step in np.ndindex(mma.threads // 32, 2, 3, 2):
        lanes, left, right = slice(32 * warp, 32 * warp + 32), np.zeros(m * k, int), np.zeros(n * k, int)
        left[by_thread(atom.a)], right[by_thread(atom.b)] = held_a[lanes, :, i, step], held_b[lanes, :, j, step]
        product = left.reshape(m, k, order="F") @ right.reshape(n, k, order="F").T
        c[at_c[lanes, :, i, j]] += product.ravel("F")[by_thread(atom.c)]
    assert np.array_equal(c.reshape(M, N), a @ b.T)


def test_the_grid_numbers_the_warps():
    mma = TiledMma(mma_sync_atom("f16"), Layout((2, 2), (2, 1)))
    assert [divmod(mma.partition_c(row_major(32, 16), 32 * warp).offset, 16) for warp in range(4)] == [
        (0, 0), (0, 8), (16, 0), (16, 8),
    ]  # fmt: skip


def test_warpgroups_cover_a_tile_that_is_no_power_of_two():
    mma = TiledMma(wgmma_atom("bf16", 56), (2, 1))
    assert (mma.shape, mma.threads, mma.b) == ((128, 56, 16), 256, None)
    assert np.array_equal(np.sort(places(mma.partition_c, row_major(128, 112), 256), None), np.arange(128 * 112))


def test_further_modes_of_a_tensor_are_kept():
    part = MMA.partition_c(Layout((32, 16, 3)), 7)
    assert part.layout.rank == 4 and part(1, 0, 0, 2) == part(1, 0, 0, 0) + 2 * 512


@pytest.mark.parametrize(
    "atom, held, shape",
    [
        (ldmatrix_atom(4), MMA.a, (32, 16)),
        (ldmatrix_atom(1), MMA.a, (32, 16)),
        (ldmatrix_atom(2, True), MMA.b, (16, 16)),
        (stmatrix_atom(2), MMA.c, (32, 16)),
    ],
    ids=["x4", "x1", "transposed", "store"],
)
def test_matrix_copies_connect_rows_in_memory_with_an_mmas_registers(atom, held, shape):
    copy = TiledCopy(atom, held, shape)
    sources, destinations = by_thread(copy.source), by_thread(copy.destination)
    rows, registers = (destinations, sources) if atom.from_registers else (sources, destinations)
    assert np.array_equal(registers, by_thread(held))
    step = 1 if ".trans" in atom.instruction else shape[0]
    assert (np.diff(rows.reshape(-1, 8)) == step).all()
    taken, given = atom.source[1].size, atom.destination[1].size
    for warp, issue in np.ndindex(4, sources.shape[1] // taken):
        lanes, moved = slice(32 * warp, 32 * warp + 32), np.zeros(atom.source.cosize, int)
        moved[by_thread(atom.source)] = sources[lanes, issue * taken :][:, :taken]
        assert np.array_equal(moved[by_thread(atom.destination)], destinations[lanes, issue * given :][:, :given])


def test_a_blocked_copy_fills_a_swizzled_tile_in_runs_of_16_bytes():
    copy = TiledCopy.blocked(cp_async_atom(16, 2), row_major(4, 8), row_major(2, 8))
    tile = SwizzledLayout(Swizzle(3, 3, 3), row_major(16, 64))
    source = places(copy.partition_source, Layout((16, 64), (1000, 1)), copy.threads)
    destination = places(copy.partition_destination, tile, copy.threads)
    assert (copy.shape, copy.threads, source[9, 0, 0, 0]) == ((8, 64), 32, 2008)
    assert np.array_equal(destination, tile.swizzle(source // 1000 * 64 + source % 1000))
    assert np.array_equal(np.sort(destination, None), np.arange(1024))
    assert (np.diff(destination[:, :8], axis=1) == 1).all()


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda: TiledMma(ldmatrix_atom(1)), "needs an MmaAtom"),
        (lambda: TiledMma(MMA.atom, Layout((2, 2), (1, 4))), "each number from 0 to 3 once"),
        (lambda: TiledMma(MMA.atom, (1, 1, 1, 2)), "can have 3 modes"),
        (lambda: MMA.partition_c(Layout((48, 16)), 0), "tiles of 32 by 16 do not divide"),
        (lambda: MMA.partition_c(Layout(512), 0), "two modes or more"),
        (lambda: MMA.partition_c(Layout((32, 16)), 128), "no thread 128"),
        (lambda: TiledMma(wgmma_atom("f16", 8)).partition_b(Layout((8, 16)), 0), "reads B from shared memory"),
        (lambda: TiledCopy(ldmatrix_atom(4), MMA.b, (16, 16)), "8 values each"),
        (lambda: TiledCopy(ldmatrix_atom(4), MMA.a, (16, 16)), "outside a tile of 16 by 16"),
        (lambda: TiledCopy(MMA.atom, MMA.a, (32, 16)), "needs a CopyAtom"),
        (lambda: cp_async_atom(4, 8), "do not make up a copy"),
    ],
)
def test_misuse_names_its_cause(misuse, message):
    with pytest.raises(LayoutError, match=message):
        misuse()

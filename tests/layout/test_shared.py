"""Shared layouts against the PTX ISA's swizzles, and against what they are for: no two elements in one bank."""

import itertools

import numpy as np
import pytest

from tilec.errors import LayoutError
from tilec.layout.shared import SharedLayout, dense_mapping, padded_mapping

BANK_BYTES = 128
each_layout = pytest.mark.parametrize(
    "layout",
    [
        SharedLayout((24, 256 // width), width, 1, swizzle)
        for swizzle, width in [(16, 2), (32, 1), (64, 4), (128, 2), (128, 8)]
    ],
    ids=lambda layout: f"{layout.swizzle_bytes}-{layout.element_bytes}",
)


def offsets(mapping, shape):
    points = itertools.product(*map(range, shape))
    return np.array([mapping.swizzle(mapping.layout(*point)) for point in points]).reshape(shape)


@each_layout
def test_panels_are_swizzled_as_tma_and_wgmma_expect(layout):
    row, column = np.indices(layout.shape)
    panel, within = divmod(column * layout.element_bytes, layout.swizzle_bytes)
    plain = (panel * 24 + row) * layout.swizzle_bytes + within
    expected = plain ^ (plain // 128 % (layout.swizzle_bytes // 16) * 16)
    assert (offsets(layout.mapping, layout.shape) == expected).all()
    assert sorted(expected.ravel()) == list(range(0, layout.bytes, layout.element_bytes))


@each_layout
def test_the_eight_rows_of_a_matrix_load_lie_in_different_banks(layout):
    chunks = offsets(layout.mapping, layout.shape)[:, :: 16 // layout.element_bytes] % BANK_BYTES
    assert (np.sort(chunks.reshape(3, 8, -1), 1) == np.arange(0, BANK_BYTES, 16)[:, None]).all()


@each_layout
def test_the_transpose_has_the_same_bytes(layout):
    turned = layout.transposed()
    assert (offsets(turned.mapping, turned.shape) == offsets(layout.mapping, layout.shape).T).all()


@pytest.mark.parametrize(("columns", "swizzle"), [(8, 16), (56, 16), (112, 32), (96, 64), (256, 128)])
def test_the_widest_swizzle_divides_a_row(columns, swizzle):
    assert SharedLayout.widest((8, columns), 2, 1).swizzle_bytes == swizzle


@pytest.mark.parametrize(("shape", "width", "axis"), [((12, 64), 2, 1), ((8, 4), 2, 1), ((8, 16), 1, 0)])
def test_a_shape_that_panels_do_not_tile_is_refused(shape, width, axis):
    assert not SharedLayout.can_hold(shape, width, axis)
    with pytest.raises(LayoutError):
        SharedLayout.widest(shape, width, axis)


@pytest.mark.parametrize(("shape", "axis"), [((8, 32), 1), ((32, 8), 0), ((3, 16, 5), 1), ((7,), 0)])
def test_a_padded_tile_is_dense_along_its_axis_and_never_overlaps(shape, axis):
    found = offsets(padded_mapping(shape, 4, axis), shape)
    assert (np.diff(found, axis=axis) == 4).all()
    assert np.diff(np.sort(found.ravel())).min() == 4


@pytest.mark.parametrize("run", [2, 3, 4, 8])
def test_padding_starts_neighbouring_runs_in_different_banks(run):
    shape = (8 * run, 64)
    found = offsets(padded_mapping(shape, 2, 1, (run, 1)), shape)
    assert len(set(found[::run, 0] % BANK_BYTES)) == 8
    assert np.diff(np.sort(found.ravel())).min() == 2


def test_padding_starts_neighbouring_rows_in_different_banks():
    assert len(set(offsets(padded_mapping((8, 64), 2, 1), (8, 64))[:, 0] % BANK_BYTES)) == 8


def test_a_dense_tile_is_row_major():
    assert offsets(dense_mapping((2, 3, 5), 2), (2, 3, 5)).ravel().tolist() == list(range(0, 60, 2))

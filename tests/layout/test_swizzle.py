"""Swizzles against a bit-by-bit definition, and against the bank conflicts that they exist to remove."""

import itertools

import numpy as np
import pytest

from tilec.errors import LayoutError
from tilec.layout import Layout, Swizzle, SwizzledLayout


@pytest.mark.parametrize("shift", [-4, -3, 3, 4])
def test_xors_one_field_into_another(shift: int) -> None:
    offsets = np.arange(1024, dtype=np.int64)
    for bits, base in itertools.product(range(4), range(4)):
        swizzle = Swizzle(bits, base, shift)
        read, written = (base + shift, base) if shift > 0 else (base, base - shift)
        expected = offsets.copy()
        for bit in range(bits):
            expected ^= (offsets // 2 ** (read + bit) % 2) * 2 ** (written + bit)
        assert [swizzle(offset) for offset in range(1024)] == swizzle(offsets).tolist() == expected.tolist()
        assert np.array_equal(swizzle(expected), offsets)


@pytest.mark.parametrize("bits", [1, 2, 3])
def test_a_column_of_16_byte_chunks_covers_all_banks(bits: int) -> None:
    row_bytes = 16 << bits
    tile = SwizzledLayout(Swizzle(bits, 4, 3), Layout((8, row_bytes), (row_bytes, 1)))
    for column in range(0, row_bytes, 16):
        assert sorted(tile(row, column) % 128 for row in range(8)) == list(range(0, 128, 16))
    assert tile.table().tolist() == [tile(index) for index in range(tile.size)]
    assert tile.cosize == tile.size


def test_cosize_counts_values_that_move_past_the_end() -> None:
    tile = SwizzledLayout(Swizzle(1, 0, 1), Layout(3))
    assert (str(tile), tile.table().tolist(), tile.cosize) == ("Swizzle(1,0,1) o 3:1", [0, 1, 3], 4)


@pytest.mark.parametrize("fields", [(3, 4, 2), (1, 0, 0), (-1, 0, 3), (1, -1, 3), (3, 60, 3)])
def test_impossible_swizzles_raise(fields: tuple[int, int, int]) -> None:
    with pytest.raises(LayoutError):
        Swizzle(*fields)

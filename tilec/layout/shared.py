"""Where the elements of a tile lie in shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from tilec.errors import LayoutError
from tilec.layout.core import Layout
from tilec.layout.registers import Point, row_major_strides
from tilec.layout.swizzle import Swizzle, SwizzledLayout

CHUNK_BYTES = 16
"""The widest access, and the unit that a swizzle moves."""
SWIZZLE_ROWS = 8
MAX_SWIZZLE_BYTES = 128
LONGEST_BOX = 256
"""The most elements that one TMA instruction moves along an axis."""
_NO_SWIZZLE = Swizzle(0, 4, 3)


@dataclass(frozen=True)
class SharedLayout:
    """The arrangement that wgmma and TMA share: panels `swizzle_bytes` wide, one after another.

    A panel has one row for each position along the other axis, and XORs the 16-byte chunks of a row with its number.
    A vector, which has only one row, is one panel of any width and has no swizzle.
    """

    shape: tuple[int, int]
    element_bytes: int
    contiguous_axis: int
    swizzle_bytes: int

    def __post_init__(self) -> None:
        if self.contiguous_axis not in (0, 1) or self.swizzle_bytes not in (16, 32, 64, 128):
            raise LayoutError("a buffer is contiguous along axis 0 or 1, in panels of 16, 32, 64 or 128 bytes")
        if self.shape[self.contiguous_axis] % self.panel_width or (self.rows % SWIZZLE_ROWS and not self.is_vector):
            raise LayoutError(f"panels of {self.swizzle_bytes} bytes by 8 rows do not tile the shape {self.shape}")

    @staticmethod
    def widest(shape: tuple[int, ...], element_bytes: int, contiguous_axis: int) -> SharedLayout:
        swizzle_bytes = math.gcd(shape[contiguous_axis] * element_bytes, MAX_SWIZZLE_BYTES)
        return SharedLayout((shape[0], shape[1]), element_bytes, contiguous_axis, swizzle_bytes)

    @staticmethod
    def can_hold(shape: tuple[int, ...], element_bytes: int, contiguous_axis: int) -> bool:
        if len(shape) != 2:
            return False
        return shape[contiguous_axis] * element_bytes % CHUNK_BYTES == 0 == shape[1 - contiguous_axis] % SWIZZLE_ROWS

    @property
    def rows(self) -> int:
        return self.shape[1 - self.contiguous_axis]

    @property
    def is_vector(self) -> bool:
        return self.rows == 1 and self.swizzle_bytes == CHUNK_BYTES

    @property
    def panel_width(self) -> int:
        return self.shape[self.contiguous_axis] if self.is_vector else self.swizzle_bytes // self.element_bytes

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.panel_width * self.element_bytes

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes

    @cached_property
    def mapping(self) -> SwizzledLayout:
        """From a coordinate to its offset in bytes."""
        panels = self.shape[self.contiguous_axis] // self.panel_width
        along = Layout((self.panel_width, panels), (self.element_bytes, self.panel_bytes))
        across = Layout(self.rows, self.swizzle_bytes)
        swizzle = Swizzle(bits=(self.swizzle_bytes // CHUNK_BYTES).bit_length() - 1, base=4, shift=3)
        return SwizzledLayout(swizzle, Layout.stack(*((across, along) if self.contiguous_axis else (along, across))))

    def transposed(self) -> SharedLayout:
        """The same bytes, seen as the transposed tile."""
        return SharedLayout(self.shape[::-1], self.element_bytes, 1 - self.contiguous_axis, self.swizzle_bytes)


def padded_mapping(shape: Point, element_bytes: int, contiguous_axis: int, runs: Point | None = None) -> SwizzledLayout:
    """For a tile of any shape: no swizzle, but long rows are padded so that neighbours start in different banks.

    If a thread takes `runs[axis]` rows together, neighbouring threads are that far apart, so each run is padded too.
    """

    def padded(stride: int, period: int) -> int:
        return stride + CHUNK_BYTES * (stride % period == 0)

    modes = {contiguous_axis: Layout(shape[contiguous_axis], element_bytes)}
    stride = padded(shape[contiguous_axis] * element_bytes, 4 * CHUNK_BYTES)
    for axis in reversed(range(len(shape))):
        if axis == contiguous_axis:
            continue
        run = runs[axis] if runs else 1
        if 1 < run < shape[axis]:
            between = padded(run * stride, 2 * CHUNK_BYTES)
            modes[axis], stride = Layout((run, shape[axis] // run), (stride, between)), shape[axis] // run * between
        else:
            modes[axis], stride = Layout(shape[axis], stride), shape[axis] * stride
    return SwizzledLayout(_NO_SWIZZLE, Layout.stack(*(modes[axis] for axis in range(len(shape)))))


def dense_mapping(shape: Point, element_bytes: int) -> SwizzledLayout:
    """Row-major, with no padding."""
    return SwizzledLayout(
        _NO_SWIZZLE, Layout(shape, tuple(stride * element_bytes for stride in row_major_strides(shape)))
    )

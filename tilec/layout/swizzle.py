"""XOR swizzles, which spread the rows of a tile over the banks of shared memory."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tilec.errors import LayoutError
from tilec.layout.core import Coordinate, Layout, checked_integer

_Offsets = TypeVar("_Offsets", int, NDArray[np.int64])


@dataclass(frozen=True)
class Swizzle:
    """XORs the `bits` bits at `base + shift` into the `bits` bits at `base`; a negative shift goes the other way.

    It is its own inverse, and keeps aligned runs of `2**base` offsets together.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        for field, minimum in (("bits", 0), ("base", 0), ("shift", -62)):
            object.__setattr__(self, field, checked_integer(getattr(self, field), f"a swizzle's {field}", minimum))
        if abs(self.shift) < self.bits:
            raise LayoutError(f"{self} reads bits that it also changes: it needs abs(shift) >= bits")
        if self.base + abs(self.shift) + self.bits > 62:
            raise LayoutError(f"{self} reaches past the 62 bits of an offset")

    @property
    def mask(self) -> int:
        """The bits of an offset that are read."""
        return ((1 << self.bits) - 1) << (self.base + max(self.shift, 0))

    def __call__(self, offset: _Offsets) -> _Offsets:
        selector = offset & self.mask
        return offset ^ (selector >> self.shift if self.shift >= 0 else selector << -self.shift)

    def __str__(self) -> str:
        return f"Swizzle({self.bits},{self.base},{self.shift})"


@dataclass(frozen=True)
class SwizzledLayout:
    """`swizzle` applied to the values of `layout`."""

    swizzle: Swizzle
    layout: Layout

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self.layout.size

    @property
    def cosize(self) -> int:
        """One more than the largest value. It can exceed the layout's own, where that ends inside a swizzle period."""
        return int(self.table().max()) + 1

    def __call__(self, *coordinates: Coordinate) -> int:
        return self.swizzle(self.layout(*coordinates))

    def table(self) -> NDArray[np.int64]:
        """All values in index order."""
        return self.swizzle(self.layout.table())

    def __str__(self) -> str:
        return f"{self.swizzle} o {self.layout}"


def unswizzled(layout: Layout | SwizzledLayout) -> Layout:
    return layout.layout if isinstance(layout, SwizzledLayout) else layout

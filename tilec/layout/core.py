"""`Layout`: a nested shape and stride, read as a function from coordinates to integers."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilec.errors import LayoutError
from tilec.layout.notation import MAX_DEPTH, IntTuple, blaming, format_tuple, parse_tree, shape_and_stride

# Sizes and values stay below this, so that int64 arithmetic on them is exact.
MAX_SIZE = 2**62
MAX_TABLE_SIZE = 2**26

Mode: TypeAlias = tuple[int, int]
Coordinate: TypeAlias = "SupportsIndex | tuple[Coordinate, ...]"


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """Maps a coordinate within `shape` to its inner product with `stride`.

    An integer stands for a coordinate at any level of nesting, with the first mode running fastest.
    Equality is structural: two layouts are the same function of an index when they coalesce to equal ones.
    """

    shape: IntTuple
    stride: IntTuple

    def __init__(self, shape: IntTuple, stride: IntTuple | None = None) -> None:
        shape = _checked(shape, "an extent", minimum=1)
        stride = _compact_stride(shape, 1) if stride is None else _checked(stride, "a stride", minimum=0)
        if not _congruent(shape, stride):
            raise LayoutError(f"shape {format_tuple(shape)} and stride {format_tuple(stride)} are nested differently")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "stride", stride)
        if max(self.size, self.cosize) > MAX_SIZE:
            raise LayoutError("a layout's size and cosize must be at most 2**62")

    @staticmethod
    def from_modes(modes: Iterable[Mode]) -> Layout:
        """The flat layout of these (extent, stride) pairs. One pair gives `extent:stride`, and none gives `1:0`."""
        pairs = list(modes) or [(1, 0)]
        if len(pairs) == 1:
            return Layout(*pairs[0])
        return Layout(tuple(extent for extent, _ in pairs), tuple(stride for _, stride in pairs))

    @staticmethod
    def stack(*layouts: Layout) -> Layout:
        """The layout whose mode `i` is `layouts[i]`."""
        return Layout(tuple(layout.shape for layout in layouts), tuple(layout.stride for layout in layouts))

    @staticmethod
    def parse(text: str) -> Layout:
        """Read `shape:stride` as `str` prints it, or a shape alone."""
        tree = parse_tree(text, "layout")
        shape, stride = shape_and_stride(text, tree)
        with blaming(text, tree):
            return Layout(shape, stride)

    @cached_property
    def flat_modes(self) -> tuple[Mode, ...]:
        """Every (extent, stride) pair without the nesting, fastest first."""
        return tuple(zip(_leaves(self.shape), _leaves(self.stride), strict=True))

    @cached_property
    def size(self) -> int:
        """The number of coordinates."""
        return math.prod(extent for extent, _ in self.flat_modes)

    @cached_property
    def cosize(self) -> int:
        """One more than the largest value."""
        return 1 + sum((extent - 1) * stride for extent, stride in self.flat_modes)

    @property
    def rank(self) -> int:
        """The number of top-level modes."""
        return 1 if isinstance(self.shape, int) else len(self.shape)

    @property
    def depth(self) -> int:
        """Levels of nesting: 0 for `8:1`, 1 for `(4,2):(1,4)`."""
        return 0 if isinstance(self.shape, int) else 1 + max(mode.depth for mode in self)

    @cached_property
    def _modes(self) -> tuple[Layout, ...]:
        if isinstance(self.shape, int) or isinstance(self.stride, int):
            return (self,)
        return tuple(map(Layout, self.shape, self.stride))

    def __iter__(self) -> Iterator[Layout]:
        return iter(self._modes)

    def __getitem__(self, position: int) -> Layout:
        if not -self.rank <= position < self.rank:
            raise LayoutError(f"{self} has rank {self.rank}, so it has no mode {position}")
        return self._modes[position]

    def __call__(self, *coordinates: Coordinate) -> int:
        coordinate = coordinates[0] if len(coordinates) == 1 else coordinates
        if isinstance(coordinate, tuple):
            if len(coordinate) != self.rank:
                raise LayoutError(f"coordinate {coordinate} does not have the rank of {self}")
            return sum(mode(part) for mode, part in zip(self, coordinate, strict=True))
        index = checked_integer(coordinate, "an index", minimum=0)
        if index >= self.size:
            raise LayoutError(f"index {index} is outside {self}, whose size is {self.size}")
        value = 0
        for extent, stride in self.flat_modes:
            index, digit = divmod(index, extent)
            value += digit * stride
        return value

    def table(self) -> NDArray[np.int64]:
        """All values in index order: `table()[i] == self(i)`."""
        if self.size > MAX_TABLE_SIZE:
            raise LayoutError(f"{self} has {self.size} values, and a table holds at most 2**26")
        values = np.zeros(1, dtype=np.int64)
        for extent, stride in self.flat_modes:
            if extent > 1:
                values = np.add.outer(np.arange(extent, dtype=np.int64) * stride, values).ravel()
        return values

    def __str__(self) -> str:
        return f"{format_tuple(self.shape)}:{format_tuple(self.stride)}"

    def __repr__(self) -> str:
        return f"Layout({self.shape!r}, {self.stride!r})"


def checked_integer(value: SupportsIndex, role: str, minimum: int) -> int:
    """`value` as a plain `int`, or a `LayoutError` that names its `role`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise LayoutError(f"{role} must be an integer, not {value!r}") from None
    if number < minimum:
        raise LayoutError(f"{role} must be at least {minimum}, not {number}")
    return number


def _checked(tree: IntTuple, role: str, minimum: int, depth: int = 0) -> IntTuple:
    if not isinstance(tree, tuple):
        return checked_integer(tree, role, minimum)
    if not tree:
        raise LayoutError("a shape or stride cannot hold an empty tuple; the layout of one element is 1:0")
    if depth == MAX_DEPTH:
        raise LayoutError(f"a layout is nested at most {MAX_DEPTH} deep")
    return tuple(_checked(child, role, minimum, depth + 1) for child in tree)


def _leaves(tree: IntTuple) -> list[int]:
    return [tree] if isinstance(tree, int) else [leaf for child in tree for leaf in _leaves(child)]


def _congruent(left: IntTuple, right: IntTuple) -> bool:
    if isinstance(left, int) or isinstance(right, int):
        return isinstance(left, int) and isinstance(right, int)
    return len(left) == len(right) and all(map(_congruent, left, right))


def _compact_stride(shape: IntTuple, step: int) -> IntTuple:
    if isinstance(shape, int):
        return step
    strides = []
    for child in shape:
        strides.append(_compact_stride(child, step))
        step *= math.prod(_leaves(child))
    return tuple(strides)

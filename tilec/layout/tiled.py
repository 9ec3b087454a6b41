"""Atoms repeated over the threads of a block, and each thread's part of a tensor under them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilec.errors import LayoutError
from tilec.layout.algebra import coalesce, composition, logical_divide, raked_product, right_inverse, zipped_divide
from tilec.layout.atoms import CopyAtom, MmaAtom
from tilec.layout.core import Coordinate, Layout, checked_integer
from tilec.layout.swizzle import Swizzle, SwizzledLayout, unswizzled

Tensor: TypeAlias = Layout | SwizzledLayout
_M, _N, _K = range(3)


@dataclass(frozen=True)
class Partition:
    """One thread's elements of a tensor. `layout` has the modes (value, repeat down, repeat across, any others)."""

    offset: int
    layout: Layout
    swizzle: Swizzle | None = None

    def __call__(self, *coordinates: Coordinate) -> int:
        place = self.offset + self.layout(*coordinates)
        return self.swizzle(place) if self.swizzle else place

    def table(self) -> NDArray[np.int64]:
        """Where all of them lie, in index order."""
        places = self.offset + self.layout.table()
        return self.swizzle(places) if self.swizzle else places

    def __str__(self) -> str:
        placed = f"{self.offset} + {self.layout}"
        return f"{self.swizzle} o ({placed})" if self.swizzle else placed


@dataclass(frozen=True, init=False)
class TiledMma:
    """Copies of `atom` side by side. `grid` takes a place (m, n, k) to the number of the warp or warpgroup there.

    `shape`, `threads`, `a`, `b` and `c` mean what they do in an atom. Units along k hold partial sums of the same C.
    """

    atom: MmaAtom
    grid: Layout
    shape: tuple[int, int, int]
    threads: int
    a: Layout | None
    b: Layout | None
    c: Layout

    def __init__(self, atom: MmaAtom, grid: Layout | tuple[int, ...] = (1, 1)) -> None:
        if not isinstance(atom, MmaAtom):
            raise LayoutError(f"a tiled MMA needs an MmaAtom, not {atom!r}")
        grid = _padded(_numbering(grid, "the grid"), 3, "the grid")
        shape = tuple(extent * mode.size for extent, mode in zip(atom.shape, grid))

        def operand(fragment: Layout | None, down: int, across: int) -> Layout | None:
            if fragment is None:
                return None
            rows, columns = atom.shape[down], atom.shape[across]
            within, values = composition(Layout((rows, columns), (1, shape[down])), fragment)
            steps = tuple({down: rows, across: columns * shape[down]}.get(axis, 0) for axis in range(3))
            units = composition(Layout(tuple(mode.size for mode in grid), steps), right_inverse(grid))
            return coalesce(Layout.stack(Layout.stack(within, units), values), (1, 1))

        operands = {"a": operand(atom.a, _M, _K), "b": operand(atom.b, _N, _K), "c": operand(atom.c, _M, _N)}
        self.__dict__.update(atom=atom, grid=grid, shape=shape, threads=atom.threads * grid.size, **operands)

    def partition_a(self, tensor: Tensor, thread: int) -> Partition:
        """Of a tensor whose first modes are (m, k)."""
        return self._operand("A", self.a, (self.shape[_M], self.shape[_K]), tensor, thread)

    def partition_b(self, tensor: Tensor, thread: int) -> Partition:
        """Of a tensor whose first modes are (n, k)."""
        return self._operand("B", self.b, (self.shape[_N], self.shape[_K]), tensor, thread)

    def partition_c(self, tensor: Tensor, thread: int) -> Partition:
        """Of a tensor whose first modes are (m, n)."""
        return self._operand("C", self.c, (self.shape[_M], self.shape[_N]), tensor, thread)

    def _operand(self, name: str, held: Layout | None, tile: tuple[int, int], tensor: Tensor, thread: int) -> Partition:
        if held is None:
            raise LayoutError(f"{self.atom.instruction} reads {name} from shared memory, so no thread holds any of it")
        return _partition(tensor, tile, held, thread)


@dataclass(frozen=True, init=False)
class TiledCopy:
    """As many copies of `atom` as move a tile of `shape`, whose elements the threads hold in registers as `held` says.

    `held`, `source` and `destination` take (thread, value) to the column-major index in the tile. In the last two, the
    values are (within one instruction, which instruction).
    """

    atom: CopyAtom
    shape: tuple[int, int]
    threads: int
    source: Layout
    destination: Layout

    def __init__(self, atom: CopyAtom, held: Layout, shape: tuple[int, int]) -> None:
        if not isinstance(atom, CopyAtom):
            raise LayoutError(f"a tiled copy needs a CopyAtom, not {atom!r}")
        shape = require_thread_value(held, shape)
        registers = atom.source if atom.from_registers else atom.destination
        counts = atom.threads, registers[1].size
        if held[0].size % counts[0] or held[1].size % counts[1]:
            raise LayoutError(
                f"{atom.instruction} takes {counts[0]} threads with {counts[1]} values each, "
                f"which do not divide the {held[0].size} threads with {held[1].size} values of {held}"
            )
        (atom_threads, other_threads), (atom_values, other_values) = logical_divide(held, counts)
        elements = composition(Layout.stack(atom_threads, atom_values), right_inverse(registers))

        def side(fragment: Layout) -> Layout:
            threads, values = composition(elements, fragment)
            pairs = Layout.stack(Layout.stack(threads, other_threads), Layout.stack(values, other_values))
            return coalesce(pairs, (1, (1, 1)))

        sides = {"source": side(atom.source), "destination": side(atom.destination)}
        self.__dict__.update(atom=atom, shape=shape, threads=held[0].size, **sides)

    @staticmethod
    def blocked(atom: CopyAtom, threads: Layout | tuple[int, ...], values: Layout | tuple[int, ...]) -> TiledCopy:
        """Each thread moves one block. `threads` numbers the blocks, and `values` the elements within a block."""
        threads = _padded(_numbering(threads, "the threads"), 2, "the threads")
        values = _padded(_numbering(values, "the values"), 2, "the values")
        numbered = raked_product(threads, values)
        held = composition(right_inverse(numbered), Layout((threads.size, values.size)))
        return TiledCopy(atom, held, (numbered[0].size, numbered[1].size))

    def partition_source(self, tensor: Tensor, thread: int) -> Partition:
        return _partition(tensor, self.shape, self.source, thread)

    def partition_destination(self, tensor: Tensor, thread: int) -> Partition:
        return _partition(tensor, self.shape, self.destination, thread)


def require_thread_value(layout: object, shape: object) -> tuple[int, int]:
    """Checks that `layout` takes (thread, value) into a tile of `shape`, and gives that as plain integers."""
    if not isinstance(layout, Layout) or layout.rank != 2:
        other = "an atom, which has its own tile" if isinstance(layout, MmaAtom | CopyAtom) else layout
        raise LayoutError(f"a thread-value layout has two modes and no swizzle, unlike {other}")
    if not isinstance(shape, tuple) or len(shape) != 2:
        raise LayoutError(f"a tile's shape is (rows, columns), not {shape!r}")
    rows, columns = (checked_integer(extent, "a tile's extent", minimum=1) for extent in shape)
    if layout.cosize > rows * columns:
        raise LayoutError(f"{layout} reaches index {layout.cosize - 1}, outside a tile of {rows} by {columns}")
    return rows, columns


def _partition(tensor: Tensor, tile: tuple[int, int], held: Layout, thread: int) -> Partition:
    layout = unswizzled(tensor)
    if not isinstance(layout, Layout) or layout.rank < 2:
        raise LayoutError(f"a tensor to partition is a layout of two modes or more, unlike {tensor}")
    if layout[0].size % tile[0] or layout[1].size % tile[1]:
        raise LayoutError(f"tiles of {tile[0]} by {tile[1]} do not divide {layout}")
    if checked_integer(thread, "a thread", minimum=0) >= held[0].size:
        raise LayoutError(f"there is no thread {thread}; there are {held[0].size}")
    threads, each = _by_thread(layout, tile, held)
    swizzle = tensor.swizzle if isinstance(tensor, SwizzledLayout) else None
    return Partition(threads(thread), each, swizzle)


@lru_cache(maxsize=64)
def _by_thread(layout: Layout, tile: tuple[int, int], held: Layout) -> tuple[Layout, Layout]:
    """Each thread's offset, and the layout that all have from there."""
    within, repeats = zipped_divide(layout, tile)
    threads, values = composition(within, held)
    return threads, Layout.stack(values, *repeats)


def _numbering(given: Layout | tuple[int, ...], role: str) -> Layout:
    layout = given if isinstance(given, Layout) else Layout(given)
    if right_inverse(layout).size != layout.size:
        raise LayoutError(f"{role} must take each number from 0 to {layout.size - 1} once, and {layout} does not")
    return layout


def _padded(layout: Layout, rank: int, role: str) -> Layout:
    if layout.rank > rank:
        raise LayoutError(f"{role} can have {rank} modes, and {layout} has {layout.rank}")
    return Layout.stack(*layout, *[Layout(1, 0)] * (rank - layout.rank))

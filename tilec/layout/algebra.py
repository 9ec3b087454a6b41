"""The operations on layouts. Each meets the post-condition in its docstring, or raises `LayoutError`.

Divides and products are all derived from `composition` and `complement`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import TypeAlias

from tilec.errors import LayoutError
from tilec.layout.core import Layout, Mode, checked_integer
from tilec.layout.notation import IntTuple

# An integer `n` stands for `n:1`. A tuple applies its entries to the leading modes, one each, and keeps the rest.
Tiler: TypeAlias = "Layout | int | tuple[Tiler, ...]"


def coalesce(layout: Layout, profile: IntTuple = 1) -> Layout:
    """The same function of an index, with the fewest modes.

    A tuple `profile` keeps its own nesting and coalesces within it; its integers are only placeholders.
    """
    if isinstance(profile, tuple):
        _require_modes(layout, len(profile))
        modes = list(layout)
        return Layout.stack(*map(coalesce, modes, profile), *modes[len(profile) :])
    merged: list[Mode] = []
    for extent, stride in layout.flat_modes:
        if merged and merged[-1][0] * merged[-1][1] == stride:
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        elif extent > 1:
            merged.append((extent, stride))
    return Layout.from_modes(merged)


def filter_zeros(layout: Layout) -> Layout:
    """`layout` without its modes of stride 0, coalesced: the same values, less the replication."""
    return coalesce(Layout.from_modes(mode for mode in layout.flat_modes if mode[1] != 0))


def composition(layout: Layout, tiler: Tiler) -> Layout:
    """`result(c) == layout(tiler(c))` for every coordinate `c` of `tiler`, whose modes the result may split further."""
    return _by_mode(_compose, layout, tiler)


def complement(layout: Layout, size: int = 1) -> Layout:
    """The increasing offsets at which copies of `layout` fill `range(n)` without overlap, for the least `n >= size`.

    Modes of stride 0 are ignored.
    """
    size = checked_integer(size, "the size of a complement", minimum=1)
    gaps: list[Mode] = []
    span = 1
    for stride, extent, _ in _by_stride(filter_zeros(layout)):
        if stride % span:
            raise LayoutError(
                f"{layout} has no complement: stride {stride} is not a multiple of {span}, the span of the modes below"
            )
        gaps.append((stride // span, span))
        span = extent * stride
    return coalesce(Layout.from_modes([*gaps, (-(-size // span), span)]))


def right_inverse(layout: Layout) -> Layout:
    """`layout(result(i)) == i` for every index `i` of the result, which picks coordinate 0 in modes of stride 0.

    If only those modes make `layout` repeat a value, the result runs up to the first value that `layout` misses.
    """
    modes: list[Mode] = []
    span = 1
    for stride, extent, index_step in _by_stride(layout):
        if stride == span:
            modes.append((extent, index_step))
            span *= extent
    return coalesce(Layout.from_modes(modes))


def left_inverse(layout: Layout) -> Layout:
    """`result(layout(i)) == i` for every index `i`. What the result gives for other arguments is unspecified."""
    modes: list[Mode] = []
    # Each stride closes the digit that the one before it opened, so padding between modes is absorbed.
    last_stride, last_extent, last_step = 1, 1, 0
    for stride, extent, index_step in _by_stride(layout):
        if stride % last_stride:
            raise LayoutError(f"cannot left-invert {layout}: stride {stride} is not a multiple of stride {last_stride}")
        if stride < last_stride * last_extent:
            raise LayoutError(f"cannot left-invert {layout}: it takes the value {stride} more than once")
        modes.append((stride // last_stride, last_step))
        last_stride, last_extent, last_step = stride, extent, index_step
    return coalesce(Layout.from_modes([*modes, (last_extent, last_step)]))


def logical_divide(layout: Layout, tiler: Tiler) -> Layout:
    """`layout` cut into whole tiles, as (within a tile, which tile); tile 0 is `composition(layout, tiler)`.

    A tuple tiler gives `((TileM, RestM), (TileN, RestN), L, ...)`.
    """
    return _by_mode(_divide, layout, tiler)


def zipped_divide(layout: Layout, tiler: Tiler) -> Layout:
    """`logical_divide`, regrouped as `((TileM, TileN), (RestM, RestN, L, ...))`."""
    return _unzip(logical_divide(layout, tiler), tiler)


def tiled_divide(layout: Layout, tiler: Tiler) -> Layout:
    """`logical_divide`, regrouped as `((TileM, TileN), RestM, RestN, L, ...)`."""
    tile, rest = zipped_divide(layout, tiler)
    return Layout.stack(tile, *rest)


def flat_divide(layout: Layout, tiler: Tiler) -> Layout:
    """`logical_divide`, regrouped as `(TileM, TileN, RestM, RestN, L, ...)`."""
    tile, rest = zipped_divide(layout, tiler)
    return Layout.stack(*tile, *rest)


def logical_product(block: Layout, tiler: Tiler) -> Layout:
    """Copies of `block`, as (within the block, which copy); copy `j` takes the `tiler(j)`-th offset of the complement.

    A tuple tiler gives `((M, CopiesM), (N, CopiesN), L, ...)`.
    """
    return _by_mode(_multiply, block, tiler)


def zipped_product(block: Layout, tiler: Tiler) -> Layout:
    """`logical_product`, regrouped as `((M, N), (CopiesM, CopiesN, L, ...))`."""
    return _unzip(logical_product(block, tiler), tiler)


def tiled_product(block: Layout, tiler: Tiler) -> Layout:
    """`logical_product`, regrouped as `((M, N), CopiesM, CopiesN, L, ...)`."""
    within, copies = zipped_product(block, tiler)
    return Layout.stack(within, *copies)


def flat_product(block: Layout, tiler: Tiler) -> Layout:
    """`logical_product`, regrouped as `(M, N, CopiesM, CopiesN, L, ...)`."""
    within, copies = zipped_product(block, tiler)
    return Layout.stack(*within, *copies)


def blocked_product(block: Layout, grid: Layout) -> Layout:
    """Copies of `block` side by side in the order of `grid`: `((M, CopiesM), (N, CopiesN), ...)`."""
    return Layout.stack(*(Layout.stack(within, copies) for within, copies in _product_modes(block, grid)))


def raked_product(block: Layout, grid: Layout) -> Layout:
    """Copies of `block` interleaved in the order of `grid`: `((CopiesM, M), (CopiesN, N), ...)`."""
    return Layout.stack(*(Layout.stack(copies, within) for within, copies in _product_modes(block, grid)))


def _compose(outer: Layout, inner: Layout) -> Layout:
    """Write indices of `outer` as digits, one for each of its modes: it is linear over sums in which none carries.

    So split the modes of `inner` where they would carry alone, and refuse if they can still carry together.
    """

    def refuse(cause: str) -> LayoutError:
        return LayoutError(f"cannot compose {outer} with {inner}: {cause}")

    if inner.cosize > outer.size:
        raise refuse(f"the second reaches index {inner.cosize - 1}, and the first has size {outer.size}")
    radices = [extent for extent, _ in coalesce(outer).flat_modes]
    headroom = [radix - 1 for radix in radices]

    def compose_mode(mode: Layout) -> Layout:
        if not isinstance(mode.shape, int):
            return Layout.stack(*map(compose_mode, mode))
        [(remaining, step)] = mode.flat_modes
        pieces: list[Mode] = []
        while remaining > 1:
            digits = list(_digits(step, radices))
            run = min([remaining, *((radices[place] - 1) // digit + 1 for place, digit in digits)])
            if remaining % run:
                raise refuse(f"mode {mode} does not split evenly where it crosses between modes of the first")
            for place, digit in digits:
                headroom[place] -= (run - 1) * digit
                if headroom[place] < 0:
                    raise refuse(f"the second's modes together carry past an extent of {radices[place]} in the first")
            pieces.append((run, outer(step)))
            remaining //= run
            step *= run
        return Layout.from_modes(pieces)

    return compose_mode(inner)


def _digits(index: int, radices: list[int]) -> Iterator[tuple[int, int]]:
    """(place, digit) for each digit of `index` that is not zero."""
    for place, radix in enumerate(radices):
        index, digit = divmod(index, radix)
        if digit:
            yield place, digit


def _divide(layout: Layout, tile: Layout) -> Layout:
    tiling = Layout.stack(tile, complement(tile, layout.size))
    if tiling.cosize != layout.size:
        raise LayoutError(f"{tile} does not divide {layout}: whole tiles cover {tiling.cosize}, not {layout.size}")
    return _compose(layout, tiling)


def _multiply(block: Layout, grid: Layout) -> Layout:
    offsets = complement(block, filter_zeros(block).size * grid.cosize)
    return Layout.stack(block, _compose(offsets, grid))


def _product_modes(block: Layout, grid: Layout) -> Iterator[tuple[Layout, Layout]]:
    # Restacking keeps a grid such as `6:1` at rank 1 even if the composition splits it.
    copies = _multiply(block, Layout.stack(*grid))[1]
    return zip_longest(block, copies, fillvalue=Layout(1, 0))


def _by_stride(layout: Layout) -> list[tuple[int, int, int]]:
    """(stride, extent, step of the index) for each coalesced mode that has more than one element, by rising stride."""
    modes = []
    index_step = 1
    for extent, stride in coalesce(layout).flat_modes:
        if extent > 1:
            modes.append((stride, extent, index_step))
        index_step *= extent
    return sorted(modes)


def _by_mode(operation: Callable[[Layout, Layout], Layout], layout: Layout, tiler: Tiler) -> Layout:
    if not isinstance(tiler, tuple):
        return operation(layout, tiler if isinstance(tiler, Layout) else Layout(tiler))
    _require_modes(layout, len(tiler))
    modes = list(layout)
    tiled = (_by_mode(operation, mode, entry) for mode, entry in zip(modes, tiler, strict=False))
    return Layout.stack(*tiled, *modes[len(tiler) :])


def _unzip(paired: Layout, tiler: Tiler) -> Layout:
    """Gather the first halves of the pairs that `tiler` made into one mode, and everything else into another."""
    if not isinstance(tiler, tuple):
        return paired
    modes = list(paired)
    firsts, seconds = zip(*map(_unzip, modes, tiler), strict=True)
    return Layout.stack(Layout.stack(*firsts), Layout.stack(*seconds, *modes[len(tiler) :]))


def _require_modes(layout: Layout, count: int) -> None:
    if not 1 <= count <= layout.rank:
        raise LayoutError(f"a tuple of {count} entries cannot apply by mode to {layout}, whose rank is {layout.rank}")

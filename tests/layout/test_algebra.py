"""Each operation against its post-condition, by brute force: it is right, or it raises."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilec.errors import LayoutError
from tilec.layout import (
    Layout,
    blocked_product,
    coalesce,
    complement,
    composition,
    filter_zeros,
    flat_divide,
    left_inverse,
    logical_divide,
    logical_product,
    raked_product,
    right_inverse,
    tiled_divide,
    tiled_product,
    zipped_divide,
    zipped_product,
)

parse = Layout.parse
repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=100)
extents = st.sampled_from([1, 2, 3, 4, 6, 7, 8])


def nest(modes: Sequence[tuple[int, int]], cut: int) -> Layout:
    if 0 < cut < len(modes):
        return Layout.stack(Layout.from_modes(modes[:cut]), Layout.from_modes(modes[cut:]))
    return Layout.from_modes(modes)


@st.composite
def tilings(draw: st.DrawFn, gaps: bool = True) -> Layout:
    """A compact layout with its modes reordered and, with `gaps`, some left out."""
    modes = draw(st.permutations(Layout(tuple(draw(st.lists(extents, min_size=1, max_size=4)))).flat_modes))
    return nest(modes[draw(st.integers(0, len(modes) - 1)) if gaps else 0 :], draw(st.integers(0, 3)))


arbitrary = st.builds(nest, st.lists(st.tuples(extents, st.integers(0, 24)), min_size=1, max_size=3), st.integers(0, 2))
layouts = arbitrary | tilings()


def every_layout(rank: int, extents: Sequence[int], strides: Sequence[int]) -> Iterator[Layout]:
    return map(Layout.from_modes, itertools.product(itertools.product(extents, strides), repeat=rank))


def attempt(operation: Callable[..., Layout], *operands: Any) -> Layout | None:
    try:
        return operation(*operands)
    except LayoutError:
        return None


def values(layout: Layout) -> list[int]:
    return [int(value) for value in layout.table()]


def is_injective(layout: Layout) -> bool:
    return len(set(values(layout))) == layout.size


def refines(fine: Layout, coarse: Layout) -> bool:
    if coarse.depth == 0:
        return fine.size == coarse.size
    return fine.rank == coarse.rank and all(map(refines, fine, coarse))


def check_composition(outer: Layout, inner: Layout) -> bool:
    result = attempt(composition, outer, inner)
    if result is not None:
        assert np.array_equal(result.table(), outer.table()[inner.table()]), (outer, inner)
        assert refines(result, inner)
    return result is not None


def offsets_by_search(layout: Layout, size: int) -> list[int] | None:
    """Fill the line with copies of the layout's values, each at the first hole, until `size` and no hole is left."""
    tile = values(filter_zeros(layout))
    covered: set[int] = set()
    offsets: list[int] = []
    for hole in itertools.count():
        if hole >= size and hole == len(covered) and hole > max(covered):
            break
        if hole not in covered:
            offsets.append(hole)
            covered.update(hole + value for value in tile)
            if len(covered) != len(offsets) * len(tile) or hole > size + 2 * layout.cosize:
                return None
    return offsets


@repeatable
@given(layouts)
def test_coalesce_keeps_the_function_and_leaves_nothing_to_merge(layout: Layout) -> None:
    result = coalesce(layout)
    assert values(result) == values(layout)
    assert result.depth <= 1
    assert result == Layout(1, 0) or all(extent > 1 for extent, _ in result.flat_modes)
    assert all(extent * stride != after for (extent, stride), (_, after) in itertools.pairwise(result.flat_modes))
    assert list(coalesce(layout, (1,) * layout.rank)) == [coalesce(mode) for mode in layout]


@repeatable
@given(layouts)
def test_filter_zeros_drops_only_replication(layout: Layout) -> None:
    result = filter_zeros(layout)
    assert set(values(result)) == set(values(layout))
    assert values(result).count(0) == 1


@settings(repeatable, max_examples=300)
@given(layouts, layouts)
def test_composition_is_right_or_raises(outer: Layout, inner: Layout) -> None:
    check_composition(outer, inner)


def test_composition_of_all_small_layouts() -> None:
    """With unrelated strides no carry can cancel, so a refusal must also mean that no layout would do."""
    inners = list(every_layout(2, [1, 2, 3, 4], [0, 1, 2, 3, 4, 6]))
    composed = 0
    for shape in itertools.product([2, 3, 4], repeat=3):
        outer = Layout(shape, (1, 101, 10007))
        table = outer.table()
        for inner in inners:
            if check_composition(outer, inner):
                composed += 1
            elif inner.cosize <= outer.size:
                wanted = table[inner.table()]
                splits = [[(2, step), (2, 2 * step)] if n == 4 else [(n, step)] for n, step in inner.flat_modes]
                forced = Layout.from_modes((n, outer(step) if n > 1 else 0) for split in splits for n, step in split)
                assert not np.array_equal(forced.table(), wanted), (outer, inner)
    assert composed > 4000


def test_composing_mode_by_mode_would_be_wrong_when_modes_carry() -> None:
    outer, inner = parse("(2,2):(1,10)"), parse("(2,2):(1,1)")
    by_mode = Layout.stack(*(composition(outer, mode) for mode in inner))
    assert (by_mode(1, 1), outer(inner(1, 1))) == (2, 10)
    with pytest.raises(LayoutError, match="carry"):
        composition(outer, inner)


def test_complement_of_all_small_layouts_matches_a_search() -> None:
    for layout, size in itertools.product(every_layout(2, [1, 2, 3, 4], range(10)), [1, 24, 50]):
        result = attempt(complement, layout, size)
        if result is not None:
            assert values(result) == offsets_by_search(layout, size), layout
        else:
            assert offsets_by_search(layout, size) is None, layout


@repeatable
@given(tilings(), st.integers(1, 500))
def test_complement_completes_a_bijection(layout: Layout, size: int) -> None:
    result = complement(layout, size)
    whole = Layout.stack(layout, result)
    assert sorted(values(whole)) == list(range(whole.size))
    assert values(result) == sorted(values(result))
    assert whole.size >= size


@repeatable
@given(layouts)
def test_right_inverse(layout: Layout) -> None:
    result = right_inverse(layout)
    assert layout.table()[result.table()].tolist() == list(range(result.size))
    if is_injective(filter_zeros(layout)):
        assert result.size not in values(layout)


@repeatable
@given(layouts)
def test_left_inverse_is_right_or_raises(layout: Layout) -> None:
    result = attempt(left_inverse, layout)
    if result is None:
        assert not is_injective(layout) or attempt(complement, layout) is None
    else:
        assert result.table()[layout.table()].tolist() == list(range(layout.size))


@repeatable
@given(tilings(gaps=False))
def test_the_inverses_of_a_bijection_agree(layout: Layout) -> None:
    assert left_inverse(layout) == right_inverse(layout)
    assert coalesce(composition(layout, right_inverse(layout))) == coalesce(Layout(layout.size))


def test_divide_of_all_small_layouts_cuts_whole_tiles_or_raises() -> None:
    divided = 0
    for shape, tile in itertools.product([(4, 6), (7, 8), (6, 6), (3, 8)], every_layout(2, [1, 2, 3, 7], range(9))):
        layout = Layout(shape, (100, 1))
        if (result := attempt(logical_divide, layout, tile)) is not None:
            divided += 1
            offsets = offsets_by_search(tile, layout.size) or []
            assert values(result) == [layout(offset + index) for offset in offsets for index in values(tile)]
            assert set(values(result)) == set(values(layout))
            assert result[0] == composition(layout, tile)
    assert divided > 500


@repeatable
@given(st.tuples(extents, extents), st.tuples(extents, extents), st.tuples(*[st.integers(0, 200)] * 3))
def test_divides_by_mode_match_a_reshape(tile: tuple[int, int], rest: tuple[int, int], stride: tuple[int, ...]) -> None:
    layout = Layout((tile[0] * rest[0], tile[1] * rest[1], 2), stride)
    blocks = layout.table().reshape((tile[0], rest[0], tile[1], rest[1], 2), order="F")
    assert values(logical_divide(layout, tile)) == values(layout)
    for divide, shape in [
        (zipped_divide, (tile, (*rest, 2))),
        (tiled_divide, (tile, *rest, 2)),
        (flat_divide, (*tile, *rest, 2)),
    ]:
        result = divide(layout, tile)
        assert result.shape == shape
        assert values(result) == blocks.transpose(0, 2, 1, 3, 4).ravel(order="F").tolist()


def test_product_of_all_small_layouts_places_copies_or_raises() -> None:
    multiplied = 0
    grids = [parse(text) for text in ["1", "3", "4:2", "(2,3):(3,1)", "(2,2):(0,1)", "(2,2):(1,1)"]]
    for block, grid in itertools.product(every_layout(2, [1, 2, 3], [0, 1, 2, 3, 4, 6]), grids):
        if (result := attempt(logical_product, block, grid)) is not None:
            multiplied += 1
            offsets = offsets_by_search(block, block.size * grid.cosize) or []
            assert result[0] == block
            assert values(result[1]) == [offsets[position] for position in values(grid)]
            assert is_injective(result) == (is_injective(block) and is_injective(grid))
    assert multiplied > 800


@repeatable
@given(st.tuples(extents, extents), st.tuples(extents, extents))
def test_blocked_and_raked_products_match_kronecker_sums(shape: tuple[int, int], copies: tuple[int, int]) -> None:
    def matrix(layout: Layout) -> Any:
        return layout.table().reshape((layout[0].size, layout[1].size), order="F")

    block, grid = Layout(shape, (shape[1], 1)), Layout(copies)
    within, starts = matrix(block), matrix(grid) * block.size
    blocked = np.tile(within, copies) + np.kron(starts, np.ones(shape))
    raked = np.tile(starts, shape) + np.kron(within, np.ones(copies))
    assert np.array_equal(matrix(blocked_product(block, grid)), blocked)
    assert np.array_equal(matrix(raked_product(block, grid)), raked)


@pytest.mark.parametrize(
    ("operation", "layout", "operands", "expected"),
    [
        (coalesce, "(2,(1,6)):(1,(6,2))", [], "12:1"),
        (coalesce, "((2,2),(4,2),(1,3))", [(1, (1, 1))], "(4,(4,2),(1,3)):(1,(4,16),(32,32))"),
        (composition, "(6,2):(8,2)", [parse("(4,3):(3,1)")], "((2,2),3):((24,2),8)"),
        (composition, "(7,7):(100,1)", [parse("7:8")], "7:101"),
        (composition, "(112,64):(64,1)", [56], "56:64"),
        (composition, "(12,(4,8),5):(59,(13,1),0)", [(parse("3:4"), 8)], "(3,(4,2),5):(236,(13,1),0)"),
        (complement, "(2,2):(1,6)", [24], "(3,2):(2,12)"),
        (right_inverse, "(2,7,16):(0,16,1)", [], "(16,7):(14,2)"),
        (left_inverse, "(4,8):(1,5)", [], "(5,8):(1,4)"),
        (logical_divide, "(4,2,3):(2,1,8)", [parse("4:2")], "((2,2),(2,3)):((4,1),(2,8))"),
        (zipped_divide, "((4,6),96)", [((2, 3), 32)], "(((2,3),32),((2,2),3)):(((1,4),24),((2,12),768))"),
        (logical_product, "(2,2):(4,1)", [6], "((2,2),(2,3)):((4,1),(2,8))"),
        (logical_product, "(2,5):(1,1)", [(3, 4)], "((2,3),(5,4)):((1,2),(1,5))"),
        (zipped_product, "(2,5,7):(1,1,9)", [(3, 4)], "((2,5),(3,4,7)):((1,1),(2,5,9))"),
        (tiled_product, "(2,5,7):(1,1,9)", [(3, 4)], "((2,5),3,4,7):((1,1),2,5,9)"),
        (blocked_product, "(2,2):(4,1)", [parse("6")], "((2,(2,3)),(2,1)):((4,(2,8)),(1,0))"),
        (raked_product, "4", [parse("(2,3)")], "((2,4),(3,1)):((4,1),(8,0))"),
    ],
)
def test_examples(operation: Callable[..., Layout], layout: str, operands: list[Any], expected: str) -> None:
    assert str(operation(parse(layout), *operands)) == expected


@pytest.mark.parametrize(
    ("operation", "layout", "operands", "message"),
    [
        (composition, "8", [9], "reaches index 8"),
        (composition, "(4,6):(1,10)", [6], "does not split evenly"),
        (composition, "(4,6)", [(2, 2, 2)], "whose rank is 2"),
        (composition, "(4,6)", ["4:1"], "must be an integer"),
        (coalesce, "4", [()], "0 entries"),
        (complement, "(2,2):(1,3)", [], "stride 3 is not a multiple of 2"),
        (complement, "4", [0], "at least 1"),
        (left_inverse, "(2,4):(0,1)", [], "value 0 more than once"),
        (left_inverse, "(4,2):(1,2)", [], "value 2 more than once"),
        (left_inverse, "(2,2):(2,3)", [], "not a multiple"),
        (logical_divide, "112", [32], "whole tiles cover 128, not 112"),
    ],
)
def test_refusals_say_why(operation: Callable[..., Layout], layout: str, operands: list[Any], message: str) -> None:
    with pytest.raises(LayoutError, match=message):
        operation(parse(layout), *operands)

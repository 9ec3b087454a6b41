"""`Layout` as a value and as a function, and its text form."""

import itertools
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilec.errors import LayoutError
from tilec.layout import Layout

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=100)
nested_layouts = st.recursive(
    st.builds(Layout, st.integers(1, 4), st.integers(0, 120)),
    lambda modes: st.lists(modes, min_size=1, max_size=3).map(lambda chosen: Layout.stack(*chosen)),
    max_leaves=4,
)


def test_attributes() -> None:
    layout = Layout((4, (2, 3)), (2, (1, 8)))
    assert (layout.size, layout.cosize, layout.rank, layout.depth) == (24, 24, 2, 2)
    assert layout.flat_modes == ((4, 2), (2, 1), (3, 8))
    assert list(layout) == [layout[0], layout[-1]] == [Layout(4, 2), Layout((2, 3), (1, 8))]
    assert (Layout(8).rank, Layout(8).depth, Layout(8)[0]) == (1, 0, Layout(8, 1))


def test_constructors() -> None:
    assert Layout((7, (2, 8), 3)).stride == (1, (7, 14), 112)
    assert str(Layout.from_modes([])) == "1:0"
    assert str(Layout.from_modes([(4, 2)])) == "4:2"
    assert str(Layout.from_modes([(4, 2), (3, 0)])) == "(4,3):(2,0)"
    assert str(Layout.stack(Layout(4, 2))) == "(4):(2)"


def test_is_an_immutable_value() -> None:
    layout: Any = Layout((4, 8))
    extent: Any = np.int64(4)
    assert len({layout, Layout((extent, 8), (1, 4)), pickle.loads(pickle.dumps(layout))}) == 1
    assert repr(Layout((extent, 8))) == "Layout((4, 8), (1, 4))"
    with pytest.raises(AttributeError):
        layout.shape = 32


def test_coordinates_at_every_level_agree() -> None:
    layout = Layout((4, (2, 3)), (2, (1, 8)))
    assert layout(21) == layout(1, 5) == layout((1, 5)) == layout(1, (1, 2)) == layout(np.int64(21)) == 19


@repeatable
@given(nested_layouts)
def test_values_are_inner_products_with_the_first_mode_fastest(layout: Layout) -> None:
    extents, strides = zip(*reversed(layout.flat_modes), strict=True)
    expected = [int(np.dot(point, strides)) for point in itertools.product(*map(range, extents))]
    assert [layout(index) for index in range(layout.size)] == layout.table().tolist() == expected
    assert layout.table().dtype == np.int64
    assert layout.cosize == max(expected) + 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Layout((4, 0)), "extent must be at least 1"),
        (lambda: Layout(4, -1), "stride must be at least 0"),
        (lambda: Layout([4, 8]), "must be an integer"),  # type: ignore[arg-type]
        (lambda: Layout(()), "empty tuple"),
        (lambda: Layout((4, 8), (1, (2, 2))), "nested differently"),
        (lambda: Layout((2**40, 2**40)), r"at most 2\*\*62"),
        (lambda: Layout.stack(Layout.parse("(" * 16 + "2" + ")" * 16)), "at most 16 deep"),
        (lambda: Layout(2**40).table(), "a table holds at most"),
        (lambda: Layout((4, 8))[2], "no mode 2"),
        (lambda: Layout((4, 8))(32), "outside"),
        (lambda: Layout((4, 8))(4, 0), "outside"),
        (lambda: Layout((4, 8))(-1), "at least 0"),
        (lambda: Layout((4, 8))(1, 1, 1), "rank"),
    ],
)
def test_misuse_raises(misuse: Callable[[], object], message: str) -> None:
    with pytest.raises(LayoutError, match=message):
        misuse()


@repeatable
@given(nested_layouts)
def test_text_round_trips(layout: Layout) -> None:
    assert Layout.parse(str(layout)) == layout


@pytest.mark.parametrize("text", ["(4,8)", " ( 4, 8, ) : (1, 4) ", "(_4,_8):(_1,_4)", "\ufeff(4,8):\r\n(1,4)\r\n"])
def test_spellings(text: str) -> None:
    assert Layout.parse(text) == Layout((4, 8), (1, 4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"column 1: expected a non-negative integer or '\('"),
        ("(4,8", r"column 5: expected '\)' or ','"),
        ("(4,8))", "column 6: expected ':' or the end"),
        ("(4,x)", "column 4: unexpected character 'x'"),
        ("4:-1", "column 3: unexpected character '-'"),
        ("(4,0)", "column 4: an extent must be at least 1"),
        ("(4,8):1", "column 7: expected a stride nested like"),
        ("(4,8):\n(1,(4,2))", "line 2, column 4: expected a stride nested like"),
        ("9" * 20, "column 1: an integer has at most 19 digits"),
        ("(" * 2000 + "4" + ")" * 2000, "column 17: a layout is nested at most 16 deep"),
        ("4" * 5000, "at most 4096 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_text_is_located(text: str, message: str) -> None:
    with pytest.raises(LayoutError, match=message):
        Layout.parse(text)


@settings(repeatable, max_examples=300)
@given(st.text("(),:_ 0147\n", max_size=12) | st.text(max_size=4))
def test_any_text_parses_or_raises_a_layout_error(text: str) -> None:
    try:
        layout = Layout.parse(text)
    except LayoutError as error:
        assert "column" in str(error)
    else:
        assert Layout.parse(str(layout)) == layout


def test_importing_layouts_loads_neither_lark_nor_mlir() -> None:
    script = "import sys, tilec.layout; print([name for name in ('lark', 'mlir') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"

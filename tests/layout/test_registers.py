"""Register layouts against brute force: the coordinates that each thread holds."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilec.errors import LayoutError
from tilec.layout.registers import Mode, RegisterLayout

few = settings(max_examples=60, deadline=None, derandomize=True, database=None)
shapes = st.lists(st.sampled_from([1, 2, 3, 8, 12, 32, 56]), min_size=1, max_size=3).map(tuple)


@st.composite
def layouts(draw):
    shape = draw(shapes.filter(lambda shape: math.prod(shape) <= 2048))
    warps, axis = draw(st.sampled_from([1, 2, 4, 12])), draw(st.integers(0, len(shape) - 1))
    run, span = draw(st.sampled_from([1, 2, 8])), draw(st.sampled_from([None, 8]))
    return RegisterLayout.blocked(shape, 32 * warps, axis, run, span)


def coordinates(layout):
    """By thread, value and axis."""
    threads, origins = np.arange(layout.thread_count), np.zeros((layout.thread_count, len(layout.shape)), int)
    for unit, mode in layout.digits:
        origins[:, mode.axis] += threads // unit % mode.extent * mode.stride
    return origins[:, None, :] + np.array(layout.values)


def held(layout):
    """Row-major indices, by thread and value."""
    return np.ravel_multi_index(tuple(np.moveaxis(coordinates(layout), -1, 0)), layout.shape)


def as_sets(points):
    return [set(map(tuple, thread)) for thread in points.tolist()]


@few
@given(layouts())
def test_each_element_has_exactly_one_owner(layout):
    threads, is_owner = np.arange(layout.thread_count), np.ones(layout.thread_count, bool)
    for unit, mode in layout.digits:
        is_owner &= (threads // unit % mode.extent == 0) | (not mode.is_replicated)
    assert sorted(held(layout)[is_owner].ravel()) == list(range(math.prod(layout.shape)))
    assert layout.is_replicated == (not is_owner.all())


@few
@given(layouts())
def test_the_mapping_agrees_with_the_digits_and_survives_printing(layout):
    assert (layout.mapping.table().reshape(-1, layout.thread_count).T == held(layout)).all()
    assert RegisterLayout.parse(layout.shape, str(layout.mapping)) == layout


@few
@given(layouts())
def test_no_digit_straddles_lanes_and_warps(layout):
    assert math.prod(digit.mode.extent for digit in layout.digits if digit.is_lane) == 32


@few
@given(layouts())
def test_runs_and_spans(layout):
    points = coordinates(layout)
    for axis in range(len(layout.shape)):
        run, along = layout.run(axis), np.array(layout.offsets_along(axis))
        assert (np.diff(along.reshape(-1, run)) == 1).all()
        assert (points[:, 0, axis] % run == 0).all()
        assert points[:, 0, axis].max() < layout.span(axis)
        assert layout.shape[axis] % layout.span(axis) == 0


@few
@given(layouts())
def test_permuting_and_reducing_move_nothing_between_threads(layout):
    rank, points = len(layout.shape), coordinates(layout)
    order = [*range(1, rank), 0]
    assert as_sets(coordinates(layout.permuted(order))) == as_sets(points[:, :, order])
    for axis in range(rank) if rank > 1 else ():
        assert as_sets(coordinates(layout.reduced(axis))) == as_sets(np.delete(points, axis, 2))


@few
@given(layouts())
def test_a_collapsed_layout_holds_what_its_broadcast_needs(layout):
    for kept in itertools.product([0, 1], repeat=len(layout.shape)):
        shape = [extent if keep else 1 for extent, keep in zip(layout.shape, kept)]
        assert as_sets(coordinates(layout.collapsed(shape))) == as_sets(coordinates(layout) * kept)


@few
@given(layouts())
def test_a_reshape_keeps_every_threads_elements_in_order_or_raises(layout):
    size = math.prod(layout.shape)
    for rows in (rows for rows in (1, 2, 3, 4, 7, 16, 24) if size % rows == 0):
        try:
            reshaped = layout.reshaped((rows, size // rows))
        except LayoutError:
            continue
        assert (held(reshaped) == held(layout)).all()


def test_neighbouring_threads_hold_neighbouring_runs():
    assert held(RegisterLayout.blocked((8, 64), 64, run=4))[:3, :4].ravel().tolist() == list(range(12))


def test_a_run_shrinks_before_a_thread_goes_idle():
    layout = RegisterLayout.blocked((256,), 128, run=8)
    assert (layout.run(0), layout.is_replicated) == (2, False)


@pytest.mark.parametrize("text", ["(128,4):(4,1)", "(128,(2,2)):(4,(2,1))", "((8,16),(4,1)):((4,32),(1,9))"])
def test_any_spelling_of_a_layout_parses(text):
    assert str(RegisterLayout.parse((16, 32), text).mapping) == "((8,16),4):((4,32),1)"


@pytest.mark.parametrize("text", ["(128,2):(4,1)", "(128,4):(4,2)", "(128,4,2):(4,1,0)", "128:4", "(7,4):(4,1)"])
def test_a_layout_that_misses_or_repeats_elements_is_refused_in_its_own_notation(text):
    with pytest.raises(LayoutError) as refusal:
        RegisterLayout.parse((16, 32), text)
    assert "Mode(" not in str(refusal.value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: RegisterLayout((48,), [Mode(32, 0, 1)]),
        lambda: RegisterLayout((64,), [Mode(8, 0, 1), Mode(4, 0, 2)]),
        lambda: RegisterLayout.blocked((96,), 32).reshaped((32, 3)),
        lambda: RegisterLayout.parse((64,), "(32,2):(1,1)"),
    ],
    ids=["threads that do not divide", "modes that overlap", "a mode across two axes", "values that repeat"],
)
def test_what_is_no_layout_raises(make):
    with pytest.raises(LayoutError):
        make()

"""Classes that hold tiles."""

import numpy as np
import pytest

import tilec
import tilec.language as tl

STEP = 1


@tilec.aggregate
class Cursor:
    at: tl.tensor
    WIDTH: tl.constexpr = 4

    @tilec.jit
    def read(self):
        return tl.load(self.at + tl.arange(0, self.WIDTH))

    @tilec.jit
    def advanced(self):
        return tl.aggregate_replace(self, at=self.at + self.WIDTH * STEP)

    @staticmethod
    @tilec.jit
    def starting_at(pointer):
        return Cursor(pointer)

    @tilec.jit
    def __getitem__(self, index):
        return tl.load(self.at + index)

    def half(self):
        return self.WIDTH // 2


@tilec.aggregate
class ScaledCursor(Cursor):
    scale: tl.tensor

    def __init__(self, scale, at):
        self.at, self.scale, self.WIDTH = at, scale, tl.constexpr(2)


@tilec.jit
def sum_rows(out, x, rows, SCALED: tl.constexpr):
    cursor = ScaledCursor(rows, x) if SCALED else Cursor.starting_at(x)
    total = tl.zeros((cursor.half() * 2,), tl.int32)
    total += cursor[0]
    for row in range(rows):
        total += cursor.read() * (cursor.scale if SCALED else 1)
        if row != 1:
            cursor = cursor.advanced()
    tl.store(out + tl.arange(0, cursor.WIDTH), total)


def summed(scaled=False):
    out = np.zeros(4, np.int32)
    sum_rows[(1,)](out, np.arange(64, dtype=np.int32), 3, scaled)
    return out.tolist()


def test_an_aggregate_goes_through_helpers_loops_and_branches(backend):
    assert summed() == [8, 11, 14, 17]


def test_a_subclass_has_its_own_constructor(backend):
    assert summed(scaled=True) == [12, 21, 0, 0]


def test_a_change_behind_a_method_is_noticed(monkeypatch):
    summed()
    monkeypatch.setitem(globals(), "STEP", 2)
    assert summed() == [16, 19, 22, 25]


def test_an_unchanged_kernel_is_not_read_again():
    summed()
    (launcher, *_) = reversed(sum_rows._launchers.values())
    assert not launcher.is_stale()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("Cursor()", "needs a value for `at`"),
        ("Cursor(x, 1, 2)", "takes each of its fields once"),
        ("Cursor(x, size=2)", "has no field `size`"),
        ("tl.aggregate_replace(x, at=x)", "expected an instance of an aggregate"),
    ],
)
def test_mistakes(type_of, expression, message):
    with pytest.raises(tilec.CompilationError, match=message):
        type_of(expression, x=np.zeros(4), Cursor=Cursor)

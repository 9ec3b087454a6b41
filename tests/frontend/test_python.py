"""Python's constructs inside kernels: constants, tuples, helpers and control flow."""

import enum
import math
from typing import NamedTuple

import numpy as np
import pytest

import tilec
import tilec.language as tl

WIDTH = tl.constexpr(6)


class Span(NamedTuple):
    low: int
    high: int


class Mode(enum.Enum):
    PLAIN = "plain"
    DOUBLE = "double"


def run(kernel, *args, size=1, dtype=np.int64, **keywords):
    out = np.zeros(size, dtype)
    kernel[(1,)](out, *args, **keywords)
    return out.tolist()


def test_globals_closures_locals_and_an_argument_of_one_size_tiles(backend):
    extra = np.int64(2)

    @tilec.jit
    def kernel(out, one):
        half = WIDTH.value // 2
        shape = (half + extra, tilec.next_power_of_2(half), one)
        tl.store(out, tl.sum(tl.full(shape, math.floor(math.log2(8)), tl.int32)) + one.to(tl.int64))

    assert run(kernel, 1) == [5 * 4 * 3 + 1]


def test_an_untaken_constant_arm_is_never_checked(backend):
    @tilec.jit
    def kernel(out, n, bias, MODE: tl.constexpr, NAME: tl.constexpr = "x"):
        if n > 0 and bias is not None:
            n += tl.load(bias)
        if MODE is Mode.PLAIN or NAME not in ("x", "y") or out.dtype.element_ty != tl.int64:
            tl.no_such_function()
        tl.store(out, n * 2 if MODE.value == "double" else tl.load(None))

    assert run(kernel, 4, None, Mode.DOUBLE) == [8]


@tilec.jit
def widen(span, by=1, *more, **named):
    return Span(span.low - by, span.high + sum(more) + named["last"])


def test_tuples_and_calls(backend):
    @tilec.jit
    def kernel(out, pair, n):
        span = Span(*pair)
        for _ in range(n):
            named = {"last": 100}
            span = widen(span, 2, 10, n, **named)
        first, *rest = [i * span[0] for i in range(1, 5) if i != 2] + [span.high]
        for i, (value, sign) in enumerate(zip((first, *rest), (1, -1, 1, 1))):
            tl.store(out + i, value * sign)

    assert run(kernel, (3, 5), 2, size=4) == [-1, 3, -4, 229]


@tilec.jit
def power(x, N: tl.constexpr):
    if N == 0:
        return 1
    return x * power(x, N - 1)


def test_recursion_that_a_constant_ends(backend):
    @tilec.jit
    def kernel(out, x):
        tl.store(out, power(x.to(tl.int64), 39))

    assert run(kernel, 3) == [3**39]


@tilec.jit
def first_row_above(x, limit):
    row = 0
    while True:
        tile = tl.load(x + row * 4 + tl.arange(0, 4))
        if tl.sum(tile) > limit:
            return tile, x + row * 4
        row += 1


def test_a_tile_and_a_pointer_are_returned_from_a_loop(backend):
    @tilec.jit
    def kernel(out, x):
        tile, start = first_row_above(x, 20)
        tl.store(out + tl.arange(0, 4), tile + tl.load(start))

    assert run(kernel, np.arange(16), size=4) == [8, 9, 10, 11]


def test_and_does_not_evaluate_what_it_skips(backend):
    @tilec.jit
    def kernel(out, x, n):
        i = 0
        while i < n and tl.load(x + i) >= 0:
            i += 1
        tl.store(out, i)

    assert run(kernel, np.arange(5), 5) == [5]


@tilec.jit
def count_and_last(out, start, stop, step):
    count, i = 0, start
    for i in range(start, stop, step):
        count += 1
    tl.store(out, count)
    tl.store(out + 1, i)


@pytest.mark.parametrize(
    "bounds", [(0, 10, 3), (10, 0, -3), (5, 5, 2), (3, 9, -2), (-(2**31), 2**31 - 1, 2**30), (2**40, 2**33, -(2**39))]
)
def test_a_run_time_step_of_either_sign(backend, bounds):
    numbers = range(*bounds)
    assert run(count_and_last, *bounds, size=2) == [len(numbers), numbers[-1] if numbers else bounds[0]]


@pytest.mark.parametrize(
    "bounds", [(0, 2**64 - 1, 2**63), (5, 9, 2**64 - 1), (9, 5, 2**63 + 1), (2**63 + 9, 2**63, -4)]
)
def test_a_step_keeps_the_sign_of_its_own_type(backend, bounds):
    @tilec.jit
    def kernel(out, start, stop, step, STEP: tl.constexpr):
        given, constant = 0, 0
        for _ in range(start, stop, step):
            given += 1
        for _ in range(start, stop, STEP):
            constant += 1
        tl.store(out, given)
        tl.store(out + 1, constant)

    assert run(kernel, *bounds, bounds[2], size=2) == [len(range(*bounds))] * 2


def test_a_literal_takes_the_type_of_the_other_path(backend):
    @tilec.jit
    def kernel(out, big, n):
        if n > 2:
            value, scratch = big, tl.arange(0, 4)
        else:
            value, scratch = 0, None
        tl.store(out, value)

    assert run(kernel, 2**40, 3) == [2**40] and run(kernel, 2**40, 2) == [0]

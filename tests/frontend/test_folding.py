"""Constants that skip the rounding, against those that go through it."""

import math

import numpy as np
import pytest

import tilec.language as tl
from tilec.frontend.folding import fold, known
from tilec.ir.semantics import integer_to_float, round_float

FLOATS = [tl.float8e4nv, tl.float8e5, tl.float16, tl.bfloat16, tl.float32, tl.float64]


def numbers_at_the_limits_of(dtype):
    """Near the least normal number, one and the greatest, with a few bits too few or too many."""
    bias, bits = dtype.exponent_bias, dtype.fp_mantissa_width
    exponents = [middle + step for middle in (-bias, 0, bias) for step in range(-4, 4) if middle + step < 1023]
    lasts = [2.0 ** -(bits + extra) for extra in (-1, 0, 1, 2)]
    fractions = [1.0, *(1 + last for last in lasts), *(2 - last for last in lasts)]
    sizes = [0.0, math.inf, math.nan, *(math.ldexp(each, exponent) for each in fractions for exponent in exponents)]
    return [sign * size for size in sizes for sign in (1, -1)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_constant_is_the_rounded_number(dtype):
    numbers = numbers_at_the_limits_of(dtype)
    with np.errstate(all="ignore"):
        expected = [str(float(each)) for each in round_float(np.array(numbers), dtype.numpy)]
    assert [str(known(number, dtype).known) for number in numbers] == expected
    if dtype != tl.float64:
        assert [str(fold("arith.truncf", [known(each, tl.float64)], dtype, {}).known) for each in numbers] == expected


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
@pytest.mark.parametrize(("name", "source"), [("arith.sitofp", tl.int64), ("arith.uitofp", tl.uint64)])
def test_a_converted_integer_is_the_rounded_number(name, source, dtype):
    numbers = [sign * (2**power + step) for power in range(64) for step in (-1, 0, 1) for sign in (1, -1)]
    integers = [known(number, source) for number in numbers]
    with np.errstate(all="ignore"):
        expected = integer_to_float(np.array([each.known for each in integers], source.numpy), dtype.numpy)
    assert [fold(name, [each], dtype, {}).known for each in integers] == list(map(float, expected))

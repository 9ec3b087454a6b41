"""Each operator against Python's own integers and fractions, on the values where definitions tend to differ."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from tilec.ir import builder
from tilec.ir.builder import FLOAT_PREDICATES, INTEGER_PREDICATES
from tilec.ir.context import ir_scope
from tilec.ir.semantics import SUPPORTED, dtype_named, operator_named, operator_of, unsigned
from tilec.ir.types import FLOAT_BITS, INTEGER_BITS

pytestmark = pytest.mark.filterwarnings("error")
NAN, INF = math.nan, math.inf


def apply(name, result, *operands, predicate=""):
    got = operator_named(name, dtype_named(result), predicate)(*operands)
    assert isinstance(got, np.ndarray) and got.dtype == dtype_named(result)
    return got


def array(values, element):
    return np.array(values).astype(dtype_named(element))


def edge_pairs(bits):
    half = 1 << (bits - 1)
    edges = {v for v in (-half, -half + 1, -7, -2, -1, 0, 1, 2, 5, half - 1) if -half <= v < half}
    return list(itertools.product(sorted(edges), repeat=2))


INTEGER_MEANINGS = {
    "addi": lambda a, b, size: a + b,
    "subi": lambda a, b, size: a - b,
    "muli": lambda a, b, size: a * b,
    "divsi": lambda a, b, size: math.trunc(Fraction(a, b)) if b else None,
    "remsi": lambda a, b, size: a - b * math.trunc(Fraction(a, b)) if b else None,
    "divui": lambda a, b, size: (a % size) // (b % size) if b else None,
    "remui": lambda a, b, size: (a % size) % (b % size) if b else None,
    "andi": lambda a, b, size: a & b,
    "ori": lambda a, b, size: a | b,
    "xori": lambda a, b, size: a ^ b,
    "shli": lambda a, b, size: a << b if 0 <= b < math.log2(size) else None,
    "shrsi": lambda a, b, size: a >> b if 0 <= b < math.log2(size) else None,
    "shrui": lambda a, b, size: (a % size) >> b if 0 <= b < math.log2(size) else None,
    "minsi": lambda a, b, size: min(a, b),
    "maxsi": lambda a, b, size: max(a, b),
    "minui": lambda a, b, size: min(a % size, b % size),
    "maxui": lambda a, b, size: max(a % size, b % size),
}


@pytest.mark.parametrize("element", INTEGER_BITS)
@pytest.mark.parametrize("name", INTEGER_MEANINGS)
def test_integer_arithmetic_wraps_and_truncates(name, element):
    pairs, size = edge_pairs(INTEGER_BITS[element]), 1 << INTEGER_BITS[element]
    got = apply(f"arith.{name}", element, *(array(side, element) for side in zip(*pairs, strict=True)))
    for (a, b), result in zip(pairs, got, strict=True):
        expected = INTEGER_MEANINGS[name](a, b, size)
        assert expected is None or (int(result) - expected) % size == 0, (a, b)
        assert apply(f"arith.{name}", element, array(a, element), array(b, element)) == result


@pytest.mark.parametrize("element", INTEGER_BITS)
@pytest.mark.parametrize("predicate", INTEGER_PREDICATES)
def test_integer_comparisons(predicate, element):
    pairs, size = edge_pairs(INTEGER_BITS[element]), 1 << INTEGER_BITS[element]
    got = apply("arith.cmpi", "i1", *(array(side, element) for side in zip(*pairs, strict=True)), predicate=predicate)
    numbers = [(a % size, b % size) for a, b in pairs] if predicate[0] == "u" else pairs
    assert got.tolist() == [getattr(a, f"__{predicate[-2:]}__")(b) for a, b in numbers]


@pytest.mark.parametrize("element", FLOAT_BITS)
def test_float_comparisons_cover_the_sixteen_truth_tables(element):
    a, b = array([1, 1, 2, NAN], element), array([2, 1, 1, 1], element)
    tables = {p: apply("arith.cmpf", "i1", a, b, predicate=p).tolist() for p in FLOAT_PREDICATES}
    assert len(set(map(tuple, tables.values()))) == 16
    assert (tables["one"], tables["une"], tables["ule"]) == ([1, 0, 1, 0], [1, 0, 1, 1], [1, 1, 0, 1])


@pytest.mark.parametrize("element", FLOAT_BITS)
def test_extremes_order_zeros_and_differ_on_nan(element):
    a, b = array([0.0, -0.0, NAN, 3], element), array([-0.0, 0.0, 2, NAN], element)
    names = ("minnumf", "maxnumf", "minimumf", "maximumf")
    assert [str(apply(f"arith.{name}", element, a, b).astype(float).tolist()) for name in names] == [
        "[-0.0, -0.0, 2.0, 3.0]",
        "[0.0, 0.0, 2.0, 3.0]",
        "[-0.0, -0.0, nan, nan]",
        "[0.0, 0.0, nan, nan]",
    ]


def test_float_to_integer_truncates_and_saturates():
    x = array([NAN, -INF, -1e30, -1.9, -0.5, 1.9, 300, 1e30], "f32")
    assert apply("arith.fptosi", "i8", x).tolist() == [0, -128, -128, -1, 0, 1, 127, 127]
    assert unsigned(apply("arith.fptoui", "i8", x)).tolist() == [0, 0, 0, 0, 0, 1, 255, 255]
    assert apply("arith.fptosi", "i64", x)[[1, 7]].tolist() == [-(2**63), 2**63 - 1]
    assert unsigned(apply("arith.fptoui", "i64", array([2.0**63, INF], "f64"))).tolist() == [2**63, 2**64 - 1]


@pytest.mark.parametrize("element, digits", [("bf16", 8), ("f16", 11), ("f8E4M3FN", 4), ("f8E5M2", 3)])
def test_narrowing_rounds_once(element, digits):
    tie, step = 1 + 2.0**-digits, 2.0 ** (1 - digits)
    x = array([tie, tie + 2.0**-40, tie + step - 2.0**-40, tie + step], "f64")
    assert apply("arith.truncf", element, x).astype(float).tolist() == [1, 1 + step, 1 + step, 1 + 2 * step]


def test_fp8_saturates_and_halves_overflow():
    x = array([1e6, -INF, NAN], "f32")
    assert str(apply("arith.truncf", "f8E4M3FN", x).astype(float).tolist()) == "[448.0, -448.0, nan]"
    assert str(apply("arith.truncf", "f8E5M2", x).astype(float).tolist()) == "[57344.0, -57344.0, nan]"
    assert str(apply("arith.truncf", "f16", x).astype(float).tolist()) == "[inf, -inf, nan]"


@pytest.mark.parametrize("element, power", [("i32", 30), ("i64", 62)])
def test_integer_to_half_rounds_once(element, power):
    x = array([2**power + 2 ** (power - 8) + 1, -(2**power) - 2 ** (power - 8)], element)
    assert apply("arith.sitofp", "bf16", x).astype(float).tolist() == [2**power + 2 ** (power - 7), -(2**power)]


def test_a_true_i1_is_minus_one_only_when_signed():
    true = array(1, "i1")
    names = {"extsi": "i32", "extui": "i32", "sitofp": "f16", "uitofp": "f16"}
    assert [apply(f"arith.{name}", result, true) for name, result in names.items()] == [-1, 1, -1, 1]
    assert apply("arith.trunci", "i1", array([2, 3], "i32")).tolist() == [False, True]


@pytest.mark.parametrize("element, power", [("f16", 6), ("bf16", 5), ("f32", 13), ("f64", 30)])
def test_fma_keeps_the_low_bits_of_the_product(element, power):
    x, rounded = array(1 + 2.0**-power, element), array(-1 - 2.0 ** (1 - power), element)
    assert float(apply("math.fma", element, x, x, rounded)) == 2.0 ** (-2 * power)


@pytest.mark.parametrize("element", FLOAT_BITS)
def test_float_operators_keep_their_type_and_agree_on_scalars(element):
    x = array([0, -1, 0.5, 3, NAN], element)
    unary = {name for name in SUPPORTED if name.startswith("math.")} - {"math.fma", "math.absi"} | {"arith.negf"}
    binary = {f"arith.{name}f" for name in ("add", "sub", "mul", "div", "rem", "minnum", "maximum")}
    for name in unary | binary:
        count = 1 if name in unary else 2
        scalars = [float(apply(name, element, *[np.asarray(item)] * count)) for item in x]
        np.testing.assert_array_equal(apply(name, element, *[x] * count).astype(float), scalars)


def test_an_operator_is_read_from_its_op_and_outlives_it():
    with ir_scope():
        one = builder.constant(1)
        below = operator_of(builder.compare("ult", one, one).owner)
    assert below(array([-1, 0], "i32"), array(1, "i32")).tolist() == [False, True]

"""Operators, casts and mathematics against NumPy."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilec
from tilec import dtypes

OPERATORS = ["x + y", "x - y", "x * y", "x & y", "x | y", "x ^ y", "x < y", "x >= y", "x != y", "-x", "~x", "abs(x)"]


def edges(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.min + 1, limits.max, limits.max - 1, 0, 1, 7, limits.max // 2 + 3], dtype)


def stacked(expressions):
    """One tile that holds them all, so that one kernel checks many."""
    joined, *rest = (f"({each} + 0 * x * y).to(x.dtype)[None]" for each in expressions)
    for each in rest:
        joined = f"tl.cat({joined}, {each})"
    return joined


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_operators_on_edge_values(compute, dtype):
    x, y = edges(dtype)[:, None], edges(dtype)[None, :]
    expected = [
        np.broadcast_to(eval(each, {"x": x, "y": y}), (8, 8)).astype(dtype) for each in [*OPERATORS, "x >> 3", "x << 3"]
    ]
    assert_array_equal(compute(stacked(f"({each})" for each in [*OPERATORS, "x >> 3", "x << 3"]), x=x, y=y), expected)


def test_division_truncates_at_run_time_and_floors_between_constants(compute):
    x = np.array([-7, 7], np.int32)
    assert compute("tl.join(x // 2, x % 2)", x=x).tolist() == [[-3, -1], [3, 1]]
    assert compute("tl.join(-7 // 2, -7 % 2)").tolist() == [-4, 1]
    assert compute("tl.join((n := -7) // 2, n % 2)").tolist() == [-3, -1]
    assert compute("x % 2.5", x=x.astype(np.float32)).tolist() == [-2, 2]


@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
def test_casts_between_all_types_keep_small_numbers(compute, source):
    x = np.array([0, 1, 1, 0] if source.is_bool() else [0, 1, 3, 96]).astype(source.numpy)
    got = compute(
        stacked(f"v.to(types[{i}]).to(tl.float32)" for i in range(15)), v=x, x=np.float32(0), y=0, types=dtypes.ALL
    )
    assert got.tolist() == [[float(bool(v) if each.is_bool() else v) for v in x] for each in dtypes.ALL]


@pytest.mark.parametrize(
    "expression, x, expected",
    [
        ("x.to(tl.int32)", [-2.9, 2.9], [-2, 2]),
        ("x.to(tl.int1)", [0.25, -0.0, math.nan, 0], [1, 0, 1, 0]),
        ("x.to(tl.float8e4nv)", [1000, -1000, 17, 19], [448, -448, 16, 20]),
        ("x.to(tl.float16, fp_downcast_rounding='rtz')", [1e9, 2051, -2051, 1e-9], [65504, 2050, -2050, 0]),
        ("x.to(tl.uint32, bitcast=True)", [1, -2], [0x3F800000, 0xC0000000]),
        ("tl.maximum(x, 1)", [math.nan, 2], [1, 2]),
        ("tl.minimum(x, 1, tl.PropagateNan.ALL)", [math.nan, 2], [math.nan, 1]),
        ("tl.clamp(x, -1, 1)", [-3, 0.5, 3, math.nan], [-1, 0.5, 1, -1]),
        ("max(x, 0, -x)", [-3, 2], [3, 2]),
        ("tl.abs(x.to(tl.float8e5))", [-3, 2], [3, 2]),
        ("x.to(tl.float8e5) * 2", [-3, 2], [-6, 4]),
        ("tl.fma(x, x, -1 - 2**-11)", [1 + 2**-12], [2**-24]),
        ("x ** 3 + 2 ** x.to(tl.int32)", [2, 3], [12, 35]),
        ("(0 < x < 3) or x == 9", [0, 2, 3, 9], [0, 1, 0, 1]),
    ],
)
def test_exact_results(compute, expression, x, expected):
    assert_array_equal(compute(expression, x=np.array(x, np.float32)).astype(np.float64), expected)


FUNCTIONS = {
    "tl.exp(x)": np.exp, "x.exp2()": np.exp2, "tl.log(x)": np.log, "tl.math.log2(x)": np.log2, "tl.sin(x)": np.sin,
    "tl.cos(x)": np.cos, "tl.sqrt(x)": np.sqrt, "tl.sqrt_rn(x)": np.sqrt, "tl.rsqrt(x)": lambda x: x**-0.5,
    "tl.erf(x)": np.vectorize(math.erf), "tl.floor(x)": np.floor, "tl.ceil(x)": np.ceil, "x ** 1.5": lambda x: x**1.5,
    "tl.sigmoid(x)": lambda x: 1 / (1 + np.exp(-x)), "tl.div_rn(1, x)": np.reciprocal, "tl.fdiv(1, x)": np.reciprocal,
    "libdevice.tanh(x)": np.tanh, "libdevice.pow(x, 3)": lambda x: x**3, "tl.extra.cuda.libdevice.log1p(x)": np.log1p,
}  # fmt: skip


@pytest.mark.parametrize("dtype, tolerance", [(np.float16, 1e-3), (np.float32, 1e-5), (np.float64, 1e-12)])
def test_mathematics(compute, dtype, tolerance):
    x = np.array([0.125, 0.75, 1.25, 2.5], dtype)
    expected = [function(x.astype(np.float64)) for function in FUNCTIONS.values()]
    assert_allclose(compute(stacked(FUNCTIONS), x=x, y=0), expected, rtol=tolerance)


def extern(symbol, takes="tl.uint32", gives="tl.uint32"):
    return f"tl.extern_elementwise('', '', [x], {{({takes},): ('{symbol}', {gives})}}, is_pure=True)"


def test_libdevice_by_symbol(compute):
    found = compute(extern("__nv_brev"), x=np.array([1, 6], np.uint32))
    assert found.dtype == np.uint32 and found.tolist() == [1 << 31, 3 << 29]


@pytest.mark.parametrize(
    "expression, message",
    [
        (extern("my_function"), "'my_function' is not among the symbols"),
        (extern("__nv_tanhf"), "__nv_tanhf takes"),
        (extern("__nv_brev", gives="tl.float32"), "gives int32"),
        (extern("__nv_brev", takes="tl.int32"), "no entry for"),
    ],
)
def test_a_wrong_symbol_or_signature_is_refused(type_of, expression, message):
    with pytest.raises(tilec.CompilationError, match=message):
        type_of(expression, x=np.ones(2, np.uint32))


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_umulhi(compute, dtype):
    x = edges(dtype)
    assert compute("tl.umulhi(x, x)", x=x).tolist() == [v * v >> 8 * x.itemsize for v in x.tolist()]


@tilec.jit
def safe_ratio(a, b):
    if b == 0:
        return -1
    return a // b


@tilec.jit
def ordered(a, b):
    return (a, b) if a < b else (b, a)


def test_a_mapped_function_branches_for_each_element(compute):
    x, y = np.array([6, 7, 9, 8], np.int32), np.array([2, 0, 3, 0], np.int32)
    assert compute("tl.map_elementwise(f, x, y)", f=safe_ratio, x=x, y=y).tolist() == [3, -1, 3, -1]
    assert compute("tl.map_elementwise(f, x, pack=2)", f=ordered, x=x).tolist() == [6, 7, 8, 9]


def test_inline_ptx(compute):
    x = np.arange(8, dtype=np.int32)
    got = compute("tl.inline_asm_elementwise('add.s32 $0, $1, $2;', '=r, r, r', [x, 5], tl.int32, True, 1)", x=x)
    assert_array_equal(got, x + 5)


def test_inline_ptx_takes_immediates(compute):
    x = np.arange(8, dtype=np.int32)
    call = "tl.inline_asm_elementwise('lop3.b32 $0, $1, $2, $3, $4;', '=r,r,n,i,n', [x, 5, 8, 0xEA], tl.int32, True, 1)"
    assert_array_equal(compute(call, x=x), x & 5 | 8)
    with pytest.raises(tilec.CompilationError, match="constant integer of 32 or 64 bits, not fp32"):
        compute(call.replace("5,", "5.0,"), x=x)


def test_a_float_out_of_a_bytes_range_keeps_the_low_byte_of_16_bits(compute):
    x = np.array([127.9, 128, 255, 300, -129, 40000, -40000, np.nan], np.float32)
    assert compute("x.to(tl.int8)", x=x).tolist() == [127, -128, -1, 44, 127, -1, 0, 0]
    assert compute("x.to(tl.uint8)", x=x).tolist() == [127, 128, 255, 44, 0, 64, 0, 0]

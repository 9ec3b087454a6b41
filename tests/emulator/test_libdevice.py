"""The emulators' libdevice against `math`, identities, and results worked out from the bits."""

import math

import numpy as np
import pytest

from tilec.emulator.libdevice import LIBDEVICE
from tilec.language.extra.libdevice import OVERLOADS

pytestmark = pytest.mark.filterwarnings("error")
f32, f64, i32, i64 = np.float32, np.float64, np.int32, np.int64
MODES = ("rn", "rz", "rd", "ru")


def call(name, *operands):
    result = LIBDEVICE[f"__nv_{name}"](*map(np.asarray, operands))
    assert isinstance(result, np.ndarray)
    return result


@pytest.mark.parametrize(
    "name", ["sin", "tanh", "asin", "atanh", "log1p", "expm1", "cbrt", "erf", "erfc", "lgamma", "floor", "exp2"]
)
@pytest.mark.parametrize("suffix, dtype", [("f", f32), ("", f64)])
def test_real_functions_match_math_and_keep_their_type(name, suffix, dtype):
    x = np.array([[0.125, 0.5], [0.75, 0.875]], dtype)
    got = call(name + suffix, x)
    assert got.dtype == dtype and call(name + suffix, x[0, 0]) == pytest.approx(got[0, 0])
    np.testing.assert_allclose(got.ravel(), [getattr(math, name)(v) for v in x.ravel()], rtol=32 * np.finfo(dtype).eps)


@pytest.mark.parametrize("function, inverse", [("erf", "erfinv"), ("erfc", "erfcinv"), ("normcdf", "normcdfinv")])
def test_inverses(function, inverse):
    y = np.array([1e-20, 1e-5, 0.3, 0.7, 0.999])
    np.testing.assert_allclose(call(function, call(inverse, y)), y, rtol=1e-12)
    assert np.isnan(call(inverse, np.array([-3, 3, np.nan]))).all()


def test_bessel_functions_satisfy_their_identities():
    x, step = np.array([0.5, 3.0, 40.0]), 1e-6
    np.testing.assert_allclose(call("j1", x) * call("y0", x) - call("j0", x) * call("y1", x), 2 / (np.pi * x))
    np.testing.assert_allclose(call("jn", i32(2), x), 2 / x * call("j1", x) - call("j0", x))
    slope = (call("cyl_bessel_i0", x + step) - call("cyl_bessel_i0", x - step)) / (2 * step)
    np.testing.assert_allclose(call("cyl_bessel_i1", x), slope, rtol=1e-6)


def test_erfcx_is_continuous_where_its_method_changes():
    assert call("erfcx", 25.0) == pytest.approx(math.exp(625) * math.erfc(25), rel=1e-12)


@pytest.mark.parametrize(
    "name, operands, expected",
    [
        ("roundf", [f32(-2.5)], f32(-3)),
        ("rintf", [f32(-2.5)], f32(-2)),
        ("llround", [2.5], i64(3)),
        ("tgamma", [0.0], f64(np.inf)),
        ("remainder", [7.0, 4.0], f64(-1)),
        ("sinpif", [f32(1e6 + 1.5)], f32(-1)),
        ("cospi", [2.5], f64(0)),
        ("powif", [f32(-2), i32(-3)], f32(-0.125)),
        ("ldexpf", [f32(3), i32(4)], f32(48)),
        ("norm3df", [f32(2), f32(3), f32(6)], f32(7)),
        ("ilogbf", [f32(0.3)], i32(-2)),
        ("ilogb", [0.0], i32(-(2**31))),
        ("isnanf", [f32(np.nan)], i32(1)),
        ("signbitd", [-0.0], i32(1)),
        ("saturatef", [f32(np.nan)], f32(0)),
        ("nextafterf", [f32(1), f32(2)], f32(1 + 2**-23)),
        ("clz", [i32(-1)], i32(0)),
        ("clzll", [i64(1)], i32(63)),
        ("popc", [i32(-1)], i32(32)),
        ("ffsll", [i64(-(2**63))], i32(64)),
        ("brev", [i32(1)], i32(-(2**31))),
        ("mulhi", [i32(-1), i32(2)], i32(-1)),
        ("umulhi", [i32(-1), i32(-1)], i32(-2)),
        ("umul64hi", [i64(-1), i64(2)], i64(1)),
        ("mul24", [i32(0x1FFFFFF), i32(5)], i32(-5)),
        ("uhadd", [i32(-1), i32(1)], i32(-(2**31))),
        ("rhadd", [i32(2**31 - 1), i32(2**31 - 2)], i32(2**31 - 1)),
        ("sad", [i32(-3), i32(4), i32(1)], i32(8)),
        ("byte_perm", [i32(0x33221100), i32(0x77665544), i32(0x1740)], i32(0x11774400)),
        ("float_as_int", [f32(1)], i32(0x3F800000)),
        ("hiloint2double", [i32(0x3FF00000), i32(-(2**31))], f64(1 + 2**-21)),
        ("double2hiint", [-2.0], i32(-(2**30))),
        ("float2uint_rz", [f32(1e20)], i32(-1)),
        ("uint2float_rn", [i32(-1)], f32(2**32)),
    ],
)
def test_known_values(name, operands, expected):
    got = call(name, *operands)
    assert got == expected and got.dtype == expected.dtype


@pytest.mark.parametrize(
    "name, operands, expected",
    [
        ("fadd", [f32(-1), f32(-(2**-30))], [-1, -1, -1 - 2**-23, -1]),
        ("dadd", [1.0, 2.0**-80], [1, 1, 1, 1 + 2**-52]),
        ("fmul", [f32(3e38), f32(2)], [np.inf, np.finfo(f32).max, np.finfo(f32).max, np.inf]),
        ("fdiv", [f32(1), f32(0)], [np.inf] * 4),
        ("fsqrt", [f32(1 + 2**-23)], [1, 1, 1, 1 + 2**-23]),
        ("dsqrt", [2.25], [1.5] * 4),
        ("fmaf", [f32(2**-20), f32(-(2**-20)), f32(1)], [1, 1 - 2**-24, 1 - 2**-24, 1]),
        ("float2int", [f32(-2.5)], [-2, -2, -3, -2]),
        ("ull2float", [i64(-1)], [2**64, 2**64 - 2**40, 2**64 - 2**40, 2**64]),
        ("double2float", [1e-60], [0, 0, 0, 2**-149]),
    ],
)
def test_rounding_modes(name, operands, expected):
    assert [call(f"{name}_{mode}", *operands).item() for mode in MODES] == expected


def test_every_function_of_the_language_is_here_with_its_signature():
    def held_as(dtype):
        return np.dtype(f"{'i' if dtype.is_int() else 'f'}{max(dtype.primitive_bitwidth, 32) // 8}")

    for symbol, parameters, result in (overload for overloads in OVERLOADS.values() for overload in overloads):
        got = LIBDEVICE[symbol](*(np.array([[0, 1], [-2, 3]], held_as(dtype)) for dtype in parameters))
        assert (got.shape, got.dtype) == ((2, 2), held_as(result)), symbol

"""An operator has one meaning: NumPy's, whether the compiler folds it or a thread computes it."""

import itertools

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import BF16, E4M3, E5M2, assert_equal, case_id, on_hopper

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOAT_EDGES = (0.0, -0.0, 1.0, -1.5, 2.5, 6e-8, 1e-40, 65504.0, -3e38, np.inf, -np.inf, np.nan)


def assert_same_bits(found, expected, context=""):
    """Any NaN does for any other."""
    assert_equal(found, expected, context)
    is_number = found == found
    assert_equal(np.signbit(found.astype(np.float64))[is_number], np.signbit(expected.astype(np.float64))[is_number])


@tilec.jit
def integer_results(a, b):
    divisor, shift = tl.where((b == 0) | (b + 1 == 0), 3, b), b & 7
    return (
        *(a + b, a - b, a * b, a // divisor, a % divisor, a << shift, a >> shift, a & b, a | b, a ^ b, ~a),
        *(tl.abs(a), tl.minimum(a, b), tl.maximum(a, b), a < b, a >= b, a == b),
    )


def integer_reference(a, b):
    divisor, shift = np.where((b == 0) | (~b == 0), 3, b), b & 7
    remainder = np.fmod(a, divisor)
    return [
        *(a + b, a - b, a * b, (a - remainder) // divisor, remainder, a << shift, a >> shift, a & b, a | b, a ^ b, ~a),
        *(np.abs(a), np.minimum(a, b), np.maximum(a, b), a < b, a >= b, a == b),
    ]


@tilec.jit
def float_results(a, b):
    # Adding one hides which zero a minimum or a maximum picks.
    extremes = tl.minimum(a, b).to(a.dtype) + 1, tl.maximum(a, b, tl.PropagateNan.ALL).to(a.dtype) + 1
    return a + b, a - b, a * b, tl.abs(a), *extremes, tl.where(a < b, a, b), a >= b, a == b, a != b


def float_reference(a, b):
    extremes = np.fmin(a, b) + a.dtype.type(1), np.maximum(a, b) + a.dtype.type(1)
    return [a + b, a - b, a * b, np.abs(a), *extremes, np.where(a < b, a, b), a >= b, a == b, a != b]


@tilec.jit
def apply(out, a, b, N: tl.constexpr, RESULTS: tl.constexpr, CONSTANTS: tl.constexpr):
    """To tiles from memory, and then to constants, whose results go after the tiles' in each row."""
    at, pitch = tl.arange(0, N), N + len(CONSTANTS)
    for row, result in enumerate(RESULTS(tl.load(a + at), tl.load(b + at))):
        tl.store(out + row * pitch + at, result)
    for column, (x, y) in enumerate(CONSTANTS):
        for row, result in enumerate(RESULTS(tl.full((), x, a.dtype.element_ty), tl.full((), y, a.dtype.element_ty))):
            tl.store(out + row * pitch + N + column, result)


def check(results, reference, edges, folded):
    pairs = np.array([*itertools.product(edges, edges), *((edges[i], edges[j]) for i, j in folded)], edges.dtype)
    a, b = pairs.T.copy()
    expected = np.array([result.astype(edges.dtype) for result in reference(a, b)])
    out, constants = np.zeros_like(expected), tuple((edges[i].item(), edges[j].item()) for i, j in folded)
    apply[(1,)](out, a, b, len(edges) ** 2, results, constants, num_warps=8)
    assert_same_bits(out, expected)


def check_integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = np.array([low, high, high // 2 + 1, 7, 0, 1, low + 2 if low else 2, -7 if low else high - 6], dtype)
    check(integer_results, integer_reference, edges, [(0, 3), (7, 1)])


@pytest.mark.parametrize("dtype", [np.int8, np.uint32], ids=case_id)
def test_integers(backend, dtype):
    check_integers(dtype)


@on_hopper
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.int64, np.uint64], ids=case_id)
def test_integers_of_the_other_widths(backend, dtype):
    check_integers(dtype)


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32, np.float64], ids=case_id)
def test_floats(backend, dtype):
    check(float_results, float_reference, np.array(FLOAT_EDGES).astype(dtype), [(1, 0), (7, 7), (11, 3)])


@tilec.jit
def convert(targets, sources, N: tl.constexpr):
    at = tl.arange(0, N)
    for target, source in zip(targets, sources):
        tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty))


def converted(*conversions):
    sources, targets = zip(*((source, np.zeros(len(source), dtype)) for source, dtype in conversions))
    convert[(1,)](targets, sources, len(sources[0]), num_warps=16)
    return targets


def test_floats_saturate_as_integers(backend):
    x = np.array([*FLOAT_EDGES, 127.9, -128.9, 255.5, 2.0**31, -(2.0**31) - 512, 2.0**32, 2.0**63, 2.0**64])
    pairs = [(np.float32, np.int8), (np.float16, np.uint8), (BF16, np.int32), (np.float64, np.uint32)]
    pairs += [(np.float32, np.int64), (np.float64, np.uint64), (np.float16, np.int16)]
    for (source, dtype), found in zip(pairs, converted(*((x.astype(source), dtype) for source, dtype in pairs))):
        wide = {np.int8: np.int16, np.uint8: np.uint16}.get(dtype, dtype)  # As in Triton, a byte is cut from 16 bits.
        limits, numbers = np.iinfo(wide), np.nan_to_num(x.astype(source).astype(np.float64))
        expected = np.array([min(max(int(number), limits.min), limits.max) for number in numbers], wide)
        assert found.tolist() == expected.astype(dtype).tolist(), (source, dtype)


def test_what_the_instructions_get_wrong_at_the_edges(backend):
    @tilec.jit
    def edges(whole, real, short, count, x):
        tl.store(whole, -tl.load(short))
        tl.store(whole + 1, tl.abs(tl.load(short)))
        tl.store(whole + 2, tl.load(count) >> tl.load(count))
        tl.store(real, tl.div_rn(tl.load(x), tl.load(x)))
        tl.store(real + 1, tl.exp(tl.load(x + 1)))

    whole, real = np.ones(3, np.int64), np.zeros(2, np.float32)
    edges[(1,)](whole, real, np.int16([-32768]), np.int64([2**40]), np.float32([1e-44, -100]))
    assert_equal(whole, [-32768, -32768, 0])
    assert_equal(real, np.float32([1, np.exp(-100)]))


def test_narrowing_rounds_once(backend):
    """Each lies just past a tie, which a first rounding to fp32 would turn into the tie."""
    wide = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-8 + 2.0**-40])
    whole = np.array([2**30 + 2**22 + 1, -(2**30 + 2**22 + 1)], np.int32)
    found = converted((wide, np.float16), (wide, BF16), (whole, BF16), (whole.astype(np.int64) << 20, BF16))
    assert_equal(found[0], [1 + 2.0**-10, 1 + 2.0**-8])
    assert_equal(found[1], [1, 1 + 2.0**-7])
    assert_equal(found[2], [2**30 + 2**23, -(2**30 + 2**23)])
    assert_equal(found[3], [2**50 + 2**43, -(2**50 + 2**43)])
    huge = np.array([2**62 + 2**54 + 1, -(2**62 + 2**54 + 1)], np.int64)
    signed, unsigned = converted((huge, BF16), (np.uint64([2**63 + 2**55 + 1, 2**63 + 2**55]), BF16))
    assert_equal(signed, [2.0**62 + 2.0**55, -(2.0**62 + 2.0**55)])
    assert_equal(unsigned, [2.0**63 + 2.0**56, 2.0**63])


@pytest.mark.parametrize("by_way_of", [tl.int32, tl.float64], ids=str)
def test_llvm_does_not_merge_the_conversions_that_round_once(by_way_of, monkeypatch):
    """The simulator stops before LLVM, so this reads the PTX."""

    @tilec.jit
    def narrow(out, x, TYPE: tl.constexpr):
        tl.store(out, tl.load(x).to(TYPE).to(tl.bfloat16))

    monkeypatch.setenv("TILEC_TARGET", "sm_80")
    ptx = narrow.warmup(tl.bfloat16, tl.int32, by_way_of, grid=(1,)).asm["ptx"]
    assert "cvt.rn.f64.s32" in ptx and "cvt.rn.f32.s32" not in ptx


@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=case_id)
def test_fp8_widens_exactly_and_narrows_to_nearest_even(backend, fp8):
    every = np.arange(256, dtype=np.uint8).view(fp8).repeat(4)
    finite = np.unique(every[np.isfinite(every)].astype(np.float32))
    ties, largest = (finite[1:] + finite[:-1]) / 2, finite[-1]
    near = np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    near = np.resize(np.append(np.float32([np.inf, -np.inf, np.nan, -0.0, 1e-30, largest * 1.2]), near), 1024)
    found = converted((every, np.float16), (every, BF16), (every, np.float32), (near, fp8), (near.astype(BF16), fp8))
    for widened in found[:3]:
        assert_same_bits(widened, every.astype(np.float32), widened.dtype)
    assert_same_bits(found[3], near.clip(-largest, largest).astype(fp8))
    assert_same_bits(found[4], near.astype(BF16).astype(np.float32).clip(-largest, largest).astype(fp8))


def test_fp64_rounds_to_fp8_once(backend):
    just_past_a_tie = np.array([400.0, -400.0]) * (1 + 2.0**-40)
    (found,) = converted((just_past_a_tie, E4M3))
    assert found.astype(np.float32).tolist() == [416, -416]


def test_functions(backend):
    @tilec.jit
    def functions(out, x):
        at = tl.arange(0, 32)
        a = tl.load(x + at)
        results = tl.exp(a), tl.exp2(a), tl.log(a), tl.sqrt(a), tl.rsqrt(a), tl.floor(a), tl.ceil(a), 3 / a, a % 1.5
        for row, result in enumerate(results):
            tl.store(out + row * 32 + at, result)

    x = np.append([0.0, -0.0, np.inf, -np.inf, np.nan], np.linspace(-4, 4, 27)).astype(np.float32)
    out, a = np.zeros((9, 32), np.float32), x.astype(np.float64)
    functions[(1,)](out, x, num_warps=1)
    expected = [np.exp(a), np.exp2(a), np.log(a), np.sqrt(a), 1 / np.sqrt(a), np.floor(a), np.ceil(a), 3 / a]
    np.testing.assert_allclose(out, [*expected, np.fmod(a, 1.5)], rtol=1e-6)


def test_the_low_bits_of_a_float_are_stored_as_bits(backend):
    @tilec.jit
    def low_bits(x, out, sums, WHOLE: tl.constexpr):
        at = tl.arange(0, 128)
        tile = tl.load(x + at)
        tl.store(out + at, (tile + tile).to(WHOLE, bitcast=True))
        tl.store(sums, tl.sum(tile))

    for real, whole, low in (
        (np.float64, tl.int64, np.int32),
        (np.float32, tl.int32, np.int16),
        (np.float16, tl.int16, np.int8),
    ):
        x, out, sums = np.arange(-70, 58).astype(real) * real(0.25), np.zeros(128, low), np.zeros(1, real)
        compiled = low_bits[(1,)](x, out, sums, whole)
        assert_equal(out, (x + x).view(whole.numpy).astype(low))
        assert sums[0] == -208
        assert backend == "interp" or "F2I" not in compiled.asm["sass"]

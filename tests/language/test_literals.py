"""Python's numbers keep all their digits beside 64-bit types."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.language.extra import libdevice

X = np.array([0.1, 0.7, -2.5, 1e-3])
TENTH = tl.constexpr(0.1)
TABLE = tuple(0.1 * n for n in range(400))


@tilec.jit
def times(x, factor=0.3):
    return x * factor


@tilec.jit
def beside_doubles(x, out, flag, C: tl.constexpr):
    i = tl.arange(0, 4)
    v, local, joined = tl.load(x + i), 0.1, 0.3
    if flag > 2:
        joined = tl.load(x)
    results = (
        v == 0.1,
        v > TENTH,
        tl.maximum(v, C),
        tl.minimum(0.3, v),
        tl.clamp(v, 0.2, 0.6),
        tl.clamp(v * 0, 16777217, 3e10),
        tl.fma(v * 0, 0.3, 0.1),
        tl.load(x + i, mask=i < 1, other=C),
        tl.cast(0.1, tl.float64),
        tl.full((4,), local, tl.float64),
        v * local,
        v * (-local / 3),
        times(v),
        joined,
        tl.where(i < 1, 0.1, tl.where(i < 2, 0.2, C)),
        0.1 if flag > 2 else 0.2,
        libdevice.fmax(v, local),
        v * tl.cast(0.1, tl.float32),
        v * tl.full((), local, tl.float32),
        v.to(tl.float32) * local,
    )
    for row in tl.static_range(len(results)):
        tl.store(out + 4 * row + i, results[row])


def test_floats_beside_doubles(backend):
    single = np.float32(0.1)
    expected = [X == 0.1, X > 0.1, np.maximum(X, 0.3), np.minimum(X, 0.3), np.clip(X, 0.2, 0.6), 16777217, 0.1]
    expected += [[0.1, 0.3, 0.3, 0.3], 0.1, 0.1, X * 0.1, X * (-0.1 / 3), X * 0.3, 0.3]
    expected += [[0.1, 0.2, 0.3, 0.3], 0.2, np.maximum(X, 0.1), X * single, X * single, X.astype("f4") * single]
    out = np.zeros((len(expected), 4))
    beside_doubles[(1,)](X, out, 2, 0.3)
    assert out.tolist() == [np.broadcast_to(row, 4).astype(float).tolist() for row in expected]


def test_floats_that_are_written_to_doubles(backend):
    @tilec.jit
    def write(out):
        tl.store(out, 0.1)
        tl.atomic_add(out + 1, 0.1)
        tl.atomic_max(out + 2, 0.1)
        tl.atomic_xchg(out + 3, 0.1)
        tl.atomic_cas(out + 4, 0.7, 0.1)
        tl.make_tensor_descriptor(out + 6, [2], [1], [2]).store([0], 0.1)
        tl.store(tl.make_block_ptr(out + 5, [1], [1], [0], [1], [0]), 0.1)

    out = np.array([0, 0, 0, 0, 0.7, 0, 0, 0])
    write[(1,)](out)
    assert out.tolist() == [0.1] * 8


def test_large_numbers_beside_64_bit_integers(backend):
    @tilec.jit
    def kernel(x, out):
        v = tl.load(x)
        results = (
            tl.clamp(v, -1, 3_000_000_000),
            tl.maximum(v, 2**53 + 1),
            tl.where(v < 3_000_000_000, v * 0 + (2**62 + 1), v),
            tl.load(x, mask=v > 0, other=-(2**63)),
            tl.fma(v, 2**32 - 1, 2**40 + 1),
            tl.full((), 1e15 + 1, tl.int64),
            tl.cast(2**64 - 3, tl.uint64) >> 1,
        )
        for row in tl.static_range(len(results)):
            tl.store(out + row, results[row])

    out = np.zeros(7, np.int64)
    kernel[(1,)](np.array([-5]), out)
    assert out.tolist() == [-1, 2**53 + 1, 2**62 + 1, -(2**63), 2**40 + 6 - 5 * 2**32, 10**15 + 1, 2**63 - 2]


def test_a_long_table_of_constants(monkeypatch):
    @tilec.jit
    def look_up(out):
        i, found = tl.arange(0, 4), 0.0
        for n in tl.static_range(len(TABLE)):
            found = tl.where(i * 133 == n, TABLE[n], found)
        tl.store(out + i, found)

    monkeypatch.setenv("TILEC_BACKEND", "interp")
    look_up[(1,)](out := np.zeros(4))
    assert tuple(out) == TABLE[::133]


def test_libdevice_does_not_cut_a_wide_integer_short(type_of):
    with pytest.raises(tilec.CompilationError, match="ldexp takes"):
        type_of("libdevice.ldexp(x, 2**32 + 1)", x=X)

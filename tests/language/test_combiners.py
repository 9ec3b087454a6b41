"""Scalar functions that assert, or that make a tile only for its type."""

import numpy as np
import pytest

import tilec
import tilec.language as tl


@tilec.jit
def checked_add(a, b):
    if a > 0:
        assert b < 50, "too large"
    else:
        assert b > -50, "too small"
    return a + b if (tl.zeros((1,), tl.int1) + a).dtype.is_int() else a


@tilec.jit(debug=True)
def combine(out, x, HOW: tl.constexpr):
    i = tl.arange(0, 40)
    tile = tl.load(x + i)
    if HOW == "reduce":
        result = tl.reduce(tile, 0, checked_add)
    elif HOW == "scan":
        result = tl.associative_scan(tile, 0, checked_add)
    else:
        result = tl.map_elementwise(checked_add, tile, tile)
    tl.store(out + i, result)


@pytest.mark.parametrize(("how", "last"), [("reduce", 40), ("scan", 40), ("map", 2)])
def test_assertions_that_hold(backend, how, last):
    out = np.zeros(40, np.int32)
    combine[(1,)](out, np.ones(40, np.int32), how)
    assert out[-1] == last


@pytest.mark.parametrize("how", ["reduce", "scan", "map"])
@pytest.mark.parametrize("where", ["interp", "sim"])
@pytest.mark.parametrize(("value", "message"), [(60, "too large"), (-60, "too small")])
def test_only_the_arm_that_is_taken_asserts(monkeypatch, how, where, value, message):
    monkeypatch.setenv("TILEC_BACKEND", where)
    with pytest.raises(tilec.KernelFault, match=message):
        combine[(1,)](np.zeros(40, np.int32), np.full(40, value, np.int32), how)


def test_a_tile_that_counts_is_refused(type_of):
    @tilec.jit
    def uses_a_tile(a, b):
        return a + b + tl.sum(tl.arange(0, 4))

    with pytest.raises(tilec.CompilationError, match="a combiner can only compute with scalars"):
        type_of("tl.reduce(x, 0, f)", x=np.zeros(8, np.int32), f=uses_a_tile)

"""Data whose results are exact, and marks for the tests that need only some backends."""

import ml_dtypes
import numpy as np
import pytest

import tilec
import tilec.language as tl

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2

on_hopper = pytest.mark.parametrize(
    "backend", ["sim-sm_90a", pytest.param("cuda-sm_90a", marks=pytest.mark.gpu)], indirect=True
)
"""For what sm_80 lacks, or lowers just as Hopper does."""


@tilec.jit
def row_major(M: tl.constexpr, N: tl.constexpr):
    return tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]


def small_integers(rng, shape, dtype):
    """Every type holds these, and any sum of their products is exact."""
    return rng.integers(-3, 4, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def element_strides(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def assert_equal(found, expected, context=""):
    """Exactly. NumPy's own comparison does not know the NaNs of bf16 and fp8."""
    found, expected = (x.astype(np.float64) if x.dtype.kind in "Vf" else x for x in map(np.asarray, (found, expected)))
    np.testing.assert_array_equal(found, expected, err_msg=str(context))


def case_id(value):
    """Short ids for shapes, types and options."""
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    if isinstance(value, dict):
        return ",".join(f"{name}={item}" for name, item in value.items()) or "default"
    return getattr(value, "__name__", None)


def says(compiled, text):
    return any(text in remark for remark in compiled.remarks)

"""Random operands, and a comparison whose tolerance follows the result's type."""

import ml_dtypes
import numpy as np
import pytest

TOLERANCES = {np.float32: 2e-5, np.float16: 2e-3, ml_dtypes.bfloat16: 1.6e-2}


@pytest.fixture
def normal(rng):
    return lambda *shape, dtype=np.float16: rng.standard_normal(shape).astype(dtype)


@pytest.fixture
def assert_close():
    def compare(got, exact):
        assert got.shape == exact.shape
        allowed = TOLERANCES[got.dtype.type] * np.abs(exact).max(axis=-1, keepdims=True, initial=0)
        assert (np.abs(got.astype(np.float64) - exact) <= allowed).all()

    return compare


@pytest.fixture
def interp(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    monkeypatch.setenv("TILEC_TARGET", "sm_90a")

"""fp32 division, which takes a different form for each thing that is known of the divisor."""

import ml_dtypes
import numpy as np
import pytest

import tilec
import tilec.language as tl

TWO_TO_THE_24 = "0f4B800000"
DIVISORS = [0, 1e-45, 3e-40, 1.2e-38, 3e-38, 1e-30, -3, 7e37, 9e37, -3e38, np.inf, np.nan]


@tilec.jit
def divide_rows(x, by, out, FORM: tl.constexpr):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    row, divisor = tl.load(x + at), tl.load(by + tl.program_id(0))
    if FORM == "each":
        divisor = tl.load(by + at // 2048 + tl.arange(0, 2048) * 0)
    elif FORM == "streamed":
        row = -row
    elif FORM == "root":
        divisor = tl.sqrt(divisor)
    elif FORM == "floored":
        divisor = tl.maximum(divisor, 1e-12)
    elif FORM == "barely floored":
        divisor = tl.maximum(divisor, tl.full((), 1e-44, tl.float32))
    elif FORM == "shifted":
        divisor = divisor + 1e-12
    elif FORM == "size":
        divisor = tl.abs(divisor) + 1e-12
    elif FORM == "half":
        divisor = divisor.to(tl.float16).to(tl.float32)
    elif FORM == "brain":
        divisor = divisor.to(tl.bfloat16).to(tl.float32)
    tl.store(out + at, row / divisor)


FORMS = {
    **dict.fromkeys(("held", "each"), (lambda d: d, True)),
    "streamed": (np.negative, True),
    "root": (np.sqrt, False),
    "floored": (lambda d: np.fmax(d, np.float32(1e-12)), False),
    "barely floored": (lambda d: np.fmax(d, np.float32(1e-44)), True),
    "shifted": (lambda d: d + np.float32(1e-12), True),
    "size": (lambda d: abs(d) + np.float32(1e-12), False),
    "half": (lambda d: d.astype(np.float16), False),
    "brain": (lambda d: d.astype(ml_dtypes.bfloat16), True),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_right_from_subnormal_to_infinite_divisors(backend, rng, form):
    divisor_of, may_be_subnormal = FORMS[form]
    by = np.array(DIVISORS, np.float32)
    with np.errstate(all="ignore"):
        x = (rng.uniform(-1, 1, (len(by), 2048)) * 10.0 ** rng.integers(-44, 39, (len(by), 2048))).astype(np.float32)
        x[:, :3] = 0, np.inf, 3e38
        expected = (x / divisor_of(by).astype(np.float64)[:, None]).astype(np.float32)
    compiled = divide_rows[(len(by),)](x, by, out := np.zeros_like(x), form, num_warps=2, planning="given")
    np.testing.assert_allclose(out, expected, rtol=5e-7, atol=3e-45)
    assert any(text in compiled.asm["ptx"] for text in ("div.full", TWO_TO_THE_24)) == may_be_subnormal

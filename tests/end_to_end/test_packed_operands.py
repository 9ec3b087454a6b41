"""Weights that are addressed as `k // 2` or `k // 8`, and scales that many rows share."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import BF16, assert_equal, on_hopper, product, small_integers


@tilec.jit
def dequantised(
    a, codes, scales, out, K, first, code_row, code_column,
    M: tl.constexpr, PACK: tl.constexpr, GROUP: tl.constexpr, SPELLING: tl.constexpr,
):  # fmt: skip
    rows, columns, step = tl.arange(0, M)[:, None], tl.arange(0, 64)[None, :], tl.arange(0, 64)
    total, advancing = tl.zeros((M, 64), tl.float32), codes + step[:, None] // PACK * code_row + columns * code_column
    for start in range(0, K, 64):
        k = start + step
        index = (first + k)[:, None]
        if SPELLING == "advancing":
            at = advancing
        else:
            word = index >> (PACK.bit_length() - 1) if SPELLING == "shift" else index // PACK
            at = codes + word * code_row + columns * code_column
        weights = tl.load(at, k[:, None] < K, 0) >> (index % PACK * 4) & 15
        scale = tl.load(scales + k[:, None] // GROUP * 64 + columns, k[:, None] < K, 0)
        total += tl.dot(tl.load(a + rows * K + k[None, :], k[None, :] < K, 0), scale * (weights - 8).to(tl.int8))
        advancing += 64 // PACK * code_row
    tl.store(out + rows * 64 + columns, total)


@pytest.mark.parametrize(
    "rows, pack, group, spelling, order, depth, first",
    [
        (64, 2, 128, "quotient", "F", 256, 0),
        (16, 2, 32, "advancing", "F", 208, 0),
        (16, 8, 64, "quotient", "C", 256, 16),
        (128, 8, 16, "shift", "C", 192, 0),
        (32, 2, 128, "shift", "C", 256, 16),
        (64, 2, 128, "quotient", "F", 256, 3),  # The runs do not start with the tile.
        (64, 8, 128, "quotient", "C", 250, 0),  # Nor does the mask end with a run.
    ],
)
def test_packed_weights(backend, rng, rows, pack, group, spelling, order, depth, first):
    a, scales = small_integers(rng, (rows, depth), np.float16), small_integers(rng, (16, 64), np.float16)
    nibbles = rng.integers(0, 16, (512, 64))
    words = sum(nibbles[place::pack] << 4 * place for place in range(pack))
    codes = words.astype(np.uint8 if pack == 2 else np.int32, order=order)
    out, strides = np.zeros((rows, 64), np.float32), [stride // codes.itemsize for stride in codes.strides]
    compiled = dequantised[(1,)](a, codes, scales, out, depth, first, *strides, rows, pack, group, spelling)
    assert_equal(out, product(a, (nibbles[first : first + depth] - 8) * scales.repeat(group, 0)[:depth]))
    if backend != "interp" and first % 16 == 0 == depth % 16:
        said = " ".join(compiled.remarks)
        assert f"repeated {pack} x 1" in said and "A from registers" in said and "1 byte at a time" not in said


@tilec.jit
def scaled_in_fp32(codes, scales, identity, out, ZERO: tl.constexpr, MASK: tl.constexpr):
    i = tl.arange(0, 16)
    at = i[:, None] * 16 + i[None, :]
    weights = ((tl.load(codes + at) & MASK).to(tl.float32) - ZERO) * tl.load(scales + i)[:, None].to(tl.float32)
    tl.store(out + at, tl.dot(weights.to(identity.dtype.element_ty), tl.load(identity + at)))


@on_hopper
@pytest.mark.parametrize(
    "dtype, scale_type, zero, mask, is_narrowed",
    [
        (BF16, BF16, 8, 15, True),
        (np.float16, np.float16, -300, 255, True),
        (BF16, BF16, -300, 255, False),  # bf16 lacks 301.
        (BF16, BF16, 7.3, 15, False),
        (BF16, np.float16, 8, 15, False),
    ],
)
def test_weights_are_scaled_in_16_bits_only_if_they_round_alike(
    backend, rng, dtype, scale_type, zero, mask, is_narrowed
):
    codes, scales = np.arange(256, dtype=np.uint8).reshape(16, 16), rng.normal(size=16).astype(scale_type)
    compiled = scaled_in_fp32[(1,)](codes, scales, np.eye(16, dtype=dtype), out := np.zeros((16, 16)), zero, mask)
    exact = ((codes & mask).astype(np.float32) - np.float32(zero)) * scales.astype(np.float32)[:, None]
    assert_equal(out, exact.astype(dtype))
    assert any("arithmetic: done in" in remark for remark in compiled.remarks) == is_narrowed

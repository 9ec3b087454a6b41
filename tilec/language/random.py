"""Counter-based random numbers: Philox-4x32 and 4x64 (Salmon et al., 2011). The streams equal Triton's."""

import math
from typing import Any

from tilec import dtypes
from tilec.errors import CompilationError
from tilec.language.arithmetic import maximum, where
from tilec.language.casts import bits_of, convert, reinterpret
from tilec.language.emitter import to_tensor
from tilec.language.math import cos, log, sin, sqrt, umulhi
from tilec.language.shapes import stretch_all
from tilec.language.values import Operand, constant_int, describe, tensor

ROUNDS = 10
_MULTIPLIERS = {32: (0xD2511F53, 0xCD9E8D57), 64: (0xD2E7470EE14C6C93, 0xCA5A826395121157)}
_KEY_STEPS = {32: (0x9E3779B9, 0xBB67AE85), 64: (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)}
# Just under 2**-31 and 2**-63, so that no product rounds up to 1.
_UNIT_SCALES = {32: (1 - 2.0**-24) * 2.0**-31, 64: (1 - 2.0**-23) * 2.0**-63}
Words = tuple[tensor, ...]


def _integer(x: Operand, what: str) -> tensor:
    value = to_tensor(x)
    if not value.dtype.is_int():
        raise CompilationError(f"{what} must be an integer, not {describe(value)}")
    return value


def _width(x: tensor) -> int:
    if not x.dtype.is_int() or x.dtype.primitive_bitwidth < 32:
        raise CompilationError(f"expected integers of 32 or 64 bits, not {x.dtype}")
    return x.dtype.primitive_bitwidth


def philox_impl(
    c0: Operand, c1: Operand, c2: Operand, c3: Operand, k0: Operand, k1: Operand, n_rounds: int = ROUNDS
) -> Words:
    """The Philox rounds on four unsigned counter words and two key words."""
    bits = _width(to_tensor(c0))
    (m0, m1), (step0, step1) = _MULTIPLIERS[bits], _KEY_STEPS[bits]
    for _ in range(constant_int(n_rounds, "n_rounds")):
        c0, c1, c2, c3 = umulhi(c2, m1) ^ c1 ^ k0, c2 * m1, umulhi(c0, m0) ^ c3 ^ k1, c0 * m0
        k0, k1 = k0 + step0, k1 + step1
    return tuple(stretch_all(*map(to_tensor, (c0, c1, c2, c3))))


def philox(seed: Operand, c0: Operand, c1: Operand, c2: Operand, c3: Operand, n_rounds: int = ROUNDS) -> Words:
    """Four random words for a seed and four counter words of 32 or 64 bits."""
    key = convert(_integer(seed, "the seed"), dtypes.uint64)
    word = dtypes.integer(_width(to_tensor(c0)), signed=False)
    c0, c1, c2, c3 = (reinterpret(to_tensor(counter), word) for counter in (c0, c1, c2, c3))
    high = key >> 32 if word == dtypes.uint32 else to_tensor(0)
    return philox_impl(c0, c1, c2, c3, convert(key, word), convert(high, word), n_rounds)


def randint4x(seed: Operand, offset: Operand, n_rounds: int = ROUNDS) -> Words:
    """Four tiles of random uint32, one value for each offset. It costs the same as `randint`."""
    counter = _integer(offset, "the offset")
    high = convert(counter >> 32, dtypes.uint32) if counter.dtype.primitive_bitwidth == 64 else 0
    return philox(seed, convert(counter, dtypes.uint32), high, 0, 0, n_rounds)


def randint(seed: Operand, offset: Operand, n_rounds: int = ROUNDS) -> tensor:
    """A random uint32 for each offset."""
    return randint4x(seed, offset, n_rounds)[0]


def uint_to_uniform_float(x: Operand) -> Any:
    """Maps random integers of 32 or 64 bits to fp32 in [0, 1)."""
    scale, signed = _UNIT_SCALES[_width(to_tensor(x))], bits_of(to_tensor(x))
    return where(signed < 0, ~signed, signed) * scale


def rand(seed: Operand, offset: Operand, n_rounds: int = ROUNDS) -> Any:
    """A uniform fp32 in [0, 1) for each offset."""
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


def rand4x(seed: Operand, offsets: Operand, n_rounds: int = ROUNDS) -> Words:
    """Four tiles of uniform fp32 in [0, 1)."""
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


def pair_uniform_to_normal(u1: Operand, u2: Operand) -> Words:
    """Two standard normal values from two uniform ones, by the Box-Muller transform."""
    radius, angle = sqrt(-2.0 * log(maximum(u1, 1e-7))), math.tau * u2
    return radius * cos(angle), radius * sin(angle)


def randn(seed: Operand, offset: Operand, n_rounds: int = ROUNDS) -> tensor:
    """A standard normal fp32 for each offset."""
    return pair_uniform_to_normal(*rand4x(seed, offset, n_rounds)[:2])[0]


def randn4x(seed: Operand, offset: Operand, n_rounds: int = ROUNDS) -> Words:
    """Four tiles of standard normal fp32."""
    uniform = rand4x(seed, offset, n_rounds)
    return (*pair_uniform_to_normal(*uniform[:2]), *pair_uniform_to_normal(*uniform[2:]))

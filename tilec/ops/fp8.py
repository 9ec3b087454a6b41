"""A·Bᵀ in e4m3 with a scale for every 128 of K, dense and grouped, under DeepGEMM's names.

An fp8 operand is a pair of data and fp32 scales. Every product writes into `out`, which is bf16.
"""

from typing import Any

from tilec import LaunchError
from tilec.ops._grouped import Arguments, multiply
from tilec.ops._quantize import cast_to_fp8
from tilec.ops.dispatch import op

__all__ = [
    "gemm_fp8_fp8_bf16_nt",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "per_block_cast_to_fp8",
    "per_token_cast_to_fp8",
]

Scaled = tuple[Any, Any]


@op
def per_token_cast_to_fp8(x: Any) -> Scaled:
    """An `lhs` from (M, K) or (G, M, K). Each 1×128 has a scale; they are column-major, with M padded to 4."""
    return cast_to_fp8(x, per_row=True)


@op
def per_block_cast_to_fp8(x: Any) -> Scaled:
    """An `rhs` from (N, K) or (G, N, K). Each 128×128 has a scale."""
    return cast_to_fp8(x, per_row=False)


@op
def gemm_fp8_fp8_bf16_nt(lhs: Scaled, rhs: Scaled, out: Any) -> None:
    """(M, K) by (N, K) into (M, N). The scales are (M, K/128) and (⌈N/128⌉, K/128)."""
    multiply("dense", True, Arguments(*_pair("lhs", lhs), *_pair("rhs", rhs), out))


@op
def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(lhs: Scaled, rhs: Scaled, out: Any, m_indices: Any) -> None:
    """(M, K) by (G, N, K) into (M, N). Each 128 rows have the group of their first in `m_indices`; -1 skips them."""
    multiply("contiguous", True, Arguments(*_pair("lhs", lhs), *_pair("rhs", rhs), out, m_indices))


@op
def m_grouped_gemm_fp8_fp8_bf16_nt_masked(lhs: Scaled, rhs: Scaled, out: Any, masked_m: Any, expected_m: int) -> None:
    """(G, M, K) by (G, N, K) into (G, M, N), for the first `masked_m[g]` rows of each group.

    Only the device reads `masked_m`. `expected_m` is a typical count, and affects speed alone.
    """
    multiply("masked", True, Arguments(*_pair("lhs", lhs), *_pair("rhs", rhs), out, masked_m=masked_m), expected_m)


@op
def m_grouped_bf16_gemm_nt_contiguous(lhs: Any, rhs: Any, out: Any, m_indices: Any) -> None:
    """The contiguous product of bf16 arrays, with no scales and any K."""
    multiply("contiguous", False, Arguments(lhs, None, rhs, None, out, m_indices))


@op
def m_grouped_bf16_gemm_nt_masked(lhs: Any, rhs: Any, out: Any, masked_m: Any, expected_m: int) -> None:
    """The masked product of bf16 arrays, with no scales and any K."""
    multiply("masked", False, Arguments(lhs, None, rhs, None, out, masked_m=masked_m), expected_m)


def _pair(name: str, operand: Any) -> Scaled:
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        raise LaunchError(f"'{name}' must be a pair of e4m3 data and fp32 scales")
    return operand[0], operand[1]

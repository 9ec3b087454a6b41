"""The products and casts of `fp8`, as operators."""

from collections.abc import Callable
from typing import Any

import torch

from tilec.ops import fp8
from tilec.ops._operators.registration import define, operators, plain, route
from tilec.ops._quantize import cast_to_fp8
from tilec.ops.dispatch import through_torch
from tilec.ops.kernels.gemm import SCALE_SPAN


def _cast_like(x: Any, per_row: bool) -> tuple[Any, Any]:
    *groups, rows, depth = x.shape
    shape = (depth // SCALE_SPAN, (rows + 3) // 4 * 4) if per_row else (-(-rows // SCALE_SPAN), depth // SCALE_SPAN)
    scales = x.new_empty((*groups, *shape), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales.mT[..., :rows, :] if per_row else scales


def _grouped(name: str, lhs: Any, lhs_scales: Any, rhs: Any, rhs_scales: Any, out: Any, index: Any, rows: Any) -> None:
    pair = (lhs, rhs) if lhs_scales is None else ((lhs, lhs_scales), (rhs, rhs_scales))
    plain(getattr(fp8, name))(*pair, out, *(each for each in (index, rows) if each is not None))


def _zero(x: Any) -> Any:
    return x.new_zeros((), dtype=torch.float32)


def _grouped_route(name: str) -> Callable[..., None]:
    def multiply(
        lhs: Any, rhs: Any, out: Any, m_indices: Any = None, expected_m: Any = None, masked_m: Any = None
    ) -> None:
        tensors = [part for each in (lhs, rhs) for part in (each if isinstance(each, tuple | list) else (each, None))]
        with torch.no_grad():
            operators.grouped_gemm(name, *tensors, out, masked_m if m_indices is None else m_indices, expected_m)
        for each in tensors:
            if each is not None and each.requires_grad and torch.is_grad_enabled():
                out.add_(operators.grouped_gemm_input(each))

    multiply.__name__ = name
    return multiply


define("cast_to_fp8(Tensor x, bool per_row) -> (Tensor, Tensor)", cast_to_fp8, _cast_like)
define(
    "grouped_gemm(str name, Tensor lhs, Tensor? lhs_scales, Tensor rhs, Tensor? rhs_scales, Tensor(a!) out, "
    "Tensor? index, SymInt? expected_m) -> ()",
    _grouped,
    lambda *_: None,
)
# A zero that ties `out` to an input, so that asking for the input's gradient raises.
define("grouped_gemm_input(Tensor x) -> Tensor", _zero, _zero)
through_torch["per_token_cast_to_fp8"] = lambda x: operators.cast_to_fp8(x, True)
through_torch["per_block_cast_to_fp8"] = lambda x: operators.cast_to_fp8(x, False)
for _name in fp8.__all__:
    if "gemm" in _name:
        route(_grouped_route(_name))

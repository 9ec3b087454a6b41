"""Matrix products, packed weights and experts, as operators."""

from typing import Any

import torch

from tilec import JITFunction, LaunchError
from tilec.ops import _experts, _matmul, _packed, _row_gradients
from tilec.ops._operators.registration import autocast, define, into, like, operators, plain, refused, route
from tilec.ops.operands import float_type


def _multiply(a: Any, b: Any, bias: Any, epilogue: int | None, dtype: Any) -> Any:
    function = None if epilogue is None else JITFunction.by_number[epilogue]
    return _matmul.matmul_with(None, a, b, bias, function, None, dtype)


def _product_like(a: Any, b: Any, bias: Any, epilogue: int | None, dtype: Any) -> Any:
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), dtype=dtype)


def _matmul_backward(needed: Any, gradients: Any, a: Any, b: Any, bias: Any, epilogue: Any, dtype: Any) -> list[Any]:
    if epilogue is not None:
        return refused("matmul with an epilogue", needed, gradients, (a, b, bias))
    dbias = operators.sum_rows(gradients[0], bias) if needed[2] else None
    dy = gradients[0].to(a.dtype)
    if dy.stride(-1) != 1 and dy.stride(-2) != 1:  # As after a sum, whose gradient is a broadcast.
        dy = dy.contiguous()
    da = operators.matmul(dy, b.mT, None, None, None).sum_to_size(a.shape) if needed[0] else None
    if b.dim() == 2:
        a, dy = a.flatten(0, -2), dy.flatten(0, -2)
    return [da, operators.matmul(a.mT, dy, None, None, None).sum_to_size(b.shape) if needed[1] else None, dbias]


define(
    "matmul(Tensor a, Tensor b, Tensor? bias, int? epilogue, ScalarType? out_dtype) -> Tensor",
    _multiply,
    _product_like,
    _matmul_backward,
)
define(
    "sum_rows(Tensor x, Tensor like) -> Tensor",
    lambda x, vector: _row_gradients.sum_rows(x.contiguous(), vector),
    lambda x, vector: like(vector),
)
define(
    "pack_weights(Tensor weights, int bits, int group_size) -> (Tensor, Tensor)",
    lambda weights, bits, size: plain(_packed.pack_weights)(weights, bits=bits, group_size=size),
    lambda x, bits, size: (
        x.new_empty((x.shape[0], x.shape[1] * bits // 8), dtype=torch.uint8),
        x.new_empty((x.shape[0], x.shape[1] // size)),
    ),
)
define(
    "packed_matmul(Tensor a, Tensor packed, Tensor scales, Tensor? bias) -> Tensor",
    lambda a, packed, scales, bias: plain(_packed.packed_matmul)(a, packed, scales, bias=bias),
    lambda a, packed, *_: a.new_empty((*a.shape[:-1], packed.shape[0])),
)
define(
    "mixture_of_experts(Tensor x, Tensor gate_up, Tensor? gate_up_scales, Tensor down, Tensor? down_scales, "
    "Tensor experts, Tensor shares) -> Tensor",
    lambda x, *rest: plain(_experts.mixture_of_experts)(x, rest[:2], rest[2:4], *rest[4:]),
    like,
)


def _torch_type(dtype: Any) -> Any:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, float_type("out_dtype", dtype).numpy.name)


@route
def matmul(a: Any, b: Any, *, bias: Any = None, epilogue: Any = None, out: Any = None, out_dtype: Any = None) -> Any:
    if epilogue is not None and not isinstance(epilogue, JITFunction):
        raise LaunchError(f"'epilogue' must be a function under @tilec.jit, not {epilogue!r}")
    dtype = (None if out is None else out.dtype) if out_dtype is None else _torch_type(out_dtype)
    number = None if epilogue is None else epilogue.number
    return into(out, operators.matmul(*autocast(a, b), bias, number, dtype))


@route
def pack_weights(weights: Any, *, bits: int = 4, group_size: int = 128) -> Any:
    return operators.pack_weights(weights.detach(), bits, group_size)


@route
def packed_matmul(a: Any, packed: Any, scales: Any, *, bias: Any = None) -> Any:
    return operators.packed_matmul(*autocast(a), packed, scales, bias)


@route
def mixture_of_experts(x: Any, gate_up: Any, down: Any, experts: Any, shares: Any) -> Any:
    x, gate_up, down = autocast(x, gate_up, down)
    first, second = (each if isinstance(each, tuple | list) else (each, None) for each in (gate_up, down))
    return operators.mixture_of_experts(x, *first, *second, experts, shares)

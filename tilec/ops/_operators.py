"""The ops as PyTorch operators, `torch.ops.tilec.*`: their shapes on fake tensors, gradients and autocast."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from tilec import JITFunction, LaunchError
from tilec.ops import _attention, _cross_entropy, _decoding, _experts, _matmul, _packed, _row_gradients, _rows, fp8
from tilec.ops._quantize import cast_to_fp8
from tilec.ops.dispatch import Op, through_torch
from tilec.ops.kernels.gemm import SCALE_SPAN
from tilec.ops.operands import float_type

operators = torch.ops.tilec
_library = torch.library.Library("tilec", "FRAGMENT")
_plain = inspect.unwrap


def _define(schema: str, run: Op, fake: Op, backward: Op | None = None, saves_output: bool = False) -> None:
    """`backward` takes the gradients, the inputs and the outputs. With none, asking for a gradient raises."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilec::{name}", fake, lib=_library)
    if "!" in schema:
        return

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        kept = *inputs, *((output if isinstance(output, tuple) else (output,)) if saves_output else ())
        ctx.others = [None if isinstance(each, torch.Tensor) else each for each in kept]
        ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in kept))

    def differentiate(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        saved = [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others)]
        needed = ctx.needs_input_grad
        found = backward(needed, gradients, *saved) if backward else _refused(name, needed, gradients, saved)
        return (*found, *[None] * len(needed))[: len(needed)]

    torch.library.register_autograd(f"tilec::{name}", differentiate, setup_context=save, lib=_library)


def _refused(name: str, needed: Any, gradients: Any, inputs: Any) -> list[Any]:
    """An operator raises, and not this, so that a graph which never runs its backward pass still compiles."""
    return [operators.no_gradient(gradients[-1], x, name) if wanted else None for wanted, x in zip(needed, inputs)]


def _raise_for_gradient(gradient: Any, like: Any, name: str) -> Any:
    raise LaunchError(f"tilec.ops has no gradient for {name}; run it under torch.no_grad(), or detach its inputs")


def _like(x: Any, *_: Any) -> Any:
    return x.new_empty(x.shape)


def _dense(*tensors: Any) -> list[Any]:
    return [x if x is None else x.contiguous() for x in tensors]


def _autocast(*tensors: Any) -> list[Any]:
    kind = tensors[0].device.type
    if not torch.is_autocast_enabled(kind):
        return list(tensors)
    return [x.to(torch.get_autocast_dtype(kind)) if _is_castable(x) else x for x in tensors]


def _is_castable(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16, torch.float32)


def _route(function: Op) -> Op:
    """Takes the op of the same name when PyTorch must see a call."""

    def checked(*args: Any, **keywords: Any) -> Any:
        for name, value in (*zip(names, args), *keywords.items()):
            if type(value).__name__ in ("ndarray", "DeviceArray"):
                raise LaunchError(f"the arrays must be of one kind, but '{name}' is not a PyTorch tensor")
        return function(*args, **keywords)

    names = list(inspect.signature(function).parameters)
    through_torch[function.__name__] = checked
    return function


def _into(out: Any, result: Any) -> Any:
    if out is not None and out.shape != result.shape:
        raise LaunchError(f"'out' must have shape {tuple(result.shape)}, not {tuple(out.shape)}")
    return result if out is None else out.copy_(result)


_define(
    "no_gradient(Tensor gradient, Tensor like, str name) -> Tensor", _raise_for_gradient, lambda _, x, name: _like(x)
)


# Softmax, the norms and cross entropy.


def _norm_backward(dy: Any, given: tuple[Any, ...], eps: float, centered: bool) -> list[Any]:
    found = iter(operators.norm_backward(dy, *given, eps, centered))
    return [None if each is None else next(found) for each in given]


_define(
    "softmax(Tensor x) -> Tensor",
    _plain(_rows.softmax),
    _like,
    lambda needed, gradients, x, y: [operators.softmax_backward(*gradients, y)],
    saves_output=True,
)
_define(
    "softmax_backward(Tensor dy, Tensor y) -> Tensor",
    lambda *both: _row_gradients.softmax_gradient(*_dense(*both)),
    _like,
)
_define(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    lambda x, weight, bias, eps: _plain(_rows.layer_norm)(x, weight, bias, eps=eps),
    _like,
    lambda needed, gradients, *inputs: _norm_backward(gradients[0], inputs[:3], inputs[3], True),
)
_define(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor",
    lambda x, weight, eps: _plain(_rows.rms_norm)(x, weight, eps=eps),
    _like,
    lambda needed, gradients, x, weight, eps: _norm_backward(gradients[0], (x, weight, None), eps, False),
)
_define(
    "norm_backward(Tensor dy, Tensor x, Tensor? weight, Tensor? bias, float eps, bool centered) -> Tensor[]",
    lambda *given: _row_gradients.norm_gradients(*_dense(*given[:4]), *given[4:]),
    lambda dy, *given: [_like(x) for x in given[:3] if x is not None],
)
_define(
    "cross_entropy(Tensor logits, Tensor targets, int ignore_index, str reduction) -> (Tensor, Tensor, Tensor)",
    _cross_entropy.losses_and_sums,
    lambda logits, targets, ignored, reduction: tuple(
        logits.new_empty(shape, dtype=torch.float32)
        for shape in (logits.shape[: reduction == "none"], logits.shape[:1], (int(reduction != "none"),))
    ),
    lambda needed, gradients, logits, targets, ignored, reduction, loss, lse, divisor: [
        operators.cross_entropy_backward(gradients[0], logits, targets, lse, divisor, ignored)
    ],
    saves_output=True,
)
_define(
    "cross_entropy_backward(Tensor dloss, Tensor logits, Tensor targets, Tensor lse, Tensor divisor, int ignore_index)"
    " -> Tensor",
    lambda dloss, *rest: _cross_entropy.cross_entropy_gradient(dloss.contiguous(), *rest),
    lambda dloss, logits, *_: _like(logits),
)


@_route
def softmax(x: Any) -> Any:
    return operators.softmax(x)


@_route
def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Any:
    return operators.layer_norm(x, weight, bias, eps)


@_route
def rms_norm(x: Any, weight: Any = None, *, eps: float = 1e-6) -> Any:
    return operators.rms_norm(x, weight, eps)


@_route
def cross_entropy(logits: Any, targets: Any, *, ignore_index: int = -100, reduction: str = "mean") -> Any:
    return operators.cross_entropy(logits, targets, ignore_index, reduction)[0]


# Matrix products.


def _multiply(a: Any, b: Any, bias: Any, epilogue: int | None, dtype: Any) -> Any:
    function = None if epilogue is None else JITFunction.by_number[epilogue]
    return _matmul.matmul_with(None, a, b, bias, function, None, dtype)


def _product_like(a: Any, b: Any, bias: Any, epilogue: int | None, dtype: Any) -> Any:
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), dtype=dtype)


def _matmul_backward(needed: Any, gradients: Any, a: Any, b: Any, bias: Any, epilogue: Any, dtype: Any) -> list[Any]:
    if epilogue is not None:
        return _refused("matmul with an epilogue", needed, gradients, (a, b, bias))
    dbias = operators.sum_rows(gradients[0], bias) if needed[2] else None
    dy = gradients[0].to(a.dtype)
    if dy.stride(-1) != 1 and dy.stride(-2) != 1:  # As after a sum, whose gradient is a broadcast.
        dy = dy.contiguous()
    da = operators.matmul(dy, b.mT, None, None, None).sum_to_size(a.shape) if needed[0] else None
    if b.dim() == 2:
        a, dy = a.flatten(0, -2), dy.flatten(0, -2)
    return [da, operators.matmul(a.mT, dy, None, None, None).sum_to_size(b.shape) if needed[1] else None, dbias]


_define(
    "matmul(Tensor a, Tensor b, Tensor? bias, int? epilogue, ScalarType? out_dtype) -> Tensor",
    _multiply,
    _product_like,
    _matmul_backward,
)
_define(
    "sum_rows(Tensor x, Tensor like) -> Tensor",
    lambda x, like: _row_gradients.sum_rows(x.contiguous(), like),
    lambda x, like: _like(like),
)
_define(
    "pack_weights(Tensor weights, int bits, int group_size) -> (Tensor, Tensor)",
    lambda weights, bits, size: _plain(_packed.pack_weights)(weights, bits=bits, group_size=size),
    lambda x, bits, size: (
        x.new_empty((x.shape[0], x.shape[1] * bits // 8), dtype=torch.uint8),
        x.new_empty((x.shape[0], x.shape[1] // size)),
    ),
)
_define(
    "packed_matmul(Tensor a, Tensor packed, Tensor scales, Tensor? bias) -> Tensor",
    lambda a, packed, scales, bias: _plain(_packed.packed_matmul)(a, packed, scales, bias=bias),
    lambda a, packed, *_: a.new_empty((*a.shape[:-1], packed.shape[0])),
)
_define(
    "mixture_of_experts(Tensor x, Tensor gate_up, Tensor? gate_up_scales, Tensor down, Tensor? down_scales, "
    "Tensor experts, Tensor shares) -> Tensor",
    lambda x, *rest: _plain(_experts.mixture_of_experts)(x, rest[:2], rest[2:4], *rest[4:]),
    _like,
)


def _torch_type(dtype: Any) -> Any:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, float_type("out_dtype", dtype).numpy.name)


@_route
def matmul(a: Any, b: Any, *, bias: Any = None, epilogue: Any = None, out: Any = None, out_dtype: Any = None) -> Any:
    if epilogue is not None and not isinstance(epilogue, JITFunction):
        raise LaunchError(f"'epilogue' must be a function under @tilec.jit, not {epilogue!r}")
    dtype = (None if out is None else out.dtype) if out_dtype is None else _torch_type(out_dtype)
    number = None if epilogue is None else epilogue.number
    return _into(out, operators.matmul(*_autocast(a, b), bias, number, dtype))


@_route
def pack_weights(weights: Any, *, bits: int = 4, group_size: int = 128) -> Any:
    return operators.pack_weights(weights.detach(), bits, group_size)


@_route
def packed_matmul(a: Any, packed: Any, scales: Any, *, bias: Any = None) -> Any:
    return operators.packed_matmul(*_autocast(a), packed, scales, bias)


@_route
def mixture_of_experts(x: Any, gate_up: Any, down: Any, experts: Any, shares: Any) -> Any:
    x, gate_up, down = _autocast(x, gate_up, down)
    first, second = (each if isinstance(each, tuple | list) else (each, None) for each in (gate_up, down))
    return operators.mixture_of_experts(x, *first, *second, experts, shares)


# Attention.

_ATTENTION_OPTIONS = "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, int? behind, int? ahead, float? scale, float? softcap"


def _attend(q: Any, k: Any, v: Any, query_ends: Any, key_ends: Any, behind: Any, ahead: Any, *factors: Any) -> Any:
    ends, (scale, softcap) = (query_ends, key_ends), factors
    return _attention.attention_with(None, q, k, v, False, scale, None, (behind, ahead), softcap, ends, True)


def _attention_gradients(dout: Any, dlse: Any, out: Any, lse: Any, q: Any, k: Any, v: Any, *options: Any) -> Any:
    dout, dlse, out, lse = _dense(dout, dlse, out, lse)
    mask = _attention.Mask.of(False, options[2:4])
    return _attention.attention_gradients(dout, dlse, q, k, v, out, lse, (options[0], options[1]), mask, *options[4:])


_define(
    f"attention(Tensor q, Tensor k, Tensor v, {_ATTENTION_OPTIONS}) -> (Tensor, Tensor)",
    _attend,
    lambda q, *_: (_like(q), q.new_empty(q.shape[:3] if q.dim() == 4 else q.shape[1::-1], dtype=torch.float32)),
    lambda needed, gradients, *saved: operators.attention_backward(*gradients, *saved[-2:], *saved[:-2]),
    saves_output=True,
)
_define(
    "attention_backward(Tensor dout, Tensor dlse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
    f"{_ATTENTION_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _attention_gradients,
    lambda *given: tuple(map(_like, given[4:7])),
)
_define(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor lengths, float? scale, "
    "int? window, float? softcap) -> Tensor",
    lambda *given: _plain(_decoding.paged_attention)(*given[:5], scale=given[5], window=given[6], softcap=given[7]),
    _like,
)
_define(
    "latent_attention(Tensor q, Tensor cache, Tensor page_table, Tensor lengths, float scale, int latent_size)"
    " -> Tensor",
    lambda *given: _plain(_decoding.latent_attention)(*given[:4], scale=given[4], latent_size=given[5]),
    lambda q, *rest: q.new_empty((*q.shape[:2], rest[-1])),
)


@_route
def attention(
    q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None, out: Any = None, window: Any = None,
    softcap: float | None = None, cu_seqlens_q: Any = None, cu_seqlens_k: Any = None, return_lse: bool = False,
) -> Any:  # fmt: skip
    ends = cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    result, lse = operators.attention(*_autocast(q, k, v), *ends, *_attention.Mask.of(causal, window), scale, softcap)
    return (_into(out, result), lse) if return_lse else _into(out, result)


@_route
def paged_attention(
    q: Any, k_cache: Any, v_cache: Any, page_table: Any, lengths: Any, *, scale: float | None = None,
    window: int | None = None, softcap: float | None = None,
) -> Any:  # fmt: skip
    return operators.paged_attention(*_autocast(q), k_cache, v_cache, page_table, lengths, scale, window, softcap)


@_route
def latent_attention(q: Any, cache: Any, page_table: Any, lengths: Any, *, scale: float, latent_size: int = 512) -> Any:
    return operators.latent_attention(*_autocast(q), cache, page_table, lengths, scale, latent_size)


# The products and casts of `fp8`.


def _cast_like(x: Any, per_row: bool) -> tuple[Any, Any]:
    *groups, rows, depth = x.shape
    shape = (depth // SCALE_SPAN, (rows + 3) // 4 * 4) if per_row else (-(-rows // SCALE_SPAN), depth // SCALE_SPAN)
    scales = x.new_empty((*groups, *shape), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales.mT[..., :rows, :] if per_row else scales


def _grouped(name: str, lhs: Any, lhs_scales: Any, rhs: Any, rhs_scales: Any, out: Any, index: Any, rows: Any) -> None:
    pair = (lhs, rhs) if lhs_scales is None else ((lhs, lhs_scales), (rhs, rhs_scales))
    _plain(getattr(fp8, name))(*pair, out, *(each for each in (index, rows) if each is not None))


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


_define("cast_to_fp8(Tensor x, bool per_row) -> (Tensor, Tensor)", cast_to_fp8, _cast_like)
_define(
    "grouped_gemm(str name, Tensor lhs, Tensor? lhs_scales, Tensor rhs, Tensor? rhs_scales, Tensor(a!) out, "
    "Tensor? index, SymInt? expected_m) -> ()",
    _grouped,
    lambda *_: None,
)
# A zero that ties `out` to an input, so that asking for the input's gradient raises.
_define("grouped_gemm_input(Tensor x) -> Tensor", _zero, _zero)
through_torch["per_token_cast_to_fp8"] = lambda x: operators.cast_to_fp8(x, True)
through_torch["per_block_cast_to_fp8"] = lambda x: operators.cast_to_fp8(x, False)
for _name in fp8.__all__:
    if "gemm" in _name:
        _route(_grouped_route(_name))

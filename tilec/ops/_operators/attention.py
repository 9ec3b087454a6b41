"""Attention and decoding, as operators."""

from typing import Any

import torch

from tilec.ops import _attention, _decoding
from tilec.ops._operators.registration import autocast, define, dense, into, like, operators, plain, route

_ATTENTION_OPTIONS = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, int? behind, int? ahead, float? scale, float? softcap, "
    "bool deterministic=False"
)


def _attend(q: Any, k: Any, v: Any, query_ends: Any, key_ends: Any, behind: Any, ahead: Any, *factors: Any) -> Any:
    ends, (scale, softcap) = (query_ends, key_ends), factors[:2]
    return _attention.attention_with(None, q, k, v, False, scale, None, (behind, ahead), softcap, ends, True)


def _attention_gradients(dout: Any, dlse: Any, out: Any, lse: Any, q: Any, k: Any, v: Any, *options: Any) -> Any:
    dout, dlse, out, lse = dense(dout, dlse, out, lse)
    mask = _attention.Mask.of(False, options[2:4])
    ends, (scale, softcap, *asked) = (options[0], options[1]), options[4:]
    deterministic = any(asked) or torch.are_deterministic_algorithms_enabled()
    return _attention.attention_gradients(dout, dlse, q, k, v, out, lse, ends, mask, scale, softcap, deterministic)


define(
    f"attention(Tensor q, Tensor k, Tensor v, {_ATTENTION_OPTIONS}) -> (Tensor, Tensor)",
    _attend,
    lambda q, *_: (like(q), q.new_empty(q.shape[:3] if q.dim() == 4 else q.shape[1::-1], dtype=torch.float32)),
    lambda needed, gradients, *saved: operators.attention_backward(*gradients, *saved[-2:], *saved[:-2]),
    saves_output=True,
)
define(
    "attention_backward(Tensor dout, Tensor dlse, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v, "
    f"{_ATTENTION_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _attention_gradients,
    lambda *given: tuple(map(like, given[4:7])),
)
define(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor lengths, float? scale, "
    "int? window, float? softcap) -> Tensor",
    lambda *given: plain(_decoding.paged_attention)(*given[:5], scale=given[5], window=given[6], softcap=given[7]),
    like,
)
define(
    "latent_attention(Tensor q, Tensor cache, Tensor page_table, Tensor lengths, float scale, int latent_size)"
    " -> Tensor",
    lambda *given: plain(_decoding.latent_attention)(*given[:4], scale=given[4], latent_size=given[5]),
    lambda q, *rest: q.new_empty((*q.shape[:2], rest[-1])),
)


@route
def attention(
    q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None, out: Any = None, window: Any = None,
    softcap: float | None = None, cu_seqlens_q: Any = None, cu_seqlens_k: Any = None, return_lse: bool = False,
    deterministic: bool = False,
) -> Any:  # fmt: skip
    ends = cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    options = *_attention.Mask.of(causal, window), scale, softcap, deterministic
    result, lse = operators.attention(*autocast(q, k, v), *ends, *options)
    return (into(out, result), lse) if return_lse else into(out, result)


@route
def paged_attention(
    q: Any, k_cache: Any, v_cache: Any, page_table: Any, lengths: Any, *, scale: float | None = None,
    window: int | None = None, softcap: float | None = None,
) -> Any:  # fmt: skip
    return operators.paged_attention(*autocast(q), k_cache, v_cache, page_table, lengths, scale, window, softcap)


@route
def latent_attention(q: Any, cache: Any, page_table: Any, lengths: Any, *, scale: float, latent_size: int = 512) -> Any:
    return operators.latent_attention(*autocast(q), cache, page_table, lengths, scale, latent_size)

"""flash-linear-attention's operators and layers, forward and backward, on 16,384 tokens with 16 heads of 128."""

import torch
from torch.nn import functional

from benchmarks.outside.programs.tensors import backward, integers, normal, starts_of, trained

TOKENS, HEADS, HEAD = (4, 4096), 16, 128
DOCUMENTS = [517, 6100, 1931, 3300, 440, 4096]
PACKED = 1, sum(DOCUMENTS)


def _qkv(tokens=TOKENS, heads=HEADS, head=HEAD):
    """Keys of unit length keep the delta rule's state bounded."""
    q, k = (functional.normalize(normal(*tokens, heads, head), dim=-1).requires_grad_() for _ in "qk")
    return q, k, trained(*tokens, heads, head)


def _log_decays(*shape):
    return (functional.logsigmoid(normal(*shape, dtype=torch.float32)) / 16).requires_grad_()


def _rates(*shape):
    return normal(*shape).sigmoid().requires_grad_()


def kda_packed():
    from fla.ops import chunk_kda

    gates = _log_decays(*PACKED, HEADS, HEAD), _rates(*PACKED, HEADS)
    backward(chunk_kda(*_qkv(PACKED), *gates, cu_seqlens=starts_of(DOCUMENTS, torch.int64)))


def gated_delta_rule():
    from fla.ops import chunk_gated_delta_rule

    gates = _log_decays(*TOKENS, HEADS), _rates(*TOKENS, HEADS)
    backward(chunk_gated_delta_rule(*_qkv(), *gates, use_qk_l2norm_in_kernel=True))


def gla():
    from fla.ops import chunk_gla

    backward(chunk_gla(*_qkv(), _log_decays(*TOKENS, HEADS, HEAD)))


def retention():
    from fla.ops import chunk_retention

    backward(chunk_retention(*_qkv()))


def fused_simple_gla():
    from fla.ops import fused_chunk_simple_gla

    backward(fused_chunk_simple_gla(*_qkv(), _log_decays(*TOKENS, HEADS)))


def attention_packed():
    from fla.ops import parallel_attn

    backward(parallel_attn(*_qkv(PACKED), cu_seqlens=starts_of(DOCUMENTS, torch.int64)))


def forgetting_attention():
    from fla.ops import parallel_forgetting_attn

    backward(parallel_forgetting_attn(*_qkv(head=64), _log_decays(*TOKENS, HEADS)))


def recurrences():
    from fla.ops import fused_recurrent_gated_delta_rule, fused_recurrent_gla, fused_recurrent_hgrn

    backward(fused_recurrent_gla(*_qkv((4, 512)), gk=_log_decays(4, 512, HEADS, HEAD)))
    backward(fused_recurrent_hgrn(trained(4, 2048, 2048), _log_decays(4, 2048, 2048)))
    with torch.no_grad():  # One step of decoding.
        gates = {"g": _log_decays(128, 1, 32), "beta": _rates(128, 1, 32)}
        state = normal(128, 32, HEAD, HEAD, dtype=torch.float32)
        fused_recurrent_gated_delta_rule(*_qkv((128, 1), 32), **gates, initial_state=state, output_final_state=True)


def norms():
    from fla.modules import FusedRMSNormGated, RMSNorm

    gated = FusedRMSNormGated(HEAD).to("cuda", torch.bfloat16)
    backward(gated(trained(*TOKENS, HEADS, HEAD), trained(*TOKENS, HEADS, HEAD)))
    backward(RMSNorm(HEADS * HEAD).to("cuda", torch.bfloat16)(trained(*TOKENS, HEADS * HEAD)))


def layers():
    from fla.modules import FusedCrossEntropyLoss, RotaryEmbedding, ShortConvolution
    from fla.modules.activations import swiglu

    convolution = ShortConvolution(HEADS * HEAD, 4, activation="silu").to("cuda", torch.bfloat16)
    backward(convolution(trained(*TOKENS, HEADS * HEAD)))
    backward(RotaryEmbedding(HEAD).to("cuda")(*_qkv()[:2]))
    backward(swiglu(trained(*TOKENS, 5632), trained(*TOKENS, 5632)))
    backward(FusedCrossEntropyLoss()(trained(4096, 32000), integers(32000, 4096)))


PROGRAMS = [kda_packed, gated_delta_rule, gla, retention, fused_simple_gla, attention_packed, forgetting_attention]
PROGRAMS += [recurrences, norms, layers]

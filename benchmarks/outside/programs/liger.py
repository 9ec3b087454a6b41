"""Liger's operators, forward and backward, on 8,192 tokens of a model the size of Llama 3 8B."""

import torch

from benchmarks.outside.programs.tensors import backward, integers, normal, trained

TOKENS, HIDDEN, INTERMEDIATE, VOCABULARY = 8192, 4096, 14336, 128256
LOSS_TOKENS = 1024
EPSILON = 1e-6


def norms():
    from liger_kernel.transformers import functional as liger

    rows = TOKENS, HIDDEN
    backward(liger.liger_rms_norm(trained(*rows), trained(HIDDEN), EPSILON))
    backward(liger.liger_fused_add_rms_norm(trained(*rows), trained(*rows), trained(HIDDEN), EPSILON))
    backward(liger.liger_layer_norm(trained(*rows), trained(HIDDEN), trained(HIDDEN), EPSILON))
    backward(liger.liger_poly_norm(trained(*rows), trained(3), trained()))
    backward(liger.liger_dyt(trained(*rows), trained(1), trained(HIDDEN), trained(HIDDEN)))
    backward(liger.liger_group_norm(trained(32, 256, 32 * 32), trained(256), trained(256), 256, 32, EPSILON))


def activations():
    from liger_kernel.transformers import functional as liger

    for gated in liger.liger_swiglu, liger.liger_geglu:
        backward(gated(trained(TOKENS, INTERMEDIATE), trained(TOKENS, INTERMEDIATE)))
    backward(liger.liger_relu_squared(trained(TOKENS, INTERMEDIATE)))
    backward(liger.liger_softmax(trained(TOKENS, HIDDEN)))
    backward(liger.liger_sparsemax(trained(TOKENS, 2048, dtype=torch.float32)))


def losses():
    from liger_kernel.transformers import functional as liger

    def log_probabilities():
        return normal(LOSS_TOKENS, VOCABULARY, dtype=torch.float32).log_softmax(-1)

    backward(liger.liger_cross_entropy(trained(LOSS_TOKENS, VOCABULARY), integers(VOCABULARY, LOSS_TOKENS)))
    teacher = log_probabilities()
    backward(liger.liger_jsd(log_probabilities().requires_grad_(), teacher))
    backward(liger.liger_kl_div(log_probabilities().requires_grad_(), teacher.exp(), reduction="batchmean"))
    backward(liger.liger_tvd(log_probabilities().exp().requires_grad_(), teacher.exp()))


def attention():
    from liger_kernel.transformers import functional as liger

    q, k = (trained(4, TOKENS // 4, heads, 128).transpose(1, 2) for heads in (32, 8))
    angles = normal(1, TOKENS // 4, 128)
    backward(liger.liger_rope(q, k, angles.cos(), angles.sin()))
    backward(liger.liger_fused_neighborhood_attention(*(trained(2, 16, 1024, 64) for _ in "qkv"), kernel_size=31))


PROGRAMS = [norms, activations, losses, attention]

"""The programs, in plain PyTorch, which both compilers are given."""

from typing import Any

import torch
from torch.nn.functional import gelu, rms_norm, silu

from benchmarks.superopt.cases import CASES, Case

_EPSILON = 1e-6


def _normalised(x):
    return rms_norm(x, x.shape[-1:], eps=_EPSILON)


def norm_matmul(x, w):
    return _normalised(x) @ w


def norm_gated(x, w1, w2):
    return (_normalised(x) @ w1) * (_normalised(x) @ w2)


def swiglu(x, w1, w2):
    return silu(x @ w1) * (x @ w2)


def attention(q, k, v):
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v


def norm_attention(q, k, v):
    return attention(_normalised(q), k, v)


def lora(x, w, a, b):
    return x @ w + x @ a @ b


def layer_norm_matmul(x, w):
    return _normalised(x - x.mean(-1, keepdim=True)) @ w


def residual_geglu(x, residual, gain, w1, w2):
    normed = _normalised(x + residual) * gain
    return gelu(normed @ w1) * (normed @ w2)


def norm_lora(x, w, a, b):
    normed = _normalised(x)
    return normed @ w + 2 * (normed @ a @ b)


def softmax_matmul(x, w):
    return torch.softmax(4 * x, -1) @ w


FUNCTIONS = {case.program: globals()[case.program] for case in CASES}


def arrays_for(case: Case, device: str) -> list[Any]:
    """Weights are scaled so that every result is near 1."""
    arrays = [torch.randn(shape, device=device) for shape in case.shapes]
    return [(x * len(x) ** -0.5 if index and x.ndim == 2 else x).half() for index, x in enumerate(arrays)]

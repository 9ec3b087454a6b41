"""The programs, in plain PyTorch, which both compilers are given."""

from typing import Any

import torch
from torch.nn.functional import rms_norm, silu

from benchmarks.superopt.cases import Case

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


FUNCTIONS = {each.__name__: each for each in (norm_matmul, norm_gated, swiglu, attention, norm_attention, lora)}


def arrays_for(case: Case, device: str) -> list[Any]:
    """Weights are scaled so that every result is near 1."""
    arrays = [torch.randn(shape, device=device) for shape in case.shapes]
    return [(x * len(x) ** -0.5 if index and x.ndim == 2 else x).half() for index, x in enumerate(arrays)]

"""Inputs for the programs, and their backward pass."""

import itertools

import torch


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def trained(*shape, dtype=torch.bfloat16):
    return normal(*shape, dtype=dtype).requires_grad_()


def integers(end, *shape, dtype=torch.int64):
    return torch.randint(end, shape, device="cuda", dtype=dtype)


def starts_of(lengths, dtype=torch.int32):
    """Where sequences that are packed together begin, and where the last ends."""
    return torch.tensor([0, *itertools.accumulate(lengths)], device="cuda", dtype=dtype)


def backward(result):
    first = result[0] if isinstance(result, tuple) else result
    first.backward(torch.randn_like(first))

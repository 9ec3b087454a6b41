"""Layers with Llama-3-8B's shapes and random weights."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    key_heads: int


LLAMA_3_8B, TINY = Sizes(4096, 14336, 32, 8), Sizes(64, 96, 4, 2)
Linear = functools.partial(nn.Linear, dtype=torch.bfloat16)


class Mlp(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.gate, self.up = (Linear(sizes.hidden, sizes.intermediate, bias=False) for _ in range(2))
        self.down = Linear(sizes.intermediate, sizes.hidden, bias=False)

    def forward(self, x: Any) -> Any:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class DecoderLayer(nn.Module):
    """The tokens attend to each other. There is no cache of earlier ones."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head = sizes.hidden // sizes.heads
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(sizes.hidden, 1e-5, dtype=torch.bfloat16) for _ in range(2))
        self.q, self.o = (Linear(sizes.hidden, sizes.hidden, bias=False) for _ in range(2))
        self.k, self.v = (Linear(sizes.hidden, sizes.key_heads * self.head, bias=False) for _ in range(2))
        self.mlp = Mlp(sizes)

    def forward(self, x: Any, cos: Any, sin: Any) -> Any:
        def rotated(heads: Any) -> Any:
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        normed = self.attention_norm(x)
        q, k, v = (each(normed).unflatten(-1, (-1, self.head)).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class LinearGelu(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.linear = Linear(sizes.hidden, sizes.hidden)

    def forward(self, x: Any, residual: Any) -> Any:
        return F.gelu(self.linear(x)) + residual


def rotations(tokens: int, head: int) -> list[Any]:
    angles = torch.arange(tokens)[:, None] * 500_000 ** -torch.linspace(0, 1, head // 2).repeat(2)
    return [angles.cos(), angles.sin()]


def build(kind: type[nn.Module], tokens: int, tiny: bool) -> tuple[nn.Module, list[Any]]:
    sizes, tokens = (TINY, min(tokens, 24)) if tiny else (LLAMA_3_8B, tokens)
    model, inputs = kind(sizes), [torch.randn(1, tokens, sizes.hidden) for _ in range(1 + (kind is LinearGelu))]
    return model, inputs + (rotations(tokens, model.head) if kind is DecoderLayer else [])

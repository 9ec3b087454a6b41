"""The cases, with Llama-3-8B's shapes and random weights."""

import functools
from collections.abc import Callable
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


class Case(NamedTuple):
    model: type[nn.Module]
    tokens: int
    trains: bool = False

    def build(self, sizes: Sizes, device: str) -> tuple[nn.Module, list[Any]]:
        """In bf16. Every process gets the same values."""
        torch.manual_seed(0)
        with torch.device(device):
            model, inputs = self.model(sizes), [torch.randn(1, self.tokens, sizes.hidden)]
            if self.model is LinearGelu:
                inputs.append(torch.randn_like(inputs[0]))
            if self.model is DecoderLayer:
                speeds = 500_000 ** -torch.linspace(0, 1, model.head // 2).repeat(2)
                angles = torch.arange(self.tokens)[:, None] * speeds
                inputs += [angles.cos(), angles.sin()]
        return model, [tensor.bfloat16().requires_grad_(self.trains) for tensor in inputs]

    def stepper(self, run: Callable[..., Any], model: nn.Module, inputs: list[Any]) -> Callable[[], list[Any]]:
        """A step gives the output, or else the gradients of the input and the weights."""
        if not self.trains:
            return torch.no_grad()(lambda: [run(*inputs)])
        leaves, upstream = [*inputs, *model.parameters()], inputs[0].detach().flip(1)
        return functools.partial(_gradients, run, inputs, leaves, upstream)


def _gradients(run: Callable[..., Any], inputs: list[Any], leaves: list[Any], upstream: Any) -> list[Any]:
    return list(torch.autograd.grad(run(*inputs), leaves, upstream))


def case_named(name: str) -> Case:
    if name.startswith("layer-"):
        return Case(DecoderLayer, int(name.removeprefix("layer-")))
    return {"mlp-training": Case(Mlp, 4096, trains=True), "linear-gelu": Case(LinearGelu, 4096)}[name]

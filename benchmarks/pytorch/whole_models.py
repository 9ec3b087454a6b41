"""Small models of four families, and FlexAttention under four masks. Each gives a module and its inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.pytorch.models import DecoderLayer, Sizes, rotations

Built = tuple[nn.Module, list[Any]]
_LAYERS, _WINDOW, _DOCUMENTS = 2, 1024, 6


class Decoder(nn.Module):
    def __init__(self, sizes: Sizes, words: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, sizes.hidden), nn.Linear(sizes.hidden, words, bias=False)
        self.layers, self.norm = (
            nn.ModuleList(DecoderLayer(sizes) for _ in range(_LAYERS)),
            nn.RMSNorm(sizes.hidden, 1e-5),
        )

    def forward(self, tokens: Any, cos: Any, sin: Any) -> Any:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return F.cross_entropy(
            self.head(self.norm(x)).flatten(0, 1).float(), tokens.roll(-1).flatten(), reduction="none"
        )


class Block(nn.Module):
    """An encoder's layer. BERT normalises after each part, and a vision transformer before."""

    def __init__(self, width: int, norm_first: bool) -> None:
        super().__init__()
        self.qkv, self.out, self.norm_first = nn.Linear(width, 3 * width), nn.Linear(width, width), norm_first
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def attend(self, x: Any) -> Any:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x: Any) -> Any:
        for part, norm in zip((self.attend, self.mlp), self.norms):
            x = x + part(norm(x)) if self.norm_first else norm(x + part(x))
        return x


class Patches(nn.Conv2d):
    def forward(self, images: Any) -> Any:
        return super().forward(images).flatten(2).mT


class Residual(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return F.relu(x + super().forward(x))


def _decoder(tiny: bool) -> Built:
    sizes, words, shape = (Sizes(64, 96, 4, 2), 50, (1, 8)) if tiny else (Sizes(2048, 5632, 16, 4), 32000, (4, 1024))
    return Decoder(sizes, words), [torch.randint(words, shape), *rotations(shape[1], sizes.hidden // sizes.heads)]


def _encoder(tiny: bool) -> Built:
    width, words, shape = (64, 50, (1, 8)) if tiny else (768, 30522, (32, 512))
    layers = nn.Embedding(words, width), nn.LayerNorm(width), *(Block(width, False) for _ in range(_LAYERS))
    return nn.Sequential(*layers), [torch.randint(words, shape)]


def _vision_transformer(tiny: bool) -> Built:
    width, shape = (64, (1, 3, 32, 32)) if tiny else (1024, (64, 3, 224, 224))
    layers = Patches(3, width, 16, 16), *(Block(width, True) for _ in range(_LAYERS)), nn.LayerNorm(width)
    return nn.Sequential(*layers), [torch.randn(shape)]


def _convolutional(tiny: bool) -> Built:
    def unit(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    width, shape = (8, (2, 3, 16, 16)) if tiny else (64, (64, 3, 224, 224))
    layers = [
        *unit(3, width, 7, 2),
        nn.MaxPool2d(3, 2, 1),
        Residual(*unit(width, width, 3), *unit(width, width, 3)[:2]),
    ]
    layers += [
        *unit(width, 2 * width, 3, 2),
        Residual(*unit(2 * width, 2 * width, 3), *unit(2 * width, 2 * width, 1)[:2]),
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 1000)), [
        torch.randn(shape)
    ]


class Flex(nn.Module):
    def __init__(self, kind: str, length: int) -> None:
        super().__init__()
        document = (torch.rand(length) < _DOCUMENTS / length).cumsum(0)
        masks = {
            "window": lambda b, h, q, k: (q >= k) & (q - k < _WINDOW),
            "documents": lambda b, h, q, k: (q >= k) & (document[q] == document[k]),
        }
        self.mask = create_block_mask(masks.get(kind, lambda b, h, q, k: q >= k), 1, 1, length, length, document.device)
        self.bias = (lambda score, b, h, q, k: score + torch.exp2(-(h + 1) / 2) * (k - q)) if kind == "alibi" else None

    def forward(self, q: Any, k: Any, v: Any) -> Any:
        return flex_attention(q, k, v, self.bias, self.mask)


def _flex(kind: str) -> Callable[[bool], Built]:
    def build(tiny: bool) -> Built:
        shape = (1, 1, 128, 16) if tiny else (2, 16, 4096, 128)
        return Flex(kind, shape[2]), [torch.randn(shape) for _ in range(3)]

    return build


BUILDERS = {"decoder": _decoder, "encoder": _encoder, "vit": _vision_transformer, "convnet": _convolutional}
BUILDERS |= {f"flex-{kind}": _flex(kind) for kind in ("causal", "window", "documents", "alibi")}

"""`torch.ops.tilec.flex`, which compiled graphs call, and the recipe that it takes as text."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilec import JITFunction, cdiv
from tilec.errors import Error
from tilec.inductor.flex import kernels
from tilec.inductor.flex.mods import Mod, Step, function_of
from tilec.inductor.gemm_operator import library
from tilec.inductor.recipe import frozen
from tilec.ops.launch import Launch

VERSION = 1
_ROWS_OF_A_COPY = 32

library.define("flex(Tensor?[] tensors, str recipe) -> Tensor[]")
flex = torch.ops.tilec.flex.default


class Recipe(NamedTuple):
    """Its tensors are q, k and v; for gradients out, lse and theirs; the block mask's four; and the mods' buffers."""

    is_backward: bool
    scale: float
    blocks: tuple[int, int]
    """The queries and the keys in a block of the mask."""
    orders: tuple[tuple[int, ...], ...]
    """Of each result's axes in memory."""
    score: Mod | None
    mask: Mod
    slope: Mod | None
    """The gradient of a score before `score`, from that after it."""

    def encode(self) -> str:
        return json.dumps([VERSION, *self], separators=(",", ":"))


@functools.lru_cache(4096)
def _decode(text: str) -> tuple[Recipe, dict[str, JITFunction | None]]:
    version, *fields = frozen(json.loads(text))
    if version != VERSION:
        raise Error(f"this graph holds an attention of format {version!r}, and tilec reads {VERSION}; compile it again")
    recipe = Recipe(*fields)
    mods = {"score_mod": recipe.score, "mask_mod": recipe.mask}
    mods |= {"slope_mod": recipe.slope} if recipe.is_backward else {}
    return recipe, {name: function_of(tuple(map(Step._make, mod))) if mod else None for name, mod in mods.items()}


def _results_like(tensors: Sequence[Any], text: str) -> list[Any]:
    recipe, (q, k, v) = _decode(text)[0], tensors[:3]
    shapes = [q.shape, k.shape, v.shape] if recipe.is_backward else [(*q.shape[:3], v.shape[3])]
    results = [torch.empty_permuted(*each, dtype=q.dtype, device=q.device) for each in zip(shapes, recipe.orders)]
    return results if recipe.is_backward else [*results, q.new_empty(q.shape[:3], dtype=torch.float32)]


def _matrix(tensor: Any) -> tuple[Any, tuple[int, ...]]:
    tensor = tensor if tensor.stride(3) == 1 else tensor.contiguous()
    return tensor, tensor.stride()[:3]


def launches(tensors: Sequence[Any], text: str, results: Sequence[Any]) -> Iterator[Launch]:
    recipe, mods = _decode(text)
    (batch, heads, query_count, size), (_, key_heads, key_count, value_size) = tensors[0].shape, tensors[2].shape
    inputs, rest = list(map(_matrix, tensors[:3])), tensors[7 if recipe.is_backward else 3 :]
    lists = [None if n is None else (n, n.stride(), at, at.stride()) for n, at in (rest[:2], rest[2:4])]
    buffers, sizes = tuple((x, tuple(x.shape), x.stride()) for x in rest[4:]), {"D": size, "DV": value_size}
    # A program has a tile of one side, and steps through the blocks of the other.
    (own, other), (own_block, block) = (
        each[:: -1 if recipe.is_backward else 1] for each in ((query_count, key_count), recipe.blocks)
    )
    tall = 64 if own_block % 128 else 128
    wide = 64 if block % 128 or recipe.is_backward or max(size, value_size) > 128 else 128
    steps = min(block // wide, cdiv(other, wide))
    shared = *lists, buffers, recipe.scale, heads // key_heads, query_count, key_count, tuple(rest[0].shape[:2]), steps
    keywords = (
        mods | sizes | {"BLOCKS": recipe.blocks, "BM": tall, "BN": wide, "num_warps": tall // 16, "num_stages": 2}
    )
    keywords["RAGGED"] = bool(other % (steps * wide) or (recipe.is_backward and own % tall))
    if not recipe.is_backward:
        grid = cdiv(own, tall), heads, batch
        yield Launch(kernels.attend_flexibly, grid, (*inputs, _matrix(results[0]), results[1], *shared), keywords)
        return
    out, dout = _matrix(tensors[3]), _matrix(tensors[5])
    lse, dlse = tensors[4].contiguous(), None if tensors[6] is None else tensors[6].contiguous()
    moments, sums = (torch.empty_like(lse), torch.empty_like(lse)), _matrix(lse.new_empty(tensors[0].shape))
    (dq, dk, dv), copies = map(_matrix, results), (cdiv(query_count, _ROWS_OF_A_COPY), heads, batch)
    yield Launch(
        kernels.start_gradients,
        copies,
        (out, dout, lse, dlse, moments, sums, query_count),
        sizes | {"BM": _ROWS_OF_A_COPY},
    )
    grid = cdiv(own, tall), key_heads, batch
    yield Launch(kernels.flexible_gradients, grid, (*inputs, dout, moments, sums, dk, dv, *shared), keywords)
    yield Launch(
        kernels.finish_gradients, copies, (sums, dq, recipe.scale, query_count), {"D": size, "BM": _ROWS_OF_A_COPY}
    )


def _run(tensors: Sequence[Any], text: str) -> list[Any]:
    results = _results_like(tensors, text)
    for launch in launches(tensors, text, results):
        launch()
    return results


library.impl("flex", _run, "CompositeExplicitAutograd")
torch.library.register_fake(flex, _results_like, lib=library)

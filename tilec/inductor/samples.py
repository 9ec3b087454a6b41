"""Tensors to time a GEMM on, with the shapes, strides and alignment of the graph's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilec.inductor.recipe import Product
from tilec.torch_private import example_of

_ALIGNMENT = 16


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def layout_of(tensor: Any) -> Layout:
    """A fake tensor's layout, with each dynamic size at its value in the call being compiled."""
    shape, strides = (tuple(example_of(size) or 0 for size in sizes) for sizes in (tensor.shape, tensor.stride()))
    offset = (example_of(tensor.storage_offset()) or 0) % _ALIGNMENT
    return Layout(str(tensor.dtype).removeprefix("torch."), shape, strides, offset)


def empty(layout: Layout, device: Any) -> Any:
    storage = torch.empty(_span(layout), dtype=getattr(torch, layout.dtype), device=device)
    return storage.as_strided(layout.shape, layout.strides, layout.offset)


def random_tensors(product: Product, layouts: Sequence[Layout], device: Any) -> list[Any]:
    """Scaled so that the product is near 1, with equal groups. PyTorch's global generator is left alone."""
    generator, tensors = torch.Generator(device).manual_seed(0), []
    for place, layout in enumerate(layouts):
        values = torch.empty(_span(layout), dtype=torch.float16, device=device)
        if place in (product.a_scales, product.b_scales):
            values.uniform_(0.5, 1.5, generator=generator)
        else:
            spread = layouts[product.a].shape[-1] ** -0.25 if place in (product.a, product.b) else 1.0
            values.normal_(0, spread, generator=generator)
        values = values > 0 if layout.dtype == "bool" else values.to(getattr(torch, layout.dtype))
        tensors.append(values.as_strided(layout.shape, layout.strides, layout.offset))
    if product.offsets is not None:
        (groups,), extent = layouts[product.offsets].shape, grouped_extent(product, layouts)
        ends = [extent * (group + 1) // groups // _ALIGNMENT * _ALIGNMENT for group in range(groups)]
        tensors[product.offsets].copy_(torch.tensor(ends))
    return tensors


def grouped_extent(product: Product, layouts: Sequence[Layout]) -> int:
    """How much of the grouped axis the sample's groups cover. ATen asserts on the device that they are aligned."""
    a, b = layouts[product.a].shape, layouts[product.b].shape
    return {"rows": a[-2], "columns": b[-1], "depth": a[-1]}[product.grouping or "depth"] // _ALIGNMENT * _ALIGNMENT


def _span(layout: Layout) -> int:
    return layout.offset + 1 + sum((extent - 1) * stride for extent, stride in zip(layout.shape, layout.strides))

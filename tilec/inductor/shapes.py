"""The extents of a product, and where an epilogue's inputs lie within it."""

import math
from collections.abc import Sequence
from typing import Any

from tilec.inductor.recipe import Input, Product


def shape_of(product: Product, tensors: Sequence[Any]) -> tuple[Any, ...]:
    """(M, N), or (matrices, M, N). The extents are symbols if the tensors' are."""
    a, b = tensors[product.a].shape, tensors[product.b].shape
    if product.offsets is None:
        return (*a[:-1], b[-1])
    return (*(tensors[product.offsets].shape if product.grouping == "depth" else ()), a[-2], b[-1])


def axes_of_input(spec: Input, tensor: Any, shape: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """For the product's matrices, rows and columns: the extents and the strides of the axes that each runs over."""
    groups = []
    for axes, extent in zip((spec.batch, spec.rows, spec.columns), (1, *shape)[-3:]):
        broadcast = extent // max(math.prod(tensor.shape[axis] for axis in axes if axis is not None), 1)
        extents = [broadcast if axis is None else tensor.shape[axis] for axis in axes]
        groups.append((extents, [0 if axis is None else tensor.stride(axis) for axis in axes]))
    return groups

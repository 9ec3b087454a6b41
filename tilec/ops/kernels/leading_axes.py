"""Lets a kernel walk any number of strided axes with one flat index."""

from collections.abc import Sequence

import tilec
from tilec.ops.kernels.annotations import Value

Axes = tuple[tuple[int, int], ...]
"""An extent and a stride for each, innermost first."""


def flatten(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, Axes]:
    """Merges the axes that can be. Gives the outermost one's stride and the others, as `offset_of` takes them."""
    merged: list[tuple[int, int]] = []
    for extent, stride in zip(reversed(shape), reversed(strides)):
        if extent == 1:
            continue
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = merged[-1][0] * extent, merged[-1][1]
        else:
            merged.append((extent, stride))
    return merged[-1][1] if merged else 0, tuple(merged[:-1])


@tilec.jit
def offset_of(index: Value, outer_stride: Value, inner_axes: Value) -> Value:
    offset = 0
    for extent, stride in inner_axes:
        offset += index % extent * stride
        index //= extent
    return offset + index * outer_stride

"""Where the axes of a broadcast input fall among the matrices, rows and columns of a reshaped product."""

import itertools
from collections.abc import Sequence
from typing import Any

from tilec.inductor.recipe import Axes
from tilec.torch_private import are_equal


def place(shape: Sequence[Any], view: Sequence[Any], product: Sequence[Any]) -> tuple[Axes, Axes, Axes] | None:
    """For an input of `shape` that is broadcast to `view`, a reshaping of `product`. None if strides cannot say it."""
    missing = len(view) - len(shape)
    runs: list[tuple[int | None, Any]] = []
    for axis, extent in enumerate(view):
        is_broadcast = axis < missing or are_equal(shape[axis - missing], 1)
        if not are_equal(extent, 1):
            runs.append((None if is_broadcast else axis - missing, extent))
    if all(axis is None for axis, _ in runs):
        return (None,), (None,), (None,)
    groups = []
    for extent in (1, *product)[-3:]:
        axes, covered = [], 1
        while not are_equal(covered, extent):
            if not runs:
                return None
            source, length = runs.pop(0)
            axes.append(source)
            covered *= length
        merged = tuple(source for source, _ in itertools.groupby(axes))
        if merged.count(None) > 1:  # At run time, only the length of one broadcast run follows from the others.
            return None
        groups.append(merged)
    return groups[0], groups[1], groups[2]

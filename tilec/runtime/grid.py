"""Grids of programs: sizing one, and checking one against CUDA's limits."""

import operator
from typing import Any

from tilec.errors import LaunchError
from tilec.launch_plan import MAX_GRID, Grid

MAX_X, MAX_Y_AND_Z = MAX_GRID[:2]


def cdiv(numerator: int, denominator: int) -> int:
    """Division that rounds up."""
    return (numerator + denominator - 1) // denominator


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`; 0 for 0."""
    return 1 << (operator.index(n) - 1).bit_length() if n > 0 else 0


def checked_grid(grid: Any) -> Grid:
    """Checks a grid of one to three extents, and pads it to three. Triton ignores any more, so they may be 1."""
    try:
        x, y, z, *further = (*map(operator.index, grid), 1, 1)
        if set(further) - {1}:
            raise ValueError
    except (TypeError, ValueError):
        raise LaunchError(f"the grid must be a tuple of one to three integers, such as (n,), not {grid!r}") from None
    if not (0 <= x <= MAX_X and 0 <= y <= MAX_Y_AND_Z and 0 <= z <= MAX_Y_AND_Z):
        raise LaunchError(
            f"the grid {tuple(grid)} is outside the limits: 0 to {MAX_X} programs along axis 0, "
            f"and 0 to {MAX_Y_AND_Z} along the others"
        )
    return x, y, z

"""The part of a warm launch between reading its arguments and sending them: it picks the variant and the stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilec.runtime.grid import checked_grid
from tilec.runtime.launch.arguments import Arguments
from tilec.runtime.launch.generated import define, listed
from tilec.runtime.launch.launchers import GpuLauncher

STALE = object()
"""What a route gives, without launching, once a value that the kernel reads has changed."""

_TEMPLATE = """
def launch(grid, stream, {values}{spans}):
    if is_stale():
        return STALE
    if stream is None:
        stream = current_stream()
    if {overlap}:
        return (variants[True] or load(True, grid))(grid, stream, {parameters})
    return (variants[False] or load(False, grid))(grid, stream, {parameters})
"""


def write_route(launcher: GpuLauncher, arguments: Arguments, is_parameter: Sequence[bool]) -> Callable[..., Any]:
    """Generates the route for calls with the key of `arguments`. It takes their values, then each array's span."""
    specialization, is_wide = launcher.specialization, arguments.extents()[1]
    variants: list[Callable[..., Any] | None] = [None, None]

    def load(aliased: bool, grid: Any) -> Callable[..., Any]:
        launch = variants[aliased] = launcher.loaded(specialization.placed(aliased, is_wide, checked_grid(grid))).launch
        return launch

    arrays = range(len(arguments.arrays))
    pairs = specialization.conflicting_arrays(arguments)
    overlaps = [f"-size{j} < low{j} - low{i} < size{i} and size{i} and size{j}" for i, j in sorted(pairs)]
    source = _TEMPLATE.format(
        values=listed(f"v{index}" for index in range(len(is_parameter))),
        parameters=listed(f"v{index}" for index, is_kept in enumerate(is_parameter) if is_kept),
        spans=listed(f"low{index}, size{index}" for index in arrays),
        overlap=" or ".join(overlaps) or False,
    )
    state = {"is_stale": launcher.is_stale, "current_stream": launcher.current_stream, "variants": variants}
    return define(source, {**state, "load": load, "STALE": STALE})

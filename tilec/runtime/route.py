"""The part of a warm launch between reading its arguments and calling the driver."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilec.runtime.arguments import Arguments
from tilec.runtime.gpu import LoadedKernel
from tilec.runtime.launchers import GpuLauncher

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel


class Route:
    """Serves the calls that have one key in a written launch function, as `arguments` did."""

    def __init__(self, launcher: GpuLauncher, arguments: Arguments, kept: Sequence[int] | None) -> None:
        """`kept` says which of a call's values are parameters, if not all."""
        assert launcher.current_stream
        self.is_stale, self._current_stream = launcher.is_stale, launcher.current_stream
        self._launcher, self._is_wide = launcher, arguments.extents()[1]
        self._select = None
        if kept is not None:
            self._select = operator.itemgetter(*kept if len(kept) > 1 else [slice(kept[0], kept[0] + 1)])
        written, count = launcher.specialization.written_arrays(arguments), len(arguments.arrays)
        pairs = {(min(i, j), max(i, j)) for i in written for j in range(count) if i != j}
        self._may_overlap = [(2 * i, 2 * i + 1, 2 * j, 2 * j + 1) for i, j in pairs]
        self._by_aliasing: list[LoadedKernel | None] = [None, None]

    def launch(
        self, grid: tuple[Any, ...], stream: int | None, values: tuple[Any, ...], spans: tuple[int, ...]
    ) -> CompiledKernel | None:
        aliased = False
        for low, size, other_low, other_size in self._may_overlap:
            if -spans[other_size] < spans[other_low] - spans[low] < spans[size] and spans[size] and spans[other_size]:
                aliased = True
                break
        return (self._by_aliasing[aliased] or self._load(aliased)).launch(
            grid,
            self._current_stream() if stream is None else stream,
            self._select(values) if self._select else values,
        )

    def _load(self, aliased: bool) -> LoadedKernel:
        launcher = self._launcher
        loaded = self._by_aliasing[aliased] = launcher.loaded(launcher.specialization.placed(aliased, self._is_wide))
        return loaded

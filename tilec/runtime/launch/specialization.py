"""A kernel for one kind of call, and the variants of it that different arguments of that kind need."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilec import dtypes
from tilec.errors import InternalError
from tilec.launch_plan import Grid
from tilec.options import Options
from tilec.runtime.launch.arguments import Arguments, run_time_parts
from tilec.signature import Description, Scalar
from tilec.targets import require_parameters_fit
from tilec.targets.rates import FEW_PROGRAMS

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel

STAGE_NEEDED = {"interp": "tile", "sim": "nvvm", "cuda": "ptx"}
_LOOP = re.compile(r"scf\.(for|while) ")


class Specialization:
    def __init__(
        self,
        descriptions: Mapping[str, Description],
        options: Options,
        stage: str,
        compile: Callable[[Options, str], CompiledKernel],
        is_stale: Callable[[], bool],
        follows_grid: bool = False,
    ) -> None:
        """`stage` is how far the backend needs each variant compiled. `follows_grid` adds some for small grids."""
        self._stage, self._compile, self.is_stale, self._follows_grid = stage, compile, is_stale, follows_grid
        parts = [part for name, item in descriptions.items() for part in run_time_parts(name, item)]
        self.names = [name for name, _ in parts]
        self.types = [part.dtype if isinstance(part, Scalar) else dtypes.uint64 for _, part in parts]
        if stage != "tile":  # The lowering would refuse it too, but only after every pass.
            require_parameters_fit([dtype.itemsize for dtype in self.types])
        self._options = options
        self._variants: dict[tuple[bool, bool, bool], CompiledKernel] = {}

    def variant(self, arguments: Arguments, grid: Grid | None = None) -> CompiledKernel:
        """The one for where the arrays lie, and for the size of the grid."""
        overlap, wide = arguments.extents()
        return self.placed(overlap and self._writes_to_an_overlap(arguments), wide, grid)

    def placed(self, aliased: bool, wide: bool, grid: Grid | None) -> CompiledKernel:
        few = grid is not None and self._has_few_programs(grid)
        if (aliased, wide, few) not in self._variants:
            options = dataclasses.replace(self._options, aliased=aliased, wide_offsets=wide)
            options = dataclasses.replace(options, few_programs=few) if self._follows_grid else options
            self._variants[aliased, wide, few] = self._compile(options, self._stage)
        return self._variants[aliased, wide, few]

    def for_grid(self, compiled: CompiledKernel, grid: Grid) -> CompiledKernel:
        """The same variant, or its counterpart if that suits this grid."""
        if not self._follows_grid or (few := self._has_few_programs(grid)) == compiled.options.few_programs:
            return compiled
        return self._compile(dataclasses.replace(compiled.options, few_programs=few), self._stage)

    def _has_few_programs(self, grid: Grid) -> bool:
        """Only loops gain. A grid of one is how programs warm a kernel up for launches of any size."""
        is_few = self._follows_grid and 1 < math.prod(grid) <= FEW_PROGRAMS * self._options.gpu.multiprocessors
        return is_few and bool(_LOOP.search(self._any_variant.asm["tile"]))

    def accepting(self, compiled: CompiledKernel, parameters: Sequence[Any], grid: Grid) -> CompiledKernel:
        """The same variant, less the features that cannot serve these values."""
        while feature := compiled.plan.refused_feature(parameters, grid):
            compiled = self.without(compiled, feature)
        return compiled

    def without(self, compiled: CompiledKernel, feature: str) -> CompiledKernel:
        """Without "cluster_limit", a program is spread over half as many blocks."""
        off: dict[str, Any] = {feature: compiled.plan.cluster // 2 if feature == "cluster_limit" else False}
        if getattr(compiled.options, feature) == off[feature]:
            raise InternalError(f"{compiled.name} uses {feature}, which is off. This is a fault in tilec")
        return self._compile(dataclasses.replace(compiled.options, **off), self._stage)

    def written_arrays(self, arguments: Arguments) -> list[int]:
        """Indices into `arguments.arrays`."""
        written = self._any_variant.written
        return [index for index, position in enumerate(arguments.positions) if position in written]

    def conflicting_arrays(self, arguments: Arguments) -> set[tuple[int, int]]:
        """The pairs that need the aliased variant if they overlap."""
        written, unused = self.written_arrays(arguments), self._any_variant.products.unused
        used = [index for index, position in enumerate(arguments.positions) if position not in unused]
        return {(min(i, j), max(i, j)) for i in written for j in used if i != j}

    @property
    def _any_variant(self) -> CompiledKernel:
        return next(iter(self._variants.values()), None) or self._compile(self._options, "tile")

    def _writes_to_an_overlap(self, arguments: Arguments) -> bool:
        if arguments.has_bare_address:
            return True
        return any(arguments.arrays[i].overlaps(arguments.arrays[j]) for i, j in self.conflicting_arrays(arguments))

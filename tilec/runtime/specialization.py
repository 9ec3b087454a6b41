"""A kernel for one kind of call, and the variants of it that different arguments of that kind need."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilec import dtypes
from tilec.errors import InternalError
from tilec.language.dependencies import Dependencies
from tilec.launch_plan import Grid
from tilec.options import Options
from tilec.runtime.arguments import Arguments, constants_in, run_time_parts
from tilec.signature import Description, Scalar

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel
    from tilec.runtime.jit import JITFunction


class Specialization:
    def __init__(
        self, function: JITFunction, descriptions: Mapping[str, Description], options: Options, stage: str
    ) -> None:
        """`stage` is how far the backend needs each variant compiled."""
        self.function, self.descriptions, self.stage = function, descriptions, stage
        self.dependencies = Dependencies(function, *(c for item in descriptions.values() for c in constants_in(item)))
        parts = [part for name, item in descriptions.items() for part in run_time_parts(name, item)]
        self.names = [name for name, _ in parts]
        self.types = [part.dtype if isinstance(part, Scalar) else dtypes.uint64 for _, part in parts]
        self._options = options
        self._variants: dict[tuple[bool, bool], CompiledKernel] = {}

    def variant(self, arguments: Arguments) -> CompiledKernel:
        """The one for where the arrays lie."""
        overlap, wide = arguments.extents()
        key = overlap and self._writes_to_an_overlap(arguments), wide
        if key not in self._variants:
            self._variants[key] = self._compile(dataclasses.replace(self._options, aliased=key[0], wide_offsets=wide))
        return self._variants[key]

    def accepting(self, compiled: CompiledKernel, parameters: Sequence[Any], grid: Grid) -> CompiledKernel:
        """The same variant, less the features that cannot serve these values."""
        while feature := compiled.plan.refused_feature(parameters, grid):
            if getattr(compiled.options, feature) is False:
                raise InternalError(f"{compiled.name} uses {feature}, which is off. This is a fault in tilec")
            off: dict[str, Any] = {feature: False}
            compiled = self._compile(dataclasses.replace(compiled.options, **off))
        return compiled

    def written_arrays(self, arguments: Arguments) -> list[int]:
        """Indices into `arguments.arrays`."""
        compiled = next(iter(self._variants.values()), None) or self._compile(self._options, "tile")
        return [index for index, position in enumerate(arguments.positions) if position in compiled.written]

    def _writes_to_an_overlap(self, arguments: Arguments) -> bool:
        arrays = arguments.arrays
        for written in self.written_arrays(arguments):
            if any(index != written and array.overlaps(arrays[written]) for index, array in enumerate(arrays)):
                return True
        return False

    def _compile(self, options: Options, stage: str | None = None) -> CompiledKernel:
        return self.function.compile(self.descriptions, options, stage or self.stage, self.dependencies)

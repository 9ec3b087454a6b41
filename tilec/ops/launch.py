"""A launch that is worked out once for a set of shapes, and then needs only the arrays.

Its warps and stages were chosen for those shapes, of which the compiler's model knows nothing, so they are pinned.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilec import JITFunction
from tilec.backend.compiler import CompiledKernel
from tilec.ops.dispatch import asked_stream

CACHED_PLANS = 4096


@dataclass(frozen=True)
class Launch:
    kernel: JITFunction
    grid: tuple[int, ...]
    trailing: tuple[Any, ...]
    """The arguments after those that change from call to call."""
    keywords: Mapping[str, Any]

    @cached_property
    def pinned_keywords(self) -> dict[str, Any]:
        return {**self.keywords, "planning": "given"}

    def __call__(self, *leading: Any) -> None:
        self.kernel[self.grid](*leading, *self.trailing, stream=asked_stream.get(), **self.pinned_keywords)

    def drafts(self, *leading: Any) -> list[CompiledKernel]:
        """What the launch would compile, for a tuner to compile beside others."""
        return self.kernel.drafts(*leading, *self.trailing, grid=self.grid, **self.pinned_keywords)


def launch(kernel: JITFunction, grid: tuple[int, ...], /, *arguments: Any, **keywords: Any) -> None:
    """For a launch that needs no planning."""
    Launch(kernel, grid, (), keywords)(*arguments)

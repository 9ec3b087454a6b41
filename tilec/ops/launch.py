"""A launch that is worked out once for a set of shapes, and then needs only the arrays.

Its warps and stages were chosen for those shapes, of which the compiler's model knows nothing, so they are pinned.
"""

from collections.abc import Mapping
from dataclasses import dataclass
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

    def __call__(self, *leading: Any) -> None:
        self.kernel[self.grid](*leading, *self.trailing, planning="given", stream=asked_stream.get(), **self.keywords)

    def drafts(self, *leading: Any) -> list[CompiledKernel]:
        """What the launch would compile, for a tuner to compile beside others."""
        return self.kernel.drafts(*leading, *self.trailing, grid=self.grid, planning="given", **self.keywords)


def launch(kernel: JITFunction, grid: tuple[int, ...], /, *arguments: Any, **keywords: Any) -> None:
    """For a launch that needs no planning."""
    Launch(kernel, grid, (), keywords)(*arguments)

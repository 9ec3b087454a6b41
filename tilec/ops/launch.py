"""A launch that is worked out once for a set of shapes, and then needs only the arrays.

Its warps and stages were chosen for those shapes, of which the compiler's model knows nothing, so they are pinned
unless its keywords say otherwise.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilec import JITFunction
from tilec.backend.compiler import CompiledKernel
from tilec.ops.dispatch import asked_stream
from tilec.runtime import driver
from tilec.runtime.launch.gpu import count_resident_blocks
from tilec.runtime.machine import Machine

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
        return {"planning": "given", **self.keywords}

    def __call__(self, *leading: Any) -> None:
        self.kernel[self.grid](*leading, *self.trailing, stream=asked_stream.get(), **self.pinned_keywords)

    def drafts(self, *leading: Any) -> list[CompiledKernel]:
        """What the launch would compile, for a tuner to compile beside others."""
        return self.kernel.drafts(*leading, *self.trailing, grid=self.grid, **self.pinned_keywords)


def launch(kernel: JITFunction, grid: tuple[int, ...], /, *arguments: Any, **keywords: Any) -> None:
    """For a launch that needs no planning."""
    Launch(kernel, grid, (), keywords)(*arguments)


def resident_programs(
    kernel: JITFunction, machine: Machine, device: int | None, /, *types: Any, **keywords: Any
) -> int:
    """How many of a kernel's programs the GPU runs at once. The arguments are those of `warmup`."""
    if driver.active_backend() != "cuda":
        return machine.multiprocessors
    gpu = driver.current_device() if device is None else driver.device(device)
    with gpu.current():
        compiled = kernel.warmup(*types, **keywords)
        blocks = count_resident_blocks(compiled, gpu, machine.multiprocessors)
    return blocks * compiled.plan.programs_per_block // compiled.plan.blocks_per_program

"""Dependent launch, and facts about the hardware that runs a program."""

import sys
from typing import Any

from tilec import dtypes
from tilec.language.emitter import emitter
from tilec.language.extra.cuda import libdevice
from tilec.language.foreign import inline_asm_elementwise

__all__ = ["gdc_launch_dependents", "gdc_wait", "globaltimer", "libdevice", "num_threads", "num_warps", "smid"]

# Triton defines these functions in two inner modules, from which kernels may import them.
gdc = utils = sys.modules[__name__]


def gdc_wait() -> None:
    """Under `launch_pdl=True`, waits until the kernel before this one has finished and its writes are visible."""
    emitter().emit("tile.grid_dependency", [], [], action="wait")


def gdc_launch_dependents() -> None:
    """Lets a following kernel that has `launch_pdl=True` start, once every program has called this or ended."""
    emitter().emit("tile.grid_dependency", [], [], action="launch_dependents")


def globaltimer() -> Any:
    """The GPU's clock in nanoseconds, as int64."""
    return inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", (), dtypes.int64, is_pure=False, pack=1)


def smid() -> Any:
    """The number of the multiprocessor that runs this program."""
    return inline_asm_elementwise("mov.u32 $0, %smid;", "=r", (), dtypes.int32, is_pure=True, pack=1)


def num_warps() -> int:
    """The launch's `num_warps`, as a constant."""
    return emitter().options.num_warps


def num_threads() -> int:
    """32 times the launch's `num_warps`, as a constant."""
    return 32 * num_warps()

"""Where `tilec.jit` is taken from. It connects kernels to what the runtime cannot import: the tuner, and PyTorch."""

from typing import Any

from tilec import torch_private
from tilec.runtime.jit import JITFunction, jit
from tilec.runtime.launch.launchable import KernelInterface, Launchable
from tilec.runtime.wrappers import KernelWrapper

__all__ = ["JITFunction", "jit"]


def _plan_tuner(kernel: JITFunction) -> Any:
    from tilec.tuning.autotune import PlanTuner

    return PlanTuner(kernel)


def _on_grid_under_dynamo(self: Any, grid: Any) -> Any:
    """Dynamo follows this in place of `kernel[grid]`, and runs the import for real."""
    from tilec.inductor import traced_launch

    return traced_launch.on_grid(self, grid)


def _record_launch(kernel: Any, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    from tilec.inductor import traced_launch

    traced_launch.record(kernel, grid, args, keywords)


JITFunction.make_plan_tuner = _plan_tuner
KernelInterface.record_launch = _record_launch
for _kind in (Launchable, KernelWrapper):
    torch_private.trace_instead(_kind.__getitem__, _on_grid_under_dynamo)
torch_private.let_through_wrap_triton(KernelInterface)  # A launch on fake tensors records itself.

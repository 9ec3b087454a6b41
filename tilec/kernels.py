"""Where `tilec.jit` is taken from. It connects kernels to what the runtime cannot import: the tuner, and PyTorch."""

from typing import Any

from tilec import import_hooks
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


def _let_through(module: Any) -> None:
    """Makes `wrap_triton` give a tilec kernel back, as a launch on fake tensors records itself.

    Its code is replaced, and not its name, since a program may have imported that already.
    """

    def wrap_triton(triton_kernel: Any, /) -> Any:
        return globals()["_wrap_with_tilec"](triton_kernel)

    function = module.wrap_triton
    original = type(function)(function.__code__, vars(module), function.__name__)
    module._wrap_with_tilec = lambda kernel: kernel if isinstance(kernel, KernelInterface) else original(kernel)
    function.__code__ = wrap_triton.__code__


JITFunction.make_plan_tuner = _plan_tuner
KernelInterface.record_launch = _record_launch
for _kind in (Launchable, KernelWrapper):
    vars(_kind.__getitem__)["_torchdynamo_inline"] = _on_grid_under_dynamo
import_hooks.when_imported("torch._library.triton", _let_through)

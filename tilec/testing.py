"""Timing for benchmarks, with the arguments of Triton's `testing.do_bench`."""

import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tilec.runtime import driver, timing
from tilec.runtime.arrays import DEFAULT_STREAM

__all__ = ["do_bench"]

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
    "all": list,
}


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn()` takes on the GPU with a cold L2 cache, or by the clock where there is no GPU.

    It warms up for about `warmup` milliseconds and measures for about `rep`. The result is the `quantiles`, if any are
    given, or else the "mean", "median", "min", "max" or "all" of the runs. The tensors in `grad_to_none` lose their
    gradients before each run.
    """
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    tensors = list(() if grad_to_none is None else grad_to_none)

    def forget_gradients() -> None:
        for tensor in tensors:
            tensor.grad = None

    if driver.has_gpu():
        fn()  # Starts its framework, which then knows the device and the stream.
        times = timing.time_on_gpu(fn, forget_gradients, warmup, rep, *_current_place())
    else:
        times = timing.time_on_host(fn, forget_gradients, warmup, rep)
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = np.quantile(times, quantiles).tolist()
    return found[0] if len(found) == 1 else found


def _current_place() -> tuple[driver.Device, int]:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        return driver.device(torch.cuda.current_device()), torch.cuda.current_stream().cuda_stream
    if cupy:
        return driver.device(cupy.cuda.runtime.getDevice()), cupy.cuda.get_current_stream().ptr
    return driver.current_device(), DEFAULT_STREAM

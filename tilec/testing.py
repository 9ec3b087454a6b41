"""Timing for benchmarks, with the arguments of Triton's `testing.do_bench`."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tilec.runtime import driver
from tilec.tuning.timer import time_side_by_side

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

    def forget_gradients(_: str) -> None:
        for tensor in tensors:
            tensor.grad = None

    if driver.has_gpu():
        fn()  # Starts its framework, which then knows the device and the stream.
    # As in Triton, a function that the host cannot queue fast enough is charged for that.
    times = time_side_by_side({"fn": fn}, warmup=warmup, rep=rep, prepare=forget_gradients, hide_host=False)["fn"]
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = np.quantile(times, quantiles).tolist()
    return found[0] if len(found) == 1 else found

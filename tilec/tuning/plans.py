"""Lets a kernel time its plans, as `planning="timed"` asks.

The runtime lies below the tuner and cannot import it, so `tilec.jit` is taken from here.
"""

from typing import Any

from tilec.runtime.jit import JITFunction, jit

__all__ = ["JITFunction", "jit"]


def _plan_tuner(kernel: JITFunction) -> Any:
    from tilec.tuning.autotune import PlanTuner

    return PlanTuner(kernel)


JITFunction.make_plan_tuner = _plan_tuner

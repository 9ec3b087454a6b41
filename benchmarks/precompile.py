"""Compiles every configuration in parallel before anything is timed. Triton's land in its disk cache."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Iterable
from typing import Any

from benchmarks.cases import Launch


def precompile(launches: Iterable[Launch], seconds: float) -> dict[tuple[Any, ...], str]:
    """Why each binary that is not ready is not. It forks, so CUDA must not have been started."""
    distinct = {launch.binary_key: launch for launch in launches}
    # The widest rows go last, so that those which never finish hold up no others.
    ordered = sorted(
        distinct.values(), key=lambda launch: launch.keywords.get("BLOCK", 0) // launch.keywords.get("num_warps", 4)
    )
    deadline, failures = time.monotonic() + seconds, {}
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0)), os.setpgrp) as pool:
        pending = [(launch, pool.apply_async(_compile, (launch,))) for launch in ordered]
        for launch, result in pending:
            try:
                variants, failure = result.get(max(deadline - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                variants, failure = {}, f"not compiled within {seconds:.0f} s"
            if failure:
                failures[launch.binary_key] = failure
            elif launch.compiler == "tilec":
                launch.kernel.variants.update(variants)
        groups = [worker.pid for worker in multiprocessing.active_children()]
    for group in groups:  # Ending a worker does not end the ptxas that it started.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    return failures


def _compile(launch: Launch) -> tuple[dict[Any, Any], str]:
    import torch

    try:
        if launch.compiler == "tilec":
            launch.kernel.variants.clear()
            launch.kernel.warmup(*launch.values(lambda name: torch.bfloat16), grid=launch.grid, **launch.keywords)
            return dict(launch.kernel.variants), ""
        values = launch.values(lambda name: torch.empty(8, dtype=torch.bfloat16))
        compiled = launch.kernel.warmup(*values, grid=launch.grid, **launch.keywords)
        compiled[1, 1, 1]  # Builds its launcher, with a C compiler, and checks its resources.
        return {}, ""
    except Exception as error:
        return {}, f"{type(error).__name__}: {error}"

"""Times a call: with events on a GPU's stream, or by the clock where there is no GPU."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tilec.runtime import driver, streams
from tilec.runtime.driver import check

Call = Callable[[], Any]
Timer = Callable[[int], list[float]]
"""Makes so many runs, and gives the milliseconds of each."""

_FLUSH_BYTES = 256 << 20
_PILOT_RUNS = 3
_MAX_RUNS = 10_000


def time_on_host(call: Call, prepare: Call, warmup: float, rep: float) -> list[float]:
    """The milliseconds of each run. `prepare` comes before each, and is not counted."""

    def timed(runs: int) -> list[float]:
        times = []
        for _ in range(runs):
            prepare()
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e3)
        return times

    return _within_budget(timed, warmup, rep)


def time_on_gpu(
    call: Call, prepare: Call, warmup: float, rep: float, device: driver.Device, stream: int
) -> list[float]:
    """As `time_on_host`. Each run starts with a cold L2, and is queued while the GPU is still busy clearing it."""
    api = driver.cuda()
    with device.current(), ExitStack() as cleanup:
        status, scratch = api.cuMemAlloc(_FLUSH_BYTES)
        can_flush = not status  # On a full GPU, warm timings are better than none.
        if can_flush:
            cleanup.callback(api.cuMemFree, int(scratch))

        def record() -> Any:
            event = streams.record_event(stream, timed=True)
            cleanup.callback(api.cuEventDestroy, event)
            return event

        def timed(runs: int) -> list[float]:
            spans = []
            for _ in range(runs):
                prepare()
                if can_flush:
                    check(api.cuMemsetD32Async(int(scratch), 0, _FLUSH_BYTES // 4, stream), "clearing the L2 cache")
                start = record()
                call()
                spans.append((start, record()))
            check(api.cuStreamSynchronize(stream), "timing")
            return [driver.elapsed_milliseconds(start, end) for start, end in spans]

        return _within_budget(timed, warmup, rep)


def _within_budget(timed: Timer, warmup: float, rep: float) -> list[float]:
    """The budgets, in milliseconds, cover the work between the runs too."""
    timed(1)  # May compile.
    start = time.perf_counter()
    timed(_PILOT_RUNS)
    per_run = (time.perf_counter() - start) * 1e3 / _PILOT_RUNS
    timed(min(int(warmup / per_run), _MAX_RUNS))
    return timed(min(max(int(rep / per_run), 1), _MAX_RUNS))

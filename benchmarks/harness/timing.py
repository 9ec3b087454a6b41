"""The suites' methods of timing, in microseconds. All but `by_profiler` are settings of tilec's own timer."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from tilec.tuning.timer import Call, Key, time_side_by_side

_BURSTS, _BURST_MILLISECONDS, _REST_CYCLES = 7, 8, 8_000_000
_CLEAN_RUNS, _PROFILED_RUNS = 11, 15
_READ_BYTES, _FLUSH_BYTES = 128 << 20, 256 << 20
_MARKER_CYCLES, _MARKER_NAME = 100_000, "spin_kernel"
_MARGIN_SECONDS = 0.01


def cold(calls: Mapping[Key, Call], runs: int = 7, **settings: Any) -> dict[Key, float]:
    """The median of runs that take turns, each after a write that empties L2."""
    times = time_side_by_side(calls, rounds=runs, **settings)
    return {key: 1e3 * statistics.median(times[key]) for key in calls}


def in_bursts(calls: Mapping[Key, Call]) -> dict[Key, float]:
    """As `cold`, but a turn is many runs, after a rest. Without one, the power limit lowers the clock for all."""
    import torch

    latest: list[Key] = []

    def rest(key: Key) -> None:
        if latest != [key]:
            torch.cuda._sleep(_REST_CYCLES)
        latest[:] = [key]

    times = time_side_by_side(calls, rounds=_BURSTS, rep=_BURSTS * _BURST_MILLISECONDS, prepare=rest)

    def median_of_turns(runs: list[float]) -> float:
        turn = len(runs) // _BURSTS
        return statistics.median(statistics.median(runs[at : at + turn]) for at in range(0, len(runs), turn))

    return {key: 1e3 * median_of_turns(times[key]) for key in calls}


def cold_and_clean(calls: Mapping[Key, Call], device: str = "cuda") -> dict[Key, float]:
    """For short kernels: L2 holds no written lines for them to evict, and the events' own time is taken off."""
    import torch

    read = torch.zeros(_READ_BYTES // 4, device=device)
    times = cold({**calls, None: lambda: None}, _CLEAN_RUNS, after_flush=read.sum)
    return {key: times[key] - times[None] for key in calls}


def back_to_back(call: Call, runs: int, head_start: Callable[[], Any]) -> float:
    """The median of runs with nothing between them. `head_start` keeps the GPU busy while the host queues them."""
    calls = dict.fromkeys(range(runs), call)
    return statistics.median(cold(calls, 1, flush=False, prepare=lambda run: run or head_start()).values())


def by_profiler(calls: Mapping[Key, Call]) -> dict[Key, float]:
    """The median time inside the kernels, with a cold L2. DeepGEMM's published figures leave out the launch too."""
    import torch
    from torch.profiler import DeviceType, ProfilerActivity, profile

    flush = torch.ones(_FLUSH_BYTES // 4, device="cuda")
    # Shuffled, since the clock that a kernel meets depends on the power that the one before it drew.
    shuffler = random.Random(0)
    order = [key for _ in range(_PROFILED_RUNS) for key in shuffler.sample(list(calls), len(calls))]
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        time.sleep(_MARGIN_SECONDS)  # It drops what seems, by the GPU's clock, to lie outside its span.
        for key in order:
            flush.sum()  # Writing would leave dirty lines, for the kernel to pay for.
            torch.cuda._sleep(_MARKER_CYCLES)
            calls[key]()
            torch.cuda._sleep(_MARKER_CYCLES)
        torch.cuda.synchronize()
        time.sleep(_MARGIN_SECONDS)
    on_gpu = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
    in_order = sorted(on_gpu, key=lambda event: event.time_range.start)
    runs = itertools.groupby(in_order, lambda event: _MARKER_NAME in event.name)
    spans = [sum(event.time_range.elapsed_us() for event in run) for is_marker, run in runs if not is_marker][1::2]
    if len(spans) != len(order):
        raise RuntimeError(f"the profiler saw {len(spans)} of {len(order)} launches")
    return {key: statistics.median(span for span, ran in zip(spans, order) if ran == key) for key in calls}

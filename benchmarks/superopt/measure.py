"""Times a function under CUDA graphs, on a GPU that several processes take turns at."""

import contextlib
import fcntl
import functools
import itertools
import signal
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tilec import cdiv

DEVICE = "cuda"
_ROTATED_BYTES, _MOST_SETS, _FEWEST_CALLS = 200 << 20, 64, 16
_TURN_SECONDS = 6
_READ_BYTES = 1 << 30


@contextlib.contextmanager
def turn(folder: Path) -> Iterator[None]:
    """A process whose kernel hangs is ended by the alarm, which frees the GPU for the others."""
    with (folder / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        signal.alarm(_TURN_SECONDS)
        try:
            yield
            torch.cuda.synchronize()
        finally:
            signal.alarm(0)


def rotation(arrays: Sequence[Any]) -> list[Sequence[Any]]:
    """The arguments of successive calls: so many copies that none is still in L2 when it comes round again."""
    copies = min(cdiv(_ROTATED_BYTES, sum(x.nbytes for x in arrays)), _MOST_SETS)
    return [[x.clone() for x in arrays] for _ in range(copies)] * cdiv(_FEWEST_CALLS, copies)


def error(got: Any, exact: Any) -> float:
    return float(((got - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


def in_graph(function: Callable[..., Any], calls: Sequence[Sequence[Any]], replays: int) -> tuple[float, Any]:
    """The median microseconds for a call, and the last call's result."""
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        function(*calls[0])
        graph.capture_begin()
        try:
            for arrays in calls:
                result = function(*arrays)
        finally:
            graph.capture_end()
        result.fill_(torch.nan)
        graph.replay()
        for event in events:
            graph.replay()
            event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return milliseconds * 1e3 / len(calls), result.clone()


def describe_machine() -> dict[str, Any]:
    """With the rate at which it reads one large array."""
    microseconds, _ = in_graph(torch.sum, [[torch.rand(_READ_BYTES // 4, device=DEVICE)]] * 4, 5)
    return {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "bytes_per_us": _READ_BYTES / microseconds,
    }


@functools.cache
def _side_stream() -> Any:
    return torch.cuda.Stream()

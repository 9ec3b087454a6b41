"""One compiler's work on one case. Times are from CUDA graphs."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import tilec
from benchmarks.harness import timing
from benchmarks.harness.check import require_within, worst_row_error
from benchmarks.harness.machine import GpuLock, synchronize
from benchmarks.harness.many_processes import Entrant, Entry
from benchmarks.harness.worker import describe
from benchmarks.superopt.cases import TOLERANCE, Case
from benchmarks.superopt.programs import FUNCTIONS, arrays_for

_MODES = {"torch": "default", "max-autotune": "max-autotune-no-cudagraphs"}
"""Every peer is captured in a CUDA graph here."""
_TUNING_REPLAYS, _FINAL_REPLAYS = 5, 21
_ROTATED_BYTES, _MOST_SETS, _FEWEST_CALLS = 200 << 20, 64, 16
_TURN_SECONDS = 6
_READ_BYTES = 1 << 30


class Compiler(Entrant):
    """One peer on one case. tilec's worker also gives "reading", the time to read the inputs once."""

    def __init__(self, peer: str, case: Case, searches: Path, device: str = "cuda") -> None:
        self._cold, self._warm = ("cold L2", case.name), ("warm L2", case.name)
        entries = [(self._cold, peer), (self._warm, peer), *[(self._cold, "reading")] * (peer == "tilec")]
        super().__init__(entries, device)
        self._peer, self._case, self._searches = peer, case, searches

    def prepare(self, scratch: Path, lock: GpuLock) -> dict[Entry, dict[str, Any]]:
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        self._lock, self._arrays = lock, arrays_for(self._case, self.device)
        function, facts = FUNCTIONS[self._case.program], {"tried": {}, "failed": {}}
        self._exact, self._calls = function(*(x.double() for x in self._arrays)), _rotation(self._arrays)
        in_graph(torch.neg, [self._arrays[:1]], 1)  # The first capture is slow, so it should not hold the lock.
        if self._peer in _MODES:
            from benchmarks.pytorch.compiled_model import take_turns_at_timing

            take_turns_at_timing(scratch, lock)
            self._function = torch.compile(function, dynamic=False, fullgraph=True, mode=_MODES[self._peer])
        else:
            from tilec import superopt

            optimized = superopt.load(self._searches / f"{self._case.program}.search")
            self._function = optimized.tune(*self._arrays, timer=functools.partial(self._time_candidate, facts))
        self._function(*self._arrays)
        with lock.held(_TURN_SECONDS):
            error = worst_row_error(in_graph(self._function, self._calls, 1)[1], self._exact)
        if self._peer == "tilec":
            require_within(TOLERANCE, error)
        return {(self._cold, self._peer): {**facts, "error": error, "columns": {"error": f"{error:.0e}"}}}

    def time(self) -> dict[Entry, float]:
        cold, _ = in_graph(self._function, self._calls, _FINAL_REPLAYS)
        warm, _ = in_graph(self._function, [self._arrays] * len(self._calls), _TUNING_REPLAYS)
        times = {(self._cold, self._peer): cold, (self._warm, self._peer): warm}
        if self._peer == "tilec":
            large_sum, _ = in_graph(torch.sum, [[torch.rand(_READ_BYTES // 4, device=self.device)]] * 4, 5)
            times[self._cold, "reading"] = large_sum * sum(x.nbytes for x in self._arrays) / _READ_BYTES
        return times

    def _time_candidate(self, facts: dict[str, Any], candidate: Any) -> float:
        from tilec.superopt.program import RESULT

        label = f"{candidate} (estimate {candidate.step.instance.estimate.microseconds:.1f})"
        try:
            candidate(*self._arrays)  # Loading it needs no lock.
            with self._lock.held(_TURN_SECONDS):
                microseconds, result = in_graph(candidate, self._calls, _TUNING_REPLAYS)
            if candidate.step.result == RESULT:
                require_within(TOLERANCE, worst_row_error(result, self._exact))
        except Exception as failure:
            synchronize(self.device)
            facts["failed"][label] = describe(failure)
            return math.inf
        facts["tried"][label] = microseconds
        return microseconds


def _rotation(arrays: Sequence[Any]) -> list[Sequence[Any]]:
    """The arguments of successive calls: so many copies that none is still in L2 when it comes round again."""
    copies = min(tilec.cdiv(_ROTATED_BYTES, sum(x.nbytes for x in arrays)), _MOST_SETS)
    return [[x.clone() for x in arrays] for _ in range(copies)] * tilec.cdiv(_FEWEST_CALLS, copies)


def in_graph(function: Callable[..., Any], calls: Sequence[Sequence[Any]], replays: int) -> tuple[float, Any]:
    """The median microseconds for a call, and the last call's result."""
    graph = torch.cuda.CUDAGraph()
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
        microseconds = timing.back_to_back(graph.replay, replays, head_start=graph.replay)
    torch.cuda.synchronize()
    return microseconds / len(calls), result.clone()


@functools.cache
def _side_stream() -> Any:
    return torch.cuda.Stream()

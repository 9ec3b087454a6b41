"""One process of the benchmark. It compiles its cases, waits until the others have too, and times them.

Each result is a line of JSON, written as soon as it is known.
"""

import json
import math
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.superopt import measure
from benchmarks.superopt.cases import CASES, TOLERANCE, Case
from benchmarks.superopt.programs import FUNCTIONS, arrays_for
from tilec import superopt
from tilec.superopt.program import RESULT
from tilec.superopt.tuning import time_on_stream

_TUNING_REPLAYS, _FINAL_REPLAYS = 5, 21


class Entry:
    """One compiler's work on one case."""

    def __init__(self, side: str, case: Case, folder: Path) -> None:
        self._side, self._case, self._folder = side, case, folder
        torch.manual_seed(0)
        self._arrays = arrays_for(case, measure.DEVICE)
        self._function: Callable[..., Any] = FUNCTIONS[case.program]
        self._exact = self._function(*(x.double() for x in self._arrays))
        self._calls = measure.rotation(self._arrays)
        measure.in_graph(torch.neg, [self._arrays[:1]], 1)  # The first capture is slow, so it should not take a turn.

    def compile(self, searches: Path) -> None:
        if self._side == "torch":
            self._function = torch.compile(self._function, dynamic=False, fullgraph=True)
        else:
            optimized = superopt.load(searches / f"{self._case.program}.search")
            self._function = optimized.tune(*self._arrays, timer=self._time_candidate)
        self._function(*self._arrays)

    def time(self, is_quiet: bool) -> None:
        with measure.turn(self._folder):
            cold, result = measure.in_graph(self._function, self._calls, _FINAL_REPLAYS)
            warm, _ = measure.in_graph(self._function, [self._arrays] * len(self._calls), _TUNING_REPLAYS)
        error, size = measure.error(result, self._exact), sum(x.nbytes for x in self._arrays)
        self.tell("result", cold=cold, warm=warm, error=error, bytes=size, is_quiet=is_quiet)

    def tell(self, kind: str, **facts: Any) -> None:
        tell(kind, side=self._side, case=self._case.name, **facts)

    def _time_candidate(self, candidate: Any) -> float:
        self.tell("trying", sizes=str(candidate))
        try:
            candidate(*self._arrays)  # Loading it needs no turn.
            with measure.turn(self._folder):
                microseconds, result = measure.in_graph(candidate, self._calls, _TUNING_REPLAYS)
                on_stream = time_on_stream(candidate)
        except Exception as failure:
            self.tell("failure", text=f"{candidate}: {failure!r}"[:300])
            torch.cuda.synchronize()  # Raises in turn if CUDA is lost.
            return math.inf
        error = measure.error(result, self._exact) if candidate.step.result == RESULT else 0
        estimate = candidate.step.instance.estimate.microseconds
        self.tell("candidate", sizes=str(candidate), cold=microseconds, stream=on_stream, model=estimate, error=error)
        return microseconds if error < TOLERANCE else math.inf


def tell(kind: str, **facts: Any) -> None:
    print(json.dumps({"kind": kind, **facts}), flush=True)


@torch.no_grad()
def main(side: str, searches: str, folder: str, *indices: str) -> None:
    entries = []
    for case in (CASES[int(index)] for index in indices):
        try:
            entry = Entry(side, case, Path(folder))
            entry.compile(Path(searches))
            entry.time(is_quiet=False)
            entries.append(entry)
        except Exception:
            tell("failure", side=side, case=case.name, text=traceback.format_exc())
    if side == "torch" and "0" in indices:
        with measure.turn(Path(folder)):
            tell("machine", **measure.describe_machine())
    tell("ready")
    sys.stdin.read()  # It is closed when every process is ready.
    for entry in entries:
        entry.time(is_quiet=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Times the layers of `tilec.ops` in CUDA graphs, and writes layers.json and .md. Needs a GPU and PyTorch."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import many_processes, report, timing
from benchmarks.harness.check import overall_error, require_within
from benchmarks.harness.machine import GpuLock
from benchmarks.harness.many_processes import Entrant, Entry
from benchmarks.layers.problems import Problem, problems

_ROUNDS = 3


class Family(Entrant):
    """Problems that share their kernels, and so a process."""

    def __init__(self, members: list[Problem], device: str) -> None:
        super().__init__([((each.table, each.name), peer) for each in members for peer in each.peers], device)
        self._members = members

    def prepare(self, scratch: Path, lock: GpuLock) -> dict[Entry, dict[str, Any]]:
        self._calls: dict[Entry, Callable[[], Any]] = {}
        facts, stream = {}, torch.cuda.Stream() if self.device == "cuda" else None
        for problem in self._members:
            torch.manual_seed(0)
            with torch.device(self.device), torch.cuda.stream(stream):
                calls, compared = problem.build()
                error = max(require_within(problem.tolerance, overall_error(*pair)) for pair in compared(calls[0]()))
                for peer, call in zip(problem.peers, calls, strict=True):
                    self._calls[(problem.table, problem.name), peer] = _captured(call, stream) if stream else call
            facts[(problem.table, problem.name), "tilec"] = {"error": error}
        return facts

    def time(self) -> dict[Entry, float]:
        return timing.cold_and_clean(self._calls, self.device)


def _captured(call: Callable[[], Any], stream: Any) -> Callable[[], Any]:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        call()
    return lambda inputs=call: graph.replay()  # The graph does not keep what it reads.


def _in_units(rows: Iterable[report.Row], chosen: list[Problem]) -> Iterator[report.Row]:
    by_name = {(each.table, each.name): each for each in chosen}
    for row in rows:
        problem = by_name[row.suite, row.case]
        for result in (result for result in row.peers.values() if problem.work and "value" in result):
            result["value"] = problem.work / result["value"] * 1e6
        yield row._replace(unit=problem.unit)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--filter", nargs="+", default=[""], metavar="TEXT", help="cases whose name has any of these")
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile at once")
    parser.add_argument("--seconds", type=float, default=600, help="leave out what is not compiled by then")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses on tiny arrays")
    report.add_output_flag(parser)
    flags = parser.parse_args()
    every = problems(tiny=flags.device == "cpu")
    if not (chosen := [each for each in every if any(text in f"{each.table}, {each.name}" for text in flags.filter)]):
        parser.error("no case matches")
    tables = dict.fromkeys(each.table for each in chosen)
    entrants = [Family([each for each in chosen if each.table == table], flags.device) for table in tables]
    rows = many_processes.measure(entrants, jobs=flags.jobs, seconds=flags.seconds, rounds=_ROUNDS, wait_for_all=True)
    return report.exit_status(report.record(_in_units(rows, chosen), flags.out / "layers"))


if __name__ == "__main__":
    sys.exit(main())

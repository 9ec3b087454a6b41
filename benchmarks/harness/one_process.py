"""Measures kernels: compiles every candidate in parallel, then checks and times each case in one worker.

The worker is replaced when a kernel faults or hangs, and the case is measured again without that kernel's peer.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.harness.cases import Case, Launch, Library
from benchmarks.harness.check import require_within, worst_row_error
from benchmarks.harness.machine import describe_gpu, synchronize
from benchmarks.harness.precompile import precompile
from benchmarks.harness.report import Row
from benchmarks.harness.worker import Failure, Worker, cores, describe

Entry = tuple[str, int]
"""A peer, and the place of a candidate among its own."""
Timing = Callable[[Mapping[Entry, Callable[[], Any]]], dict[Entry, float]]
"""Gives microseconds."""

_STRIKES = 2
"""A peer that brings the worker down this often is left out of the rest of its suite."""
_OUR_SECONDS, _OTHER_SECONDS = 15, 90
"""For one check. Libraries take long to load."""


@dataclass(frozen=True)
class Method:
    tolerance: float
    time: Timing
    time_best: Timing | None = None
    """Times each peer's best candidate again, for the figure."""
    error: Callable[[Any, Any], float] = worst_row_error
    blank: float = math.nan
    """What "out" holds before a check."""
    note: Callable[[Any], str] | None = None
    """Describes the compiled kernel of tilec's best launch."""
    device: str = "cuda"


def measure(cases: Sequence[Case], method: Method, compile_seconds: float | None) -> Iterator[Row]:
    launches = [launch for case in cases for _, each in case.candidates() for launch in each.launches]
    binaries = len({launch.binary_key for launch in launches})
    seconds = compile_seconds or 25 + 4 * binaries / cores()
    print(f"Compiling {binaries} kernels, for up to {seconds:.0f} s", flush=True)
    supervisor = _Supervisor(_Bench(cases, method), precompile(launches, seconds))
    try:
        for index, case in enumerate(cases):
            peers = supervisor.measure(index, case)
            yield Row(case.suite, case.name, case.unit, peers, supervisor.machine)
    finally:
        supervisor.stop()


class _Supervisor:
    def __init__(self, bench: "_Bench", uncompiled: Mapping[Any, str]) -> None:
        self._bench, self._uncompiled = bench, uncompiled
        self._worker: Worker | None = None
        self._strikes: Counter[tuple[str, str]] = Counter()
        self.machine: dict[str, str] = {}

    def measure(self, index: int, case: Case) -> dict[str, Any]:
        failed: dict[str, dict[str, str]] = {peer: {} for peer in case.peers}
        for (peer, _), candidate in case.candidates():
            if self._strikes[case.suite, peer] >= _STRIKES:
                failed[peer][candidate.label] = f"left out after {_STRIKES} faults or hangs"
            elif isinstance(candidate, Launch) and candidate.binary_key in self._uncompiled:
                failed[peer][candidate.label] = self._uncompiled[candidate.binary_key]
        while (results := self._attempt(index, case, failed)) is None:
            pass
        return {peer: {"tried": {}, **results.get(peer, {}), "failed": failed[peer]} for peer in case.peers}

    def _attempt(self, index: int, case: Case, failed: dict[str, dict[str, str]]) -> dict[str, Any] | None:
        """Adds to `failed`. Gives None if one peer brought the worker down, and the others deserve another try."""
        worker, culprit = self._started(), None
        try:
            worker.call("load", index, seconds=_OTHER_SECONDS)
            for (culprit, place), candidate in case.candidates():
                if candidate.label not in failed[culprit]:
                    seconds = _OUR_SECONDS if culprit.startswith("tilec") else _OTHER_SECONDS
                    if reason := worker.call("check", (culprit, place), seconds=seconds):
                        failed[culprit][candidate.label] = reason
            culprit = None
            return worker.call("time", seconds=_OTHER_SECONDS)
        except Failure as failure:
            self._worker = None
            print(f"{case.suite}, {case.name}, {culprit or 'all peers'}: {failure}", file=sys.stderr)
            for (peer, _), candidate in case.candidates():
                if culprit in (peer, None):
                    failed[peer].setdefault(candidate.label, str(failure))
            if not culprit:
                return {}
            self._strikes[case.suite, culprit] += 1
            return None

    def _started(self) -> Worker:
        if not self._worker:
            self._worker = Worker(self._bench)
            try:
                self.machine = self._worker.call("describe_gpu", seconds=_OTHER_SECONDS)
            except Failure as failure:
                sys.exit(f"This benchmark needs a GPU that PyTorch can use: {failure}")
        return self._worker

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()


class _Bench:
    """The worker's side. It holds one case at a time."""

    def __init__(self, cases: Sequence[Case], method: Method) -> None:
        self._cases, self._method = cases, method

    def describe_gpu(self) -> dict[str, str]:
        return describe_gpu(self._method.device)

    def load(self, index: int) -> None:
        import torch

        torch.manual_seed(0)
        self._case, self._calls, self._errors, self._compiled = self._cases[index], {}, {}, {}
        self._tensors = self._exact = None  # The last case's are freed first.
        self._tensors = self._case.tensors(self._method.device)
        self._exact = self._case.reference(self._tensors)

    def check(self, entry: Entry) -> str:
        """Enters the candidate for timing, or gives the reason not to."""
        method, out, candidate = self._method, self._tensors["out"], self._case.peers[entry[0]][entry[1]]
        try:
            call = candidate.bind(self._tensors)
            out.fill_(method.blank)
            returned = call()
            synchronize(method.device)
            if isinstance(candidate, Launch):
                self._compiled[entry], returned = returned, out
            if not isinstance(candidate, Library) or candidate.is_checked:
                error = method.error(returned.reshape(self._exact.shape), self._exact)
                self._errors[entry] = require_within(method.tolerance, error)
        except Exception as failure:
            synchronize(method.device)
            return describe(failure)
        self._calls[entry] = call
        return ""

    def time(self) -> dict[str, Any]:
        if not self._calls:
            return {}
        method, case = self._method, self._case
        tried = method.time(self._calls)
        best = {peer: min((entry for entry in tried if entry[0] == peer), key=tried.get) for peer, _ in tried}
        final = method.time_best({entry: self._calls[entry] for entry in best.values()}) if method.time_best else tried
        labels, results = {entry: candidate.label for entry, candidate in case.candidates()}, {}
        for peer, entry in best.items():
            results[peer] = {
                "value": case.figure(final[entry]),
                "microseconds": final[entry],
                "config": labels[entry],
                "error": self._errors.get(entry),
                "tried": {labels[each]: case.figure(tried[each]) for each in tried if each[0] == peer},
            }
            if method.note and peer == "tilec" and entry in self._compiled:
                results[peer]["note"] = method.note(self._compiled[entry])
        return results

"""Measures programs that compile as they run. Each has a worker of its own; they compile at once, then take turns."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.machine import GpuLock, describe_gpu
from benchmarks.harness.report import Row
from benchmarks.harness.worker import Failure, Worker, answering

Entry = tuple[tuple[str, str], str]
"""A case, as the title of its table and its own name, and a peer."""
_ROUND_SECONDS = 20


class Entrant:
    """What one worker does. Entrants for the same cases are timed side by side."""

    def __init__(self, entries: Sequence[Entry], device: str = "cuda") -> None:
        self.entries, self.device = entries, device

    def prepare(self, scratch: Path, lock: GpuLock) -> dict[Entry, dict[str, Any]]:
        """Compiles and checks, and gives what the results should record. Raises if the result is wrong."""
        raise NotImplementedError

    def time(self) -> dict[Entry, float]:
        """The microseconds of one round. The lock is held."""
        raise NotImplementedError


def measure(
    entrants: Sequence[Entrant], *, jobs: int, seconds: float, rounds: int, wait_for_all: bool
) -> Iterator[Row]:
    """`jobs` entrants prepare at once, and any not ready after `seconds` fails.

    A case is timed once its own entrants are ready, which frees their memory; or with `wait_for_all`, once all are.
    """
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        queue = [_Entered(entrant, Path(scratch)) for entrant in entrants]
        groups = {each.cases: [other for other in queue if other.cases == each.cases] for each in queue}
        everyone, busy = list(queue), {}
        try:
            while groups:
                while queue and len(busy) < jobs and time.monotonic() < deadline:
                    busy[queue[0].start()] = queue[0]
                    del queue[0]
                for worker in answering(busy, deadline) if busy else ():
                    busy.pop(worker).finish_preparing()
                while queue and time.monotonic() >= deadline:
                    queue.pop(0).fail("it ran out of time")
                waiting = {each.cases for each in (*queue, *busy.values())}
                for cases in [cases for cases in groups if not (waiting if wait_for_all else cases in waiting)]:
                    yield from _time(groups.pop(cases), rounds)
        finally:
            for each in everyone:
                each.stop()


def _time(group: list["_Entered"], rounds: int) -> Iterator[Row]:
    """The order rotates, so that all meet the same clocks and temperatures."""
    for turn in range(rounds):
        for each in group[turn % len(group) :] + group[: turn % len(group)]:
            each.time_round()
    for each in group:
        each.stop()
    machine = {name: fact for each in group for name, fact in each.machine.items()}
    for case in group[0].cases:
        peers = {peer: each.result(case, peer) for each in group for its_case, peer in each.entries if its_case == case}
        yield Row(*case, "µs", peers, machine)


class _Entered:
    """An entrant, its worker and its results."""

    def __init__(self, entrant: Entrant, scratch: Path) -> None:
        self.entries, self._served = entrant.entries, _Served(entrant, scratch)
        self.cases = tuple(dict.fromkeys(case for case, _ in self.entries))
        self.machine: dict[str, str] = {}
        self._worker: Worker | None = None
        self._facts: dict[Entry, dict[str, Any]] = {}
        self._rounds: list[dict[Entry, float]] = []
        self._failure = ""

    def start(self) -> Worker:
        self._worker = Worker(self._served)
        self._worker.ask("prepare")
        return self._worker

    def finish_preparing(self) -> None:
        try:
            self.machine, self._facts = self._worker.answer(0)
            print(f"{self}: ready", flush=True)
        except Failure as failure:
            self.fail(str(failure))

    def time_round(self) -> None:
        try:
            if not self._failure:
                self._rounds.append(self._worker.call("time", seconds=_ROUND_SECONDS))
        except Failure as failure:
            self.fail(str(failure))

    def fail(self, reason: str) -> None:
        self._failure = reason
        print(f"{self}: {reason}", flush=True)

    def result(self, case: tuple[str, str], peer: str) -> dict[str, Any]:
        if self._failure:
            return {"failed": {"": self._failure}}
        times = [each[case, peer] for each in self._rounds]
        return {"failed": {}, **self._facts.get((case, peer), {}), "value": statistics.median(times), "rounds": times}

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()

    def __str__(self) -> str:
        (_, name), peer = self.entries[0]
        return f"{name}, {peer}"


class _Served:
    def __init__(self, entrant: Entrant, scratch: Path) -> None:
        self._entrant, self._scratch = entrant, scratch

    def prepare(self) -> tuple[dict[str, str], dict[Entry, dict[str, Any]]]:
        os.environ["TILEC_BACKEND"] = "cuda" if self._entrant.device == "cuda" else "interp"
        self._lock = GpuLock(self._scratch / "gpu.lock")  # Opened here, since a forked file would share its lock.
        facts = self._entrant.prepare(Path(tempfile.mkdtemp(dir=self._scratch)), self._lock)
        return describe_gpu(self._entrant.device), facts

    def time(self) -> dict[Entry, float]:
        with self._lock.held():
            return self._entrant.time()

"""Runs programs in parallel, each in a worker of its own, and gathers their launches."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from benchmarks.harness.machine import GpuLock, describe_gpu
from benchmarks.harness.worker import Failure, Worker
from benchmarks.outside.trials import Measured, TrialsInTurn
from benchmarks.outside.tuners import watching_few_configs


class Program(NamedTuple):
    name: str
    package: str
    """Its row in the report."""
    needs: str
    """The module without which it is left out."""
    run: Callable[[], Any]


class Run(NamedTuple):
    program: str
    package: str
    launches: list[Measured]
    seconds: float = 0
    failure: str = ""
    machine: dict[str, str] = {}  # noqa: RUF012


def run_all(
    programs: Sequence[Program], *, jobs: int, seconds: float, times_plans: bool, device: str = "cuda"
) -> Iterator[Run]:
    """Gives each run as it ends. One that fails keeps the launches that it had made."""
    queue, busy = list(programs), dict[Worker, _Job]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            while queue or busy:
                while queue and len(busy) < jobs:
                    job = _Job(queue.pop(0), Path(scratch))
                    busy[worker := Worker(job)] = job
                    worker.ask("run", times_plans, device)
                oldest = next(iter(busy))
                for worker in wait(list(busy), max(seconds - busy[oldest].age(), 0)) or [oldest]:
                    yield busy.pop(worker).finish(worker)
        finally:
            for worker in busy:
                worker.stop()


class _Job:
    def __init__(self, program: Program, scratch: Path) -> None:
        self._program, self._scratch, self._start = program, scratch, time.monotonic()
        self._log = scratch / f"{program.name}.jsonl"
        self._log.touch()

    def age(self) -> float:
        return time.monotonic() - self._start

    def run(self, times_plans: bool, device: str) -> dict[str, str]:
        """In the worker. The caches start empty, so that compile times count."""
        for name in "TILEC", "TRITON", "TORCHINDUCTOR":
            os.environ[f"{name}_CACHE_DIR"] = str(self._scratch / name.lower())
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        torch.set_num_threads(1)
        torch.manual_seed(0)
        machine, lock = describe_gpu(device), GpuLock(self._scratch / "gpu.lock")
        with self._log.open("w") as log:
            trials = TrialsInTurn(lock, times_plans, lambda each: print(json.dumps(vars(each)), file=log, flush=True))
            with watching_few_configs(trials, lock):
                self._program.run()
        return machine | {"triton": triton.__version__}

    def finish(self, worker: Worker) -> Run:
        try:
            ending = {"machine": worker.answer(0)}
        except Failure as failure:
            ending = {"failure": str(failure)}
        worker.stop()
        launches = [Measured(**json.loads(line)) for line in self._log.read_text().splitlines()]
        return Run(self._program.name, self._program.package, launches, round(self.age(), 1), **ending)

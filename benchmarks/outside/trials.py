"""The trials of `tilec compare`, for processes that share a GPU: each compiles a launch, then waits for its turn."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

import tilec
from benchmarks.harness.machine import GpuLock
from tilec.compare.copies import Copies
from tilec.compare.launches import Launch
from tilec.compare.trial import ROUNDS, Result, Trials
from tilec.tuning.timer import time_side_by_side

PLANS = {"model": {}, "hints": {"planning": "given"}, "second": {"plan_rank": 1}, "third": {"plan_rank": 2}}
TURN_SECONDS = 30


@dataclass
class Measured(Result):
    compile_seconds: dict[str, float] = field(default_factory=dict)
    """Of the CPU, by compiler."""
    plans_us: dict[str, float] = field(default_factory=dict)
    """Of those among `PLANS` that fit."""


class TrialsInTurn(Trials):
    def __init__(self, lock: GpuLock, times_plans: bool, save: Callable[[Measured], Any]) -> None:
        super().__init__(finds_bounds=False)
        self._lock, self._times_plans, self._save = lock, times_plans, save

    def __call__(self, launch: Launch) -> Result:
        self._compile_seconds, self._plans_us = dict[str, float](), dict[str, float]()
        super().__call__(launch)
        result = self.results.pop()
        self._save(Measured(**vars(result), compile_seconds=self._compile_seconds, plans_us=self._plans_us))
        torch.cuda.empty_cache()  # The GPU has no room for every process's copies.
        return result

    def attempt(self, launch: Launch, result: Result) -> None:
        with self._compiling("triton"):
            theirs = launch.kernel.warmup(grid=launch.grid, **launch.arguments)
        theirs[1, 1, 1]  # Builds its launcher, with a C compiler, and raises if the config does not fit.
        with self._compiling("tilec"):
            self._binary(launch, {})
        binaries = self._binaries_of_plans(launch) if self._times_plans else {}
        with self._lock.held(TURN_SECONDS):
            super().attempt(launch, result)
            if binaries and result.tilec_us:
                self._plans_us = self._time_plans(launch, binaries)

    @contextlib.contextmanager
    def _compiling(self, compiler: str) -> Iterator[None]:
        start = _cpu_seconds()
        yield
        self._compile_seconds[compiler] = _cpu_seconds() - start

    def _translated(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: self.translate(value) for name, value in arguments.items()}

    def _binary(self, launch: Launch, options: dict[str, Any]) -> bytes:
        kernel = self.translate(launch.kernel)
        return kernel.warmup(grid=launch.grid, **self._translated(launch.arguments), **options).asm["cubin"]

    def _binaries_of_plans(self, launch: Launch) -> dict[str, bytes]:
        binaries = {}
        for plan, options in PLANS.items():
            with contextlib.suppress(tilec.OutOfResources):
                binaries[plan] = self._binary(launch, options)
        return binaries

    def _time_plans(self, launch: Launch, binaries: dict[str, bytes]) -> dict[str, float]:
        """Plans with the same code share a time, so that noise cannot rank them."""
        copies, run = Copies(launch.arguments), self.translate(launch.kernel)[launch.grid]
        arguments = self._translated(copies.arguments)
        calls = {binary: functools.partial(run, **arguments, **PLANS[plan]) for plan, binary in binaries.items()}
        run(**arguments)
        copies.forget_unchanged()
        runs = time_side_by_side(calls, rounds=ROUNDS, prepare=lambda _: copies.restore())
        return {plan: round(min(runs[binary]) * 1e3, 1) for plan, binary in binaries.items()}


def _cpu_seconds() -> float:
    """With those of children, such as ptxas."""
    return time.process_time() + sum(os.times()[2:4])

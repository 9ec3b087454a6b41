"""Runs one launch under both compilers, on copies of its arguments."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import torch

import tilec
from tilec.backend.compiler import CompiledKernel
from tilec.compare import bounds
from tilec.compare.copies import Copies, difference
from tilec.compare.launches import Launch
from tilec.compat.translation import Translator
from tilec.tuning.timer import time_side_by_side

TOLERANCE = 0.02
ROUNDS = 7
_TELLING_REMARKS = (
    "runs the frontend again",
    "not prefetched",
    "has no room",
    "not started",
    "room for only",
    r"\b[124] bytes? at a time, as",
    "repeat others'",
    "plan:",
    "no TMA",
    "; wgmma needs",
)
"""The likeliest cause of a loss comes first."""


@dataclass
class Result:
    kernel: str
    module: str
    arguments: str
    config: str
    outcome: str = "agrees"
    """Or "differs", "refused" or "not run"."""
    note: str = ""
    difference: float | None = None
    triton_us: float | None = None
    tilec_us: float | None = None
    memory_bound_us: float | None = None
    tensor_bound_us: float | None = None


class Trials:
    def __init__(self, finds_bounds: bool = True) -> None:
        self.results: list[Result] = []
        self.translate, self._finds_bounds = Translator(), finds_bounds
        self._bounds: dict[tuple[Any, str], tuple[float, float]] = {}

    def __call__(self, launch: Launch) -> None:
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            return
        function = launch.kernel.fn
        result = Result(function.__name__, str(function.__module__), launch.describe(False), launch.describe(True))
        self.results.append(result)
        try:
            with torch.no_grad():
                self.attempt(launch, result)
        except tilec.Error as error:
            result.outcome, result.note = "refused", f"{type(error).__name__}: {error}"
        except Exception as error:  # Such as a config that Triton refuses, or no memory for the copies.
            result.outcome, result.note = "not run", f"{type(error).__name__}: {error}"

    def attempt(self, launch: Launch, result: Result) -> None:
        """Fills in `result`. What it raises becomes the outcome."""
        if self.translate.is_outdated():
            self.translate = Translator()
        copies, kernel = Copies(launch.arguments), self.translate(launch.kernel)
        ours = {name: self.translate(value) for name, value in copies.arguments.items()}
        if bounds.writes_through_tables(compiled := kernel.warmup(grid=launch.grid, **ours)):
            result.outcome, result.note = "not run", "it writes at addresses that it loads, so no copy can stand in"
            return
        calls = {
            "triton": lambda: launch.kernel.run(grid=launch.grid, warmup=False, **copies.arguments),
            "tilec": lambda: kernel[launch.grid](**ours),
        }
        theirs = calls["triton"]()
        # An autotuner's earlier runs leave their results, against which a kernel that wrote nothing would pass.
        if copies.spoil_unchanged({array.address for array in kernel.written_arrays(grid=launch.grid, **ours)}):
            copies = Copies(copies.arguments)
            ours = {name: self.translate(value) for name, value in copies.arguments.items()}
            calls["triton"]()
        expected = [tensor.clone() for _, tensor, _ in copies.tensors]
        copies.forget_unchanged()
        copies.restore()
        calls["tilec"]()
        found = [(difference(own, want, before), name) for (name, own, before), want in zip(copies.tensors, expected)]
        del expected
        result.difference, name = max(found, default=(0.0, ""))
        if result.difference > TOLERANCE:
            result.outcome, result.note = "differs", f"{name} is off by {result.difference:.2g}"
        if theirs is None or tilec.active_backend() != "cuda":  # An interpreter's time says nothing.
            return
        runs = time_side_by_side(calls, rounds=ROUNDS, prepare=lambda _: copies.restore(), title=result.kernel)
        result.triton_us, result.tilec_us = (round(min(runs[name]) * 1e3, 1) for name in calls)
        result.note = result.note or _likeliest_cause(compiled, theirs)
        if self._finds_bounds:
            with contextlib.suppress(tilec.Error):
                if (key := (kernel, result.arguments)) not in self._bounds:
                    copies.restore()
                    self._bounds[key] = bounds.count_work(kernel, launch.grid, ours)[2:]
                result.memory_bound_us, result.tensor_bound_us = (round(time, 1) for time in self._bounds[key])


def _likeliest_cause(compiled: CompiledKernel, theirs: Any) -> str:
    if compiled.n_spills > theirs.n_spills:
        return f"{compiled.n_spills} registers are spilled, against Triton's {theirs.n_spills}"
    remarks = (remark for pattern in _TELLING_REMARKS for remark in compiled.remarks if re.search(pattern, remark))
    return next(remarks, f"{compiled.n_regs} registers a thread, against Triton's {theirs.n_regs}")

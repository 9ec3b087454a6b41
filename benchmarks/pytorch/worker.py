"""One peer on one case, in a process of its own with empty caches."""

import contextlib
import copy
import fcntl
import functools
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.benchmarking import benchmarker

from benchmarks.pytorch.models import LLAMA_3_8B, TINY, case_named

SETTINGS = {
    "tilec": {"backend": "tilec", "mode": "reduce-overhead"},
    "max-autotune": {"mode": "max-autotune"},
    "inductor": {"mode": "reduce-overhead"},
}
"""All three use CUDA graphs."""
TOLERANCE = 2e-2
_STEPS, _WARM_STEPS = 9, 3
_HEAD_START_CYCLES = 20_000_000


class Turns:
    """The right to use the GPU. It is a lock on a file, so a process that dies gives it up."""

    def __init__(self, path: Path) -> None:
        self._file, self._threads, self._depth = path.open("a"), threading.RLock(), 0
        self.seconds_waited = 0.0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._threads:
            start = time.monotonic()
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self.seconds_waited += time.monotonic() - start
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    fcntl.flock(self._file, fcntl.LOCK_UN)


def serve(name: str, peer: str, device: str, verbose: bool, lock: Path, parent: Connection) -> None:
    """Compiles and checks, and then times a round whenever it is asked to."""
    turn, case = Turns(lock), case_named(name)
    benchmarker.benchmark_gpu = turn()(benchmarker.benchmark_gpu)
    if peer == "tilec":
        from tilec.inductor import choice, report
        from tilec.tuning import tuner

        tuner.time_side_by_side = turn()(tuner.time_side_by_side)
        if verbose:
            choice.measure = functools.partial(_run_aloud, name, choice.measure)
    if device == "cpu":
        case = case._replace(tokens=min(case.tokens, 24))
    model, inputs = case.build(LLAMA_3_8B if device == "cuda" else TINY, device)
    if device == "cuda":
        threading.Thread(target=_load_cublas).start()
    for tensor in inputs:
        torch._dynamo.mark_static_address(tensor)  # Or a CUDA graph would copy it at each step.
    step = case.stepper(model if peer == "eager" else torch.compile(model, **SETTINGS[peer]), model, inputs)

    start = time.monotonic()
    _run(step)
    seconds = time.monotonic() - start - turn.seconds_waited
    precise = copy.deepcopy(model).float()
    widened = [tensor.detach().float().requires_grad_(case.trains) for tensor in inputs]
    with turn():
        exact = case.stepper(precise, precise, widened)()
        errors = [_error(_run(step), exact) for _ in range(_WARM_STEPS)]  # The last is a replay of the CUDA graph.
    del precise, exact
    torch.cuda.empty_cache()
    if not all(error < TOLERANCE for error in errors):
        raise ArithmeticError(f"WRONG RESULT: relative errors of {errors} against fp32")
    facts = {"compile_seconds": seconds, "error": max(errors), "torch": str(torch.__version__)}
    facts["card"] = torch.cuda.get_device_name() if device == "cuda" else "none"
    if peer == "tilec":
        facts |= {"won": report().won, "gemms": report().total, "entries": list(map(asdict, report().entries))}
        facts["report"] = str(report())
    parent.send(facts)
    while parent.recv():
        with turn():
            parent.send(_microseconds(step) if device == "cuda" else None)


def _load_cublas() -> None:
    """That takes seconds, which are no part of compiling."""
    for dtype in (torch.bfloat16, torch.float32):
        square = torch.ones(256, 256, dtype=dtype, device="cuda")
        torch.addmm(square[0], square, square @ square)


def _run_aloud(name: str, run: Callable[[Any], Any], problem: Any) -> Any:
    """At once, so that a case that runs out of time still shows its GEMMs."""
    microseconds, faults = outcome = run(problem)
    a, b = (problem.layouts[place].shape for place in problem.bare.product[:2])
    times = "; ".join(f"{candidate} {time:.1f}" for candidate, time in microseconds.items())
    print(f"    {name}, {a[-2]}×{b[-1]}×{a[-1]}, µs: {times}", *faults, sep="\n", flush=True)
    return outcome


def _run(step: Callable[[], list[Any]]) -> list[Any]:
    torch.compiler.cudagraph_mark_step_begin()
    return step()


def _error(got: list[Any], exact: list[Any]) -> float:
    return torch.stack([(x.float() - y).norm() / y.norm() for x, y in zip(got, exact)]).max().item()


def _microseconds(step: Callable[[], list[Any]]) -> float:
    """On the GPU, which is kept busy while the host queues the steps."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_STEPS + 1)]
    torch.cuda._sleep(_HEAD_START_CYCLES)
    for mark in marks:
        _run(step)
        mark.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))

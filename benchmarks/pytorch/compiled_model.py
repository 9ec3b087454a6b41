"""Compiles one case with one peer, and checks it against fp32."""

import copy
import functools
import os
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.benchmarking import benchmarker

from benchmarks.harness import timing
from benchmarks.harness.check import overall_error, require_within
from benchmarks.harness.machine import GpuLock
from benchmarks.pytorch.cases import case_named

SETTINGS = {
    "tilec": {"backend": "tilec", "mode": "reduce-overhead"},
    "max-autotune": {"mode": "max-autotune"},
    "inductor": {"mode": "reduce-overhead"},
}
SETTINGS["unsearched"] = SETTINGS["tilec"]
SEARCHING = {"backend": "tilec", "options": {"triton.cudagraphs": True, "tilec.search": True}}
"""All use CUDA graphs."""
TOLERANCE = 2e-2
_STEPS, _WARM_STEPS = 9, 3
_HEAD_START_CYCLES = 20_000_000


def take_turns_at_timing(scratch: Path, lock: GpuLock) -> None:
    """For Inductor's own timings. max-autotune also prints every choice, which goes to a log."""
    benchmarker.benchmark_gpu = lock.held()(benchmarker.benchmark_gpu)
    with (scratch / "log").open("w") as log:
        os.dup2(log.fileno(), 2)


def compile_and_check(
    name: str, peer: str, device: str, verbose: bool, lock: GpuLock, searches: bool = False
) -> tuple[Callable[[], float], dict[str, Any]]:
    """What times a round of steps, and facts for the results."""
    case, settings = case_named(name), SEARCHING if searches else SETTINGS.get(peer, {})
    if settings.get("backend") == "tilec":
        from tilec.inductor import choice, report
        from tilec.tuning import tuner

        tuner.time_side_by_side = lock.held()(tuner.time_side_by_side)
        if verbose:
            choice.measure = functools.partial(_run_aloud, name, choice.measure)
    model, inputs = case.build(device)
    if device == "cuda":
        threading.Thread(target=_load_cublas).start()
    for tensor in inputs:
        torch._dynamo.mark_static_address(tensor)  # Or a CUDA graph would copy it at each step.
    step = case.stepper(model if peer == "eager" else torch.compile(model, **settings), model, inputs)

    start = time.monotonic()
    _run(step)
    seconds = time.monotonic() - start - lock.seconds_waited
    precise = copy.deepcopy(model).float()
    with lock.held():
        exact = case.stepper(precise, precise, case.converted(inputs, torch.float32))()
        # Some gradients are mostly rounding in bf16, as eager mode's own error shows.
        limits = [max(TOLERANCE, 2 * overall_error(*pair)) for pair in zip(case.stepper(model, model, inputs)(), exact)]
        errors = [_checked_error(_run(step), exact, limits) for _ in range(_WARM_STEPS)]  # The last is a CUDA graph.
    del precise, exact
    torch.cuda.empty_cache()
    facts = {"compile_seconds": seconds, "error": max(errors), "columns": {}}
    if peer in SETTINGS:
        facts["columns"]["compile, s"] = f"{seconds:.1f}"
    if settings.get("backend") == "tilec":
        print(f"{name}, {peer}: {report()}")
        facts["columns"]["GEMMs won"] = f"{report().won} of {report().total}"
        ours = sum(kernel.runner == "tilec" for kernel in report().kernels)
        facts["columns"]["generated kernels run"] = f"{ours} of {len(report().kernels)}"
        facts["entries"] = list(map(asdict, report().entries))
    if searches:
        regions = report().regions
        taken = sum(each.count for each in regions if each.runner == "tilec")
        facts["columns"]["regions taken"] = f"{taken} of {sum(each.count for each in regions)}"
        facts["regions"] = list(map(asdict, regions))

    def head_start() -> None:
        if device == "cuda":
            torch.cuda._sleep(_HEAD_START_CYCLES)

    return lambda: timing.back_to_back(functools.partial(_run, step), _STEPS, head_start), facts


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


def _checked_error(got: list[Any], exact: list[Any], limits: list[float]) -> float:
    return max(require_within(limit, overall_error(*pair)) for limit, *pair in zip(limits, got, exact))

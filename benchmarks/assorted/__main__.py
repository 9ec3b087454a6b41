"""Times each case under tilec and Triton, and writes assorted.json and .md. Needs a GPU, PyTorch and Triton."""

import contextlib
import functools
import itertools
import sys
from typing import Any

import torch

from benchmarks.assorted import kernels
from benchmarks.assorted.cases import CASES, Config, Problem
from benchmarks.harness import one_process, timing
from benchmarks.harness.cases import Case, Launch, Tensors
from benchmarks.harness.check import overall_error
from benchmarks.harness.command import run_suite

TOLERANCE = 1e-2
"""Of the norm of the difference from Triton's result."""
METHOD = one_process.Method(TOLERANCE, timing.cold_and_clean, error=overall_error, blank=0)


def case_of(name: str, problem: Problem) -> Case:
    peers = {
        compiler: [_launch(problem, compiler, each) for each in problem.configs] for compiler in ("tilec", "triton")
    }

    def tensors(device: str) -> Tensors:
        return {name: _random(*array, device) for name, array in zip(_array_names(problem), problem.arrays)}

    return Case("assorted", name, "µs", None, tensors, functools.partial(_first_result, peers["triton"]), peers)


def _array_names(problem: Problem) -> tuple[str, ...]:
    return *(f"input {place}" for place in range(len(problem.arrays) - 1)), "out"


def _launch(problem: Problem, compiler: str, config: Config) -> Launch:
    (*tile, warps, stages), names = config, _array_names(problem)
    parameters = list(getattr(kernels, problem.kernel).signature.parameters)[len(names) :]
    keywords = dict(zip(parameters, (*problem.scalars, *tile), strict=True), num_warps=warps, num_stages=stages)
    label = f"{'x'.join(map(str, tile))} w{warps} s{stages}".strip()
    types = {name: dtype for name, (dtype, _) in zip(names, problem.arrays)}
    return Launch(
        compiler, problem.kernel, problem.grid(*tile), names, keywords, label, element_types=types, folder="assorted"
    )


def _random(dtype: str, size: int, device: str) -> Any:
    if dtype.startswith("int"):
        least, most = (-128, 128) if dtype == "int8" else (0, 2**30)
        return torch.randint(least, most, (size,), dtype=getattr(torch, dtype), device=device)
    return torch.randn(size, device=device).to(getattr(torch, dtype))


def _first_result(launches: list[Launch], tensors: Tensors) -> Any:
    for launch in launches:
        with contextlib.suppress(Exception):  # Its own check will say what is wrong with it.
            tensors["out"].zero_()
            launch.bind(tensors)()
            return tensors["out"].double()
    raise RuntimeError("none of Triton's configs runs, so there is nothing to compare with")


def main() -> int:
    return run_suite("assorted", __doc__, itertools.starmap(case_of, CASES.items()), METHOD, speed_ups=True)


if __name__ == "__main__":
    sys.exit(main())

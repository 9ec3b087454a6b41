"""Times each case under tilec and Triton, and prints a table. Needs a GPU, PyTorch and Triton."""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.assorted.cases import CASES, Case, Config
from benchmarks.cases import kernels_under
from tilec.inductor.contest import time_side_by_side

COMPILERS = ("tilec", "triton")
TOLERANCE = 1e-2
"""Of the norm of the difference from Triton's result."""


def _random(dtype: str, size: int) -> Any:
    if dtype.startswith("int"):
        least, most = (-128, 128) if dtype == "int8" else (0, 2**30)
        return torch.randint(least, most, (size,), dtype=getattr(torch, dtype), device="cuda")
    return torch.randn(size, device="cuda").to(getattr(torch, dtype))


def _launch(case: Case, compiler: str, config: Config, arrays: Sequence[Any]) -> Callable[[], Any]:
    *tile, warps, stages = config
    kernel = getattr(kernels_under(compiler, "assorted"), case.kernel)[case.grid(*tile)]
    return functools.partial(kernel, *arrays, *case.scalars, *tile, num_warps=warps, num_stages=stages)


def _compile(name: str, compiler: str, config: Config) -> str:
    """Into the compiler's disk cache. Gives the reason if it fails."""
    try:
        _launch(CASES[name], compiler, config, [_random(*array) for array in CASES[name].arrays])()
    except Exception as error:
        return f"{name}, {compiler}, {config}: {type(error).__name__}: {str(error)[-200:]}"
    return ""


def _measure(case: Case, entrants: Sequence[tuple[str, Config]]) -> dict[tuple[str, Config], float]:
    """Raises if any result is unlike Triton's."""
    arrays = [_random(*array) for array in case.arrays]
    calls, results = {entrant: _launch(case, *entrant, arrays) for entrant in entrants}, {}
    for entrant, call in calls.items():
        arrays[-1].zero_()
        call()
        results[entrant] = arrays[-1].double()
    expected = next(result for (compiler, _), result in results.items() if compiler == "triton")
    for entrant, result in results.items():
        if not (result - expected).norm() < TOLERANCE * expected.norm():
            raise ArithmeticError(f"WRONG RESULT from {entrant}")
    times = time_side_by_side({str(entrant): call for entrant, call in calls.items()}, arrays[0].device)
    return {entrant: times[str(entrant)] for entrant in calls}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.assorted", description=__doc__)
    parser.add_argument("--filter", nargs="+", default=[""], metavar="TEXT", help="cases whose name has any of these")
    parser.add_argument("--verbose", action="store_true", help="print every configuration's time")
    flags = parser.parse_args()
    if not (names := [name for name in CASES if any(text in name for text in flags.filter)]):
        parser.error("no case matches")
    jobs = [(name, compiler, config) for name in names for compiler in COMPILERS for config in CASES[name].configs]
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"TILEC_CACHE_DIR": cache, "TILEC_BACKEND": "cuda"}
        with multiprocessing.get_context("spawn").Pool(min(len(os.sched_getaffinity(0)), len(jobs))) as pool:
            failures = dict(zip(jobs, pool.starmap(_compile, jobs, 1)))
        print(*filter(None, failures.values()), torch.cuda.get_device_name(), sep="\n")
        print("| Kernel | tilec, µs | Triton, µs | Speed-up |\n|---|--:|--:|--:|")
        ratios = []
        for name in names:
            entrants = [job[1:] for job in jobs if job[0] == name and not failures[job]]
            if {compiler for compiler, _ in entrants} != set(COMPILERS):
                continue
            times = _measure(CASES[name], entrants)
            ours, theirs = (min(time for (by, _), time in times.items() if by == each) for each in COMPILERS)
            ratios.append(theirs / ours)
            print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ratios[-1]:.2f} |", *[times] * flags.verbose, flush=True)
    if ratios:
        print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")
    return int(len(ratios) < len(names))


if __name__ == "__main__":
    sys.exit(main())

"""Compiles, checks and times the configurations of one case."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.assorted.cases import CASES, Case, Config
from benchmarks.cases import kernels_under
from tilec.tuning.timer import time_side_by_side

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


def precompile(name: str, compiler: str, config: Config) -> str:
    """Into the compiler's disk cache. Gives the reason if it fails."""
    try:
        _launch(CASES[name], compiler, config, [_random(*array) for array in CASES[name].arrays])()
    except Exception as error:
        return f"{name}, {compiler}, {config}: {type(error).__name__}: {str(error)[-200:]}"
    return ""


def measure(case: Case, entrants: Sequence[tuple[str, Config]]) -> dict[tuple[str, Config], float]:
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
    return {entrant: 1e3 * statistics.median(runs) for entrant, runs in time_side_by_side(calls, rounds=11).items()}

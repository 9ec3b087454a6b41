"""Measures DeepGEMM's table, and writes fp8.json and fp8.md."""

import argparse
import os
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.fp8.candidates import launch_of, other_configs, triton_configs
from benchmarks.fp8.problems import PUBLISHED, Problem
from benchmarks.harness import one_process, report, timing
from benchmarks.harness.cases import Case, Library, Tensors
from tilec.ops._grouped import Arguments

TOLERANCE = 5e-3
"""Of the worst row's relative error, against float64."""
METHOD = one_process.Method(TOLERANCE, timing.by_profiler)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fp8", description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=["triton", "cublas"], default=["triton", "cublas"])
    parser.add_argument("--filter", nargs="+", default=[""], metavar="TEXT", help="shapes whose name has any of these")
    parser.add_argument("--tune", action="store_true", help="also time configs that the heuristic did not choose")
    parser.add_argument("--compile-seconds", type=float, default=300, help="leave out what is not compiled by then")
    report.add_output_flag(parser)
    flags = parser.parse_args()
    problems = [problem for problem in PUBLISHED if any(text in str(problem) for text in flags.filter)]
    if not problems:
        parser.error("no shape matches")
    try:
        import torch  # noqa: F401 - once, for every process that is forked
    except ImportError as error:
        sys.exit(f"{error}. Run `pip install '.[benchmarks]'`")
    os.environ["TILEC_BACKEND"] = "cuda"
    return report.exit_status(report.record(_rows(problems, flags), flags.out / "fp8", verbose=flags.tune))


def _rows(problems: list[Problem], flags: argparse.Namespace) -> Iterator[report.Row]:
    cases = [case_of(problem, flags.peers, flags.tune) for problem in problems]
    for row, problem in zip(one_process.measure(cases, METHOD, flags.compile_seconds), problems):
        row.peers["published"] = {"value": PUBLISHED[problem], "failed": {}}
        yield row


def case_of(problem: Problem, rivals: list[str], tune: bool) -> Case:
    peers: dict[str, Any] = {"tilec": [launch_of("tilec", problem)]}
    if tune:
        peers["tilec-tuning"] = [launch_of("tilec", problem, config) for config in other_configs(problem)]
    if "triton" in rivals:
        peers["triton"] = [launch_of("triton", problem, config) for config in triton_configs(problem)]
    if "cublas" in rivals and problem.grouping == "dense":
        peers["cublas"] = [Library("torch._scaled_mm", _in_cublas)]
    return Case(
        problem.grouping,
        str(problem),
        "TFLOP/s",
        problem.operations * 1e-12,
        lambda device: problem.arrays(device)._asdict(),
        lambda tensors: problem.in_float64(Arguments(**tensors)),
        peers,
    )


def _in_cublas(tensors: Tensors) -> Any:
    import torch

    a, a_scales, b, b_scales, out, *_ = tensors.values()
    torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=out.dtype, out=out)
    return out


if __name__ == "__main__":
    sys.exit(main())

"""Measures DeepGEMM's table, and writes fp8.json and fp8.md."""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.fp8.candidates import ProductLaunch, launch_of, other_configs, triton_configs
from benchmarks.fp8.problems import PUBLISHED, Problem
from benchmarks.precompile import precompile

Entries = dict[str, list[ProductLaunch]]
_FIRST_SECONDS, _LATER_SECONDS = 30, 8
"""To wait for a result. A process's first includes the start of CUDA and of the profiler."""


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fp8", description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=["triton", "cublas"], default=["triton", "cublas"])
    parser.add_argument("--filter", nargs="+", default=[""], metavar="TEXT", help="shapes whose name has any of these")
    parser.add_argument("--tune", action="store_true", help="also time configs that the heuristic did not choose")
    parser.add_argument("--compile-seconds", type=float, default=300, help="leave out what is not compiled by then")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    flags = parser.parse_args()
    problems = [problem for problem in PUBLISHED if any(text in str(problem) for text in flags.filter)]
    if not problems:
        parser.error("no shape matches")
    try:
        from benchmarks.fp8.measure import measure  # noqa: F401 - once, for every process that is forked
    except ImportError as error:
        sys.exit(f"{error}. Run `pip install '.[benchmarks]'`")

    os.environ["TILEC_BACKEND"] = "cuda"
    flags.out.mkdir(parents=True, exist_ok=True)
    start, entries = time.monotonic(), {problem: _entries(problem, flags) for problem in problems}
    launches = [launch for peers in entries.values() for entered in peers.values() for launch in entered]
    uncompiled = precompile(sorted(launches, key=lambda launch: launch.compiler), flags.compile_seconds)
    print(f"[{time.monotonic() - start:3.0f} s] compiled {len(launches)} kernels", flush=True)
    results: dict[str, Any] = {"machine": {}, "rows": []}
    for problem, peers in _measure_all(entries, uncompiled, "cublas" in flags.peers, results["machine"]):
        peers["published"] = {"value": PUBLISHED[problem], "tried": {}, "failed": {}}
        results["rows"].append({"suite": problem.grouping, "case": str(problem), "unit": "TFLOP/s", "peers": peers})
        (flags.out / "fp8.json").write_text(json.dumps(results, indent=1))  # A run cut short leaves what it had.
        print(f"[{time.monotonic() - start:3.0f} s] {report.one_line(results['rows'][-1])}", flush=True)
        if flags.tune:
            tried = peers["tilec"]["tried"] | peers["tilec-tuning"]["tried"]
            print("   ", "; ".join(f"{label}: {rate:.0f}" for label, rate in tried.items()), flush=True)
    (flags.out / "fp8.md").write_text(table := report.markdown(results))
    print(f"\n{table}")


def _entries(problem: Problem, flags: argparse.Namespace) -> Entries:
    entries = {"tilec": [launch_of("tilec", problem)]}
    if flags.tune:
        entries["tilec-tuning"] = [launch_of("tilec", problem, config) for config in other_configs(problem)]
    if "triton" in flags.peers:
        entries["triton"] = [launch_of("triton", problem, config) for config in triton_configs(problem)]
    return entries


def _measure_all(
    entries: Mapping[Problem, Entries], uncompiled: Mapping[Any, str], with_cublas: bool, machine: dict[str, str]
) -> Iterator[tuple[Problem, dict[str, Any]]]:
    """In a child process, which is replaced after a kernel faults or hangs."""
    from benchmarks.fp8.measure import measure
    from benchmarks.measure import describe_machine

    remaining = list(entries.items())
    while remaining:
        with multiprocessing.get_context("fork").Pool(1) as child:
            try:
                machine.update(child.apply(describe_machine))
            except (AssertionError, RuntimeError) as error:
                sys.exit(f"This benchmark needs a GPU that PyTorch can use: {error}")
            seconds, trouble = _FIRST_SECONDS, ""
            while remaining and not trouble:
                problem, peers = remaining.pop(0)
                ready = {peer: [each for each in peers[peer] if each.binary_key not in uncompiled] for peer in peers}
                has_cublas = with_cublas and problem.grouping == "dense"
                try:
                    measured = child.apply_async(measure, (problem, ready, has_cublas)).get(seconds)
                except Exception as error:
                    measured, trouble = {}, f"{type(error).__name__}: {str(error) or f'no answer for {seconds} s'}"
                    print(f"{problem}: {trouble}", file=sys.stderr)
                blank = {peer: {"tried": {}, "failed": {}} for peer in [*peers, *["cublas"] * has_cublas]}
                results, seconds = blank | measured, _LATER_SECONDS
                for peer, entered in peers.items():
                    reasons = {each.label: uncompiled.get(each.binary_key, trouble) for each in entered}
                    results[peer]["failed"] |= {label: reason for label, reason in reasons.items() if reason}
                yield problem, results


if __name__ == "__main__":
    main()

"""Runs the benchmarks, and writes results.json, results.md and results.png."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Iterator
from typing import Any

import tilec
from benchmarks import compile_time
from benchmarks.harness import one_process, report, timing
from benchmarks.harness.cases import Case
from benchmarks.suites import SUITES
from tilec.backend import toolkit

PEERS = ["tilec", "tilec-no-tma", "tilec-edited", "triton", "triton-descriptors", "triton-expert"]
PEERS += ["cublas", "cudnn", "torch", "copy"]
TOLERANCE = 2e-2
"""Of the worst row's relative error. Rounding to bf16 alone gives up to 4e-3."""


def main() -> int:
    every_suite = [*SUITES, "compile"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=every_suite, default=every_suite)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--filter", nargs="+", default=[""], metavar="TEXT", help="cases whose name has any of these")
    report.add_output_flag(parser)
    parser.add_argument("--compile-seconds", type=float, help="leave out configurations that are not compiled by then")
    parser.add_argument("--verbose", action="store_true", help="print every configuration's figure; ops tries more")
    parser.add_argument("--plot-only", action="store_true", help="redraw from DIR/results.json; needs no GPU")
    flags = parser.parse_args()

    saved = flags.out / "results.json"
    if flags.plot_only and not saved.is_file():
        parser.error(f"there is no {saved}")
    if flags.plot_only:
        results = json.loads(saved.read_text())
        print(table := report.markdown(results))
        saved.with_suffix(".md").write_text(table)
    else:
        os.environ["TILEC_BACKEND"], versions = "cuda", _versions()
        rows = (row._replace(machine={**versions, **row.machine}) for row in _rows(flags))
        results = report.record(rows, saved, verbose=flags.verbose)
    if not results["rows"]:
        parser.error("no case matches")
    report.plot(results, saved.with_suffix(".png"))
    return report.exit_status(results)


def _rows(flags: argparse.Namespace) -> Iterator[report.Row]:
    def is_wanted(name: str) -> bool:
        return any(text in name for text in flags.filter)

    try:
        cases = [case for name in SUITES if name in flags.suite for case in SUITES[name]() if is_wanted(case.name)]
    except ImportError as error:
        sys.exit(f"{error}. Run `pip install '.[benchmarks]'`")
    wanted_peers = [*flags.peers, "tilec-tuning"] if flags.verbose and "tilec" in flags.peers else flags.peers
    if cases := [case for case in (_narrowed(case, wanted_peers) for case in cases) if case.peers]:
        method = one_process.Method(TOLERANCE, timing.cold, timing.in_bursts, note=describe_kernel)
        yield from one_process.measure(cases, method, flags.compile_seconds)
    compilers = [peer for peer in ("tilec", "triton") if peer in flags.peers]
    if "compile" in flags.suite and compilers:
        for kernel, peers in compile_time.measure_compiles(list(filter(is_wanted, compile_time.LAUNCHES)), compilers):
            yield report.Row("compile", kernel, "s", peers)


def describe_kernel(compiled: Any) -> str:
    hgmma = ""
    if "tile.dot" in compiled.asm["tile"]:
        with contextlib.suppress(tilec.Error):  # No disassembler.
            hgmma = "HGMMA in the SASS, " if "HGMMA" in compiled.asm["sass"] else "no HGMMA in the SASS, "
    plan = compiled.plan
    return (
        f"{hgmma}{compiled.spill_bytes} bytes spilled, {compiled.registers} registers, {plan.threads} threads, "
        f"{plan.shared_bytes} shared bytes, {len(plan.tensor_maps)} tensor maps, clusters of {plan.cluster}"
        f"{', persistent' * plan.persistent}"
    )


def _narrowed(case: Case, peers: list[str]) -> Case:
    return dataclasses.replace(case, peers={peer: items for peer, items in case.peers.items() if peer in peers})


def _versions() -> dict[str, str]:
    ptxas = ".".join(map(str, toolkit.ptxas_version(toolkit.find_ptxas()) or ()))
    triton = [found.version for found in importlib.metadata.distributions(name="triton")] or ["none"]
    return {"tilec": tilec.__version__, "triton": triton[0], "ptxas": ptxas, "python": platform.python_version()}


if __name__ == "__main__":
    sys.exit(main())

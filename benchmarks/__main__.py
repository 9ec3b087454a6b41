"""Runs the benchmarks, and writes results.json, results.md and results.png."""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tilec
from benchmarks import compile_time, report
from benchmarks.cases import Case, Launch
from benchmarks.precompile import precompile
from benchmarks.suites import SUITES
from benchmarks.supervise import measure_all
from tilec.backend import toolkit

PEERS = ["tilec", "tilec-no-tma", "tilec-edited", "triton", "triton-descriptors", "cublas", "cudnn", "torch", "copy"]


def main() -> None:
    every_suite = [*SUITES, "compile"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=every_suite, default=every_suite)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--filter", nargs="+", default=[""], metavar="TEXT", help="cases whose name has any of these")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    parser.add_argument("--compile-seconds", type=float, help="leave out configurations that are not compiled by then")
    parser.add_argument("--verbose", action="store_true", help="print every configuration's figure; ops tries more")
    parser.add_argument("--plot-only", action="store_true", help="redraw from DIR/results.json; needs no GPU")
    flags = parser.parse_args()

    saved = flags.out / "results.json"
    if flags.plot_only and not saved.is_file():
        parser.error(f"there is no {saved}")
    results = json.loads(saved.read_text()) if flags.plot_only else _run(flags, saved)
    if not results["rows"]:
        parser.error("no case matches")
    table = report.markdown(results)
    (flags.out / "results.md").write_text(table)
    report.plot(results, flags.out / "results.png")
    print(f"\n{table}")


def _run(flags: argparse.Namespace, saved: Path) -> dict[str, Any]:
    os.environ["TILEC_BACKEND"] = "cuda"
    flags.out.mkdir(parents=True, exist_ok=True)
    results, start = {"machine": _versions(), "rows": []}, time.monotonic()
    for row in _rows(flags, results["machine"]):
        results["rows"].append(row)
        saved.write_text(json.dumps(results, indent=1))  # After each case, so that a run cut short leaves them.
        print(f"[{time.monotonic() - start:3.0f} s] {report.one_line(row)}", flush=True)
        for peer, result in row["peers"].items() if flags.verbose else ():
            print(f"    {peer}:", "; ".join(f"{label}: {rate:.1f}" for label, rate in result.get("tried", {}).items()))
    return results


def _rows(flags: argparse.Namespace, machine: dict[str, str]) -> Iterator[dict[str, Any]]:
    def is_wanted(name: str) -> bool:
        return any(text in name for text in flags.filter)

    try:
        cases = [case for name in SUITES if name in flags.suite for case in SUITES[name]() if is_wanted(case.name)]
    except ImportError as error:
        sys.exit(f"{error}. Run `pip install '.[benchmarks]'`")
    wanted_peers = [*flags.peers, "tilec-tuning"] if flags.verbose and "tilec" in flags.peers else flags.peers
    if cases := [case for case in (_narrowed(case, wanted_peers) for case in cases) if case.peers]:
        entered = [item for case in cases for items in case.peers.values() for item in items]
        launches = [launch for item in entered for launch in ([item] if isinstance(item, Launch) else item.launches)]
        binaries = len({launch.binary_key for launch in launches})
        seconds = flags.compile_seconds or 25 + 4 * binaries / len(os.sched_getaffinity(0))
        print(f"Compiling {binaries} kernels, for up to {seconds:.0f} s", flush=True)
        for case, peers in measure_all(cases, precompile(launches, seconds), machine):
            yield {"suite": case.suite, "case": case.name, "unit": case.unit, "peers": peers}
    compilers = [peer for peer in ("tilec", "triton") if peer in flags.peers]
    if "compile" in flags.suite and compilers:
        for kernel, peers in compile_time.measure_compiles(list(filter(is_wanted, compile_time.LAUNCHES)), compilers):
            yield {"suite": "compile", "case": kernel, "unit": "s", "peers": peers}


def _narrowed(case: Case, peers: list[str]) -> Case:
    return dataclasses.replace(case, peers={peer: items for peer, items in case.peers.items() if peer in peers})


def _versions() -> dict[str, str]:
    ptxas = ".".join(map(str, toolkit.ptxas_version(toolkit.find_ptxas()) or ()))
    triton = [found.version for found in importlib.metadata.distributions(name="triton")] or ["none"]
    return {"tilec": tilec.__version__, "triton": triton[0], "ptxas": ptxas, "python": platform.python_version()}


if __name__ == "__main__":
    main()

"""The command line of a suite that is one list of cases."""

import argparse
import os
from collections.abc import Iterable

from benchmarks.harness import one_process, report
from benchmarks.harness.cases import Case


def run_suite(
    name: str, description: str | None, cases: Iterable[Case], method: one_process.Method, speed_ups: bool = False
) -> int:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--filter", nargs="+", default=[""], metavar="TEXT", help="cases whose name has any of these")
    parser.add_argument("--verbose", action="store_true", help="print every configuration's figure")
    parser.add_argument("--compile-seconds", type=float, default=300, help="leave out what is not compiled by then")
    report.add_output_flag(parser)
    flags = parser.parse_args()
    if not (chosen := [case for case in cases if any(text in case.name for text in flags.filter)]):
        parser.error("no case matches")
    os.environ["TILEC_BACKEND"] = "cuda"
    rows = one_process.measure(chosen, method, flags.compile_seconds)
    return report.exit_status(report.record(rows, flags.out / name, speed_ups=speed_ups, verbose=flags.verbose))

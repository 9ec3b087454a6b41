"""Times each loop under tilec, Triton and a library, and writes loops.json and .md. Needs a GPU, PyTorch and Triton."""

import argparse
import os
import sys

from benchmarks.harness import one_process, report, timing
from benchmarks.loops.cases import cases

TOLERANCE = 2e-2
"""Of the worst row's relative error, against fp32."""
METHOD = one_process.Method(TOLERANCE, timing.cold_and_clean, blank=0)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.loops", description=__doc__)
    parser.add_argument("--filter", nargs="+", default=[""], metavar="TEXT", help="cases whose name has any of these")
    parser.add_argument("--verbose", action="store_true", help="print every configuration's figure")
    parser.add_argument("--compile-seconds", type=float, default=300, help="leave out what is not compiled by then")
    report.add_output_flag(parser)
    flags = parser.parse_args()
    if not (chosen := [case for case in cases() if any(text in case.name for text in flags.filter)]):
        parser.error("no case matches")
    os.environ["TILEC_BACKEND"] = "cuda"
    rows = one_process.measure(chosen, METHOD, flags.compile_seconds)
    return report.exit_status(report.record(rows, flags.out / "loops", verbose=flags.verbose))


if __name__ == "__main__":
    sys.exit(main())

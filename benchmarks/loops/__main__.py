"""Times each loop under tilec, Triton and a library, and writes loops.json and .md. Needs a GPU, PyTorch and Triton."""

import sys

from benchmarks.harness import one_process, timing
from benchmarks.harness.command import run_suite
from benchmarks.loops.cases import cases

TOLERANCE = 2e-2
"""Of the worst row's relative error, against fp32."""
METHOD = one_process.Method(TOLERANCE, timing.cold_and_clean, blank=0)


def main() -> int:
    return run_suite("loops", __doc__, cases(), METHOD)


if __name__ == "__main__":
    sys.exit(main())

"""Times each case under tilec and Triton, and prints a table. Needs a GPU, PyTorch and Triton."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile

import torch

from benchmarks.assorted.cases import CASES
from benchmarks.assorted.measure import COMPILERS, measure, precompile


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
            failures = dict(zip(jobs, pool.starmap(precompile, jobs, 1)))
        print(*filter(None, failures.values()), torch.cuda.get_device_name(), sep="\n")
        print("| Kernel | tilec, µs | Triton, µs | Speed-up |\n|---|--:|--:|--:|")
        ratios = []
        for name in names:
            entrants = [job[1:] for job in jobs if job[0] == name and not failures[job]]
            if {compiler for compiler, _ in entrants} != set(COMPILERS):
                continue
            times = measure(CASES[name], entrants)
            ours, theirs = (min(time for (by, _), time in times.items() if by == each) for each in COMPILERS)
            ratios.append(theirs / ours)
            print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ratios[-1]:.2f} |", *[times] * flags.verbose, flush=True)
    if ratios:
        print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")
    return int(len(ratios) < len(names))


if __name__ == "__main__":
    sys.exit(main())

"""`search FOLDER` saves one search for each program, and needs egglog. `time FOLDER` needs a GPU instead."""

import argparse
import os
import resource
import sys
import time
from pathlib import Path

from benchmarks.harness import many_processes, report
from benchmarks.harness.worker import cores
from benchmarks.superopt.cases import CASES

PEERS = ("tilec", "torch", "max-autotune")


def search(folder: Path) -> None:
    from benchmarks.superopt.programs import FUNCTIONS, arrays_for
    from tilec.superopt.optimized import Optimized, find

    folder.mkdir(parents=True, exist_ok=True)
    print(
        "| Program | CPU seconds | Peak MB so far | Operators tried | Structures | Graphs proved |\n" + "|---" * 6 + "|"
    )
    for name, function in FUNCTIONS.items():
        arrays = arrays_for(next(case for case in CASES if case.program == name), "cpu")
        start = time.process_time()
        findings = find(function, arrays, 60, None)
        seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        Optimized(findings).save(folder / f"{name}.search")
        kept = findings.counts.seen - findings.counts.pruned
        counts = f"{findings.counts.seen['expression']:,} | {kept['structure']:,} | {kept['float']}"
        print(f"| {name} | {seconds:.1f} | {peak} | {counts} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.superopt", description=__doc__)
    parser.add_argument("action", choices=("search", "time"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=120, help="leave out what is not compiled by then")
    parser.add_argument("--filter", nargs="+", default=[""], metavar="TEXT", help="cases whose name has any of these")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--verbose", action="store_true", help="list every candidate")
    report.add_output_flag(parser)
    flags = parser.parse_args()
    if flags.action == "search":
        search(flags.folder)
        return 0
    wanted = [(peer, case) for case in CASES if any(text in case.name for text in flags.filter) for peer in flags.peers]
    if not wanted:
        parser.error("no case matches")
    os.environ |= {"TILEC_JOBS": str(max(cores() // len(wanted), 1))}
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    from benchmarks.superopt.entrant import Compiler  # PyTorch reads those as it is imported.

    entrants = [Compiler(peer, case, flags.folder) for peer, case in wanted]
    rows = many_processes.measure(entrants, jobs=cores(), seconds=flags.seconds, rounds=1, wait_for_all=True)
    return report.exit_status(report.record(rows, flags.out / "superopt", speed_ups=True, verbose=flags.verbose))


if __name__ == "__main__":
    sys.exit(main())

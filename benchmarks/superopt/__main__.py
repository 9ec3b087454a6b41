"""`search FOLDER` saves one search for each program, and needs egglog. `time FOLDER` needs a GPU instead."""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.superopt.cases import CASES
from benchmarks.superopt.report import Record, print_report

_TORCH_PROCESSES = 4
_FINAL_SECONDS = 5
_WORKER = [sys.executable, "-m", "benchmarks.superopt.worker"]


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


def race(searches: Path, seconds: float) -> list[Record]:
    """A process tunes each case, and a few more run torch.compile, whose first use is its slowest."""
    start, indices = time.time(), [str(index) for index in range(len(CASES))]
    jobs = [("torch", indices[first::_TORCH_PROCESSES]) for first in range(_TORCH_PROCESSES)]
    jobs += [("tilec", [index]) for index in indices]
    one_core = dict.fromkeys(("TILEC_JOBS", "TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS"), "1")
    with tempfile.TemporaryDirectory() as folder:
        workers = {}
        for number, (side, share) in enumerate(jobs):
            log = Path(folder, f"{number}.log")
            with log.open("w") as output:
                command = [*_WORKER, side, str(searches), folder, *share]
                streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
                workers[log] = subprocess.Popen(command, env=os.environ | one_core, **streams)

        def is_ready(log: Path) -> bool:
            return workers[log].poll() is not None or any(each["kind"] == "ready" for each in _records(log))

        while time.time() < start + seconds - _FINAL_SECONDS and not all(map(is_ready, workers)):
            time.sleep(0.2)
        print(f"{sum(map(is_ready, workers))} of {len(workers)} processes were done after {time.time() - start:.0f} s")
        for worker in workers.values():
            worker.stdin.close()
        for (log, worker), (side, share) in zip(workers.items(), jobs):
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(max(start + seconds - time.time(), 0))
            if worker.poll() != 0:
                worker.kill()
                print(
                    f"{side} {','.join(share)} ended with {worker.poll()}: ...{log.read_text(errors='replace')[-400:]}"
                )
        return [record for log in workers for record in _records(log)]


def _records(log: Path) -> list[Record]:
    lines = log.read_text(errors="replace").splitlines()
    return [json.loads(line) for line in lines if line.startswith('{"kind"') and line.endswith("}")]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.superopt", description=__doc__)
    parser.add_argument("action", choices=("search", "time"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=120, help="after which the timing reports what it has")
    parser.add_argument("--verbose", action="store_true", help="list every candidate")
    flags = parser.parse_args()
    if flags.action == "search":
        search(flags.folder)
    else:
        print_report(race(flags.folder, flags.seconds), flags.verbose)


if __name__ == "__main__":
    main()

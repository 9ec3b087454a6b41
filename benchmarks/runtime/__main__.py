"""Runs each part in a process of its own, and writes runtime.json and runtime.md."""

import argparse
import contextlib
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import report
from benchmarks.harness.worker import Failure, Worker
from benchmarks.runtime.rows import failure_row

# The parts of a stage run at once. Those that time the GPU have it to themselves.
STAGES = [["compile", "launch_memory", "from_c"], ["launch"], ["first_result"], ["tuning"], ["compile_memory"]]
_SECONDS = {"tuning": 60, "compile_memory": 600}
_USUAL_SECONDS = 40


def main() -> int:
    parts = [part for stage in STAGES for part in stage]
    parser = argparse.ArgumentParser("python -m benchmarks.runtime", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:-1], help="all but the last, by default")
    report.add_output_flag(parser)
    parser.add_argument("--patience", type=float, default=1, help="multiplies each part's time limit")
    flags = parser.parse_args()
    rows = (row for stage in STAGES for row in _run([part for part in stage if part in flags.parts], flags))
    return report.exit_status(report.record(rows, flags.out / "runtime"))


def _run(parts: list[str], flags: argparse.Namespace) -> Iterator[report.Row]:
    """The rows that each part gave, and one more if it failed."""
    with contextlib.ExitStack() as cleanup:
        start, workers = time.monotonic(), {}
        for part in parts:
            caches = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            workers[part] = Worker(_Part())
            cleanup.callback(workers[part].stop)
            workers[part].ask("run", part, caches, flags.out / f"runtime-{part}.log")
        for part, worker in workers.items():
            try:
                worker.answer(start + _SECONDS.get(part, _USUAL_SECONDS) * flags.patience - time.monotonic())
            except Failure as failure:
                worker.told.append(failure_row(part, str(failure)))
            yield from (row._replace(suite=part) for row in worker.told)


class _Part:
    def run(self, name: str, caches: str, log: Path) -> None:
        os.environ |= {"TILEC_BACKEND": "cuda", "TILEC_CACHE_DIR": "off", "TRITON_CACHE_DIR": caches}
        with log.open("w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        os.chdir(Path(__file__).parents[2])  # Parts start `python -m` of this checkout.
        importlib.import_module(f"benchmarks.runtime.{name}").main()


if __name__ == "__main__":
    sys.exit(main())

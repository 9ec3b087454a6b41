"""Repeats the launches of other packages under Triton and tilec, and writes outside.md, outside.json and outside.png.

Needs a GPU, and `pip install fla-core liger-kernel transformers`. Of vLLM it needs only the source, as from
`pip install --no-deps vllm==0.20.2`. A program whose package is missing is left out, with a message.
"""

import argparse
import importlib.util
import os
import sys
import time

from benchmarks.harness.report import add_output_flag
from benchmarks.harness.worker import cores
from benchmarks.outside import report, runner
from benchmarks.outside.programs import PROGRAMS


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.outside", description=__doc__)
    parser.add_argument(
        "--filter", nargs="+", default=[""], metavar="TEXT", help="programs whose name has any of these"
    )
    parser.add_argument("--jobs", type=int, default=cores(), help="how many programs run at once")
    parser.add_argument("--seconds", type=float, default=300, help="the time limit of each program")
    parser.add_argument("--plans", action="store_true", help="also time the hints, and the model's next two plans")
    add_output_flag(parser)
    flags = parser.parse_args()
    if flags.jobs < 1:
        parser.error("--jobs must be at least 1")
    chosen = [program for program in PROGRAMS if any(text in program.name for text in flags.filter)]
    if not (programs := list(filter(_is_installed, chosen))):
        parser.error("there is no program to run")
    os.environ["TILEC_BACKEND"] = "cuda"
    flags.out.mkdir(parents=True, exist_ok=True)
    runs, stem, start = [], flags.out / "outside", time.monotonic()
    for run in runner.run_all(programs, jobs=flags.jobs, seconds=flags.seconds, times_plans=flags.plans):
        runs.append(run)
        report.save(runs, stem)  # After each program, so that a run cut short leaves what it had.
        progress = f"{len(run.launches)} launches in {run.seconds:.0f} s. {run.failure}"
        print(f"[{time.monotonic() - start:3.0f} s] {run.program}: {progress}", flush=True)
    print(f"\n{report.markdown(runs)}")
    report.plot(runs, stem.with_suffix(".png"))
    return report.exit_status(runs)


def _is_installed(program: runner.Program) -> bool:
    if not (spec := importlib.util.find_spec(program.needs)):
        print(f"{program.name} is left out, as {program.needs} is not installed", file=sys.stderr)
    return bool(spec)


if __name__ == "__main__":
    sys.exit(main())

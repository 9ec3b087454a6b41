"""Runs a Python script or module, unedited, and writes the distinct launches that it makes."""

import argparse
import contextlib
import runpy
import sys
import traceback
from pathlib import Path

from benchmarks.replay import launches
from benchmarks.replay.launches import SUFFIX, ReplayError
from benchmarks.replay.recorder import Recorder, spaced


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay record", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True, help=f"a file whose name ends in {SUFFIX}")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--run", action="store_true", help="run the kernels too; on a GPU this also records Inductor's")
    how.add_argument("--pretend-gpu", action="store_true", help="show PyTorch and Triton an H100; skip large tensors")
    parser.add_argument("--configs", type=int, default=4, help="how many of a Triton autotuner's to keep (default 4)")
    parser.add_argument("--most", type=int, help="keep only so many launches, evenly spaced")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the program")
    given = parser.parse_args(words)
    if given.output.suffix != SUFFIX:
        parser.error(f"the output's name must end in {SUFFIX}")
    if given.configs < 1 or (given.most is not None and given.most < 1):
        parser.error("--configs and --most must be at least 1")
    if not given.is_module and not Path(given.program).is_file():
        parser.error(f"there is no file {given.program}")
    output = given.output.resolve()  # The program may change folder.
    output.parent.mkdir(parents=True, exist_ok=True)

    recorder = Recorder(runs_kernels=given.run)
    recorder.watch_tilec()
    recorder.watch_triton(given.configs)
    if given.run:
        recorder.watch_inductor()
    with contextlib.ExitStack() as stack:
        if given.pretend_gpu:
            from benchmarks.replay.pretend_gpu import pretend_gpu

            stack.enter_context(pretend_gpu())
        succeeded = _run(given.program, given.arguments, given.is_module)
    recorder.report_skipped()
    if not recorder.launches:
        raise ReplayError(f"{given.program} launched no kernel that can be recorded, so {output} is not written")
    kept = spaced(recorder.launches, given.most or len(recorder.launches))
    launches.write(output, kept)
    print(f"{len(kept)} launches in {output}{'' if succeeded else ', though the program failed'}", file=sys.stderr)
    return 0 if succeeded else 1


def _run(program: str, arguments: list[str], is_module: bool) -> bool:
    """A program whose kernels do not run may fail its own checks. Its launches until then are still good."""
    sys.argv = [program, *arguments]
    try:
        if is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(program).resolve().parent))
            runpy.run_path(program, run_name="__main__")
    except SystemExit as exit:
        if isinstance(exit.code, str):
            print(exit.code, file=sys.stderr)
        return not exit.code
    except (Exception, KeyboardInterrupt):
        traceback.print_exc()
        return False
    return True

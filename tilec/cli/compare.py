"""`tilec compare`: runs a program written for Triton, and repeats its launches under tilec."""

import argparse
import importlib.util
import os
import runpy
import sys
import traceback
from pathlib import Path

from tilec.errors import Error

SUMMARY = "run a Triton program unedited, and compare each kernel's results and speed under tilec"
_PLOTS = ".png", ".svg", ".pdf"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every launch's results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"also plot the speed-ups, as {', '.join(_PLOTS)}")
    parser.add_argument("--configs", type=int, default=3, metavar="N", help="of each autotuner's, beside its winner")
    parser.add_argument("--shapes", type=int, default=3, metavar="N", help="sets of arguments for each kernel")
    parser.add_argument("--no-bounds", action="store_true", help="save the compile that counts bytes and products")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def run(flags: argparse.Namespace) -> int:
    """The status is 1 if the script fails or any result differs."""
    _check(flags)
    outputs = [path and path.resolve() for path in (flags.json, flags.plot)]  # The script may change folder.
    import torch

    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        print("tilec: there is no GPU, so both interpreters run the kernels, and nothing is timed", file=sys.stderr)
        os.environ["TRITON_INTERPRET"] = "1"
    from tilec.compare import report
    from tilec.compare.launches import watching
    from tilec.compare.trial import Trials

    with watching(trials := Trials(not flags.no_bounds), flags.configs, flags.shapes):
        has_failed = _run_script(flags.script, flags.arguments)
    if not trials.results:
        raise Error(f"{flags.script} launched no Triton kernel in its own process")
    rows, gpu = report.best_of_configs(trials.results), torch.cuda.get_device_name() if has_gpu else None
    if outputs[0]:
        report.write_json(outputs[0], trials.results, gpu)
    if outputs[1]:
        report.write_plot(outputs[1], rows, gpu)
    report.print_table(rows)
    return int(has_failed or any(row.outcome == "differs" for row in rows))


def _check(flags: argparse.Namespace) -> None:
    """Before the script, which may run for long."""
    if not flags.script.is_file():
        raise Error(f"there is no file {flags.script}")
    if flags.configs < 0 or flags.shapes < 1:
        raise Error("--configs must be at least 0, and --shapes at least 1")
    for path in filter(None, (flags.json, flags.plot)):
        if path.is_dir() or not path.parent.is_dir() or path.resolve() == flags.script.resolve():
            raise Error(f"cannot write to {path}: name a new file, in a folder that exists")
    if flags.plot and flags.plot.suffix.lower() not in _PLOTS:
        raise Error(f"the plot's name must end in one of {', '.join(_PLOTS)}")
    for package in ("torch", "triton", *["matplotlib"] * bool(flags.plot)):
        if not importlib.util.find_spec(package):
            raise Error(f"this needs {package}; install it with `pip install 'tilec[benchmarks]'`")


def _run_script(script: Path, arguments: list[str]) -> bool:
    """Tells whether it failed. The launches until then are still worth reporting."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        return bool(stop.code)
    except (Exception, KeyboardInterrupt):
        traceback.print_exc()
        return True
    return False

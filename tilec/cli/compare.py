"""`tilec compare`: runs a program written for Triton, and repeats its launches under tilec."""

import argparse
import os
import sys
from pathlib import Path

from tilec.cli import script
from tilec.errors import Error

SUMMARY = "run a Triton program unedited, and compare each kernel's results and speed under tilec"
_PLOTS = ".png", ".svg", ".pdf"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every launch's results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"also plot the speed-ups, as {', '.join(_PLOTS)}")
    parser.add_argument("--configs", type=int, default=3, metavar="N", help="of each autotuner's, beside its winner")
    parser.add_argument("--no-bounds", action="store_true", help="save the compile that counts bytes and products")
    script.add_flags(parser)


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
        has_failed = script.run(flags)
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
    script.check(flags, flags.json, flags.plot)
    if flags.configs < 0:
        raise Error("--configs must be at least 0")
    if flags.plot and flags.plot.suffix.lower() not in _PLOTS:
        raise Error(f"the plot's name must end in one of {', '.join(_PLOTS)}")
    script.require(("torch", "triton", *["matplotlib"] * bool(flags.plot)), "benchmarks")

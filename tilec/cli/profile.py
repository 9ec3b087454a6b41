"""`tilec profile`: runs a program, and says what bounds each of its kernels."""

import argparse
import importlib.util
import sys
from pathlib import Path

from tilec.errors import Error
from tilec.runtime.cache.files import publish

SUMMARY = "run a program on the GPU, and show each kernel's time against the bounds, and what its warps wait for"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeline", action="store_true", help="also show where each role's cycles go, by line")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write the timeline here, for Perfetto")
    parser.add_argument("--html", type=Path, metavar="DIR", help="write each kernel's page of `tilec explain` here")
    parser.add_argument("--shapes", type=int, default=3, metavar="N", help="sets of arguments for each kernel")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def run(flags: argparse.Namespace) -> int:
    """The status is 1 if the script fails. The launches until then are still reported."""
    _check(flags)
    trace, folder = (path and path.resolve() for path in (flags.trace, flags.html))  # The script may change folder.
    from tilec.cli.python_kernel import run_file
    from tilec.explain.page import page_of
    from tilec.explain.report import report_of
    from tilec.explain.terminal import print_tables
    from tilec.profiler import output
    from tilec.profiler.measure import Profile, watching

    profiles, sys.argv, failure = list[Profile](), [str(flags.script), *flags.arguments], None
    try:
        with watching(profiles, flags.shapes, flags.timeline or bool(trace)):
            run_file(str(flags.script), as_main=True)
    except Error as error:
        has_ended_well = isinstance(error.__context__, SystemExit) and not error.__context__.code
        failure = None if has_ended_well else error
    if trace and profiles:
        publish(trace, output.trace_of(profiles).encode())
    for number, profile in enumerate(profiles, 1):
        tables = output.tables_of(profile)
        if folder and profile.compiled:
            page = page_of(report_of(profile.compiled, f"({profile.arguments})"), tables)
            publish(folder / f"{number}-{profile.compiled.plan.name}.html", page.encode())
        print_tables(profile.name, profile.arguments, tables)
        print()
    if failure or not profiles:
        raise failure or Error(f"{flags.script} launched no tilec kernel in its own process")
    return 0


def _check(flags: argparse.Namespace) -> None:
    """Before the script, which may run for long."""
    from tilec.runtime import driver

    if not flags.script.is_file():
        raise Error(f"there is no file {flags.script}")
    if flags.shapes < 1:
        raise Error("--shapes must be at least 1")
    if (path := flags.trace) and (path.suffix.lower() != ".json" or path.is_dir() or not path.parent.is_dir()):
        raise Error(f"cannot write the trace to {path}: give a name such as trace.json, in a folder that exists")
    if flags.html and not flags.html.is_dir():
        raise Error(f"there is no folder {flags.html}")
    if driver.active_backend() != "cuda":
        raise Error("profiling needs a GPU; without one, `tilec explain` gives the compiler's estimates")
    if not importlib.util.find_spec("torch"):
        raise Error("this needs torch; install it with `pip install 'tilec[torch]'`")

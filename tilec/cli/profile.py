"""`tilec profile`: runs a program, and says what bounds each of its kernels."""

import argparse
from pathlib import Path

from tilec.cli import script
from tilec.errors import Error
from tilec.runtime.cache.files import publish

SUMMARY = "run a program on the GPU, and show each kernel's time against the bounds, and what its warps wait for"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeline", action="store_true", help="also show where each role's cycles go, by line")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write the timeline here, for Perfetto")
    parser.add_argument("--html", type=Path, metavar="DIR", help="write each kernel's page of `tilec explain` here")
    script.add_flags(parser)


def run(flags: argparse.Namespace) -> int:
    """The status is 1 if the script fails or is interrupted. The launches until then are still reported."""
    _check(flags)
    trace, folder = (path and path.resolve() for path in (flags.trace, flags.html))  # The script may change folder.
    from tilec.cli.python_kernel import stand_in_if_needed
    from tilec.explain.page import page_of
    from tilec.explain.report import report_of
    from tilec.explain.terminal import print_tables
    from tilec.profiler import output
    from tilec.profiler.measure import Profile, watching

    stand_in_if_needed(flags.script, "__main__")
    with watching(profiles := list[Profile](), flags.shapes, flags.timeline or bool(trace)):
        has_failed = script.run(flags)
    if not profiles:
        hint = "; name the modules that import Triton in TILEC_COMPAT" * (not has_failed)
        raise Error(f"{flags.script} launched no tilec kernel in its own process{hint}")
    for profile in profiles:  # First, so that a file which cannot be written loses nothing else.
        print_tables(profile.name, profile.arguments, output.tables_of(profile))
        print()
    if trace:
        publish(trace, output.trace_of(profiles).encode())
    for number, profile in enumerate(profiles, 1):
        if folder and profile.compiled:
            folder.mkdir(exist_ok=True)
            page = page_of(report_of(profile.compiled, f"({profile.arguments})"), output.tables_of(profile))
            publish(folder / f"{number}-{profile.compiled.plan.name}.html", page.encode())
    return int(has_failed)


def _check(flags: argparse.Namespace) -> None:
    from tilec.runtime import driver

    if flags.trace and flags.trace.suffix.lower() != ".json":
        raise Error(f"cannot write the trace to {flags.trace}: give a name such as trace.json")
    script.check(flags, flags.trace)
    if (folder := flags.html) and not script.can_write_in(folder if folder.exists() else folder.parent):
        raise Error(f"cannot write pages in {folder}: it is no folder that may be written, and cannot be made one")
    if driver.active_backend() != "cuda" or not driver.has_gpu():
        cause = ", and a setting has chosen an emulator" if driver.has_gpu() else ""
        raise Error(f"profiling needs a GPU{cause}; without one, `tilec explain` gives the compiler's estimates")
    script.require(["torch"], "torch")
    import torch

    if not torch.cuda.is_available():
        raise Error(f"profiling needs a PyTorch that can use the GPU, and {torch.__version__} cannot")

"""What the commands that watch a whole program share: its flags, the checks before it starts, and running it."""

import argparse
import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from tilec.errors import Error


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", type=int, default=3, metavar="N", help="sets of arguments for each kernel")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script").required = False


def check(flags: argparse.Namespace, *outputs: Path | None) -> None:
    """Before the script, which may run for long."""
    if not flags.script.is_file():
        raise Error(f"there is no file {flags.script}")
    if flags.shapes < 1:
        raise Error("--shapes must be at least 1")
    for path in filter(None, outputs):
        if path.is_dir() or not can_write_in(path.parent) or path.resolve() == flags.script.resolve():
            raise Error(f"cannot write to {path}: name a new file, in a folder that exists and may be written")


def can_write_in(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK)


def require(packages: Iterable[str], extra: str) -> None:
    for package in packages:
        if not importlib.util.find_spec(package):
            raise Error(f"this needs {package}; install it with `pip install 'tilec[{extra}]'`")


def run(flags: argparse.Namespace) -> bool:
    """Tells whether it failed or was interrupted. The launches until then are still worth reporting."""
    sys.argv = [str(flags.script), *flags.arguments]
    sys.path.insert(0, str(flags.script.resolve().parent))
    try:
        runpy.run_path(str(flags.script), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        return bool(stop.code)
    except (Exception, KeyboardInterrupt):
        traceback.print_exc()
        return True
    return False

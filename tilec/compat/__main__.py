"""Runs a Python script in which `import triton` gives tilec."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from tilec import config
from tilec.compat import install
from tilec.errors import Error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tilec.compat", description=__doc__)
    parser.add_argument(
        "-p", "--package", action="append", default=[], help="a package or module that gets tilec too; may be repeated"
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script").required = False
    given = parser.parse_args()
    if not given.script.is_file():
        parser.error(f"there is no file {given.script}")
    try:
        install(["__main__", *given.package])
    except Error as error:
        parser.error(str(error))
    os.environ["TILEC_COMPAT"] = ",".join([*config.compat_packages(), "__mp_main__", *given.package])
    sys.argv = [str(given.script), *given.arguments]
    sys.path.insert(0, str(given.script.resolve().parent))
    runpy.run_path(str(given.script), run_name="__main__")


if __name__ == "__main__":
    main()

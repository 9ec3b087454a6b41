"""`tilec tunings`: the saved results of autotuning."""

import argparse
from pathlib import Path

from tilec.tuning import results

SUMMARY = "list, clear, export or import the results of autotuning"


def add_flags(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("list", help="show them, by GPU")
    actions.add_parser("clear", help="forget them, so that kernels are timed again")
    actions.add_parser("export", help="write them to a file").add_argument("file", type=Path)
    actions.add_parser("import", help="add those of a file, which win over the saved").add_argument("file", type=Path)


def run(flags: argparse.Namespace) -> int:
    found = results.read(flags.file) if flags.action == "import" else results.saved()
    if flags.action == "import":
        results.add(found)
    elif flags.action == "export":
        results.write(flags.file, found)
    elif flags.action == "clear":
        results.clear()
    else:
        for gpu, tunings in found.items():
            print(gpu, *sorted(tuning["summary"] for tuning in tunings.values()), sep="\n  ")
    done = {"import": "imported", "export": "exported", "clear": "removed"}.get(flags.action, "saved")
    print(f"Tunings {done}: {sum(map(len, found.values()))}")
    return 0

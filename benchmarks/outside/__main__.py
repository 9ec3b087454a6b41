"""Runs each program under `tilec compare`, and reports on all their kernels together.

Install `liger-kernel` and `fla-core` first; a program whose package is missing is left out, with a message.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.outside import programs
from tilec.compare import report
from tilec.compare.trial import Result


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.outside", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help=f"by default all: {', '.join(programs.PROGRAMS)}")
    parser.add_argument("--output", type=Path, default=Path("build/outside"), help="the folder for JSON and the plot")
    parser.add_argument("--seconds", type=float, default=600, help="the time limit of each program")
    flags = parser.parse_args()
    if unknown := set(flags.names) - programs.PROGRAMS.keys():
        parser.error(f"there is no program {min(unknown)}")
    flags.output.mkdir(parents=True, exist_ok=True)
    records = [record for name in flags.names or programs.PROGRAMS if (record := compare(name, flags))]
    if not records:
        return 1
    rows = report.best_of_configs([Result(**launch) for record in records for launch in record["launches"]])
    report.write_plot(flags.output / "outside.png", rows, records[0]["gpu"])
    report.print_table(rows)
    return int(any(row.outcome in ("differs", "refused") for row in rows))


def compare(name, flags):
    if not importlib.util.find_spec(package := programs.PROGRAMS[name][1]):
        print(f"{name} is left out, as {package} is not installed", file=sys.stderr)
        return None
    (path := flags.output / f"{name}.json").unlink(missing_ok=True)
    command = [sys.executable, "-m", "tilec", "compare", "--json", path, programs.__file__, name]
    try:
        subprocess.run(command, stdout=subprocess.DEVNULL, timeout=flags.seconds, check=False)
    except subprocess.TimeoutExpired:
        print(f"{name} is left out, as it took over {flags.seconds:g} s", file=sys.stderr)
    return json.loads(path.read_text()) if path.exists() else None


if __name__ == "__main__":
    sys.exit(main())

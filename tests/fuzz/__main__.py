"""The fuzzer's command line."""

import argparse
import os
import sys
from pathlib import Path

from tests.fuzz.campaign import Campaign, grouped, summary
from tests.fuzz.choices import Choices
from tests.fuzz.generate import FAMILIES, TARGETS

BACKENDS = ("interp", "cubin", "sim", "cuda")
MARKS = {"passed": ".", "refused": "r", "failed": "F"}


def _backends(text):
    names = text.split(",")
    if unknown := set(names) - set(BACKENDS):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(BACKENDS)}")
    return tuple(name for name in BACKENDS[1:] if name in names)


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def _parser():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description="Compare backends on generated kernels.")
    add = parser.add_argument
    add("--count", type=_positive, default=100, help="kernels to run (default 100)")
    add("--seed", type=int, default=0, help="of the first kernel; the others follow it")
    add("--backends", type=_backends, default="cubin,sim", help="any of cubin, sim and cuda (default cubin,sim)")
    add("--jobs", type=_positive, default=1, help="worker processes")
    add("--seconds", type=float, help="start no kernel after this long")
    add("--timeout", type=float, default=120, help="seconds for one backend on one kernel (default 120)")
    add("--shrink", type=float, default=60, help="seconds to shrink each kind of failure (default 60)")
    add("--family", choices=[family.__name__ for family in FAMILIES], help="only this kind of kernel")
    add("--target", choices=list(TARGETS), help="only this target")
    add("--crowded", action=argparse.BooleanOptionalAction, help="grids that fill a GPU (default: for cuda, not sim)")
    add("--output", type=Path, default=Path("build/fuzz"), help="folder for reproducers (default build/fuzz)")
    add("--show", action="store_true", help="print the seed's script, and run nothing")
    return parser


def main(argv=None):
    given = _parser().parse_args(argv)
    crowded = "cuda" in given.backends and "sim" not in given.backends if given.crowded is None else given.crowded
    campaign = Campaign(given.backends, given.jobs, given.timeout, given.family, given.target, crowded)
    if given.show:
        print(campaign.make(Choices(given.seed)).script(given.backends, f"Seed {given.seed}."), end="")
        return 0

    def report(result):
        print(MARKS[result.outcome.verdict], end="", file=sys.stderr, flush=True)

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # For the workers, which have a core each.
    results = campaign.run(range(given.seed, given.seed + given.count), given.seconds, report)
    print(file=sys.stderr)
    examples = [group[0] for group in grouped(results, "failed").values()]
    if examples and given.shrink:
        print(f"shrinking {len(examples)} kinds of failure, each for up to {given.shrink:g} s", file=sys.stderr)
    print(summary(results, campaign.write_reproducers(examples, given.output, given.shrink)))
    return 1 if examples else 0


if __name__ == "__main__":
    sys.exit(main())

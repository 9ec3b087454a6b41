"""Compiles a corpus under two commits, with no GPU, and lists the kernels whose PTX changed.

The exit status is 0 if none did, 1 if any did, and 2 after an error. The subcommand `record` adds to the corpus.
"""

import argparse
import contextlib
import fnmatch
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from benchmarks.replay import ptx, report
from benchmarks.replay.corpus import QUICK_SHARE, Corpus
from benchmarks.replay.launches import ReplayError
from benchmarks.replay.machine_code import figures_of
from benchmarks.replay.report import Row
from benchmarks.replay.results import Results
from benchmarks.replay.trees import ROOT, tree_of


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    add, cache = parser.add_argument, Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tilec-replay")
    add("before", nargs="?", default="HEAD", help="a commit (default HEAD)")
    add("after", nargs="?", help="a commit (default the working tree)")
    add("-c", "--corpus", type=Path, action="append", default=[], help="also these recorded launches: a file or folder")
    add("-s", "--suite", action="append", help="only this suite; a recorded file is one")
    add("-k", "--kernel", action="append", help="only kernels whose names contain this, in which * is any text")
    add("--quick", action="store_true", help=f"only a fixed one in {QUICK_SHARE}")
    add("--diff", metavar="KERNEL", help="show how the PTX of one kernel changed")
    add("--all", action="store_true", help="list unchanged kernels too")
    add("--no-figures", action="store_true", help="do not run ptxas")
    add("--fresh", action="store_true", help="compile both sides again, in turns, to compare their times")
    add("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many kernels to compile at once")
    add("--limit", type=float, default=60, metavar="SECONDS", help="of CPU time for one kernel (default 60)")
    add("--cache", type=Path, default=cache, help=f"(default {cache})")
    add("--repository", type=Path, default=ROOT, help="whose commits and working tree are compared (default this one)")
    given = parser.parse_args(words)
    if given.jobs < 1 or not 0 < given.limit < 1e6:
        parser.error("--jobs must be at least 1, and --limit between 0 and a million")
    return given


def main(words: list[str]) -> int:
    given = _parse(words)
    cache = given.cache.resolve()
    sides = [tree_of(commit, cache, given.repository) for commit in (given.before, given.after)]
    corpus = Corpus(cache, tree_of(None, cache, ROOT), given.corpus, lambda text: print(text, file=sys.stderr))
    pairs = corpus.pairs(sides, given.suite, given.quick)
    names = _chosen(list(pairs), given.kernel, given.diff)
    results = Results(cache, given.limit, given.fresh)

    def compile_both(name: str) -> Row:
        return Row(name, tuple(map(results.of, sides, pairs[name])))

    def add_figures(row: Row) -> None:
        row.figures = tuple(
            figures_of(results.ptx_of(result), launch, results.folder / "figures", given.limit) if result.code else None
            for result, launch in zip(row.results, pairs[row.name])
        )

    with contextlib.closing(results):
        rows = _in_parallel("compiling", compile_both, names, given.jobs)
    shown = [row for row in rows if row.has_changed or given.all or given.diff]
    if not given.no_figures:
        _in_parallel("assembling", add_figures, shown, given.jobs)
    if given.diff:
        _print_diff(rows[0], results)
    print(*report.table(shown), *report.totals(rows, [side.title for side in sides], results.cached), sep="\n")
    return int(any(row.has_changed for row in rows))


def _chosen(names: list[str], patterns: list[str] | None, only: str | None) -> list[str]:
    for any_of in filter(None, (patterns, only and [only])):
        names = [name for name in names if any(fnmatch.fnmatchcase(name, f"*{pattern}*") for pattern in any_of)]
    if not names:
        raise ReplayError("no kernel is chosen; --all --no-figures lists their names")
    if only and len(names) > 1:
        raise ReplayError(f"--diff takes one kernel, and {len(names)} match, such as {', '.join(names[:4])}")
    return names


def _in_parallel(doing: str, work: Callable[[Any], Any], items: Sequence[Any], jobs: int) -> list[Any]:
    """The work is done by other processes, so threads will do."""
    console = Console(stderr=True)
    with ThreadPoolExecutor(jobs) as pool:
        done = pool.map(work, items)
        return list(track(done, doing, len(items), console=console, transient=True, disable=not console.is_terminal))


def _print_diff(row: Row, results: Results) -> None:
    if all(result.code for result in row.results):
        for line in ptx.diff(*map(results.ptx_of, row.results)):
            print(line)
    for when, result in zip(("before", "after"), row.results):
        if result.message:
            print(f"{result.status} {when}: {result.message}")

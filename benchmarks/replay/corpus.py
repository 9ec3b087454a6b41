"""Finds the launches that each side compiles, and records the project's own where the cache lacks them."""

import dataclasses
import subprocess
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.replay import launches
from benchmarks.replay.launches import SUFFIX, Launch, ReplayError, digest_of
from benchmarks.replay.trees import ROOT, Tree

CHECKOUT_SUITES = {
    "examples": ["examples/*.py"],
    "benchmarks": ["examples/*.py", "benchmarks/*.py", "benchmarks/harness/cases.py"],
    "assorted": ["benchmarks/assorted/*.py"],
    "fuzz": ["tests/fuzz/**/*.py"],
}
"""Recorded from this checkout, again when these files change. Both sides compile the same launches."""
LIBRARY_SUITES = ("ops", "fp8", "inductor")
"""Their kernels and configs are part of tilec, so each side records its own."""
QUICK_SHARE = 16
_RECORDER = [f"benchmarks/replay/{name}.py" for name in ("capture", "launches", "recorder", "suites")]

Pair = tuple[Launch | None, Launch | None]


@dataclasses.dataclass
class Corpus:
    cache: Path
    working_tree: Tree
    recorded: Sequence[Path] = ()
    """Files of launches, and folders of those."""
    say: Callable[[str], None] = print

    def pairs(self, sides: Sequence[Tree], suites: Sequence[str] | None, is_quick: bool) -> dict[str, Pair]:
        """Each launch under its full name, for the first side and for the second."""
        files = self._files()
        known = [*CHECKOUT_SUITES, *LIBRARY_SUITES, *files]
        if unknown := [suite for suite in suites or () if suite not in known]:
            raise ReplayError(f"there is no suite {unknown[0]}; the suites are {', '.join(known)}")
        found: dict[str, Pair] = {}
        for suite in suites or known:
            if suite in files:
                paths = [files[suite]] * 2
            elif suite in CHECKOUT_SUITES:
                paths = [self._record(suite, self.working_tree, _digest_of_files(CHECKOUT_SUITES[suite]))] * 2
            else:  # PyTorch takes long to start, so a quick run makes do with the first side's GEMMs.
                trees = [sides[0]] * 2 if is_quick and suite == "inductor" else sides
                paths = [self._record(suite, tree, tree.folder.name) for tree in trees]
            named = {path: {f"{suite}/{x.name}@{x.target}": x for x in launches.read(path)} for path in set(paths)}
            before, after = (named[path] for path in paths)
            found |= {name: (before.get(name), after.get(name)) for name in before | after}
        return {name: pair for name, pair in found.items() if not is_quick or _is_in_quick_run(name)}

    def _files(self) -> dict[str, Path]:
        files: dict[str, Path] = {}
        for given in (Path(__file__).with_name("samples"), *self.recorded):
            if not (paths := sorted(given.glob(f"*{SUFFIX}")) if given.is_dir() else [given]):
                raise ReplayError(f"{given} holds no file whose name ends in {SUFFIX}")
            for path in paths:
                if path.stem in (*CHECKOUT_SUITES, *LIBRARY_SUITES, *files):
                    raise ReplayError(f"a suite is named {path.stem} already; rename {path}")
                files[path.stem] = path
        return files

    def _record(self, suite: str, tree: Tree, version: str) -> Path:
        path = self.cache / "launches" / f"{suite}-{digest_of([version, _digest_of_files(_RECORDER)])}{SUFFIX}"
        if not path.exists():
            self.say(f"recording {suite} under {tree.title}")
            done = subprocess.run(
                **tree.python("benchmarks.replay.suites", suite, path), capture_output=True, text=True
            )
            if done.returncode:
                advice = "Leave it out by naming the others with --suite"
                raise ReplayError(f"recording {suite} failed under {tree.title}. {advice}.\n{done.stderr[-2000:]}")
        return path


def _digest_of_files(patterns: Iterable[str]) -> str:
    return digest_of([path.read_text() for pattern in patterns for path in sorted(ROOT.glob(pattern))])


def _is_in_quick_run(name: str) -> bool:
    return zlib.crc32(name.encode()) % QUICK_SHARE == 0

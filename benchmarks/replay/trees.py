"""The `tilec` folder of a commit or of the working tree, unpacked in the cache, and the processes that import it."""

import functools
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.replay.launches import ReplayError

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Tree:
    title: str
    folder: Path
    """Named by git's hash of the content, so a commit and a working tree that are alike share their results."""

    def python(self, module: str, *arguments: object) -> dict:
        """What `subprocess` needs to run one of this checkout's modules with that tilec."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TILEC_")}
        environment |= {"PYTHONPATH": os.pathsep.join([str(self.folder), str(ROOT)]), "PYTHONHASHSEED": "0"}
        environment |= {"TILEC_CACHE_DIR": "off", "TILEC_JOBS": "1", "OMP_NUM_THREADS": "1"}
        return {"args": [sys.executable, "-P", "-m", module, *map(str, arguments)], "env": environment}


def tree_of(commit: str | None, cache: Path, repository: Path) -> Tree:
    """None is the working tree, with its untracked files. It is copied, so it may be edited during a run."""
    git = functools.partial(_git, repository)
    (cache / "trees").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache / "trees") as scratch:
        index = {"GIT_INDEX_FILE": f"{scratch}/index"}  # The user's own index stays as it is.
        if commit is None:
            git("add", "tilec", **index)
            content = git("write-tree", "--prefix=tilec/", **index)
        else:
            content = git("rev-parse", "--verify", "--end-of-options", f"{commit}:tilec", about=commit)
        folder = cache / "trees" / content
        if not folder.exists():
            git("read-tree", content, **index)
            git("checkout-index", "--all", f"--prefix={scratch}/tree/tilec/", **index)
            try:
                Path(scratch, "tree").rename(folder)
            except OSError:
                if not folder.exists():  # If it does, another replay has just made it.
                    raise
    return Tree(commit or "the working tree", folder)


def _git(repository: Path, *words: str, about: str = "", **variables: str) -> str:
    done = subprocess.run(["git", *words], cwd=repository, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise ReplayError(
            f"{about} is no commit with a tilec folder" if about else f"git failed: {done.stderr.strip()}"
        )
    return done.stdout.strip()

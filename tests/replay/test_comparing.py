"""The command, on a repository whose tilec is this one with a change of the test's."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilec
import tilec.language as tl
from benchmarks.replay import launches, results
from benchmarks.replay.__main__ import main
from benchmarks.replay.corpus import CHECKOUT_SUITES, Corpus
from benchmarks.replay.recorder import Recorder
from benchmarks.replay.trees import ROOT, Tree

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")

CHANGE = """
import os
from tilec import JITFunction
_drafts = JITFunction.drafts

def _changed(kernel, *arguments, fate=None, **keywords):
    if fate == "refused":
        raise CompilationError("not any more")
    if fate == "crashed":
        os.write(2, b"last words")
        os._exit(7)
    while fate == "endless":
        pass
    keywords |= {"num_warps": 1} if fate == "changed" else {}
    return _drafts(kernel, *arguments, **keywords | ({"fate": fate} if fate else {}))

JITFunction.drafts = _changed
"""


@tilec.jit
def total(x, fate: tl.constexpr):
    tl.store(x, tl.sum(tl.load(x + tl.arange(0, 1024)), 0))


@pytest.fixture
def replay(tmp_path, capsys):
    repository = tmp_path / "repository"
    shutil.copytree(Path(tilec.__file__).parent, repository / "tilec", ignore=shutil.ignore_patterns("__pycache__"))
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm first"):
        subprocess.run(["git", *words.split()], cwd=repository, check=True)
    with (repository / "tilec/__init__.py").open("a") as file:
        file.write(CHANGE)
    recorder = Recorder()
    for fate in ("crashed", "same", "changed", "refused", "endless"):
        recorder.label = fate
        recorder.note(total, [np.zeros(1024, np.float32)], {"fate": fate}, (1,))
    launches.write(tmp_path / "mine.launches", recorder.launches)

    def run(*words):
        places = ["--repository", repository, "--cache", tmp_path / "cache", "-c", tmp_path / "mine.launches"]
        status = main([*map(str, places), "-s", "mine", "-j", "1", *words])
        return status, "".join(capsys.readouterr())

    return run


def test_changes_are_listed_and_then_cached(replay, monkeypatch):
    status, output = replay("-k", "same", "-k", "changed", "-k", "refused", "-k", "crashed")
    rows = {line.split("@")[0]: " ".join(line.split()[1:]) for line in output.splitlines() if line.startswith("mine/")}
    assert status == 1 and "3 of 4 kernels changed" in output and "for the 2 that both compile" in output
    assert rows["mine/refused"].endswith("refused after: CompilationError: not any more")
    assert rows["mine/crashed"].endswith("crashed after: exit status 7. last words")
    assert " 0 16 -> 0 " in rows["mine/changed"] and "mine/same" not in rows

    monkeypatch.setattr(results, "_Worker", None)
    assert replay("-k", "same")[0] == replay("HEAD", "HEAD", "-k", "changed")[0] == 0
    assert "-.reqntid 128\n+.reqntid 32\n" in replay("--diff", "changed")[1]
    for words, message in [
        (["nothing"], "nothing is no commit"),
        (["--diff", "mine"], "--diff takes one kernel"),
        (["-k", "nothing"], "no kernel is chosen"),
        (["-s", "nothing"], "there is no suite nothing"),
    ]:
        status, output = replay(*words)
        assert status == 2 and message in output


def test_a_kernel_has_a_time_limit(replay):
    status, output = replay("-k", "endless", "--limit", "0.5", "--no-figures")
    assert status == 1 and "timed out after: over 0.5 s" in output


def test_the_projects_own_suites_can_be_recorded(tmp_path):
    tree = Tree("this checkout", ROOT)
    suites = [*CHECKOUT_SUITES, "ops", "fp8", "tests", "explicit"]
    names = Corpus(tmp_path, tree).pairs([tree, tree], suites, is_quick=False)
    found = {(name.partition("/")[0], name.rpartition("@")[2]) for name in names}
    assert found == {(suite, target) for suite in suites for target in ("sm_90a", "sm_80")}

"""A program written against a release keeps working: its names, flags, variables, options and passes are there."""

import doctest
import functools
import importlib.util
import inspect
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys

import pytest

import tilec
from tests.release.support import ROOT, breaks, command, flags_of, samples, signature_of

READS_THE_ENVIRONMENT = """
import os, sys
from pathlib import Path

read = type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: print(name) or read(self, name)

from tests.release.support import programs_of

programs = programs_of(Path(sys.argv[1]))
os.environ["TILEC_BACKEND"] = "sim"
programs.row_sums_call().check(programs.row_sums)
os.environ["TILEC_BACKEND"] = "cuda"
programs.tuned(None).warmup(*programs.increment_call().arguments, grid=(1,))
"""


def parsed(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None"))


def run_python(*words, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    return subprocess.run([sys.executable, *words], env=environment, check=True, stdout=subprocess.PIPE, text=True)


def test_every_name_is_there_and_takes_the_same_calls(offered, programs, stored, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    makers, broken = samples(programs, stored), {}
    for name, signature in offered["names"].items():
        root, _, path = name.partition(":")
        if root.startswith(("tilec.inductor", "report")) and not importlib.util.find_spec("torch"):
            continue
        *outer, last = path.split(".")
        try:
            owner = functools.reduce(getattr, outer, makers[root]() if root in makers else pkgutil.resolve_name(root))
            # A property may have nothing to give yet.
            value = getattr(owner, last) if signature or last not in dir(type(owner)) else None
        except (ImportError, AttributeError) as error:
            broken[name] = [str(error)]
            continue
        if signature and (found := breaks(parsed(signature), signature_of(value) or inspect.Signature())):
            broken[name] = found
    assert broken == {}


@pytest.mark.parametrize(
    "new, found",
    [
        ("(a, b=1, d=2, *, c=None, e=3)", []),
        ("(a, b=1, c=None)", []),
        ("(x, b=1, *, c=None)", ["a is gone", "x is new, and has no default"]),
        ("(a, d=0, b=1, *, c=None)", ["b has moved"]),
        ("(a, *, b=1, c=None)", ["b has moved"]),
        ("(a, /, b=1, *, c=None)", ["a is no longer a keyword"]),
        ("(a, b=True, *, c)", ["b has another default", "c has another default"]),
    ],
)
def test_what_counts_as_a_break(new, found):
    assert breaks(parsed("(a, b=1, *, c=None)"), parsed(new)) == found


def test_every_command_has_its_flags(offered):
    missing = {name: set(flags.split()) - set(flags_of(*name.split())) for name, flags in offered["commands"].items()}
    assert not any(missing.values()), missing


def test_every_environment_variable_is_read(offered, release, cache_dir):
    read = run_python("-c", READS_THE_ENVIRONMENT, release).stdout.split()
    assert set(offered["environment"]) - set(read) == set()


def test_tritons_names(release):
    run_python("-m", "tilec.compat", release / "as_triton.py", TILEC_COMPAT_VERSION="3.6.0")


def test_launch_options(programs, backend):
    programs.increment_call().check(tilec.jit(programs.increment), BLOCK=128, **programs.LAUNCH_OPTIONS)


def test_the_releases_pipeline_by_its_names(offered, programs, backend):
    programs.matmul_call().check(programs.matmul, pipeline=["cse", *offered["pipeline"]])


def test_tilec_opt_takes_every_pass_by_name(offered, programs, stored, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    source = stored / "ir/reduction-sm_90a-frontend.mlir"
    for name in dict.fromkeys(offered["pipeline"]):
        assert command("tilec-opt", source, f"--up-to={name}", f"--{name}")
    lowered = command("tilec-opt", source, *(f"--{name}" for name in offered["pipeline"]))
    programs.row_sums_call().check(tilec.from_ir(lowered))


def test_the_example_of_an_outside_pass(stored, backend):
    example = runpy.run_path(str(stored / "examples/hardware_tanh.py"))
    assert example["error_against_numpy"](1024) < 2**-10  # The instruction and fp16 are each good to 11 bits.
    passes = [example["hardware_tanh"], *tilec.default_pipeline()]
    assert "tanh.approx" in example["soft_cap"].warmup(tilec.language.float16, 30.0, pipeline=passes).asm["ptx"]


def test_the_manuals_snippets(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(stored / "examples")
    for page in sorted((stored / "manual").iterdir()):
        monkeypatch.setenv("TILEC_BACKEND", "sim" if page.stem == "writing-a-pass" else "interp")
        monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
        blocks = re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
        shell = "".join(text for language, text in blocks if language == "sh").replace("\\\n", " ")
        for words in (shlex.split(line, comments=True) for line in shell.splitlines()):
            if words and words[0] in ("tilec", "tilec-opt"):
                command(*words)
        script = tmp_path / f"{page.stem}.py"
        script.write_text("\n".join(text for language, text in blocks if language == "python" and ">>>" not in text))
        runpy.run_path(str(script), run_name="snippets")
        assert doctest.testfile(str(page), module_relative=False, encoding="utf-8").failed == 0

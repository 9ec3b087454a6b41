"""Finding a kernel's source, and noticing when what it reads has changed."""

import os
import runpy
import subprocess
import sys
import types

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.language.dependencies import Dependencies
from tilec.language.function import TileFunction

CLEAN = '''\
import tilec, tilec.language as tl
class Outer:
    def make():
        @(lambda f: tilec.jit(
            f))
        def größe(out, N: "tl.constexpr"):
            """Text
at the margin."""
# A comment at the margin.
            é = N + \\
  1
            tl.store(out, é)
        return größe
kernel = Outer.make()
'''
FILES = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "tabs": CLEAN.replace("    ", "\t").encode(),
    "form feed": ("\f\n" + CLEAN.rstrip()).encode(),
    "latin-1": ("# coding: latin-1\n" + CLEAN).encode("latin-1"),
}


@pytest.mark.parametrize("kind", FILES)
def test_odd_files_compile_and_later_edits_do_not_matter(backend, tmp_path, kind):
    path = tmp_path / "kernels.py"
    path.write_bytes(FILES[kind])
    kernel = runpy.run_path(str(path))["kernel"]
    path.write_text("nothing = None\n")
    out = np.zeros(1, np.int32)
    kernel[(1,)](out, 4)
    assert out[0] == 5 and kernel.constexpr_names == {"N"}


def test_a_kernel_given_to_python_on_the_command_line():
    text = CLEAN + "import numpy; out = numpy.zeros(1); kernel[(1,)](out, 2); print(out[0])"
    environment = {**os.environ, "TILEC_BACKEND": "interp"}
    assert subprocess.check_output([sys.executable, "-c", text], env=environment, text=True) == "3.0\n"


def test_missing_source_is_explained():
    with pytest.raises(tilec.CompilationError, match="cannot supply the source of kernel"):
        exec("@tilec.jit\ndef kernel(): pass", {"tilec": tilec})
    with pytest.raises(tilec.CompilationError, match="defined with `def`"):
        TileFunction(lambda: None)


SCALE, UNUSED = 2, 0
TABLE = {"shift": 1}
settings = types.ModuleType("settings")
settings.SIZE = 8


@TileFunction
def shift():
    return TABLE["shift"]


@TileFunction
def helper(x):
    return x * SCALE + settings.SIZE + shift()


@pytest.mark.parametrize(
    "where, name, value, matters",
    [
        (globals(), "SCALE", 2.0, True),
        (vars(settings), "SIZE", 16, True),
        (TABLE, "shift", 2, True),
        (globals(), "shift", helper, True),
        (globals(), "UNUSED", 1, False),
    ],
    ids=["global", "module attribute", "mutated dictionary", "helper", "unused"],
)
def test_a_change_behind_a_helper_is_noticed(monkeypatch, where, name, value, matters):
    @TileFunction
    def kernel(out):
        tl.store(out, helper(1))

    before = Dependencies(kernel)
    assert not before.changed() and before == Dependencies(kernel)
    monkeypatch.setitem(where, name, value)
    assert before.changed() == (before.digest != Dependencies(kernel).digest) == matters


def test_a_change_of_a_closure_is_noticed():
    zero = 0.0

    @TileFunction
    def kernel(out):
        tl.store(out, zero)

    before = Dependencies(kernel)
    zero = -0.0
    assert before.changed() and before != Dependencies(kernel)

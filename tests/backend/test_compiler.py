"""The stages of a compiled kernel, their dumps, and what a failing pass turns into."""

import dataclasses
import re
import runpy
import shlex

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tilec.cli.opt import main as tilec_opt
from tilec.ir.traverse import walk
from tilec.passes.registry import PASSES


def negate_source(x, out):
    i = tl.arange(0, 64)
    tl.store(out + i, -tl.load(x + i))


@pytest.fixture
def negate(monkeypatch):
    monkeypatch.delenv("TILEC_BACKEND", raising=False)
    return tilec.jit(negate_source)


@pytest.fixture
def break_simplify(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_DUMP_DIR", str(tmp_path))
    passes = PASSES
    return lambda run: monkeypatch.setitem(passes, "simplify", dataclasses.replace(passes["simplify"], run=run))


def test_a_kernels_path_may_hold_any_character(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEC_BACKEND", raising=False)
    path = tmp_path / 'é \\"quoted".py'
    path.write_text("import tilec.language as tl\ndef fill(out):\n    tl.store(out, 1)\n")
    assert tilec.jit(runpy.run_path(str(path))["fill"]).warmup(tl.int32, grid=(1,)).asm["cubin"]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_every_stage(negate, monkeypatch, target):
    monkeypatch.setenv("TILEC_TARGET", target)
    compiled = negate.warmup(tl.float32, np.float32, grid=(1,))
    marks = ["tile.load", "nvvm.kernel", "ptx_kernel", f".target {target}", b"\x7fELF", "STG"]
    assert [mark in compiled.asm[stage] for stage, mark in zip(compiled.asm, marks, strict=True)] == [True] * 6
    assert compiled.registers > 0 and compiled.spill_bytes == compiled.shared_bytes == 0
    assert compiled.written == [1] and "test_compiler.py" in compiled.asm["nvvm"]
    with pytest.raises(KeyError, match="the stages are tile, nvvm"):
        compiled.asm["ttir"]


@pytest.mark.parametrize("emulator, stages", [("interp", ["tile"]), ("sim", ["tile", "nvvm"])])
def test_a_launch_makes_only_the_stages_that_it_needs(negate, monkeypatch, emulator, stages):
    direct = tilec.jit(negate_source).warmup(tl.float32, tl.float32)
    monkeypatch.setenv("TILEC_BACKEND", emulator)
    compiled = negate[(1,)](np.ones(64, np.float32), np.ones(64, np.float32))
    assert list(compiled.products.stages) == stages
    assert re.sub(r"\s*\.(loc|file).*", "", compiled.asm["ptx"]) == re.sub(r"\s*\.(loc|file).*", "", direct.asm["ptx"])


def test_dumps(negate, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_DUMP_DIR", str(tmp_path))
    compiled = negate.warmup(tl.float32, tl.float32)
    (folder,) = tmp_path.iterdir()
    assert (folder / "negate_source.ptx").read_text() == compiled.asm["ptx"]
    assert max(folder.glob("[0-9]*")).read_text() == (folder / "negate_source.nvvm.mlir").read_text()


def test_a_crash_in_a_pass_is_our_fault_and_can_be_reproduced(negate, break_simplify, capsys):
    break_simplify(lambda module: 1 / 0)
    with pytest.raises(tilec.InternalError, match="pass simplify. This is a fault in tilec") as caught:
        negate.warmup(tl.float32, tl.float32)
    command, *arguments = shlex.split(str(caught.value).splitlines()[-1])
    assert command == "tilec-opt" and tilec_opt(arguments) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_pass_that_leaves_invalid_ir_is_named(negate, break_simplify):
    def store_before_loading(module):
        walk(module.operation, "tile.store")[0].move_before(walk(module.operation, "tile.load")[0])

    break_simplify(store_before_loading)
    with pytest.raises(tilec.InternalError, match="(?s)pass simplify.*the IR is not valid"):
        negate.warmup(tl.float32, tl.float32)


def test_a_pass_may_blame_the_kernel(negate, break_simplify):
    def refuse(module):
        raise tilec.OutOfResources("shrink the tiles")

    break_simplify(refuse)
    with pytest.raises(tilec.OutOfResources, match="^shrink the tiles$"):
        negate.warmup(tl.float32, tl.float32)

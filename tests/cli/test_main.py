"""The `tilec` command."""

import runpy
import sys

import pytest

import tilec
import tilec.language as tl
from tilec.cli.main import main


def test_python_dash_m(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tilec", "--version"])
    monkeypatch.delitem(sys.modules, "tilec.cli.main")
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("tilec", run_name="__main__")
    assert capsys.readouterr().out == f"tilec {tilec.__version__}\n" and main([]) == 2


def test_the_cache_is_listed_and_cleared(cache_dir, monkeypatch, capsys):
    @tilec.jit
    def put_one(out):
        tl.store(out, 1)

    monkeypatch.setenv("TILEC_BACKEND", "sim")
    put_one.warmup(tl.int32, num_warps=2)
    (cache_dir / "kernels" / f"{'0' * 64}.kernel").touch()
    (cache_dir / "kernels" / "notes.txt").touch()
    assert main(["cache"]) == 0
    listed = capsys.readouterr().out
    assert "2 warps  3 stages  put_one" in listed and "unreadable" in listed and "2 entries" in listed
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in (cache_dir / "kernels").iterdir()] == ["notes.txt"]
    monkeypatch.setenv("TILEC_CACHE_DIR", "off")
    assert main(["cache"]) == 1 and "the cache is off" in capsys.readouterr().err


def test_the_doctor_says_how_to_mend(monkeypatch, tmp_path, capsys):
    assert main(["doctor"]) == 0 and "FAILED" not in capsys.readouterr().out
    monkeypatch.setenv("TILEC_PTXAS", str(tmp_path / "ptxas"))
    monkeypatch.setitem(sys.modules, "mlir", None)
    assert main(["doctor"]) == 1
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "pip install nvidia-cuda-nvcc" in lines["ptxas"] and "pip install xtc-mlir" in lines["MLIR"]
    assert lines["LLVM"].split()[1] == "ok"


@pytest.mark.parametrize("command", ["compare", "profile"])
def test_a_script_needs_no_arguments(command, capsys):
    assert main([command]) == 2 and capsys.readouterr().err.endswith("required: script\n")

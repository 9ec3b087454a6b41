"""`tilec superopt`."""

import runpy
from xml.etree import ElementTree

import pytest

import tilec
from tilec.cli.main import main

PROGRAM = """import numpy as np

def squares(x):
    return np.square(x).sum(-1)

def logarithm(x):
    return np.log(x)

def faulty(x):
    return x + missing
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "f.py").write_text(PROGRAM)
    monkeypatch.chdir(tmp_path)


def test_it_searches_saves_draws_and_tunes_again(capsys):
    pytest.importorskip("egglog")
    assert main("superopt f.py:squares 4x100000 --save saved --source k.py --draw k.svg".split()) == 0
    printed = capsys.readouterr()
    assert "enumerating structures" in printed.err and "squares: fused into 2 kernels" in printed.out
    assert "\nproof " in printed.out and "def " not in printed.out
    assert isinstance(runpy.run_path("k.py")["squares_kernel_merge"], tilec.JITFunction)
    assert {"stream x", "square", "store out"} <= set(ElementTree.parse("k.svg").getroot().itertext())

    assert main("superopt saved 64x32 --dtype bf16".split()) == 0
    printed = capsys.readouterr()
    assert "def squares_kernel(x_ptr, out_ptr):" in printed.out and "fused into 1 kernel." in printed.out


@pytest.mark.parametrize(
    "arguments, status, message",
    [
        ("f.py:logarithm 4", 1, "f.py:7:12: the superoptimizer does not support 'log'"),
        ("f.py:faulty 4", 1, "f.py:10:1: tracing faulty() raised NameError"),
        ("f.py:squares 4 4", 1, "f.py:3:1: cannot call the function with 2 arrays"),
        ("f.py:absent 4", 1, "has no function named 'absent'"),
        ("f.py 4", 1, "name the function as FILE.py:FUNCTION"),
        ("absent 4", 1, "cannot read absent"),
        ("f.py:squares 4 --source f.py", 1, "--source would overwrite the input"),
        ("f.py:squares 4 --draw absent/k.svg", 1, "in a folder that exists"),
        ("f.py:squares 4 --seconds nan", 1, "'seconds' must be"),
        ("f.py:squares 4,4", 2, "'4,4' is no shape"),
        pytest.param(f"f.py:squares {'1x' * 70}1", 2, "more than 32 dimensions", id="71 dimensions"),
    ],
)
def test_a_mistake_is_explained(arguments, status, message, capsys):
    assert main(["superopt", *arguments.split()]) == status and message in capsys.readouterr().err

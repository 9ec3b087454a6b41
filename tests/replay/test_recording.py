"""A recorded launch compiles to what the program's own launch does, with the program gone."""

import lzma
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.replay import launches, ptx
from benchmarks.replay.__main__ import main
from benchmarks.replay.rebuild import compile_launch
from tilec.compare.launches import generated_launch

ROOT = Path(__file__).parents[2]

HELPERS = """
import tilec, tilec.language as tl
from tilec.language.extra.libdevice import rsqrt

BIAS = tl.constexpr(3.0)

@tilec.jit
def shifted(x, by=2):
    return rsqrt(x + BIAS) + by
"""
PROGRAM = """
import collections, enum, sys
import numpy as np
import tilec, tilec.language as tl
from tilec.language import constexpr as Fixed
import helpers

class Mode(enum.IntEnum):
    PLAIN, SHIFTED = 0, 1

Pair = collections.namedtuple("Pair", "array count")

def make(factor):
    @tilec.jit(do_not_specialize=["n"])
    def kernel(out, pair, n, mode: Fixed, kind: tl.constexpr, BLOCK: tl.constexpr = 512):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(pair.array + at, at < pair.count).to(kind).to(tl.float32) * factor
        if mode == Mode.SHIFTED:
            x = helpers.shifted(x)
        tl.store(out + at, x, at < n)
    return kernel

kernel, memory = make(tl.constexpr(1.5)), np.zeros(8192, np.float32)
calls = [
    (np.zeros(4096, np.float32), Pair(memory, 4096), 4096, Mode.SHIFTED, tl.bfloat16),
    (np.zeros(4096, np.float32), Pair(memory[1:], 4096), 4096, Mode.PLAIN, tl.float16),
    (memory[4:], Pair(memory, 4096), 4096, Mode.PLAIN, tl.float16),
]
if __name__ == "__main__":
    for call in calls * 2:
        kernel[lambda given: (4096 // given["BLOCK"],)](*call, num_warps=2)
    sys.exit(int(sys.argv[1]))
"""
LOOPED = """
import numpy as np, tilec, tilec.language as tl

@tilec.jit
def sum_down(x, rows):
    at, total = tl.program_id(0) * rows * 256 + tl.arange(0, 256), tl.zeros((256,), tl.float32)
    for row in range(rows):
        total += tl.load(x + at + row * 256)
    tl.store(x + at, total)

sum_down[(8,)](np.zeros(8 * 99 * 256, np.float32), 99)
"""
ON_A_GPU = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 2**i}) for i in range(5, 12)], key=["n"])
@triton.jit
def twice(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.math.exp2(tl.load(x + at, at < n)), at < n)

x = torch.randn(2**31, device="cuda") * 2
n = int(torch.tensor([1, 2, 3], device="cuda").cumsum(0)[-1]) * torch.cuda.get_device_properties(0).major
twice[lambda given: (triton.cdiv(n, given["BLOCK"]),)](x, n)
"""
UNDER_INDUCTOR = """
import torch
x = torch.randn(256, 1000, device="cuda")
torch.compile(lambda x: (x * 2).exp().sum(1, True) + x.sum(0))(x)
"""


def record(folder, text, *flags, arguments=()):
    (folder / "program.py").write_text(text)
    command = ["-m", "benchmarks.replay", "record", "-o", folder / "out.launches", *flags, folder / "program.py"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    return subprocess.run([sys.executable, *command, *arguments], env=environment, capture_output=True, text=True)


def test_a_launch_is_replayed_without_its_program(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "helpers.py").write_text(HELPERS)
    done = record(tmp_path, PROGRAM, arguments=["3"])
    assert done.returncode == 1 and "though the program failed" in done.stderr
    import program

    direct = [program.kernel.warmup(*call, grid=(8,), num_warps=2) for call in program.calls]
    for name in ("program", "helpers"):
        del sys.modules[name]
        (tmp_path / f"{name}.py").unlink()
    recorded = launches.read(tmp_path / "out.launches")
    assert [(launch.name, launch.grid) for launch in recorded] == [
        ("kernel", [8]),
        ("kernel.2", [8]),
        ("kernel.3", [8]),
    ]
    for launch, expected in zip(recorded, direct):
        replayed = compile_launch(launch)
        assert replayed.options == expected.options
        assert ptx.normalized(replayed.asm["ptx"]) == ptx.normalized(expected.asm["ptx"])
    assert [compiled.options.aliased for compiled in direct] == [False, False, True]


def test_a_small_grid_is_replayed_with_the_variant_that_a_gpu_runs(tmp_path):
    assert record(tmp_path, LOOPED).returncode == 0
    assert "prefetch.global.L2" in replayed_elsewhere(tmp_path / "out.launches", "compiled.options.few_programs")


def test_a_program_for_triton_on_a_gpu_is_recorded_with_neither(tmp_path):
    pytest.importorskip("triton")
    pytest.importorskip("torch")
    done = record(tmp_path, ON_A_GPU, "--pretend-gpu", "--configs", "2")
    assert done.returncode == 0, done.stderr
    first, last = launches.read(tmp_path / "out.launches")
    assert (first.keywords["BLOCK"], last.keywords["BLOCK"], first.arguments[1], first.grid) == (32, 2048, 54, [2])
    assert "ex2" in replayed_elsewhere(tmp_path / "out.launches", "compiled.options.wide_offsets")


@pytest.mark.parametrize("passed", [("x", 1, 5000), ("x", 5000)])
def test_inductor_may_leave_constants_out_of_a_call(passed):
    pytest.importorskip("torch")
    triton = pytest.importorskip("triton")
    tuner = SimpleNamespace(
        fn=SimpleNamespace(arg_names=["pointer", "ynumel", "xnumel", "XBLOCK"]),
        triton_meta={"constants": {"ynumel": 1}},
        inductor_meta={"grid_type": "Grid1D"},
    )
    keywords, grid = generated_launch(tuner, triton.Config({"XBLOCK": 512}, num_warps=8, num_stages=1), passed)
    assert keywords == {"pointer": "x", "ynumel": 1, "xnumel": 5000, "XBLOCK": 512, "num_warps": 8, "num_stages": 1}
    assert grid == (10, 1, 1)


@pytest.mark.gpu
def test_inductors_kernels_are_recorded(tmp_path):
    pytest.importorskip("triton")
    done = record(tmp_path, UNDER_INDUCTOR, "--run")
    assert done.returncode == 0 and "not recorded" not in done.stderr, done.stderr
    assert "st.global" in replayed_elsewhere(tmp_path / "out.launches", "launch.name.startswith('triton_')")


def replayed_elsewhere(path, condition):
    """The PTX of every launch. Standing in for Triton changes how a whole process imports."""
    script = (
        "import pathlib, sys; from benchmarks.replay import launches, rebuild\n"
        "for launch in launches.read(pathlib.Path(sys.argv[1])):\n"
        "    print((compiled := rebuild.compile_launch(launch)).asm['ptx'])\n"
        f"    assert {condition} and not {{'torch', 'triton'}} & sys.modules.keys()"
    )
    environment = os.environ | {"TILEC_BACKEND": "sim"}
    return subprocess.check_output([sys.executable, "-c", script, path], cwd=ROOT, env=environment, text=True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good: good[:-20], "is damaged"),
        (lambda good: good[:200] + bytes([good[200] ^ 1]) + good[201:], "is damaged"),
        (lambda good: lzma.compress(b"[]"), "is no file of launches"),
        (lambda good: lzma.compress(lzma.decompress(good).replace(b'"version": 1', b'"version": 2')), "of version 2"),
    ],
)
def test_a_spoilt_file_is_refused(tmp_path, spoil, message):
    (path := tmp_path / "spoilt.launches").write_bytes(
        spoil((ROOT / "benchmarks/replay/samples/explicit.launches").read_bytes())
    )
    with pytest.raises(launches.ReplayError, match=f"spoilt.launches .*{message}"):
        launches.read(path)


def test_a_missing_program_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["record", "-o", str(tmp_path / "out.launches"), "nowhere.py"])
    assert "there is no file nowhere.py" in capsys.readouterr().err

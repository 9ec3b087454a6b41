"""Passes from outside, edited pipelines and edited IR."""

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.passes.kernels import matmul
from tilec.cli.opt import main as tilec_opt
from tilec.ir.traverse import walk
from tilec.runtime.cache import store

KERNELS = matmul.file
SIGNATURE = ["-s", "*fp16:16, *fp16:16, *fp32:16, i32:16"]
SPOILER = """
import tilec
from tilec.ir.traverse import walk

@tilec.tile_pass
def harmless(module):
    pass

@tilec.tile_pass
def forget_the_sum(module):
    for dot in walk(module.operation, "tile.mma"):
        dot.operands[2] = dot.parent.operands[3]

@tilec.tile_pass
def stumble(module):
    return 1 / 0
"""


@pytest.fixture
def add():
    @tilec.jit
    def add(x, out, step, COUNT: tl.constexpr):
        at = tl.arange(0, COUNT)
        tl.store(out + at, tl.load(x + at) + step)

    return add


def adding(operand):
    @tilec.tile_pass
    def add_one_operand_twice(module):
        (addition,) = walk(module.operation, "arith.addf")
        addition.operands[1 - operand] = addition.operands[operand]

    return [add_one_operand_twice, *tilec.default_pipeline()]


def launched(kernel, *arguments, **options):
    out = np.zeros(8, np.float32)
    kernel[(1,)](np.arange(8, dtype=np.float32), out, *arguments, **options)
    return out.tolist()


def test_two_definitions_of_a_pass_share_no_code(add, cache_dir, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    first, second = adding(0), adding(1)
    assert launched(add, 5.0, 8, pipeline=first) == [2 * n for n in range(8)]
    assert launched(add, 5.0, 8, pipeline=second) == [10] * 8
    assert launched(add, 5.0, 8, pipeline=first) == [2 * n for n in range(8)]
    assert store.entries(store.folder()) == []
    assert launched(add, 5.0, 8) == [n + 5 for n in range(8)]


def test_the_disk_cache_tells_pipelines_apart(add, cache_dir):
    fewer = [name for name in tilec.default_pipeline() if name != "simplify"]
    usual, edited = (add.warmup(tl.float32, tl.float32, 1.0, 8, pipeline=given) for given in (None, fewer))
    assert "simplify" in usual.seconds and "simplify" not in edited.seconds
    assert len(store.entries(store.folder())) == 2


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ("simplify", "must be a list"),
        ([print], "is not a pass"),
        (["simplfy"], "cannot run 'simplfy'"),
        (["simplify"], "must include lower-to-nvvm"),
        (["lower-to-nvvm"], "which assign-layouts sees to"),
    ],
)
def test_a_bad_pipeline(add, pipeline, message):
    with pytest.raises(tilec.Error, match=message) as caught:
        add.warmup(tl.float32, tl.float32, 1.0, 8, pipeline=pipeline)
    assert not isinstance(caught.value, tilec.InternalError)


def test_a_pass_cannot_take_the_name_of_one_of_ours():
    def simplify(module):
        pass

    tilec.default_pipeline()
    with pytest.raises(tilec.Error, match="rename yours"):
        tilec.tile_pass(simplify)


@pytest.mark.parametrize("stage", ["tile", "nvvm"])
def test_edited_ir_runs(backend, add, stage):
    kernel = tilec.from_ir(add.warmup(tl.float32, tl.float32, 1.0, 8).asm[stage].replace("arith.addf", "arith.mulf"))
    if (backend, stage) == ("interp", "nvvm"):
        with pytest.raises(tilec.LaunchError, match="use TILEC_BACKEND=sim"):
            launched(kernel, 3.0)
    else:
        assert launched(kernel, step=3.0) == [3 * n for n in range(8)]


@pytest.mark.gpu
def test_edited_ptx_runs(add):
    stages = add.warmup(tl.float32, tl.float32, 1.0, 8).asm
    ptx = stages["ptx"].replace("add.f32", "mul.f32").replace("add.rn.f32", "mul.rn.f32")
    assert launched(tilec.from_ir(stages["nvvm"], ptx=ptx), 3.0) == [3 * n for n in range(8)]


def test_edited_ir_checks_its_arguments(add, monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "sim")
    stages, x = add.warmup(tl.float32, tl.float32, 1.0, 8).asm, np.zeros(16, np.float32)
    for kernel, arguments, message in (
        (tilec.from_ir(stages["tile"]), (x.view(np.int32), x, 1.0), "'x' is an array of int32"),
        (tilec.from_ir(stages["tile"]), (x[1:], x, 1.0), "aligned to 16"),
        (tilec.from_ir(stages["nvvm"]), (x, x, 1.0), "need aliased=True"),
        (tilec.from_ir(stages["nvvm"], ptx=stages["ptx"]), (x, x, 1.0), "only the GPU"),
    ):
        with pytest.raises(tilec.LaunchError, match=message):
            kernel[(1,)](*arguments)
    with pytest.raises(tilec.CompilationError, match="mine.mlir:1:"):
        tilec.from_ir("func.func", filename="mine.mlir")


def test_ir_from_the_middle_of_the_pipeline_runs(backend, rng, capsys):
    target = "sm_80" if backend.endswith("80") else "sm_90a"
    assert tilec_opt([f"{KERNELS}:matmul", *SIGNATURE, "--up-to=allocate-shared", "--target", target]) == 0
    (a, b), c = rng.integers(-3, 4, (2, 128, 128)).astype(np.float16), np.zeros((128, 128), np.float32)
    tilec.from_ir(capsys.readouterr().out)[(2, 2)](a, b, c, 128)
    assert np.array_equal(c, a.astype(np.float32) @ b)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--emit=nvvm"], 0, "the result is the same after each of"),
        (
            ["--up-to=skip-masks", "--harmless", "--forget-the-sum", "--emit=nvvm"],
            1,
            "forget-the-sum is the first pass",
        ),
        (["--stumble"], 1, "passes.py:16"),
        (["--argument", "a=100"], 1, "does not run even before any pass"),
        (["--argument", "sise=1"], 1, "no parameter 'sise'"),
        (["--up-to=nowhere"], 1, "not among the passes"),
    ],
)
def test_verify_each_run(tmp_path, capsys, flags, status, message):
    (path := tmp_path / "passes.py").write_text(SPOILER)
    running = ["--load", str(path), "--verify-each-run", "--grid=2,2", "--argument", "size=128"]
    assert tilec_opt([f"{KERNELS}:matmul", *SIGNATURE, *running, *flags]) == status
    assert message in capsys.readouterr().err

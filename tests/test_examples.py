"""The examples run, and the kernels that the benchmarks time are right."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilec
import tilec.language as tl
from benchmarks import suites
from benchmarks.harness.cases import kernels_under
from tilec.cli.opt import main as tilec_opt

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    "name, sizes, tolerance",
    [
        ("add", (2500,), 1e-9),
        ("softmax", (3, 931), 1e-5),
        ("matmul", (130, 72, 136), 1e-3),
        ("hardware_tanh", (2048,), 1e-3),
        ("saturate", (2048,), 1e-6),
        ("layer_norm", (260, 24), 1e-5),
        ("attention", (2, 100, 32, True), 1e-3),
    ],
)
def test_example(backend, name, sizes, tolerance):
    assert runpy.run_path(str(EXAMPLES / f"{name}.py"))["error_against_numpy"](*sizes) < tolerance


def test_an_outside_op_reaches_ptx_and_the_interpreter():
    example = runpy.run_path(str(EXAMPLES / "saturate.py"))
    command = [f"{EXAMPLES}/saturate.py:hard_sigmoid", "-s", "*fp32:16", "--find-saturation", "--verify-each-run"]
    assert tilec_opt(command) == 0
    passes = [example["find_saturation"], *tilec.default_pipeline()]
    assert "cvt.sat.f32.f32" in example["hard_sigmoid"].warmup(tl.float32, pipeline=passes).asm["ptx"]


def test_attention_without_the_causal_mask(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    assert runpy.run_path(str(EXAMPLES / "attention.py"))["error_against_numpy"](1, 72, 64, causal=False) < 1e-3


def test_mixture_of_experts(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    assert runpy.run_path(str(EXAMPLES / "mixture_of_experts.py"))["error_against_numpy"](90, 128, 128, 3) < 0.08


def test_dropout_repeats_for_a_seed(backend, rng):
    dropout, x = runpy.run_path(str(EXAMPLES / "dropout.py"))["dropout"], rng.uniform(1, 2, 4000).astype(np.float32)
    first, again, other = (dropout(x, 0.25, seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert 0.22 < (first == 0).mean() < 0.28 and np.allclose(first, np.where(first == 0, 0, x / 0.75))


def test_the_demo(monkeypatch, capsys):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    monkeypatch.delenv("TILEC_TARGET", raising=False)
    monkeypatch.syspath_prepend(EXAMPLES)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Backend: interp" in printed and printed.count("  ok") == 2 and "wgmma.mma_async" in printed


def relative_error(got, exact):
    return np.linalg.norm(got.astype(np.float64) - exact) / np.linalg.norm(exact)


def random(rng, *shape):
    values = rng.standard_normal(shape).astype(bfloat16)
    return values, values.astype(np.float64)


def test_the_benchmarks_matmul(backend, rng):
    (a, exact_a), (b, exact_b), out = random(rng, 200, 136), random(rng, 136, 264), np.zeros((200, 264), bfloat16)
    launch = suites.matmul_launch("tilec", (200, 264, 136), suites.MATMUL_CONFIGS[0])
    launch.kernel[launch.grid](*launch.values({"a": a, "b": b, "out": out}.get), **launch.keywords)
    assert relative_error(out, exact_a @ exact_b) < 4e-3


@pytest.mark.parametrize("causal", [False, True])
def test_the_benchmarks_attention(backend, rng, causal):
    inputs, (q, k, v) = zip(*(random(rng, 2, 150, 64) for _ in range(3)))
    out = np.zeros(q.shape, bfloat16)
    kernels_under("tilec").attention[2, 2](*inputs, out, 150, 0.125, 64, causal, False, 128, 64, num_warps=8)
    weights = np.exp(q @ k.mT * 0.125) * (np.tri(150) if causal else 1)
    assert relative_error(out, weights / weights.sum(2, keepdims=True) @ v) < 6e-3


def test_the_benchmarks_row_kernels(backend, rng):
    (x, exact), (weight, gain), out = random(rng, 3, 931), random(rng, 931), np.zeros((3, 931), bfloat16)
    kernels_under("tilec").softmax[(3,)](x, out, 931, 1024)
    assert relative_error(out, np.exp(exact) / np.exp(exact).sum(1, keepdims=True)) < 4e-3
    kernels_under("tilec").rms_norm[(3,)](x, weight, out, 931, 1e-6, 1024)
    assert relative_error(out, exact / np.sqrt((exact**2).mean(1, keepdims=True)) * gain) < 4e-3


def test_a_small_llama_learns_to_count():
    pytest.importorskip("torch")
    losses, text = runpy.run_path(str(EXAMPLES / "llama.py"))["main"]()
    assert losses[-1] < losses[0] / 4 and text == [list(range(3, 10)), list(range(9, 16))]

"""Through `torch.compile` and Inductor itself. Each model fuses whole, so Inductor has no C++ to compile."""

import runpy
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.utils import fresh_cache
from torch.fx.experimental.proxy_tensor import make_fx

import tilec.inductor
from tests.inductor.support import assert_same, integers
from tilec import torch_private
from tilec.inductor import graph_pass, report

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def empty_caches():
    torch.compiler.reset()
    with fresh_cache(), config.patch({"cpp.vec_isa_ok": False}):  # Or it compiles C++ to learn of the CPU.
        yield


def test_the_entry_point_is_the_backend():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    entry = EntryPoint("tilec", groups["torch_dynamo_backends"]["tilec"], "torch_dynamo_backends")
    assert entry.load() is tilec.inductor.backend
    assert "tilec" in torch.compiler.list_backends()


def test_a_graph_from_inductors_cache_runs_and_is_reported(cache_dir, monkeypatch):
    def model(x, w, bias):
        return F.linear(x, w, bias).relu()

    tensors, reports = (integers(2, 5, 8), integers(16, 8), integers(16)), []
    for _ in range(2):
        assert_same(torch.compile(model, backend="tilec")(*tensors), model(*tensors))
        reports.append(report(clear=True))
        torch.compiler.reset()
        monkeypatch.setattr(graph_pass, "_find_sites", None)
    assert reports[0] == reports[1] and reports[0].entries[0].fused == ["relu"]


def test_training_with_dynamic_shapes():
    def model(x, w, v):
        return (x @ w).relu() @ v

    compiled = torch.compile(model, backend="tilec", dynamic=True)
    for rows in (3, 40):
        tensors = integers(2, rows, 8, grad=True), integers(8, 16, grad=True), integers(16, 24, grad=True)
        gradient = integers(2, rows, 24)
        assert_same(*(torch.autograd.grad(each(*tensors), tensors, gradient) for each in (compiled, model)))
    assert (report().taken, report().total) == (6, 6)
    assert [entry.fused for entry in report().entries if entry.fused] == [["relu", "le"], ["full", "where"]]


def test_the_users_own_pass_still_runs():
    seen, a = [], integers(8, 8)
    options = {"post_grad_custom_post_pass": lambda graph: seen.append(str(graph))}
    assert_same(torch.compile(lambda a: a @ a, backend="tilec", options=options)(a), a @ a)
    assert "aten.mm" in seen[0] and report().taken == 1


def test_the_users_pass_is_told_of_inference_if_it_asks():
    if torch_private.InferenceAwarePass is torch_private.CustomGraphPass:
        pytest.skip("this PyTorch has no such passes")

    class Aware(torch_private.InferenceAwarePass):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return None

    seen = []
    compiled = torch.compile(lambda a: a @ a, backend="tilec", options={"post_grad_custom_post_pass": Aware()})
    compiled(integers(8, 8)), compiled(integers(8, 8, grad=True))
    assert seen == [True, False]


@pytest.mark.parametrize(
    "options, settings, reason",
    [
        ({"cpp_wrapper": True}, {}, "cpp_wrapper"),
        ({}, {"cpp_wrapper": True}, "cpp_wrapper"),
        ({}, {"deterministic": True}, "deterministic"),
        ({"deterministic": True, "tilec.tune": False}, {}, ""),
    ],
)
def test_some_settings_leave_every_gemm_to_inductor(monkeypatch, options, settings, reason):
    def only_the_pass(inductor, graph, inputs):
        inductor.config["post_grad_custom_post_pass"](graph.graph)

    monkeypatch.setattr(type(torch_private.inductor(None, {})), "__call__", only_the_pass)
    graph = make_fx(lambda a: a @ a, tracing_mode="fake")(integers(8, 8))
    with config.patch(settings):
        tilec.inductor.backend(graph, [], options=options)
    (entry,) = report().entries
    assert entry.runner == ("inductor" if reason else "tilec") and reason in entry.reason


@pytest.mark.parametrize(
    "options, message",
    [({"tilec.tuen": False}, "no option 'tilec.tuen'"), ({"tilec.tune": 0}, "True or False"), ({"x": 1}, "option x")],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda a: a @ a, backend="tilec", options=options)(integers(8, 8))


def test_the_example():
    assert runpy.run_path(str(ROOT / "examples/pytorch.py"))["error_against_torch"](16, 8) < 1e-2
    assert (report().taken, report().total) == (6, 6)

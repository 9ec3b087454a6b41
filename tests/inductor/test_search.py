"""The superoptimizer under `torch.compile`. A search takes a second, so all tests that need one share it."""

import functools
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import fresh_cache
from torch.fx.experimental.proxy_tensor import make_fx

from tests.inductor.support import BF16, FP16, calls
from tilec.errors import CompilationError, Error
from tilec.inductor import graph_pass, report
from tilec.inductor.graph_pass import GemmPass
from tilec.inductor.search import region_operator, rewrite, searches, timing
from tilec.inductor.search.formula import formula_of
from tilec.inductor.search.regions import groups_in
from tilec.superopt import sampling
from tilec.superopt.steps import Step
from tilec.tuning import tuner

decompositions = functools.cache(select_decomp_table)


def randoms(*shapes, dtype=BF16):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def traced(model, *tensors, mode="fake"):
    module = make_fx(lambda *xs: model(*xs), decompositions(), tracing_mode=mode)(*tensors)
    module.graph.eliminate_dead_code()
    return module


def formulas(model, *shapes):
    """By group. Each is checked against the model, if it is all of it."""
    tensors = randoms(*shapes)
    graph = traced(model, *tensors).graph
    groups = [[formula_of(region) for region in group] for group in groups_in(graph)]
    if len(groups) == len(groups[0]) == 1 and all(node.op == "placeholder" for node in groups[0][0][1]):
        (formula, inputs), given = groups[0][0], dict(zip(graph.nodes, tensors))
        got = formula.in_float32([given[node].reshape(-1, given[node].shape[-1]) for node in inputs])
        torch.testing.assert_close(got, model(*(x.float() for x in tensors)).reshape(got.shape), rtol=1e-3, atol=1e-3)
    return [[formula for formula, _ in group] for group in groups]


def hugging_face_norm(x, gain):
    wide = x.to(torch.float32)
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def written_out_norm(x, gain):
    return gain * (x / (1e-5 + (x * x).mean(2, True)).sqrt())


def test_every_spelling_has_one_formula():
    def model(norm, silu, x, gain, gate, up):
        normed = norm(x, gain)
        return silu(normed @ gate) * (normed @ up)

    spellings = (hugging_face_norm, F.silu), (written_out_norm, lambda x: x.sigmoid() * x)
    shapes = (2, 3, 32), (32,), (32, 48), (32, 48)
    first, second = (formulas(functools.partial(model, *spelling), *shapes) for spelling in spellings)
    assert first == second and first[0][0].operations.count("silu") == 1


@pytest.mark.parametrize(
    "activation, name",
    [(F.gelu, "gelu"), (lambda x: x * (1.702 * x).sigmoid(), "exp"), (lambda x: F.silu(x) + 1e-3, "silu")],
)
def test_an_activation_is_known_by_its_values(activation, name):
    ((formula,),) = formulas(lambda x, w: activation(x @ w), (4, 8), (8, 8))
    assert {"gelu", "silu", "exp"} & set(formula.operations) == {name}


def test_only_a_narrow_product_is_multiplied_again():
    def adapted(x, w, bias, a, b):
        return torch.addmm(bias, F.layer_norm(x, (32,)), w, alpha=2) + x @ a @ b

    for rank, products in ((4, [3]), (32, [1, 2])):
        groups = formulas(adapted, (4, 32), (32, 16), (16,), (32, rank), (rank, 16))
        assert [formula.operations.count("matmul") for (formula,) in groups] == products


def test_regions_that_repeat_a_norm_are_one_group_and_a_norm_that_is_needed_stays_out():
    def model(x, gain, q, k, returns_norm=False):
        normed = hugging_face_norm(x, gain)
        return normed @ q, normed @ k, normed if returns_norm else x

    shapes = (4, 32), (32,), (32, 16), (32, 8)
    assert [["mean" in each.operations for each in group] for group in formulas(model, *shapes)] == [[True, True]]
    apart = formulas(functools.partial(model, returns_norm=True), *shapes)
    assert [formula.operations for (formula,) in apart] == [["matmul"], ["matmul"]]


def scaled(x, w):
    return F.linear(x / x.sum(-1, keepdim=True), w)


def examples(rows=3, dtype=BF16):
    return torch.rand(1, rows, 16).to(dtype), torch.rand(16, 16).to(dtype)


def run(model, *tensors, mode="fake"):
    """Checks the result, and gives the graph's calls and the one region of the report."""
    module = traced(model, *tensors, mode=mode)
    GemmPass(searches=True)(module.graph)
    module.graph.lint()
    module.recompile()
    (region,) = report(clear=True).regions
    torch.testing.assert_close(module(*tensors), model(*tensors))
    return calls(module.graph), region


@pytest.fixture(autouse=True)
def few_sizes(monkeypatch):
    monkeypatch.setattr(sampling, "_DRAWS", 8)
    monkeypatch.setattr(sampling._Space, "_trades", lambda self, point: ())


@pytest.fixture
def with_egglog():
    pytest.importorskip("egglog")


@pytest.mark.parametrize(
    "model, tensors, mode, reason",
    [
        (scaled, examples(), "symbolic", "dynamic"),
        (scaled, examples(rows=129), "fake", "more than 128 rows"),
        (scaled, examples(dtype=torch.float32), "fake", "cannot run one of its products"),
        (lambda x, w: (x @ w).relu(), examples(), "fake", "need no search"),
        (lambda x, w: functools.reduce(torch.mul, [1.0] * 40, x) @ w, examples(), "fake", "too large"),
        (lambda x, w: (x.float() - x.half()).to(BF16) @ w, examples(), "fake", "takes a value from itself"),
        (scaled, examples(rows=2), "fake", "needs egglog"),
    ],
)
def test_a_region_that_is_passed_over_says_why(monkeypatch, model, tensors, mode, reason):
    monkeypatch.setattr(searches, "_has_egglog", lambda: False)
    module = traced(model, *tensors, mode=mode)
    GemmPass(searches=True)(module.graph)
    (region,) = report().regions
    assert "region" not in calls(module.graph) and region.runner == "inductor" and reason in str(report())


def test_a_search_that_takes_too_long_is_not_used(with_egglog, monkeypatch, cache_dir):
    monkeypatch.setattr(searches, "_SECONDS", 0)
    called, region = run(scaled, *examples(rows=5))
    assert "region" not in called and "did not end" in region.reason and not (cache_dir / "searches").exists()


def test_a_search_is_used_on_another_machine_and_from_inductors_cache(with_egglog, monkeypatch, cache_dir, tmp_path):
    tensors, reports = examples(), []
    assert run(scaled, *tensors)[0] == ["region"]
    shutil.copytree(cache_dir / "searches", tmp_path / "elsewhere" / "searches")
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("TILEC_TARGET", "sm_80")
    monkeypatch.setattr(searches, "_has_egglog", lambda: False)
    with fresh_cache(), config.patch({"cpp.vec_isa_ok": False}):
        for _ in range(2):
            torch.compiler.reset()
            compiled = torch.compile(scaled, backend="tilec", options={"tilec.search": True})
            torch.testing.assert_close(compiled(*tensors), scaled(*tensors))
            reports.append(report(clear=True))
            monkeypatch.setattr(graph_pass, "take_regions", None)
    assert reports[0] == reports[1] and "the search takes 1 of 1 regions" in str(reports[0])


@pytest.mark.parametrize("backend", ["interp", "sim"])
def test_regions_that_differ_only_in_their_weights_share_their_launches(with_egglog, monkeypatch, backend):
    def model(x, *weights):
        normed = x / x.sum(-1, keepdim=True)
        return [F.linear(normed, each).relu() for each in weights]

    monkeypatch.setenv("TILEC_BACKEND", backend)
    called, region = run(model, examples()[0], *(torch.rand(rows, 16).to(BF16) for rows in (40, 8, 24)))
    assert called.count("region") == 1 and "for 3 regions side by side" in region.kernels[0]


def test_in_fp16_no_other_value_is_rounded_than_in_the_model(with_egglog):
    x, w = torch.full((1, 3, 16), 4000.0, dtype=FP16), torch.rand(16, 16).to(FP16)
    called, region = run(lambda x, w: F.linear((x.float() * 30 / x.float().sum(-1, True)).half(), w), x, w)
    assert called == ["region"] or "may overflow" in region.reason
    called, region = run(lambda x, w: F.linear((x / x.sum(-1, True)).half(), w), x.float() * 30, w)
    assert called == ["region"] or "may overflow" in region.reason


@pytest.fixture
def clock(with_egglog, monkeypatch):
    """The searched side takes 10 µs, and the other what the test says."""
    times = {"nothing": 0.0, timing.SEARCHED: 0.01}

    def time_side_by_side(timed, **keywords):
        clock.rounds += timing.SEARCHED in timed
        return {key: [times.get(key, clock.as_it_is / 1e3)] for key in timed}

    clock = time_side_by_side
    clock.rounds, clock.as_it_is = 0, 20
    monkeypatch.setattr(tuner, "time_side_by_side", clock)
    monkeypatch.setattr(graph_pass, "_can_time", lambda device: True)
    monkeypatch.setattr(graph_pass, "time_all", lambda problems: dict.fromkeys(problems, graph_pass.Timings({})))
    monkeypatch.setattr(timing, "cold_timing", lambda device: {})
    monkeypatch.setattr(timing, "_gpu_name", lambda device: "a GPU")
    monkeypatch.setattr(timing, "_known", {})
    monkeypatch.setattr(timing.tuning, "_SHORTLIST", 2)
    monkeypatch.setattr(timing.tuning, "_REFINEMENTS", 1)
    return clock


@pytest.mark.parametrize("as_it_is, runner", [(20, "tilec"), (10, "inductor")])
def test_a_region_is_taken_only_if_it_wins_and_is_timed_once(clock, cache_dir, as_it_is, runner):
    clock.as_it_is = as_it_is
    for _ in range(2):
        called, region = run(scaled, *examples())
        assert (region.runner, region.speedup, "region" in called) == (runner, as_it_is / 10, runner == "tilec")
        timing._known.clear()
    assert clock.rounds == 1


def test_a_wrong_kernel_is_not_taken(clock, monkeypatch):
    monkeypatch.setattr(region_operator.Runner, "__call__", lambda self, matrices, result: result)
    called, region = run(scaled, *examples())
    assert "region" not in called and "does not give ATen's result" in region.reason


def test_a_kernel_that_fails_at_run_time_is_left_to_aten(with_egglog, monkeypatch):
    def fail(step, arrays):
        raise CompilationError("no room")

    monkeypatch.setattr(region_operator, "_runners", {})
    monkeypatch.setattr(Step, "__call__", fail)
    with pytest.warns(RuntimeWarning, match="no room"):
        assert run(scaled, *examples())[0] == ["region"]
    assert [region.runner for region in report().regions] == ["aten"]


def test_a_mistake_of_ours_is_reported_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(rewrite, "findings_for", None)
    called, region = run(scaled, *examples())
    assert "region" not in called and "TypeError" in region.reason


def test_a_text_of_another_version_is_refused():
    with pytest.raises(Error, match="format 99"):
        region_operator.decode(json.dumps([99]))


def test_regions_that_share_a_bias_run_one_by_one(with_egglog):
    def model(x, bias, *weights):
        normed = x / x.sum(-1, keepdim=True)
        return [normed @ each + bias for each in weights]

    called, _ = run(model, examples()[0], *(torch.rand(shape).to(BF16) for shape in (8, (16, 8), (16, 8))))
    assert called == ["region"] * 2

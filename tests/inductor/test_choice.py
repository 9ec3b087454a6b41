"""The choice between ATen and tilec's candidates. They do run, in the interpreter; only the clock is fake."""

import json

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tilec
from tests.inductor.support import assert_same, calls, integers
from tilec.inductor import choice, graph_pass, problem, report
from tilec.inductor.plan import Plan
from tilec.tuning import results, tuner


class Clock:
    def __init__(self):
        self.times, self.asked = {"aten": 10.0, "epilogue alone": 4.0, "fused": 12.0, "bare": 11.0}, []
        self.step = 0.001

    def __call__(self, calls, **timing):
        """Each candidate is a little faster than the one before, against the model's opinion."""
        calls = dict(calls)
        del calls["nothing"]
        self.asked.append(list(calls))
        for call in calls.values():
            call()
        kinds = {name: name if name in self.times else "fused" if "fused" in name else "bare" for name in calls}
        return {"nothing": [0.003]} | {
            name: [0.003 + (self.times[kind] - (kind != name) * place * self.step) / 1e3]
            for place, (name, kind) in enumerate(kinds.items())
        }


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(tuner, "time_side_by_side", clock := Clock())
    monkeypatch.setattr(problem, "cold_timing", lambda device: {})
    monkeypatch.setattr(graph_pass, "_can_time", lambda device: True)
    monkeypatch.setattr(tuner, "compile_all", lambda drafts: 0)
    monkeypatch.setattr(choice, "_gpu_name", lambda _: "a GPU")
    monkeypatch.setattr(choice, "_known", {})
    return clock


def layer(a, w, x):
    return (a @ w).relu() * x


@pytest.fixture
def run(rewritten):
    """Checks the result, and gives the graph's calls and the report's entry."""

    def compile_and_compare(model=layer):
        tensors = integers(16, 16), integers(16, 24), integers(16, 24)
        assert_same((compiled := rewritten(model))(*tensors), model(*tensors))
        return calls(compiled.graphs[0]), report(clear=True).entries[0]

    return compile_and_compare


def test_a_fused_candidate_wins(run, clock):
    state = torch.get_rng_state()
    integers(16, 16), integers(16, 24), integers(16, 24)
    after_inputs, _ = torch.get_rng_state(), torch.set_rng_state(state)
    names, entry = run()
    fused = [name for name in clock.asked[0] if "fused" in name]
    assert names == ["gemm"] and 1 < len(fused) <= 5 and len(clock.asked[0]) == 2 * len(fused) + 2
    assert "fused relu mul; 1.17× ATen" in str(entry)
    assert torch.equal(torch.get_rng_state(), after_inputs)


@pytest.mark.parametrize("step, place", [(0.001, 0), (0.3, -1)])
def test_the_model_decides_only_among_candidates_that_are_near(run, clock, step, place):
    clock.step = step
    _, entry = run()
    assert f"{entry.schedule} fused" == [name for name in clock.asked[0] if "fused" in name][place]


@pytest.mark.parametrize(
    ("rows", "activation", "counts"), [(16, torch.relu, (5, 5)), (4096, torch.relu, (2, 2)), (4096, torch.tanh, (5, 2))]
)
def test_a_large_product_has_few_candidates_unless_its_epilogue_is_costly(monkeypatch, rows, activation, counts):
    def note(problems):
        candidates.extend(candidate for each in problems for candidate in each.candidates())
        return {}

    candidates = []
    monkeypatch.setattr(graph_pass, "time_all", note)
    a, w = torch.empty(rows, 2048, dtype=torch.bfloat16), torch.empty(2048, 4096, dtype=torch.bfloat16)
    graph_pass.GemmPass()(make_fx(lambda a, w: activation(a @ w), tracing_mode="fake")(a, w).graph)
    assert tuple(sum(each.is_fused == kind for each in candidates) for kind in (True, False)) == counts


def test_a_win_by_just_the_margin_is_a_win(run, clock):
    clock.step, clock.times = 0, {"aten": 15.89 * 1.01, "epilogue alone": 0.0, "fused": 15.89, "bare": 15.89}
    assert run()[1].runner == "tilec"


def test_an_unfused_candidate_can_win(run, clock):
    clock.times |= {"bare": 6.0}
    names, entry = run()
    assert (names, entry.fused, entry.reason) == (["gemm", "relu", "mul"], [], "it is faster unfused")


def test_a_tie_goes_to_aten_and_is_no_win(rewritten, clock):
    clock.times |= {"fused": 13.95}
    (compiled := rewritten(layer))(integers(16, 16), integers(16, 24), integers(16, 24))
    assert calls(compiled.graphs[0]) == ["mm", "relu", "mul"]
    assert str(report()).startswith("tilec runs 0 of 1 GEMMs, and won 0") and "is no faster" in str(report())


def test_an_epilogue_that_would_ride_in_a_reduction_earns_less(run):
    names, entry = run(lambda a, w, x: (a @ w + x).amax(1))
    assert names[0] == "mm" and entry.speedup == pytest.approx((10 + 4 / 3) / 12, rel=1e-3)


def test_equal_gemms_are_timed_once(run, clock):
    names, entry = run(lambda a, w, x: (layer(a, w, x), layer(a * 2, w, x)))
    assert (len(clock.asked), names.count("gemm"), entry.count) == (1, 2, 2)


def test_timings_are_saved_and_a_damaged_file_is_a_miss(run, clock, cache_dir):
    first = run()
    choice._known.clear()
    assert run() == first and len(clock.asked) == 1
    (saved,) = results.saved()["a GPU"].values()
    assert saved["summary"] == f"torch.compile, mm.default of (16, 16) by (16, 24): {first[1].schedule} fused"
    (path,) = cache_dir.glob("tunings*.json")
    path.write_text(path.read_text().replace(json.dumps("aten") + ": 10.0", json.dumps("aten") + ": 0"))
    choice._known.clear()
    assert run() == first and len(clock.asked) == 2


def test_a_candidate_that_writes_nothing_is_not_timed(run, clock, monkeypatch):
    honest = Plan.calls
    monkeypatch.setattr(Plan, "calls", lambda plan, *rest: () if plan._recipe.inputs else honest(plan, *rest))
    names, entry = run()
    assert names[0] == "mm" and "fused: its result is not ATen's" in entry.reason
    assert not any("fused" in name for name in clock.asked[0])


@pytest.mark.parametrize("error", [tilec.InternalError("a pass broke"), torch.OutOfMemoryError("no room")], ids=repr)
def test_a_failed_timing_leaves_the_gemm_to_inductor(run, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(Plan, "calls", fail)
    names, entry = run()
    assert (names[0], entry.runner) == ("mm", "inductor") and str(error) in entry.reason


def test_a_grouped_check_ignores_rows_in_no_group(rewritten):
    tensors = integers(40, 16), integers(2, 16, 8), torch.tensor([8, 40]).int()
    model = lambda *tensors: torch._grouped_mm(*tensors).relu()  # noqa: E731
    assert_same(rewritten(model)(*tensors), model(*tensors))
    assert (report().won, report().entries[0].reason) == (1, "")

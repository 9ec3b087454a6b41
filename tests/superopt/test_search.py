"""What the search finds at one shape is fused, and right at others."""

import numpy as np
import pytest

from tests.superopt import programs
from tests.superopt.programs import SIGNATURES, error, findings_of, large_examples, random_arrays
from tilec.ops.operands import describe
from tilec.superopt import Optimized, optimize, plans, search
from tilec.superopt.exponentials import levelling_of
from tilec.superopt.lowering import lower
from tilec.superopt.optimized import find
from tilec.superopt.sampling import Sampler
from tilec.superopt.steps import Step
from tilec.superopt.tiling import Sizes

TOLERANCE = 2e-3


def run_graph(function, graph, arrays, splits=2, transposed=False):
    """At sizes that leave every tile ragged, and take several trips."""
    program = findings_of(function).program
    named = {view.array: array for view, array in zip(program.inputs, arrays)}
    setting = plans.setting_for(program, list(map(describe, named, arrays)), {program.result: program.targets[0]})
    grid = sorted(lower(graph, program.result, levelling_of(program.targets[0]))[0].grid)
    spans = tuple(1 if setting.extents[axis[0]] <= 2 else 16 for axis in grid)
    sizes = Sizes(spans, splits if graph.split else 1, 3 if graph.loop else 1, 4, 2, transposed)
    Step("kernel", Sampler(graph, program.targets[0], program.result, setting).instance(sizes))(named)
    return named["out"]


def whole_graphs(function):
    return [graph for plan in findings_of(function).plans if len(plan) == 1 for graph in plan[0].graphs]


def looped(function, is_split):
    """The first graph whose loop runs along the longest reduction."""
    axis = "l" if "attention" in function.__name__ else "j"
    return next(g for g in whole_graphs(function) if g.loop == {axis} and g.split == (g.loop if is_split else set()))


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_every_mapping_that_is_found_is_right(function, rng):
    arrays, findings = random_arrays(function, rng), findings_of(function)
    mappings = {(graph.grid, graph.loop, graph.split): graph for graph in whole_graphs(function)}
    assert findings.is_complete and any(loop and not split for _, loop, split in mappings)
    assert findings.counts.pruned["proof"] == findings.counts.pruned["field"] == 0
    for number, graph in enumerate(mappings.values()):
        assert error(function, arrays, run_graph(function, graph, arrays, transposed=number % 2 == 1)) < TOLERANCE


@pytest.mark.parametrize("function", list(SIGNATURES)[:6], ids=lambda function: function.__name__)
@pytest.mark.parametrize("is_split", [False, True])
def test_each_array_is_read_once_and_no_reduction_is_held_whole(function, is_split):
    graph, program = looped(function, is_split), findings_of(function).program
    kernels = lower(graph, program.result, levelling_of(program.targets[0]))
    reads = [term for kernel in kernels for term in kernel.terms if term.op in ("load", "stream")]
    assert len(kernels) == 1 + is_split
    assert sorted(t.detail.array for t in reads if "z" not in t.axes) == sorted(view.array for view in program.inputs)
    assert all(term.op == "stream" for term in reads if term.axes & graph.loop)


def test_the_lowered_kernels_are_right(backend, rng):
    arrays = random_arrays(programs.norm_attention, rng, b=1, d=16, l=200)
    got = run_graph(programs.norm_attention, looped(programs.norm_attention, True), arrays)
    assert error(programs.norm_attention, arrays, got) < TOLERANCE


@pytest.mark.parametrize("splits", [1, 2, 32])
def test_softmax_stays_finite(splits, rng):
    """With 32 splits, most blocks see no key at all."""
    q, k, v = random_arrays(programs.attention, rng, b=1, d=16, l=40)
    arrays = [np.round(q * 64), np.round(k * 64), v]
    got = run_graph(programs.attention, looped(programs.attention, splits > 1), arrays, splits)
    assert error(programs.attention, arrays, got) < TOLERANCE


@pytest.mark.parametrize("splits", [1, 2])
def test_a_softmax_of_nothing_but_the_lowest_float_is_even(splits, rng):
    q, k, v = random_arrays(programs.attention, rng, np.float32, b=1, d=1, l=40)
    arrays = [np.ones_like(q), np.full_like(k, np.finfo(np.float32).min), v]
    got = run_graph(programs.attention, looped(programs.attention, splits > 1), arrays, splits)
    assert error(programs.attention, arrays, got) < TOLERANCE


def test_a_maximum_keeps_a_nan(backend, rng):
    function = programs.row_maximum
    x, w = random_arrays(function, rng, d=16)
    w[3, 40] = np.nan
    graph = next(each for each in whole_graphs(function) if each.loop == each.split == {"k"})
    assert np.isnan(run_graph(function, graph, [x, w])).all()


def test_too_many_dimensions_to_check_are_not_searched(rng):
    assert not find(lambda x: x * x + 1, [rng.random((2,) * 11, np.float32)], 60, None).plans


def test_every_stage_is_counted():
    counts = findings_of(programs.attention).counts
    assert all(0 < counts.pruned[s] < counts.seen[s] for s in ("expression", "dimensions", "mapping", "ranking"))
    assert counts.seen["float"] == counts.seen["ranking"] - counts.pruned["ranking"]


def test_a_program_that_needs_two_passes_is_cut(rng):
    function = programs.layer_norm_matmul
    optimized = Optimized(findings_of(function))
    assert [len(plan) for plan in findings_of(function).plans] == [1, 2]
    arrays = random_arrays(function, rng, m=3, k=20_000, n=16)  # No block can hold such rows beside their weights.
    assert error(function, arrays, optimized(*arrays)) < TOLERANCE and optimized.is_fused


def test_with_no_time_it_gives_the_unfused_program(rng):
    arrays = random_arrays(programs.attention, rng)
    optimized = optimize(programs.attention, *arrays, seconds=0)
    assert not optimized.is_fused and error(programs.attention, arrays, optimized(*arrays)) < TOLERANCE
    assert "unfused, in 8 kernels: nothing better was proved" in optimized.report()
    assert "ran out of time" in optimized.report()


def test_what_is_not_proved_is_not_used(monkeypatch, rng):
    pytest.importorskip("egglog")
    monkeypatch.setattr(search.Prover, "proves", lambda *_: False)
    optimized = optimize(lambda x: np.exp(x) + 1, rng.random(8, np.float32))
    assert not optimized.is_fused and "ran out of time" not in optimized.report()


def test_a_piece_with_no_graph_stays_unfused(monkeypatch, rng):
    pytest.importorskip("egglog")
    monkeypatch.setattr(search, "_MOST_REDUCED_AXES", 0)

    def function(x):
        return np.exp(np.square(x).sum(-1) / 64) + 1

    optimized = optimize(function, x := rng.random((4, 32), np.float32))
    assert "fused into 3 kernels" in optimized.report() and error(function, [x], optimized(x)) < 1e-6


def test_time_that_runs_out_leaves_the_best_so_far(monkeypatch):
    pytest.importorskip("egglog")
    clock = [0]

    def progress(stage):
        clock[0] += 100 * ("proving" in stage)

    monkeypatch.setattr(search.time, "monotonic", lambda: clock[0])
    findings = find(programs.swiglu, large_examples(programs.swiglu), 60, progress)
    assert not findings.is_complete
    assert 0 < len(findings.plans[0][0].graphs) < len(whole_graphs(programs.swiglu))

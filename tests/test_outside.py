"""The benchmark of other packages' kernels: its figures, and its runner on both interpreters."""

import json
import os
import time
from unittest import mock

import pytest

torch, tl = pytest.importorskip("torch"), pytest.importorskip("triton.language")
import triton  # noqa: E402
from triton.runtime.interpreter import InterpretedFunction  # noqa: E402

from benchmarks.outside import report, runner  # noqa: E402
from benchmarks.outside.programs import PROGRAMS  # noqa: E402
from benchmarks.outside.trials import PLANS, Measured  # noqa: E402


def timed(kernel, shape, triton_us, tilec_us, **fields):
    times = {"triton_us": triton_us, "tilec_us": tilec_us, "compile_seconds": {"triton": 2, "tilec": 1}}
    return Measured(kernel, "module", shape, "", **times, **fields)


def test_a_kernel_counts_once_by_its_longest_shape_and_best_configs(tmp_path):
    configs = [timed("a", "large", 400, 300), timed("a", "large", 500, 100, difference=0.01)]
    refused = Measured("d", "module", "", "", "refused", "no room", compile_seconds={"triton": 50})
    runs = [
        runner.Run("one", "first", [*configs, timed("short", "", 9, 90)]),
        runner.Run("two", "first", [timed("a", "small", 10, 40)]),
        runner.Run("three", "second", [timed("b", "", 100, 400), refused]),
    ]
    report.save(runs, tmp_path / "outside")
    record, text = json.loads((tmp_path / "outside.json").read_text()), (tmp_path / "outside.md").read_text()
    assert "| first | 1 | 4.00 | 4.00 | 4.00 | 0 | 0.25 | 0.50 |" in text
    assert "| all | 2 | 1.00 | 1.00 | 0.25 | 1 | 0.25 | 0.50 |" in text
    assert record["outcomes"] == {"agrees": 5, "refused": 1} and record["largest_difference"] == 0.01
    assert "three, d(), refused: no room" in text and "model's choice" not in text
    assert (report.exit_status(runs[:2]), report.exit_status(runs)) == (0, 1)


def test_the_model_against_the_hints_and_its_own_best():
    launches = [
        timed("a", "", 50, 10, plans_us={"model": 10, "hints": 80, "second": 20, "third": 30}),
        timed("b", "", 50, 40, plans_us={"model": 40, "hints": 20, "second": 40, "third": 5}),
        timed("too many stages", "", 50, 40, plans_us={"model": 40, "second": 40, "third": 40}),
        timed("short", "", 5, 9, plans_us={"model": 9, "hints": 1, "second": 1, "third": 1}),
    ]
    text = report.markdown([runner.Run("one", "first", launches)])
    assert "| the hints | 2 | 2.00 | 0.50 |" in text and "three plans | 3 | 0.50 | 0.12 |" in text


class AsIfCompiled(InterpretedFunction):
    def run(self, *args, **keywords):
        super().run(*args, **keywords)
        return mock.MagicMock(n_spills=0)


@triton.autotune([triton.Config({"BLOCK": 8 << shift}) for shift in range(7)], [])
@AsIfCompiled
def add_one(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


def count_up(sizes, then=lambda: None):
    for n in sizes:
        add_one[lambda meta, n=n: (triton.cdiv(n, meta["BLOCK"]),)](x := torch.zeros(n), n)
        assert (x == 1).all(), "only the winner's launch takes effect"
    then()


@pytest.fixture
def run_all(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    monkeypatch.setattr("tilec.active_backend", lambda: "cuda")  # So that trials are timed, by the clock.
    monkeypatch.setattr("tilec.runtime.driver.has_gpu", lambda: False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def run_all(functions, **settings):
        programs = [runner.Program(name, "package", "torch", function) for name, function in functions.items()]
        return {run.program: run for run in runner.run_all(programs, jobs=2, device="cpu", **settings)}

    return run_all


def test_every_shape_gets_four_configs_and_a_dead_program_keeps_its_launches(run_all):
    functions = {"fine": lambda: count_up([20, 30]), "dies": lambda: count_up([20], then=lambda: os._exit(1))}
    runs = run_all(functions, seconds=600, times_plans=True)
    assert {name: run.failure for name, run in runs.items()} == {"fine": "", "dies": "its process died"}
    assert [f"BLOCK={8 << 2 * (n % 4)}," in each.config for n, each in enumerate(runs["fine"].launches)] == [True] * 8
    assert [(each.outcome, each.plans_us.keys()) for each in runs["dies"].launches] == [("agrees", PLANS.keys())] * 4
    assert report.figures(list(runs.values()))["packages"]["all"]["kernels"] == 1


def test_each_program_has_a_time_limit(run_all):
    runs = run_all(dict.fromkeys("abc", lambda: time.sleep(3600)), seconds=0.5, times_plans=False)
    assert [(run.failure, run.seconds >= 0.5) for run in runs.values()] == [("it ran out of time", True)] * 3
    assert "- c failed: it ran out of time" in report.markdown(list(runs.values()))


def test_no_two_programs_share_a_name():
    assert len({program.name for program in PROGRAMS}) == len(PROGRAMS)

"""The benchmarks' harness, on the interpreter and with a timer whose figures are made up."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import tilec
from benchmarks import liger, suites
from benchmarks.fp8 import __main__ as fp8
from benchmarks.fp8.problems import Problem
from benchmarks.harness import many_processes, one_process, report, timing
from benchmarks.harness.cases import Launch, Library, bfloat16_case, kernels_under
from benchmarks.harness.many_processes import Entrant
from benchmarks.harness.precompile import precompile
from benchmarks.harness.report import Row
from benchmarks.harness.worker import Failure, Worker, tell
from benchmarks.runtime import __main__ as runtime
from benchmarks.runtime.rows import emit, surviving

torch = pytest.importorskip("torch")
ROOT = Path(__file__).parents[1]
FOREVER = 3600


@pytest.fixture(autouse=True)
def on_the_interpreter(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    yield
    torch.set_num_threads(threads)


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(") ")[2][0] != "Z"


class Served:
    def start_a_child(self):
        return subprocess.Popen(["sleep", str(FOREVER)]).pid

    def end(self, how):
        tell("so far")
        return {"raise": lambda: 1 / 0, "die": lambda: os._exit(1), "hang": lambda: time.sleep(FOREVER)}[how]()


@pytest.mark.parametrize("how, reason", [("raise", "ZeroDivision"), ("die", "died"), ("hang", "out of time")])
def test_a_failed_worker_keeps_what_it_told_and_leaves_no_process(how, reason):
    worker = Worker(Served())
    child = worker.call("start_a_child", seconds=60)
    with pytest.raises(Failure, match=reason):
        worker.call("end", how, seconds=1 if how == "hang" else 60)
    assert worker.told == ["so far"]
    assert any(not is_running(child) or time.sleep(0.05) for _ in range(400))


def softmax_launch(label="whole", width=40):
    return Launch("tilec", "softmax", (3,), ("x", "out", width), {"BLOCK": 64}, label)


def softmax_case(name, peers):
    shapes = {"x": (3, 40), "out": (3, 40)}
    return bfloat16_case("softmax", name, "GB/s", 1e-3, shapes, lambda t: t["x"].softmax(1), peers)


def measured(cases, time=None, time_best=None):
    def by_place(calls):
        return {entry: 10.0 / (entry[1] + 1) for entry in calls}

    method = one_process.Method(2e-2, time or by_place, time_best, device="cpu")
    return [row.peers for row in one_process.measure(cases, method, 60)]


IN_TORCH = Library("torch", lambda t: t["x"].softmax(1))


def test_each_peers_best_right_candidate_is_timed_again():
    ours = [softmax_launch("slow"), softmax_launch("fast"), softmax_launch("short", 39), softmax_launch("bad", "x")]
    copy = Library("copy", lambda t: t["x"], is_checked=False)
    case = softmax_case("rows", {"tilec": ours, "torch": [IN_TORCH], "copy": [copy]})
    (peers,) = measured([case], time_best=lambda calls: dict.fromkeys(calls, float(len(calls) + 1)))
    assert peers["tilec"]["tried"] == pytest.approx({"slow": 100, "fast": 200}) and peers["tilec"]["config"] == "fast"
    assert [result["value"] for result in peers.values()] == pytest.approx([250] * 3)
    assert "WRONG RESULT" in peers["tilec"]["failed"]["short"] and "Compilation" in peers["tilec"]["failed"]["bad"]


def test_an_fp8_case_is_checked_against_float64():
    problem = Problem("masked", 2, 16, 32, 256)
    (peers,) = measured([fp8.case_of(problem, [], tune=False)])
    assert 0 < peers["tilec"]["error"] < fp8.TOLERANCE
    assert peers["tilec"]["value"] == pytest.approx(problem.operations / 10e-6 / 1e12)


def test_an_assorted_case_is_checked_against_its_rival(monkeypatch):
    from benchmarks.assorted import __main__ as assorted
    from benchmarks.assorted.cases import CASES

    monkeypatch.setattr("benchmarks.harness.cases.kernels_under", lambda _, folder: kernels_under("tilec", folder))
    monkeypatch.setattr(one_process, "precompile", lambda launches, seconds: {})
    arrays = [("bfloat16", 2 * 64), ("int32", 2)]
    small = CASES["argmax, rows of 4,096"]._replace(arrays=arrays, scalars=(2, 64, "argmax"), grid=lambda: (2,))
    method = dataclasses.replace(assorted.METHOD, time=lambda calls: dict.fromkeys(calls, 3.0), device="cpu")
    (row,) = one_process.measure([assorted.case_of("argmax", small)], method, 60)
    assert [(result["value"], result["error"], result["failed"]) for result in row.peers.values()] == [(3, 0, {})] * 2


def test_a_peer_that_faults_or_hangs_costs_only_its_own_results(monkeypatch):
    monkeypatch.setattr(one_process, "_OUR_SECONDS", 2)
    faulty = [Library("dies", lambda t: os._exit(1)), Library("hangs", lambda t: time.sleep(FOREVER)), IN_TORCH]
    rows = measured([softmax_case(each.label, {"torch": [IN_TORCH], "tilec": [each]}) for each in faulty])
    assert [peers["tilec"]["failed"] for peers in rows] == [
        {"dies": "its process died"},
        {"hangs": "it ran out of time"},
        {"torch": "left out after 2 faults or hangs"},
    ]
    assert all("value" in peers["torch"] and "value" not in peers["tilec"] for peers in rows)


def test_a_fault_while_timing_costs_one_case():
    cases = [softmax_case(str(count), {"torch": [IN_TORCH] * count}) for count in (2, 1)]
    first, second = measured(cases, lambda calls: os._exit(1) if len(calls) == 2 else dict.fromkeys(calls, 1.0))
    assert first["torch"]["failed"] == {"torch": "its process died"} and second["torch"]["microseconds"] == 1


def test_precompiled_kernels_reach_the_parent_and_a_crash_or_a_hang_loses_only_its_own(monkeypatch):
    class Crashing(Launch):
        def values(self, tensor_named):
            os._exit(1)

    class Hanging(Launch):
        def values(self, tensor_named):
            time.sleep(FOREVER)

    monkeypatch.setenv("TILEC_BACKEND", "cuda")
    kernel, good = kernels_under("tilec").softmax, suites.row_launch("tilec", "softmax", 512, 2)
    crashing, hanging = (kind("tilec", "softmax", (1,), (), {}, "") for kind in (Crashing, Hanging))
    assert precompile([crashing, good], 60) == {crashing.binary_key: "its process died"}
    assert precompile([hanging], 0.2) == {hanging.binary_key: "not compiled within 0 s"}
    received = list(kernel.variants.values())
    assert kernel.warmup(*good.values(lambda _: torch.bfloat16), grid=good.grid, **good.keywords) in received


class Program(Entrant):
    def __init__(self, case, peer, rounds=(1.0, 9.0, 2.0), trouble=lambda: None):
        super().__init__([(("table", case), peer)], "cpu")
        self._rounds, self._trouble = iter(rounds), trouble

    def prepare(self, scratch, lock):
        with lock.held():
            self._trouble()
        return {self.entries[0]: {"error": 0.5}}

    def time(self):
        return dict.fromkeys(self.entries, next(self._rounds))


@pytest.mark.parametrize("wait_for_all", [False, True])
def test_programs_take_turns_and_outlive_each_other(wait_for_all):
    entrants = [Program("a", "tilec"), Program("a", "dies", trouble=lambda: os._exit(1)), Program("b", "tilec", [1.0])]
    a, b = many_processes.measure(entrants, jobs=2, seconds=60, rounds=3, wait_for_all=wait_for_all)
    assert a.peers["tilec"] == {"value": 2, "rounds": [1, 9, 2], "error": 0.5, "failed": {}}
    assert a.peers["dies"] == {"failed": {"": "its process died"}} and a.machine["card"] == "none"
    assert b.case == "b" and "StopIteration" in b.peers["tilec"]["failed"][""]


def test_programs_that_are_not_ready_in_time_are_left_out():
    entrants = [Program("a", "tilec", trouble=lambda: time.sleep(FOREVER)), Program("b", "never started")]
    rows = many_processes.measure(entrants, jobs=1, seconds=0.2, rounds=3, wait_for_all=False)
    assert [list(row.peers.values()) for row in rows] == [[{"failed": {"": "it ran out of time"}}]] * 2


@pytest.mark.parametrize("factor", [1, 2])
def test_ligers_launches_are_compared_and_then_timed(monkeypatch, factor):
    def module(factor):
        class Function(torch.autograd.Function):
            @staticmethod
            def forward(context, x, unused):
                kernels_under("tilec").softmax[(2,)](x, out := torch.empty_like(x), 8, 8)
                return out * factor

            backward = staticmethod(lambda context, gradient: (gradient, gradient))

        return SimpleNamespace(triton=tilec, LigerSiLUMulFunction=Function)

    monkeypatch.setattr(liger, "_import_twice", lambda _: {"triton": module(1), "tilec": module(factor)})
    monkeypatch.setattr(timing, "cold", lambda calls, runs, prepare: dict.fromkeys(calls, 7.0))
    entrant = liger.Operator("swiglu", liger.Model(batch=1, length=2, intermediate=8, device="cpu"))
    forward, _ = many_processes.measure([entrant], jobs=1, seconds=60, rounds=1, wait_for_all=True)
    ours = forward.peers["tilec"]
    assert ours["value"] == 7 if factor == 1 else "WRONG RESULT" in ours["failed"][""]


def test_a_runtime_part_keeps_the_rows_from_before_its_failure(monkeypatch, tmp_path):
    def main():
        with surviving("first"):
            raise ValueError("no good")
        emit("second", "µs", 1.0, 4.0, note="a note")
        os._exit(1)

    monkeypatch.setitem(sys.modules, "benchmarks.runtime.launch", SimpleNamespace(main=main))
    monkeypatch.setattr(sys, "argv", ["runtime", "--parts", "launch", "--out", str(tmp_path)])
    assert runtime.main() == 1
    lines = table_of(json.loads((tmp_path / "runtime.json").read_text()))
    assert {"second 1.00 4.00 0.25", "- second, tilec: a note"} < set(lines)
    assert {"- tilec did not run first: ValueError: no good", "- tilec did not run launch: its process died"} < set(
        lines
    )


def test_the_methods_reduce_the_timers_runs(monkeypatch):
    def fake_timer(calls, rounds, rep=0, prepare=lambda key: None, **settings):
        for key in calls:
            prepare(key)
        runs = [0.001, 0.001, 0.009] * 4 + [0.005] * 9 if rep else [0.003] * rounds
        return {key: [0.001] * rounds if key is None else runs for key in calls}

    monkeypatch.setattr(timing, "time_side_by_side", fake_timer)
    monkeypatch.setattr(torch.cuda, "_sleep", (rests := []).append)
    assert timing.in_bursts({"a": None, "b": None}) == {"a": 1, "b": 1} and len(rests) == 2
    assert timing.cold_and_clean({"a": None}, "cpu") == {"a": 2}
    head_starts = []
    assert timing.back_to_back(None, 9, lambda: head_starts.append(0)) == 3 and len(head_starts) == 1


def table_of(results):
    return [" ".join(line.replace("|", "").split()) for line in report.markdown(results).splitlines()]


def test_the_report_gives_ratios_means_and_failures(tmp_path):
    def row(case, ours, theirs):
        peers = {"tilec": {"value": ours, "failed": {}}, "triton": {"value": theirs, "failed": {}}}
        peers["cublas"] = {"failed": {"torch.mm": "out of memory"}}
        return Row("matmul", case, "TFLOP/s", peers, {"card": "a card"})

    results = report.record([row("small", 100, 100), row("large", 400, 100)], tmp_path / "results")
    lines = table_of(results)
    assert "card: a card" in lines and "large 400 100 failed 4.00" in lines and "geometric mean 200 100 2.00" in lines
    assert "- cublas did not run small at torch.mm and 1 more: out of memory" in lines
    assert "large 400 100 failed 0.25" in table_of(results | {"speed_ups": True}) and report.exit_status(results) == 1
    report.plot(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("reason, status", [("OutOfResources", 0), ("ArithmeticError: WRONG RESULT", 1)])
def test_a_run_cut_short_leaves_its_rows_and_only_a_wrong_config_fails_it(tmp_path, reason, status):
    def rows():
        yield Row("table", "case", "µs", {"tilec": {"value": 1.0, "failed": {"large": reason}}})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        report.record(rows(), tmp_path / "run")
    assert report.exit_status(json.loads((tmp_path / "run.json").read_text())) == status
    assert "| case " in (tmp_path / "run.md").read_text()


def test_listing_every_suites_cases_does_not_start_cuda():
    program = """
import torch
from tilec.runtime import driver
driver.bindings = driver._why_no_gpu = torch.cuda._lazy_init = torch.cuda.is_available = None
from benchmarks import liger, suites
from benchmarks.assorted import __main__ as assorted
from benchmarks.fp8 import __main__ as fp8
from benchmarks.superopt import entrant
cases = [case for make in suites.SUITES.values() for case in make()]
cases += [assorted.case_of(*item) for item in assorted.CASES.items()]
cases += [fp8.case_of(problem, ["triton", "cublas"], True) for problem in fp8.PUBLISHED]
for case in cases:
    for entered in case.peers.values():
        assert len({each.label for each in entered}) == len(entered), case.name
        for launch in (launch for each in entered for launch in each.launches):
            assert hash(launch.binary_key) and (launch.compiler == "triton" or launch.kernel)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=os.environ | {"TILEC_BACKEND": ""}, check=True)

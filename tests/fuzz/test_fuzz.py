"""A quick differential run, and the checks that the fuzzer can be believed."""

import dataclasses
import math
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.fuzz import harness
from tests.fuzz.bounds import below, far_range
from tests.fuzz.campaign import Campaign, Result, summary
from tests.fuzz.case import Case
from tests.fuzz.choices import Choices
from tests.fuzz.dtypes import I32
from tests.fuzz.generate import FAMILIES, generate
from tests.fuzz.harness import Buffer, Launch
from tests.fuzz.shrink import shrink
from tests.fuzz.worker import Outcome, Worker, check
from tests.fuzz.writer import Writer
from tilec.errors import OutOfResources

ROOT = Path(__file__).parents[2]
QUICK_SEEDS = range(30)


def assert_agreement(seed, backends, folder):
    outcome = check(generate(Choices(seed)), backends, folder)
    if outcome.message.startswith(OutOfResources.__name__):
        pytest.skip(outcome.message)
    assert outcome.verdict == "passed", f"{outcome.details}\nRun python -m tests.fuzz --seed {seed} --count 1"


@pytest.mark.parametrize("seed", QUICK_SEEDS)
def test_the_simulator_agrees_with_the_interpreter(seed, tmp_path):
    assert_agreement(seed, ["cubin", "sim"], tmp_path)


@pytest.mark.gpu
def test_the_gpu_agrees_with_the_interpreter():
    results = Campaign(("cuda",), target="sm_80").run(QUICK_SEEDS)
    assert all(result.outcome.verdict != "failed" for result in results), summary(results, {})


@pytest.mark.parametrize("family", [family.__name__ for family in FAMILIES])
def test_kernels_keep_their_bounds_do_not_race_and_leave_finite_results(family, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CHECK", "races")
    changed = 0
    for seed in range(6):
        case = generate(Choices(seed), family, audit=True)
        (before, _), after = case.launch.prepare(), harness.run(case.load(tmp_path), case.launch, "interp")
        assert all(np.isfinite(array.astype(float)).all() for array in after.values())
        changed += any(not np.array_equal(before[name], after[name]) for name in after)
    assert changed >= 5


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["dot_loops", "locks"])
def test_the_gpu_agrees_on_crowded_grids(family):
    results = Campaign(("cuda",), family=family, target="sm_80", crowded=True).run(range(6))
    assert all(result.outcome.verdict != "failed" for result in results), summary(results, {})


def test_crowding_changes_only_sizes_and_fills_a_gpu():
    pairs = [(generate(Choices(seed)), generate(Choices(seed), crowded=True)) for seed in range(600)]
    assert all(few.launch.options == many.launch.options and math.prod(few.launch.grid) < 40 for few, many in pairs)
    crowded = {many.family for _, many in pairs if math.prod(many.launch.grid) > 2 * 132}
    assert crowded >= {"dot_loops", "locks", "matmul", "rows"}


@pytest.mark.parametrize("seed", range(4))
def test_extreme_bounds_mean_what_the_generator_says(seed, tmp_path):
    writer = Writer(Choices(seed))
    writer.output("right", I32, 20, bound=0)
    writer.line("i = tl.arange(0, 8)")
    for case in range(20):
        count = case % 9
        header, trip = far_range(writer, count)
        writer.line(f"mask, trips = {below(writer, 'i', count)}, 0")
        with writer.block(f"for far{case} in {header}"):
            writer.line(f"trips += tl.where({trip.format(f'far{case}')} == trips, 1, 100)")
        writer.line(f"tl.store(right + {case}, (trips == {count}) & (tl.sum(mask != (i < {count})) == 0))")
    case = Case("bounds", writer.source(), Launch((1,), "sm_90a", writer.arguments, {}))
    right = harness.run(case.load(tmp_path), case.launch, "interp")["right"]
    assert right[writer.arguments["right"].start :][:20].tolist() == [1] * 20


def test_a_seed_and_its_recording_give_the_same_case():
    for seed in range(200):
        choices = Choices(seed)
        assert generate(choices) == generate(Choices(recording=choices.made)) == generate(Choices(seed))


@pytest.mark.parametrize(
    "buffer, index, change, message",
    [
        (Buffer("float32", 8), 3, 2**-20, "results differ"),
        (Buffer("float32", 8, atol=0.5), 3, 1, "results differ"),
        (Buffer("float32", 8, atol=0.5), 3, np.nan, "results differ"),
        (Buffer("int8", 8, skew=3), -1, 1, "guard band"),
        (Buffer("bfloat16", 8), 8, 1, "guard band"),
    ],
)
def test_the_comparison_sees_one_wrong_element(buffer, index, change, message):
    launch = Launch((1,), "sm_90a", {"out": buffer}, {})
    (expected, _), (got, _) = launch.prepare(), launch.prepare()
    harness.compare(launch, expected, got)
    got["out"][buffer.start + index] += change
    with pytest.raises(harness.Mismatch, match=rf"(?s){message}.*out\[{index}\]"):
        harness.compare(launch, expected, got)


def test_shrinking_keeps_the_fault_and_little_else(tmp_path):
    def fails(case):
        return "tl.cumsum" in case.source

    seed = next(s for s in range(500) if fails(case := generate(Choices(s))) and case.source.count("\n") > 60)
    small = shrink(seed, generate, fails, seconds=60)
    assert fails(small) and small.source.count("\n") < 12 and len(small.launch.arguments) <= 3
    assert check(small, [], tmp_path).verdict == "passed"


def test_a_crash_and_a_hang_are_results_and_the_worker_goes_on():
    healthy = generate(Choices(recording=[]), "rows")
    with closing(Worker(seconds=60)) as worker:
        crash = worker.check(dataclasses.replace(healthy, source="import os\nos.kill(os.getpid(), 9)\n"), [])
        assert (crash.verdict, crash.message) == ("failed", "the process ended: SIGKILL")
        assert worker.check(healthy, []).verdict == "passed"
    with closing(Worker(seconds=1)) as worker:
        hang = worker.check(dataclasses.replace(healthy, source="import time\ntime.sleep(60)\n"), [])
        assert (hang.verdict, hang.message) == ("failed", "no answer within 1 seconds")


def test_a_reproducer_stands_alone(tmp_path):
    source = "@tilec.jit\ndef kernel(out, n):\n    tl.store(out + n, 1)\n"
    case = Case("example", source, Launch((1,), "sm_90a", {"out": Buffer("int32", 4), "n": 4}, {"num_warps": 1}))
    (tmp_path / "fault.py").write_text(case.script(["interp"], "Two\nlines."))
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    ran = subprocess.run([sys.executable, "fault.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.returncode == 1 and "element 4 of 'out'" in ran.stderr
    assert "tests" not in (tmp_path / "fault.py").read_text()


def test_the_summary_groups_failures_that_differ_only_in_numbers():
    messages = ["KernelFault: x3[17] at /a/b.py:4", "KernelFault: x0[2] at /c/d.py:9", "InternalError: lost"]
    results = [Result(seed, "rows", Outcome("failed", "sim", message)) for seed, message in enumerate(messages)]
    assert summary([*results, Result(3, "rows", Outcome("passed"))], {0: "seed_0.py"}).splitlines() == [
        "4 kernels: 1 passed, 0 refused, 3 failed",
        "   2 failed  sim: KernelFault: _[_] at _",
        "     seeds 0 1",
        "     seed_0.py",
        "   1 failed  sim: InternalError: lost",
        "     seeds 2",
    ]

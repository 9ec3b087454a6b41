"""The timer, against a stand-in driver whose clock the calls advance."""

from types import SimpleNamespace

import pytest
from cuda.bindings.driver import CUresult

from tests.runtime.conftest import OK
from tilec.tuning import timer
from tilec.tuning.timer import time_side_by_side


@pytest.fixture
def gpu(fake_gpu, monkeypatch):
    """`log` has a dot for each flush, and the name of each call, which takes `ord(name)` milliseconds."""
    monkeypatch.setattr(timer, "_FLUSH_BYTES", 1024)
    log = fake_gpu.log = []
    fake_gpu.is_busy = True
    fake_gpu.cuMemsetD32Async = lambda *arguments: (OK, log.append("."))
    fake_gpu.cuEventRecord = lambda event, stream: (OK, setattr(event, "clock", sum(map(ord, log))))
    fake_gpu.cuEventElapsedTime = lambda start, end: (OK, end.clock - start.clock)
    fake_gpu.calls = lambda names: {name: lambda name=name: log.append(name) for name in names}
    return fake_gpu


def test_the_order_rotates_and_only_the_call_is_timed(gpu):
    times = time_side_by_side(gpu.calls("abc"), rounds=3)
    assert times == {name: [ord(name)] * 3 for name in "abc"} and gpu.memory == {}
    assert "".join(gpu.log) == ".a.b.c" + ".a.b.c" + ".b.c.a" + ".c.a.b"


def test_the_hooks_come_around_the_flush(gpu):
    hooks = {"prepare": lambda name: gpu.log.append(name.upper()), "after_flush": lambda: gpu.log.append("-")}
    assert time_side_by_side(gpu.calls("a"), **hooks) == {"a": [ord("a")]} and "".join(gpu.log) == "A.-a" * 2


def test_a_budget_is_shared_among_the_rounds(gpu, monkeypatch):
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: len(gpu.log) / 2048))
    assert list(map(len, time_side_by_side(gpu.calls("ab"), rounds=3, rep=12).values())) == [12, 12]


def test_a_run_that_the_gpu_waited_for_is_repeated_with_a_head_start(gpu):
    gpu.cuEventQuery = lambda event: (CUresult.CUDA_ERROR_NOT_READY if gpu.log[-3:-1] == [".", "."] else OK,)
    assert time_side_by_side(gpu.calls("a")) == {"a": [ord("a")]} and "".join(gpu.log) == ".a........a" * 2


@pytest.mark.parametrize("hide_host, runs", [(True, 3 + 4), (False, 1 + 4)])
def test_a_call_that_waits_for_the_gpu_is_not_repeated_for_ever(gpu, hide_host, runs):
    gpu.is_busy = False
    time_side_by_side(gpu.calls("a"), rounds=4, hide_host=hide_host)
    assert gpu.log.count("a") == runs


@pytest.mark.parametrize("is_full", [False, True])
def test_timing_with_a_warm_cache(gpu, is_full):
    if is_full:
        gpu.cuMemAlloc = lambda size: (CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
    assert time_side_by_side(gpu.calls("a"), flush=is_full) == {"a": [ord("a")]} and "." not in gpu.log


@pytest.mark.gpu
def test_on_a_real_gpu_each_run_is_timed():
    torch = pytest.importorskip("torch")
    x = torch.zeros(1 << 20, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        times = time_side_by_side({"sum": x.sum, "blocking": lambda: x.sum().item()}, rounds=3)
    assert [len(each) for each in times.values()] == [3, 3] and min(map(min, times.values())) > 0

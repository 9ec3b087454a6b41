"""Checks one problem's candidates against float64, and times their kernels."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks.fp8.candidates import ProductLaunch
from benchmarks.fp8.problems import Problem
from tilec.ops._grouped import Arguments

TOLERANCE = 5e-3
ROUNDS = 15
_FLUSH_BYTES = 256 << 20
_MARKER_CYCLES, _MARKER_NAME = 100_000, "spin_kernel"
_MARGIN_SECONDS = 0.01


def measure(problem: Problem, peers: Mapping[str, Sequence[ProductLaunch]], with_cublas: bool) -> dict[str, Any]:
    """Each peer's result, as `benchmarks.report` reads it."""
    torch.manual_seed(0)
    arrays = problem.arrays("cuda")
    exact = problem.in_float64(arrays)
    entered = {(peer, each.label): functools.partial(each, arrays) for peer in peers for each in peers[peer]}
    if with_cublas:
        entered["cublas", "torch._scaled_mm"] = functools.partial(_in_cublas, arrays)
    results: dict[str, Any] = {peer: {"tried": {}, "failed": {}} for peer, _ in entered}
    errors = {}
    for (peer, label), call in entered.items():
        try:
            errors[peer, label] = _checked_error(call, arrays.out, exact)
        except Exception as failure:
            torch.cuda.synchronize()  # Raises in turn if CUDA is lost.
            results[peer]["failed"][label] = f"{type(failure).__name__}: {failure}"
    for (peer, label), microseconds in zip(errors, _kernel_times([entered[key] for key in errors])):
        rate = results[peer]["tried"][label] = problem.operations / microseconds / 1e6
        if rate >= results[peer].get("value", 0):
            results[peer].update(value=rate, config=label, error=errors[peer, label], microseconds=microseconds)
    return results


def _in_cublas(arrays: Arguments) -> None:
    a, a_scales, b, b_scales, out, *_ = arrays
    torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=out.dtype, out=out)


def _checked_error(call: Callable[[], None], out: Any, exact: Any) -> float:
    """That of the worst row, since rows with small scales would vanish from the whole."""
    out.fill_(torch.nan)
    call()
    error = ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
    if not error < TOLERANCE:
        raise ArithmeticError(f"WRONG RESULT: a row has a relative error of {error:.2g}")
    return error


def _kernel_times(calls: Sequence[Callable[[], None]]) -> list[float]:
    """Median microseconds with a cold L2. They come from the profiler, as events would count the launch too."""
    flush = torch.ones(_FLUSH_BYTES // 4, device="cuda")
    # Shuffled, since the clock that a kernel meets depends on the power that the one before it drew.
    shuffler = random.Random(0)
    order = [index for _ in range(ROUNDS) for index in shuffler.sample(range(len(calls)), len(calls))]
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        time.sleep(_MARGIN_SECONDS)  # It drops what seems, by the GPU's clock, to lie outside its span.
        for index in order:
            flush.sum()  # Writing would leave dirty lines, for the kernel to pay for.
            torch.cuda._sleep(_MARKER_CYCLES)
            calls[index]()
            torch.cuda._sleep(_MARKER_CYCLES)
        torch.cuda.synchronize()
        time.sleep(_MARGIN_SECONDS)
    on_gpu = (event for event in profiler.events() if event.device_type == DeviceType.CUDA)
    in_order = sorted(on_gpu, key=lambda event: event.time_range.start)
    runs = itertools.groupby(in_order, lambda event: _MARKER_NAME in event.name)
    spans = [sum(event.time_range.elapsed_us() for event in run) for is_marker, run in runs if not is_marker][1::2]
    if len(spans) != len(order):
        raise RuntimeError(f"the profiler saw {len(spans)} of {len(order)} launches")
    return [statistics.median(span for span, ran in zip(spans, order) if ran == index) for index in range(len(calls))]

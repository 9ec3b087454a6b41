"""Watches a program's launches, and measures each distinct one on copies of its arguments."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch

import tilec
from tilec.backend.compiler import CompiledKernel
from tilec.backend.lowering.probes import ROWS, TRACKS, is_within_one_span
from tilec.compare import bounds
from tilec.compare.copies import Copies
from tilec.compare.launches import brief
from tilec.profiler.timeline import Site, Timeline, marking, read_timeline
from tilec.runtime import driver
from tilec.runtime.arrays.readers import has_fake
from tilec.runtime.launch import hooks
from tilec.tuning.autotune import in_trial
from tilec.tuning.timer import time_side_by_side

_ROUNDS = 7
_is_measuring = ContextVar("is_measuring", default=False)


@dataclass
class Profile:
    name: str
    arguments: str
    compiled: CompiledKernel | None = None
    microseconds: float = 0
    work: bounds.Work | None = None
    timeline: Timeline | None = None
    probed_microseconds: float = 0
    failure: str = ""
    """Why the figures that are missing could not be had."""


@contextlib.contextmanager
def watching(profiles: list[Profile], shapes: int, with_timeline: bool) -> Iterator[None]:
    """An autotuner's trials are left out, so that only its winner is seen."""
    launch, seen = tilec.JITFunction._launch_with_hooks, defaultdict[object, set[str]](set)

    def watched(kernel: tilec.JITFunction, grid: Any, /, *args: Any, **keywords: Any) -> Any:
        if _is_measuring.get():  # The program's own hooks must not count these launches.
            return kernel._launch(grid, *args, **keywords)
        named = dict(zip(kernel.arg_names, args)) | keywords
        if not (in_trial.get() or kernel._times_plans(keywords) or _is_only_recorded(named)):
            if "stream" not in kernel.arg_names:
                named.pop("stream", None)
            profile = Profile(kernel.__name__, ", ".join(f"{name}={brief(value)}" for name, value in named.items()))
            calls = seen[kernel.fn.__code__.co_filename, kernel.fn.__code__.co_firstlineno]
            if len(calls) < shapes and profile.arguments not in calls:
                calls.add(profile.arguments)
                _try(profile, kernel, grid, named, with_timeline)
                profiles.append(profile)
        return launch(kernel, grid, *args, **keywords)

    with hooks.kept_present(watched), mock.patch.object(tilec.JITFunction, "_launch_with_hooks", watched):
        yield


def _is_only_recorded(arguments: dict[str, Any]) -> bool:
    """In a graph of PyTorch's or of CUDA's."""
    return has_fake(arguments.values()) or bool(torch.cuda.is_current_stream_capturing())


def _try(
    profile: Profile, kernel: tilec.JITFunction, grid: Any, arguments: dict[str, Any], with_timeline: bool
) -> None:
    token = _is_measuring.set(True)
    try:
        with torch.no_grad():
            _measure(profile, kernel, grid, arguments, with_timeline)
    except Exception as error:  # The program's own launch will say if it matters.
        profile.failure = (str(error) or type(error).__name__).partition("\n")[0]
    finally:
        _is_measuring.reset(token)


def _measure(
    profile: Profile, kernel: tilec.JITFunction, grid: Any, named: dict[str, Any], with_timeline: bool
) -> None:
    if (backend := driver.active_backend()) != "cuda":
        raise tilec.Error(f"the program has chosen the backend {backend!r}")
    torch.cuda.synchronize()
    copies = Copies(named)
    arguments, compiled = copies.arguments, kernel.warmup(grid=grid, **copies.arguments)
    copied = {tensor.data_ptr() for _, tensor, _ in copies.tensors if tensor.is_cuda}
    written = {array.address for array in kernel.written_arrays(grid=grid, **arguments)}
    if bounds.writes_through_tables(compiled) or not written <= copied:
        raise tilec.Error("it writes memory that is not a PyTorch tensor on the GPU, so no copy can stand in")
    calls, sites = {"plain": lambda: kernel[grid](**arguments)}, list[Site]()
    calls["plain"]()
    copies.forget_unchanged()
    if with_timeline:
        table = _new_table()
        *passes, lowering = arguments.get("pipeline") or tilec.default_pipeline()
        probed = arguments | {"pipeline": [*passes, marking(table.data_ptr(), sites), lowering]}
        calls["probed"] = lambda: kernel[grid](**probed)

    def prepare(name: str) -> None:
        copies.restore()
        if name == "probed":
            table.zero_()

    runs = time_side_by_side(calls, rounds=_ROUNDS, prepare=prepare, title=profile.name)
    profile.compiled, profile.microseconds = compiled, min(runs["plain"]) * 1e3
    if with_timeline and table[0, 0, 0]:
        profile.probed_microseconds = min(runs["probed"]) * 1e3
        profile.timeline = read_timeline(table[:, : table[0, 0, 0]].cpu().numpy().view(np.uint32), sites)
    copies.restore()
    profile.work = bounds.count_work(kernel, grid, arguments)


def _new_table() -> Any:
    table = torch.zeros((ROWS, TRACKS, 4), dtype=torch.int32, device="cuda")
    return table if is_within_one_span(table.data_ptr()) else _new_table()  # This one is held meanwhile.

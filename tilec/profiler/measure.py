"""Watches a program's launches, and measures each distinct one on copies of its arguments."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch

import tilec
from tilec.backend.compiler import CompiledKernel
from tilec.backend.lowering.probes import ROWS, TRACKS
from tilec.compare import bounds
from tilec.compare.copies import Copies
from tilec.profiler.timeline import Site, Timeline, marking, read_timeline
from tilec.runtime.launch import hooks
from tilec.tuning.autotune import Autotuner
from tilec.tuning.timer import time_side_by_side

_ROUNDS = 7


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


@contextlib.contextmanager
def watching(profiles: list[Profile], shapes: int, with_timeline: bool) -> Iterator[None]:
    """An autotuner's trials are left out, so that only its winner is seen."""
    launch, choose, nested = tilec.JITFunction._launch_with_hooks, Autotuner._choose, list[None]()

    def unwatched(function: Any, *arguments: Any) -> Any:
        nested.append(None)
        try:
            return function(*arguments)
        finally:
            nested.pop()

    def watched(kernel: tilec.JITFunction, grid: Any, /, *args: Any, **keywords: Any) -> Any:
        if not nested and not torch.cuda.is_current_stream_capturing():
            named = dict(zip(kernel.arg_names, args)) | keywords
            named.pop("stream", None)
            profile = Profile(kernel.__name__, _describe(named))
            seen = [other.arguments for other in profiles if other.name == profile.name]
            if len(seen) < shapes and profile.arguments not in seen:
                profiles.append(profile)
                unwatched(_try, profile, kernel, grid, named, with_timeline)
        return launch(kernel, grid, *args, **keywords)

    with (
        mock.patch.object(hooks, "present", [watched]),
        mock.patch.object(tilec.JITFunction, "_launch_with_hooks", watched),
        mock.patch.object(Autotuner, "_choose", lambda *arguments: unwatched(choose, *arguments)),
    ):
        yield


def _describe(arguments: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(text, value))})"
        if torch.is_tensor(value):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        return str(value) if isinstance(value, int | str | None) else type(value).__name__

    return ", ".join(f"{name}={text(value)}" for name, value in arguments.items())


def _try(
    profile: Profile, kernel: tilec.JITFunction, grid: Any, arguments: dict[str, Any], with_timeline: bool
) -> None:
    try:
        with torch.no_grad():
            _measure(profile, kernel, grid, arguments, with_timeline)
    except (tilec.Error, torch.OutOfMemoryError) as error:  # The program's own launch will say if it matters.
        profile.failure = str(error).partition("\n")[0]


def _measure(
    profile: Profile, kernel: tilec.JITFunction, grid: Any, named: dict[str, Any], with_timeline: bool
) -> None:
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
    table = torch.zeros((ROWS, TRACKS, 4) if with_timeline else (1,), dtype=torch.int32, device="cuda")
    if with_timeline:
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

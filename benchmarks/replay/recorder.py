"""Watches a program's launches, under tilec, Triton or Inductor, and keeps one of each kind."""

import collections
import importlib.util
import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import tilec
from benchmarks.replay.capture import ALIGNMENT, Capture, Unrecordable
from benchmarks.replay.launches import Launch, digest_of

_NOT_COMPILED_FOR = ("stream", "instrumentation_mode")
DEFAULT_TARGET = "sm_90a"


class Recorder:
    """Its hooks stay for the life of the process. Unless `runs_kernels`, a launch is only noted, and returns None."""

    def __init__(self, runs_kernels: bool = False) -> None:
        self.launches: list[Launch] = []
        self.label = ""
        """Names the next launches, in place of their kernels' names."""
        self.skipped: set[str] = set()
        self._runs_kernels = runs_kernels
        self._kinds: set[str] = set()
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._jit_settings: dict[FunctionType, dict[str, Any]] = {}

    def note(self, kernel: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], grid: Any) -> None:
        signature, capture = inspect.signature(kernel.fn), Capture(self._jit_settings)
        keywords = {k: v for k, v in keywords.items() if k in signature.parameters or k not in _NOT_COMPILED_FOR}
        if callable(grid):
            defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty}
            grid = grid(defaults | dict(zip(kernel.arg_names, arguments)) | keywords)
        try:
            grid = None if grid is None else [int(extent) for extent in grid]
            capture.value(kernel)
            written = [capture.value(item) for item in arguments], {k: capture.value(v) for k, v in keywords.items()}
        except (Unrecordable, TypeError) as error:
            self.skipped.add(f"{kernel.__name__}: {error}")
            return
        capture.place_arrays()
        target, label = os.environ.get("TILEC_TARGET") or DEFAULT_TARGET, self.label or kernel.__name__
        constants = {name for name, p in signature.parameters.items() if "constexpr" in str(p.annotation)}
        variables = set(signature.parameters) - constants
        named = dict(zip(kernel.arg_names, written[0])) | written[1]
        kinds = {name: _kind_of(item) if name in variables else item for name, item in named.items()}
        kind = digest_of([self.label, target, capture.functions, kinds, [extent % 2 for extent in grid or ()]])
        if kind not in self._kinds and 0 not in (grid or ()):
            self._kinds.add(kind)
            self._counts[label, target] += 1
            name = label if (count := self._counts[label, target]) == 1 else f"{label}.{count}"
            self.launches.append(Launch(name, target, capture.functions, *written, grid))

    def watch_tilec(self) -> None:
        kind = tilec.JITFunction
        jit, index, warmup, recorder = tilec.jit, kind.__getitem__, kind.warmup, self

        def noting_jit(fn: Any = None, /, **settings: Any) -> Any:
            def decorate(fn: Any) -> Any:
                kernel = jit(**settings)(fn)
                recorder._jit_settings[kernel.fn] = settings
                return kernel

            return decorate if fn is None else decorate(fn)

        def noting_warmup(kernel: Any, /, *arguments: Any, grid: Any = None, **keywords: Any) -> Any:
            recorder.note(kernel, arguments, keywords, grid)
            return warmup(kernel, *arguments, grid=grid, **keywords)

        def run(kernel: Any, /, *arguments: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
            if warmup:
                return kernel.warmup(*arguments, grid=grid, **keywords)
            recorder.note(kernel, arguments, keywords, grid)
            return index(kernel, grid)(*arguments, **keywords) if recorder._runs_kernels else None

        def noting_index(kernel: Any, grid: Any) -> Callable[..., Any]:
            return lambda *arguments, **keywords: run(kernel, *arguments, grid=grid, **keywords)

        tilec.jit, kind.__getitem__, kind.run, kind.warmup = noting_jit, noting_index, run, noting_warmup

    def watch_triton(self, most_configs: int) -> None:
        """An autotuner launches at most `most_configs` of its configs, evenly spaced, and takes the first."""
        if not importlib.util.find_spec("triton"):
            return
        from triton.runtime import Autotuner, JITFunction

        run, prune, tune, recorder = JITFunction.run, Autotuner.prune_configs, Autotuner.run, self

        def noting_run(kernel: Any, /, *arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
            if not warmup:
                recorder.note(kernel, arguments, keywords, grid)
            return run(kernel, *arguments, grid=grid, warmup=warmup, **keywords) if recorder._runs_kernels else None

        def launch_once(launch: Callable[[], Any], **_: Any) -> list[float]:
            launch()
            return [1.0] * 3

        def untimed_tune(tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
            """Timing nothing, it must not save its choice where a real run would find it."""
            vars(tuner).update(do_bench=launch_once, cache_results=False)
            return tune(tuner, *arguments, **keywords)

        JITFunction.run, Autotuner.run = noting_run, untimed_tune
        Autotuner.prune_configs = lambda tuner, keywords: spaced(prune(tuner, keywords), most_configs)

    def watch_inductor(self) -> None:
        """Inductor launches compiled code itself. Each kernel is noted at the config that Inductor settles on."""
        if not importlib.util.find_spec("torch"):
            return
        # A kernel that comes from another process, or from a cache, has lost its Python function.
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        from tilec.compare.launches import generated_launch

        run, recorder = CachingAutotuner.run, self

        def noting_run(tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
            result = run(tuner, *arguments, **keywords)
            try:
                recorder.note(tuner.fn, (), *generated_launch(tuner, tuner.launchers[0].config, arguments))
            except Exception as error:  # These are PyTorch's private classes, and the program should go on.
                recorder.skipped.add(f"{tuner.inductor_meta.get('kernel_name')}: {error!r}")
            return result

        CachingAutotuner.run = noting_run

    def report_skipped(self) -> None:
        for reason in sorted(self.skipped):
            print(f"not recorded: {reason}", file=sys.stderr)


def spaced(items: Sequence[Any], count: int) -> list[Any]:
    """At most `count` of them, from the first to the last."""
    places = {round(step * (len(items) - 1) / max(count - 1, 1)) for step in range(count)}
    return [item for place, item in enumerate(items) if place in places]


def _kind_of(written: Any) -> Any:
    """What a run-time argument is specialised on. Launches that differ in no more than the rest are kept once."""
    match written:
        case bool() | float():
            return type(written).__name__
        case int():
            return [written == 1, written < 0, math.gcd(written, 16), written.bit_length() > 31]
        case ["array", {"dtype": dtype, "shape": shape, "region": region, "offset": offset}]:
            return [dtype, region, math.gcd(offset, ALIGNMENT), math.prod(shape) >= 2**31]
        case ["tuple", items]:
            return [_kind_of(item) for item in items]
    return written

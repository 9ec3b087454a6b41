"""Watches a program's launches under Triton, and shows each distinct one to a callback just before it runs."""

import contextlib
import inspect
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

from tilec import torch_private
from tilec.torch_private import generated_launch


@dataclass(frozen=True)
class Launch:
    kernel: Any
    """Triton's."""
    arguments: dict[str, Any]
    """By name, with the launch's options."""
    grid: tuple[int, ...]
    config: tuple[str, ...]
    """The names among the arguments that an autotuner set."""

    def describe(self, of_config: bool) -> str:
        names = (name for name in self.arguments if (name in self.config) == of_config)
        return ", ".join(f"{name}={brief(self.arguments[name])}" for name in names)


def brief(value: Any) -> str:
    """What tells one call of a kernel from another."""
    if isinstance(value, tuple):
        return f"({', '.join(map(brief, value))})"
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype}{list(value.shape)}".removeprefix("torch.")
    if isinstance(value, float):  # Its value compiles to the same code, and may change in every step.
        return "float"
    return brief(value.base) if hasattr(value, "base") else str(getattr(value, "__name__", value))


class _Tuning(threading.local):
    names: tuple[str, ...] = ()
    is_passed_over = False
    is_comparing = False
    wanted: Sequence[Any] = ()


@contextlib.contextmanager
def watching(compare: Callable[[Launch], None], configs: int, shapes: int) -> Iterator[None]:
    """Of each autotuner it shows the winner and up to `configs` more, and of each kernel `shapes` sets of arguments."""
    from triton import knobs
    from triton.runtime import Autotuner, InterpreterError, JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    state, seen = _Tuning(), dict[tuple[int, str], dict[str, set[str]]]()

    def show(launch: Launch) -> None:
        calls = seen.setdefault((id(launch.kernel), getattr(launch.kernel, "src", "")), {})
        call, config = launch.describe(False), launch.describe(True)
        if 0 in launch.grid or (call not in calls and len(calls) >= shapes) or config in calls.setdefault(call, set()):
            return
        calls[call].add(config)
        state.is_comparing = True
        try:
            compare(launch)
        finally:
            state.is_comparing = False

    def run(plain: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        if not (warmup or state.is_passed_over or state.is_comparing):
            named = dict(zip(kernel.arg_names, args)) | keywords
            defaults = {name: p.default for name, p in inspect.signature(kernel.fn).parameters.items()}
            extents = grid(defaults | named) if callable(grid) else grid
            show(Launch(kernel, named, tuple(map(int, extents)), state.names))
        return plain(kernel, *args, grid=grid, warmup=warmup, **keywords)

    def tune(plain: Any, tuner: Any, *args: Any, **keywords: Any) -> Any:
        outer, state.names = state.names, tuple({name for config in tuner.configs for name in config.all_kwargs()})
        state.wanted = tuner.configs[:: -(-len(tuner.configs) // configs)] if configs else ()
        try:
            return plain(tuner, *args, **keywords)
        finally:
            state.names = outer

    def bench(plain: Any, tuner: Any, *args: Any, config: Any, **keywords: Any) -> Any:
        state.is_passed_over = config not in state.wanted
        try:
            return plain(tuner, *args, config=config, **keywords)
        finally:
            state.is_passed_over = False

    def untimed(call: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
        """Triton's timer needs a GPU. In its place, the first of the wanted configs that runs wins."""
        if state.is_passed_over:
            return [1.0] * len(quantiles)
        try:
            call()
        except InterpreterError:  # Such as a `static_assert`, which rules the config out.
            return [math.inf] * len(quantiles)
        return [0.0] * len(quantiles)

    def run_generated(plain: Any, tuner: Any, *args: Any, **keywords: Any) -> Any:
        torch_private.settle(tuner, args)
        try:
            kernel, config = torch_private.settled_kernel(tuner)
            named, grid = generated_launch(tuner, config, args)
            show(Launch(kernel, named, tuple(grid), (*config.kwargs, "num_warps", "num_stages")))
        except Exception as error:  # These are PyTorch's private classes, and the program should go on.
            warnings.warn(f"tilec cannot compare {torch_private.name_of(tuner)}: {error!r}", stacklevel=1)
        return plain(tuner, *args, **keywords)

    hooks: list[tuple[type, str, Any]] = [
        (JITFunction, "run", run),
        (InterpretedFunction, "run", run),
        (torch_private.CachingAutotuner, "run", run_generated),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, hook in (*hooks, (Autotuner, "run", tune), (Autotuner, "_bench", bench)):
            stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), hook)))
        if knobs.runtime.interpret:
            stack.enter_context(mock.patch.object(Autotuner, "do_bench", staticmethod(untimed)))
        yield


def _around(plain: Any, hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, /, *args, **keywords: hook(plain, self, *args, **keywords)

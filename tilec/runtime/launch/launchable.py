"""`kernel[grid](...)`, for kernels that are compiled on demand and for those loaded from a file.

The general path binds and describes the arguments, checks them, and finds or makes their launcher. The warm path is a
function written for the form of the call, which remembers what the general path decided.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from types import GenericAlias, MethodType
from typing import TYPE_CHECKING, Any, ClassVar

from tilec import config
from tilec.errors import LaunchError
from tilec.launch_plan import Grid
from tilec.runtime import driver
from tilec.runtime.arrays import readers
from tilec.runtime.arrays.streams import stream_handle
from tilec.runtime.grid import checked_grid
from tilec.runtime.launch import hooks, launchers
from tilec.runtime.launch.arguments import Arguments, Binder, Rule
from tilec.runtime.launch.call_forms import Unsupported, form_of, write_launch
from tilec.runtime.launch.capture import capture
from tilec.runtime.launch.gpu import Launch
from tilec.runtime.launch.memo import remember
from tilec.runtime.launch.route import STALE, write_route
from tilec.runtime.launch.specialization import Specialization
from tilec.signature import constant_key
from tilec.torch_private import is_tracing

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel


class KernelInterface:
    """Whatever is launched as `kernel[grid](...)`. A subclass defines `run`."""

    record_launch: ClassVar[Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]]
    """Puts a launch on PyTorch's fake tensors into the graph that is being traced."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def run(self, /, *args: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def warmup(self, /, *args: Any, grid: Any = None, **keywords: Any) -> Any:
        """Compiles what a launch might run, and needs no GPU."""
        return self.run(*args, grid=grid, warmup=True, **keywords)


class Launchable(KernelInterface):
    __name__: str

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self.pre_run_hooks: list[hooks.Hook] = []
        self._launchers: dict[Hashable, launchers.Launcher] = {}
        self._written: dict[Hashable, Launch | None] = {}
        """For each form of call that has run on the GPU, its function, if it can have one."""
        self._launch: Launch = self._launch_any_form
        """The function for the latest form of call. It passes other forms on, so a race between threads is harmless."""

    def __getitem__(self, grid: Any) -> Launch:
        """`grid` is one to three extents, or a function from the arguments by name to those."""
        launch = self._launch_with_hooks if hooks.present or self.pre_run_hooks else self._launch
        return functools.partial(launch, grid) if grid is None else MethodType(launch, grid)

    def add_pre_run_hook(self, hook: hooks.Hook) -> None:
        """It is called before each launch, with the launch's arguments and options."""
        self.pre_run_hooks.append(hook)

    def _launch_with_hooks(self, grid: Any, /, *args: Any, **keywords: Any) -> Any:
        for hook in self.pre_run_hooks:
            hook(*args, **keywords)
        data = {"name": self.__name__, "function": None, "stream": keywords.get("stream")}
        metadata = hooks.LaunchMetadata(data, lambda: self._launch_metadata(grid, args, keywords))
        return hooks.around(lambda: self._launch(grid, *args, **keywords), metadata)

    def _launch_metadata(self, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        return {}

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise LaunchError(f"{self.__name__} is a kernel: launch it on a grid, as {self.__name__}[grid](...)")

    @functools.cached_property
    def _binder(self) -> Binder:
        raise NotImplementedError

    def _specialize(
        self,
        values: tuple[Any, ...],
        others: dict[str, Any],
        keywords: dict[str, Any],
        backend: str,
        device: driver.Device | None,
    ) -> Specialization:
        """`values` follow the rules, and `others` are the keywords that name no parameter."""
        raise NotImplementedError

    def _launch_any_form(self, grid: Any, /, *args: Any, **keywords: Any) -> CompiledKernel | None:
        return self._find_form(None, grid, args, keywords)

    def _find_form(
        self, tried: Launch | None, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> CompiledKernel | None:
        form = form_of(args), form_of(keywords.values()), *keywords
        written = self._written.get(form)
        if written is not None and written is not tried:
            self._launch = written
            return written(grid, *args, **keywords)
        if is_tracing() and readers.has_fake([*args, *keywords.values()]):
            self.record_launch(grid, args, keywords)
            return None
        launcher, _, compiled = self._launch_generally(grid, args, keywords)
        if type(launcher) is launchers.GpuLauncher and form not in self._written and not config.capture_dir():
            with contextlib.suppress(Unsupported):
                callbacks = {"mismatch": self._find_form, "learn": self._learn}
                written = write_launch(self._rules, self._binder, args, keywords, **callbacks)
            remember(self._written, form, written)
        return compiled

    def _learn(
        self,
        routes: dict[Hashable, Launch],
        key: Hashable,
        values: tuple[Any, ...],
        may_be_one: Collection[int],
        grid: Any,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> CompiledKernel | None:
        launcher, arguments, compiled = self._launch_generally(grid, args, keywords)
        if compiled and type(launcher) is launchers.GpuLauncher and launcher.current_stream:
            is_parameter = [value != 1 or index not in may_be_one for index, value in enumerate(values)]
            route = write_route(launcher, arguments, is_parameter)
            if adopted := [index for index, array in enumerate(arguments.arrays) if array.owner is None]:
                places = [place for place, is_kept in enumerate(is_parameter) if is_kept]
                sizes = {places[arguments.positions[index]]: len(values) + 2 * index + 1 for index in adopted}
                route = _while_empty(route, sizes)
            remember(routes, key, route)
        return compiled

    def _launch_generally(
        self, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[launchers.Launcher, Arguments, CompiledKernel | None]:
        values, others = self._bind(args, keywords)
        arguments = Arguments(values, self._rules)
        extents = self._grid(grid, values, others)
        stream = None if (asked := others.pop("stream", None)) is None else stream_handle(asked)
        key = (*arguments.key, *others, *map(constant_key, others.values()), config.backend(), config.target())
        launcher = self._launchers.get(key)
        if launcher is None or launcher.is_stale():
            launcher = self._launchers[key] = self._make_launcher(values, others, keywords, arguments)
        if (folder := config.capture_dir()) and 0 not in extents:
            capture(folder, launcher, arguments, extents, stream, dict(zip(self._rules, values)))
        return launcher, arguments, None if 0 in extents else launcher.launch(arguments, extents, stream)

    def _bind(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        try:
            return self._binder(*args, **keywords)
        except TypeError as error:
            raise LaunchError(str(error)) from None

    def _grid(self, grid: Any, values: tuple[Any, ...], others: dict[str, Any]) -> Grid:
        if callable(grid):
            grid = grid({rule.name: value for rule, value in zip(self._rules, values)} | others)
        return checked_grid(grid)

    def _make_launcher(
        self, values: tuple[Any, ...], others: dict[str, Any], keywords: dict[str, Any], arguments: Arguments
    ) -> launchers.Launcher:
        ordinal = self._ordinal(values)
        device = None if ordinal is None else driver.device(ordinal)
        backend = driver.active_backend()
        if backend == "cuda":
            is_mixed = any(array.low < array.high and array.kind.device != ordinal for array in arguments.arrays)
            on_gpu = launchers.MixedGpuLauncher if is_mixed else launchers.GpuLauncher
            on_gpu = on_gpu if device else launchers.StagedGpuLauncher
            device = device or driver.current_device()
            specialization = self._specialize(values, others, keywords, backend, device)
            return on_gpu(specialization, device, arguments, starts_early=bool(others.get("launch_pdl")))
        emulated = launchers.InterpreterLauncher if backend == "interp" else launchers.SimulatorLauncher
        return emulated(self._specialize(values, others, keywords, backend, None), device, arguments)

    def _ordinal(self, values: tuple[Any, ...], placeholders: bool = False) -> int | None:
        """The number of the GPU that runs the launch, or None if the host holds the arrays."""
        named = [
            (rule.name, array)
            for value, rule in zip(values, self._rules)
            for array in Arguments([value], [rule], placeholders).arrays
        ]
        ordinal = readers.device_of([array for _, array in named])
        launchers.require_reachable(named, ordinal)
        return ordinal


def _while_empty(route: Callable[..., Any], sizes: dict[int, int]) -> Callable[..., Any]:
    """Guards a route that was made for empty arrays of another device: it serves only while they are empty.

    `sizes` maps the place of each one's address, among the route's values, to that of its size.
    """

    def launch(grid: Any, stream: int | None, *values: Any) -> Any:
        if any(values[size] for size in sizes.values()):
            return STALE
        return route(grid, stream, *[0 if place in sizes else value for place, value in enumerate(values)])

    return launch

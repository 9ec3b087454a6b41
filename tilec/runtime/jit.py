"""`@tilec.jit`: binds a call's arguments, and finds or makes the launcher for their kind."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any, overload

from tilec import config
from tilec.errors import LaunchError
from tilec.language.dependencies import Dependencies
from tilec.language.function import TileFunction
from tilec.launch_plan import Grid
from tilec.options import Options
from tilec.runtime import cache, driver, launchers
from tilec.runtime.arguments import Arguments, make_binder, rules_of
from tilec.runtime.arrays import Array
from tilec.runtime.grid import checked_grid
from tilec.runtime.launch_options import options_from
from tilec.runtime.specialization import Specialization
from tilec.signature import Constant, Description, constant_key
from tilec.target import DEFAULT_TARGET

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel

_STAGE_NEEDED = {"interp": "tile", "sim": "nvvm", "cuda": "ptx"}
_compiling = threading.RLock()


def active_backend() -> str:
    """What a launch would run on now: "cuda", "interp" or "sim"."""
    return config.backend() or ("cuda" if driver.has_gpu() else "interp")


class JITFunction(TileFunction):
    """A kernel to launch as `kernel[grid](...)`, or a helper to call from one."""

    def __init__(
        self,
        fn: Callable[..., Any],
        do_not_specialize: Collection[str | int] | None = None,
        do_not_specialize_on_alignment: Collection[str | int] | None = None,
        debug: bool | None = None,
    ) -> None:
        super().__init__(fn)
        self._rules = rules_of(self, do_not_specialize or (), do_not_specialize_on_alignment or ())
        self._debug = bool(debug)
        self._takes_keywords = len(self._rules) < len(self.signature.parameters)
        self._launchers: dict[Hashable, launchers.Launcher] = {}
        self.variants: dict[Hashable, CompiledKernel] = {}
        """All that has been compiled. Keys and values can be pickled, so another process may fill it."""

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel | None]:
        """`grid` is one to three extents, or a function from the arguments by name to those."""
        return functools.partial(self._launch, grid)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise LaunchError(f"{self.__name__} is a kernel: launch it on a grid, as {self.__name__}[grid](...)")

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **keywords: Any) -> CompiledKernel | None:
        return self.warmup(*args, grid=grid, **keywords) if warmup else self._launch(grid, *args, **keywords)

    def warmup(self, /, *args: Any, grid: Any = None, **keywords: Any) -> CompiledKernel:
        """Compiles what a launch would run, and needs no GPU. An element type may stand for an array."""
        values, others = self._bind(args, keywords)
        arguments = Arguments(values, self._rules, placeholders=True)
        extents = None if grid is None else self._grid(grid, values, others)
        backend = config.backend() or "cuda"
        ordinal = self._ordinal(values, placeholders=True)
        device = driver.device(ordinal) if backend == "cuda" and ordinal is not None else None
        specialization = self._specialize(values, others, keywords, backend, device, placeholders=True)
        compiled = specialization.variant(arguments)
        if backend != "interp":
            compiled = specialization.accepting(
                compiled, arguments.parameters, extents or (compiled.plan.cluster, 1, 1)
            )
        if backend == "cuda":
            compiled.asm["cubin"]
        return compiled

    def written_arrays(self, /, *args: Any, grid: Any = None, warmup: bool = False, **keywords: Any) -> list[Array]:
        """Those that this launch may write. Compiles it for the active backend, and does not run it."""
        values, others = self._bind(args, keywords)
        arguments = Arguments(values, self._rules)
        specialization = self._make_launcher(values, others, keywords, arguments).specialization
        specialization.variant(arguments)
        return [arguments.arrays[index] for index in specialization.written_arrays(arguments)]

    def drafts(self, /, *args: Any, grid: Any = None, warmup: bool = False, **keywords: Any) -> list[CompiledKernel]:
        """What this launch would run on the GPU, compiled no further than tile IR unless it has been before."""
        values, others = self._bind(args, keywords)
        ordinal = self._ordinal(values, placeholders=warmup)
        device = driver.device(ordinal) if ordinal is not None else None if warmup else driver.current_device()
        specialization = self._specialize(values, others, keywords, "interp", device, placeholders=warmup)
        return [specialization.variant(Arguments(values, self._rules, placeholders=warmup))]

    def compile(
        self, descriptions: Mapping[str, Description], options: Options, stage: str, dependencies: Dependencies
    ) -> CompiledKernel:
        """Every variant comes from here. The key is all that decides its code, short of the tools' versions."""
        key = tuple(descriptions.items()), options, dependencies.digest
        with _compiling:
            if key not in self.variants:
                self.variants[key] = cache.load_or_build(self, descriptions, options, stage)
            self.variants[key].asm[stage]
        return self.variants[key]

    def _launch(self, grid: Any, /, *args: Any, **keywords: Any) -> CompiledKernel | None:
        values, others = self._bind(args, keywords)
        arguments = Arguments(values, self._rules)
        extents = self._grid(grid, values, others)
        settings = constant_key(others) if self._takes_keywords else tuple(others.items())
        key = (*arguments.key, settings, config.backend(), config.target())
        try:
            launcher = self._launchers.get(key)
        except TypeError:  # An option's value is a list or a dict.
            launcher = self._launchers.get(key := (*key[:-3], constant_key(others), *key[-2:]))
        if launcher is None or launcher.is_stale():
            launcher = self._launchers[key] = self._make_launcher(values, others, keywords, arguments)
        return None if 0 in extents else launcher.launch(arguments, extents)

    @functools.cached_property
    def _binder(self) -> Callable[..., tuple[tuple[Any, ...], dict[str, Any]]]:
        return make_binder(self)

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
        backend = active_backend()
        if backend == "cuda":
            on_gpu = launchers.GpuLauncher if device else launchers.StagedGpuLauncher
            device = device or driver.current_device()
            specialization = self._specialize(values, others, keywords, backend, device)
            return on_gpu(specialization, device, arguments, starts_early=bool(others.get("launch_pdl")))
        emulated = launchers.InterpreterLauncher if backend == "interp" else launchers.SimulatorLauncher
        return emulated(self._specialize(values, others, keywords, backend, None), device, arguments)

    def _ordinal(self, values: tuple[Any, ...], placeholders: bool = False) -> int | None:
        """Of the GPU that holds the arrays, or None if the host does."""
        first_on: dict[int | None, str] = {}
        for value, rule in zip(values, self._rules):
            for array in Arguments([value], [rule], placeholders).arrays:
                if array.owner is not None:
                    first_on.setdefault(array.kind.device, rule.name)
        if len(first_on) > 1:
            places = [f"'{name}' is on {'the host' if at is None else f'GPU {at}'}" for at, name in first_on.items()]
            raise LaunchError(f"a kernel's arrays must be on one device, but {' and '.join(places)}")
        return next(iter(first_on), None)

    def _specialize(
        self,
        values: tuple[Any, ...],
        others: dict[str, Any],
        keywords: dict[str, Any],
        backend: str,
        device: driver.Device | None,
        placeholders: bool = False,
    ) -> Specialization:
        describe = Arguments((), (), placeholders).describe
        descriptions = {rule.name: describe(value, rule) for value, rule in zip(values, self._rules)}
        target = device.target(config.target()) if device else config.target() or DEFAULT_TARGET
        found = {
            "target": target,
            "shared_limit": device.shared_limit(target) if device else None,
            "debug": self._debug,
        }
        options, unknown = options_from(keywords, others, found)
        descriptions |= {name: Constant(value) for name, value in unknown.items()}
        if unknown and not self._takes_keywords:
            raise LaunchError(f"{self.__name__}() has no parameter '{next(iter(unknown))}', and it is no launch option")
        return Specialization(self, descriptions, options, _STAGE_NEEDED[backend])


@overload
def jit(fn: Callable[..., Any], /) -> JITFunction: ...
@overload
def jit(**settings: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    do_not_specialize: Collection[str | int] | None = None,
    do_not_specialize_on_alignment: Collection[str | int] | None = None,
    debug: bool | None = None,
    noinline: bool | None = None,
    launch_metadata: Any = None,
    repr: Any = None,
    version: Any = None,
    **unknown: Any,
) -> JITFunction | Callable[[Callable[..., Any]], JITFunction]:
    """Makes a function a kernel. The settings from `noinline` on are Triton's, and change nothing here."""
    if unknown:
        raise TypeError(f"jit() has no setting {next(iter(unknown))!r}")

    def decorate(fn: Callable[..., Any]) -> JITFunction:
        return JITFunction(fn, do_not_specialize, do_not_specialize_on_alignment, debug)

    return decorate if fn is None else decorate(fn)

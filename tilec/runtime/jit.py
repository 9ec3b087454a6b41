"""`@tilec.jit`: a kernel that is compiled for each kind of call when it first comes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, overload

from tilec import config, forks
from tilec.errors import LaunchError
from tilec.language.dependencies import Dependencies
from tilec.language.function import TileFunction
from tilec.options import Options
from tilec.passes.registry import find_pass
from tilec.runtime import driver
from tilec.runtime.arrays.readers import Array
from tilec.runtime.cache import store
from tilec.runtime.launch import hooks
from tilec.runtime.launch.arguments import Arguments, Binder, KernelParam, make_binder, rules_of
from tilec.runtime.launch.launchable import Launchable
from tilec.runtime.launch.memo import remember
from tilec.runtime.launch.options import options_from, target_of_arch
from tilec.runtime.launch.specialization import STAGE_NEEDED, Specialization
from tilec.runtime.pickling import reference_to
from tilec.signature import Constant, Description
from tilec.targets import DEFAULT_TARGET

if TYPE_CHECKING:
    from tilec.backend.compiler import CompiledKernel

_compiling = forks.Lock()
_numbers = itertools.count()
_RECENT_STATES = 4


class JITFunction(TileFunction, Launchable):
    """A kernel to launch as `kernel[grid](...)`, or a helper to call from one."""

    make_plan_tuner: ClassVar[Callable[[JITFunction], Any]]
    by_number: ClassVar[weakref.WeakValueDictionary[int, JITFunction]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        fn: Callable[..., Any],
        do_not_specialize: Collection[str | int] | None = None,
        do_not_specialize_on_alignment: Collection[str | int] | None = None,
        debug: bool | None = None,
        launch_metadata: Callable[..., dict[str, Any]] | None = None,
        *,
        noinline: bool | None = None,
        repr: Callable[[Any], str] | None = None,
        version: Any = None,
    ) -> None:
        TileFunction.__init__(self, fn)
        Launchable.__init__(self, rules_of(self, do_not_specialize or (), do_not_specialize_on_alignment or ()))
        self.do_not_specialize, self.debug, self.launch_metadata = list(do_not_specialize or ()), debug, launch_metadata
        self.do_not_specialize_on_alignment = list(do_not_specialize_on_alignment or ())
        self.noinline, self._repr, self.version = noinline, repr, version
        self.number = next(_numbers)
        """Stands for it in a PyTorch graph, which holds only plain values."""
        self.by_number[self.number] = self
        self._takes_keywords = len(self._rules) < len(self.signature.parameters)
        self.variants: dict[Hashable, CompiledKernel] = {}
        """All that has been compiled. Keys and values can be pickled, so another process may fill it."""
        self._recent: dict[Hashable, tuple[Specialization, ...]] = {}
        """Those that read through objects. A setting that goes back to an earlier value then needs no frontend."""

    @property
    def params(self) -> list[KernelParam]:
        parameters = self.signature.parameters
        return [KernelParam(number, rule, parameters[rule.name]) for number, rule in enumerate(self._rules)]

    @property
    def constexprs(self) -> list[int]:
        return [number for number, rule in enumerate(self._rules) if rule.is_constant]

    @property
    def cache_key(self) -> str:
        """Changes with its text, and with the helpers and constants that it names."""
        return Dependencies(self).digest

    def __reduce__(self) -> Any:
        settings = self.do_not_specialize, self.do_not_specialize_on_alignment, self.debug, self.launch_metadata
        return reference_to(self, self.fn) or (type(self), (self.fn, *settings))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Neither its module nor its function has text that was given later."""
        text = () if self._replacement is None else (self._replacement, None, None, TileFunction._unsafe_update_src)
        return (*self.__reduce__(), *text)

    # Packages that build kernels from the text of others read these, and may set them. Nothing here depends on them.

    def repr(self, specialization: Any) -> str:
        return self._repr(specialization) if self._repr else f"{self.__module__}.{self.__qualname__}"

    def get_capture_scope(self) -> dict[str, Any]:
        return self.fn.__globals__ | dict(inspect.getclosurevars(self.fn).nonlocals)

    @property
    def __globals__(self) -> dict[str, Any]:
        return self.fn.__globals__

    @functools.cached_property
    def raw_src(self) -> list[str]:
        return inspect.getsourcelines(self.fn)[0]

    @functools.cached_property
    def starting_line_number(self) -> int:
        return self.fn.__code__.co_firstlineno

    @functools.cached_property
    def def_file_line_number(self) -> int:
        return self.tree.lineno

    @functools.cached_property
    def def_file_col_number(self) -> int:
        return self.tree.col_offset + 1

    def __copy__(self, memo: Any = None) -> Self:
        """As with a function, a copy is the kernel itself."""
        return self

    __deepcopy__ = __copy__

    def run(self, /, *args: Any, grid: Any = None, warmup: bool = False, **keywords: Any) -> CompiledKernel | None:
        if warmup:
            return self.warmup(*args, grid=grid, **keywords)
        has_hooks = hooks.present or self.pre_run_hooks
        return (self._launch_with_hooks if has_hooks else self._launch)(grid, *args, **keywords)

    def _launch_metadata(self, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        if self.launch_metadata is None:
            return {}
        values, others = self._bind(args, keywords)
        compiled, named = self.warmup(*args, grid=grid, **keywords), dict(zip(self.arg_names, values))
        return self.launch_metadata(self._grid(grid, values, others), compiled.metadata, named)

    def _launch_compiled(
        self, constants: dict[str, Any], options: dict[str, Any], grid: Any, /, *args: Any, stream: Any = None
    ) -> Any:
        """`compiled[grid](...)`. As under one Triton or another, the arguments come with the constants or without."""
        names = [name for name in self.arg_names if name not in constants or len(args) == len(self.arg_names)]
        if len(args) != len(names):
            raise LaunchError(f"the compiled {self.__name__} takes {', '.join(names)}, not {len(args)} arguments")
        named = dict(zip(names, args)) | constants
        return self[grid](*map(named.get, self.arg_names), **options, **{"stream": stream} if stream else {})

    def warmup(self, /, *args: Any, grid: Any = None, **keywords: Any) -> CompiledKernel:
        """Compiles what a launch would run, and needs no GPU. An element type may stand for an array."""
        values, others = self._bind(args, keywords)
        arguments = Arguments(values, self._rules, placeholders=True)
        extents = None if grid is None else self._grid(grid, values, others)
        backend = config.backend() or "cuda"
        ordinal = self._ordinal(values, placeholders=True)
        device = driver.device(ordinal) if backend == "cuda" and ordinal is not None else None
        specialization = self._specialize(values, others, keywords, backend, device, placeholders=True)
        compiled = specialization.variant(arguments, extents)
        if backend != "interp":
            compiled = specialization.accepting(
                compiled, arguments.parameters, extents or (compiled.plan.cluster, 1, 1)
            )
        if backend == "cuda":
            compiled.asm["cubin"]
        return compiled

    def written_arrays(self, /, *args: Any, grid: Any = None, warmup: bool = False, **keywords: Any) -> list[Array]:
        """Those that this launch may write. Compiles it for the active backend, or only to tile IR with `warmup`."""
        values, others = self._bind(args, keywords)
        arguments = Arguments(values, self._rules)
        if warmup:
            specialization = self._specialize(values, others, keywords, "interp", None)
        else:
            specialization = self._make_launcher(values, others, keywords, arguments).specialization
        specialization.variant(arguments, None if warmup or grid is None else self._grid(grid, values, others))
        return [arguments.arrays[index] for index in specialization.written_arrays(arguments)]

    def drafts(self, /, *args: Any, grid: Any = None, warmup: bool = False, **keywords: Any) -> list[CompiledKernel]:
        """What this launch would run on the GPU, compiled no further than tile IR unless it has been before.

        Once a draft is compiled, it may turn out that the launch needs another.
        """
        values, others = self._bind(args, keywords)
        ordinal = self._ordinal(values, placeholders=warmup)
        device = driver.device(ordinal) if ordinal is not None else None if warmup else driver.current_device()
        specialization = self._specialize(values, others, keywords, "cuda", device, warmup, stage="tile")
        arguments = Arguments(values, self._rules, placeholders=warmup)
        extents = None if grid is None else self._grid(grid, values, others)
        draft = specialization.variant(arguments, extents)
        if extents and 0 not in extents:
            while (plan := draft.products.plan) and (feature := plan.refused_feature(arguments.parameters, extents)):
                draft = specialization.without(draft, feature)
        return [draft]

    def compile(
        self, descriptions: Mapping[str, Description], options: Options, stage: str, dependencies: Dependencies
    ) -> CompiledKernel:
        """Every variant comes from here. The key is all that decides its code, short of the tools' versions."""
        key: Hashable = tuple(descriptions.items()), options, dependencies.digest, dependencies.passes_digest
        other = dataclasses.replace(options, few_programs=not options.few_programs)
        counterpart = tuple(descriptions.items()), other, dependencies.digest, dependencies.passes_digest
        with forks.postponed(), _compiling:
            if (known := self.variants.get(counterpart)) and (plan := known.products.plan) and not plan.follows_grid:
                key = counterpart  # It serves grids of both kinds.
            if not (dependencies.is_complete and key in self.variants):
                compiled = store.load_or_build(self, descriptions, options, stage, dependencies)
                if not dependencies.is_complete:
                    key = compiled.asm["tile"], options, dependencies.passes_digest
                self.variants.setdefault(key, compiled)
            self.variants[key].asm[stage]
        return self.variants[key]

    @functools.cached_property
    def _plan_tuner(self) -> Any:
        return self.make_plan_tuner()

    def _times_plans(self, keywords: dict[str, Any]) -> bool:
        """Whether such a launch goes to the tuner, which launches again with the fastest plan."""
        asked = None if "planning" in self.arg_names else keywords.get("planning")
        return (asked or config.planning()) == "timed" and "plan_rank" not in keywords

    def _launch_generally(self, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not self._times_plans(keywords):
            return super()._launch_generally(grid, args, keywords)
        extents = self._grid(grid, *self._bind(args, keywords))
        return None, None, None if 0 in extents else self._plan_tuner.run(*args, grid=extents, **keywords)

    @functools.cached_property
    def _binder(self) -> Binder:
        return make_binder(self.__name__, self.signature)

    def _specialize(
        self,
        values: tuple[Any, ...],
        others: dict[str, Any],
        keywords: dict[str, Any],
        backend: str,
        device: driver.Device | None,
        placeholders: bool = False,
        stage: str | None = None,
    ) -> Specialization:
        stage = stage or STAGE_NEEDED[backend]
        describe = Arguments((), (), placeholders).describe
        descriptions = {rule.name: describe(value, rule) for value, rule in zip(values, self._rules)}
        asked = target_of_arch(others["arch"]) if others.get("arch") else config.target()
        target = device.target(asked) if device else asked or DEFAULT_TARGET
        found = {
            "target": target,
            "shared_limit": device.shared_limit(target) if device else None,
            "debug": bool(self.debug),
            "planning": config.planning() or "model",
            **config.options_from_triton(),
        }
        options, unknown = options_from(keywords, others, found)
        descriptions |= {name: Constant(value) for name, value in unknown.items()}
        if unknown and not self._takes_keywords:
            raise LaunchError(f"{self.__name__}() has no parameter '{next(iter(unknown))}', and it is no launch option")
        key = tuple(descriptions.items()), options, backend, stage
        for earlier in self._recent.get(key, ()):
            if not earlier.is_stale():
                return earlier
        with forks.postponed():
            dependencies = store.dependencies_of(self, descriptions)
            if options.has_outside_passes:
                from tilec.frontend.reach import PassReach

                passes = filter(None, map(find_pass, (options.pipeline or "").split(";")))
                dependencies.add_passes(PassReach(*(each.run for each in passes if each.is_outside)))

        constants = {rule.name: value for rule, value in zip(self._rules, values) if rule.is_constant}
        given = {name: value for name, value in keywords.items() if name not in (*self.arg_names, "stream")}
        launcher = functools.partial(self._launch_compiled, constants, given)

        def compile_variant(options: Options, stage: str) -> CompiledKernel:
            compiled = self.compile(descriptions, options, stage, dependencies)
            compiled.launcher = launcher
            if not dependencies.is_complete and made not in (known := self._recent.get(key, ())):
                remember(self._recent, key, (made, *known[: _RECENT_STATES - 1]))
            return compiled

        made = Specialization(
            descriptions,
            options,
            stage,
            compile_variant,
            dependencies.changed,
            backend == "cuda",
        )
        return made


@overload
def jit(fn: Callable[..., Any]) -> JITFunction: ...
@overload
def jit(**settings: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(
    fn: Callable[..., Any] | None = None,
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
    """Makes a function a kernel. `noinline`, `repr` and `version` are Triton's, and change nothing here."""
    if unknown:
        raise TypeError(f"jit() has no setting {next(iter(unknown))!r}")

    def decorate(fn: Callable[..., Any]) -> JITFunction:
        settings = do_not_specialize, do_not_specialize_on_alignment, debug, launch_metadata
        return JITFunction(fn, *settings, noinline=noinline, repr=repr, version=version)

    return decorate if fn is None else decorate(fn)

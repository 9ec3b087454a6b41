"""`@tilec.autotune`: times a kernel's configs once for each kind of call, and launches the fastest."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tilec import config as settings
from tilec.backend.compiler import CompiledKernel
from tilec.errors import LaunchError, OutOfResources, StaticAssertionError, detached
from tilec.language.constants import constexpr
from tilec.options import LAUNCH_OPTIONS, TIMED_PLANS
from tilec.runtime import driver
from tilec.runtime.arrays import streams
from tilec.runtime.arrays.descriptor import TensorDescriptor
from tilec.runtime.arrays.device_array import DeviceArray
from tilec.runtime.arrays.readers import Array, read_torch, reader_for
from tilec.runtime.cache.fingerprint import Opaque, fingerprint
from tilec.runtime.jit import JITFunction
from tilec.runtime.wrappers import KernelWrapper, require_kernel
from tilec.signature import constant_key, state_key
from tilec.tuning import results, tuner
from tilec.tuning.places import NEVER_ARRAYS, Place, arrays_in, place_of, raw_arrays
from tilec.tuning.snapshot import Snapshot
from tilec.tuning.workers import compile_all

_UNFIT = (OutOfResources, StaticAssertionError)
_WARMUP_MILLISECONDS, _TIMED_MILLISECONDS = 5, 25
_UNTIMED_MILLISECONDS = 1e9
"""For a config that fits but cannot be timed. A library may save it, so it must lose to any real time."""
_PRUNING_KEYS = ("early_config_prune", "perf_model", "top_k")
_dtype_name = functools.cache(str)


@dataclass
class Config:
    """One candidate. `kwargs` holds constants and launch options; `pre_hook` gets the arguments before each launch."""

    kwargs: dict[str, Any]
    num_warps: int | None = 4
    num_stages: int | None = 3
    num_ctas: int | None = 1
    maxnreg: int | None = None
    pre_hook: Callable[[dict[str, Any]], Any] | None = None
    ir_override: None = None

    def __post_init__(self) -> None:
        if self.ir_override is not None:
            raise ValueError("ir_override is not supported: it names a file of Triton's IR")

    def all_kwargs(self) -> dict[str, Any]:
        """The keywords that it adds to a launch."""
        keywords = dict(self.kwargs)
        for name in ("num_warps", "num_stages", "num_ctas", "maxnreg"):
            if (value := getattr(self, name)) is not None:
                keywords[name] = value
        return keywords

    def __eq__(self, other: object) -> bool:
        """Constants count by type and bits, as they do in a launch."""
        return isinstance(other, Config) and self._identity() == other._identity()

    def _identity(self) -> tuple[Any, ...]:
        return {name: constant_key(value) for name, value in self.all_kwargs().items()}, self.pre_hook

    def __hash__(self) -> int:
        return hash((frozenset(self.kwargs), self.num_warps, self.num_stages))

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())


in_trial: ContextVar[bool] = ContextVar("in_trial", default=False)
"""Whether this thread's launches only serve to measure, so that tools which watch a program pass over them."""


@contextlib.contextmanager
def trials() -> Iterator[None]:
    token = in_trial.set(True)
    try:
        yield
    finally:
        in_trial.reset(token)


class Autotuner(KernelWrapper):
    """Its parameters and attributes have Triton's names, since libraries subclass it."""

    def __init__(
        self,
        fn: JITFunction | KernelWrapper,
        arg_names: list[str],
        configs: Sequence[Config],
        key: Sequence[str],
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Callable[..., Any] | None = None,
        post_hook: Callable[..., Any] | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: float | None = None,
        rep: float | None = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool = False,
    ) -> None:
        super().__init__(fn, arg_names)
        for name, names in (("key", key), ("reset_to_zero", reset_to_zero), ("restore_value", restore_value)):
            if isinstance(names, str) and not set(names) <= set(arg_names):  # Each letter would be taken for a name.
                raise TypeError(f"{name} must be a list of names, such as [{names!r}]")
        self.configs, self.keys = list(configs or ()) or [Config({})], list(key or ())
        if unknown := [name for name in self.keys if name not in arg_names and name not in LAUNCH_OPTIONS]:
            # No error, since Triton lets kernels have such keys.
            warnings.warn(f"the key {unknown[0]!r} is ignored: the kernel has no such parameter", stacklevel=3)
        for config in self.configs:
            if not hasattr(config, "all_kwargs"):
                raise TypeError(f"each of the configs must be a tilec.Config, not {config!r}")
        self.reset_to_zero, self.restore_value = list(reset_to_zero or ()), list(restore_value or ())
        self.pre_hook, self.post_hook = pre_hook or self._zero, post_hook or _after_trial
        self.user_defined_pre_hook, self.user_defined_post_hook = bool(pre_hook), bool(post_hook)
        pruning = prune_configs_by or {}
        if unknown := sorted(pruning.keys() - _PRUNING_KEYS):
            message = f"{unknown[0]!r} is ignored: prune_configs_by takes {', '.join(_PRUNING_KEYS)}"
            warnings.warn(message, stacklevel=3)
        self.early_config_prune, self.perf_model = pruning.get("early_config_prune"), pruning.get("perf_model")
        self.configs_top_k = pruning.get("top_k") or 1.0
        self.num_warmups, self.num_reps = warmup, rep
        self.use_cuda_graph, self.cache_results = use_cuda_graph, cache_results
        self._warmup = _WARMUP_MILLISECONDS if warmup is None else warmup
        self._rep = _TIMED_MILLISECONDS if rep is None else rep
        self._do_bench = do_bench
        self.cache: dict[Hashable, Config] = {}
        """The fastest config for each key."""
        self._untimed: dict[Hashable, Config] = {}

        # These are for the user to read. No launch depends on them.
        self.best_config: Config | None = None
        self.configs_timings: dict[Config, float] = {}
        self.bench_time = 0.0
        self.nargs: dict[str, Any] | None = None
        """The arguments for `prune_configs`, which whoever calls that sets."""

    @property
    def do_bench(self) -> Callable[..., Any]:
        return self._do_bench or importlib.import_module("tilec.testing").do_bench

    @do_bench.setter
    def do_bench(self, timer: Callable[..., Any]) -> None:
        self._do_bench = timer

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Config]:
        return self._pruned(tuple((self.nargs or {}).values()), kwargs)

    def run(self, /, *args: Any, **keywords: Any) -> Any:
        if keywords.get("warmup"):
            if settings.backend() in (None, "cuda"):
                tuner.compile_ahead(lambda: self.drafts(*args, **keywords))
            return list(self._try_each(self.fn.run, args, keywords).values())
        config = self.configs[0]
        if len(self.configs) > 1:
            key = self._key(self._by_name(args, keywords))
            # A library may fill the cache itself, under Triton's keys, which name no device.
            config = self.cache.get(key) or self.cache.get(key[:-1]) or self._choose(key, args, keywords)
        self.best_config = config
        keywords = self._configured(config, keywords)
        if config.pre_hook:
            config.pre_hook(self._by_name(args, keywords))
        return self.fn.run(*args, **keywords)

    def written_arrays(self, /, *args: Any, **keywords: Any) -> list[Array]:
        return [array for arrays in self._try_each(self.fn.written_arrays, args, keywords).values() for array in arrays]

    def drafts(self, /, *args: Any, **keywords: Any) -> list[CompiledKernel]:
        return [draft for drafts in self._try_each(self.fn.drafts, args, keywords).values() for draft in drafts]

    def _key(self, named: dict[str, Any]) -> tuple[Hashable, ...]:
        """The named values, the arrays' element types, and last the device of the first that has elements."""
        key = [value if type(value := named[name]) is int else _as_key(value) for name in self.keys if name in named]
        found = raw_arrays(map(named.get, self.arg_names))
        for array in found:
            dtype = getattr(array, "dtype", None)
            key.append(_dtype_name(arrays_in([array])[0].kind.dtype if dtype is None else dtype))
        first = next((array for array in found if 0 not in getattr(array, "shape", ())), None)
        return (*key, None if first is None else _device_of(first))

    @trials()
    def _choose(self, key: tuple[Hashable, ...], args: tuple[Any, ...], keywords: dict[str, Any]) -> Config:
        backend, named = driver.active_backend(), self._by_name(args, keywords)
        if backend != "cuda":
            where = key, backend, settings.target()
            if where not in self._untimed:
                self._untimed[where] = self._first_that_fits(args, keywords)
                self.pre_hook(named | self._untimed[where].all_kwargs(), reset_only=True)
            return self._untimed[where]
        arrays = arrays_in(named.values())
        place = place_of(arrays, None if "stream" in self.arg_names else keywords.get("stream"))
        gpu, label = place.device.name(), self._label(key[:-1], place.device, arrays)
        if place.is_capturing():
            return self._recall(gpu, label, args, keywords) or self._first_that_fits(args, keywords)
        with tuner.lock:
            if key not in self.cache:
                best = self._recall(gpu, label, args, keywords)
                if best is None:
                    best = self._fastest(args, keywords, place)
                    self._save(gpu, label, best, named)
                self.cache[key] = best
                self._run_pre_hook(named | best.all_kwargs(), place, reset_only=True)
        return self.cache[key]

    def _label(self, key: Hashable, device: driver.Device, arrays: list[Array]) -> str | None:
        """What a result is saved under, on any machine. None if it cannot be saved."""
        if settings.cache_dir() is None:
            return None
        kernel = self.fn
        while isinstance(kernel, KernelWrapper):
            kernel = kernel.fn
        configs, on_host = [config.all_kwargs() for config in self.configs], [a.kind.device is None for a in arrays[:1]]
        try:
            return fingerprint(kernel.src, configs, key, device.target(settings.target()), on_host, with_places=False)
        except Opaque:
            return None

    def _recall(self, gpu: str, label: str | None, args: tuple[Any, ...], keywords: dict[str, Any]) -> Config | None:
        """The saved config, if pruning still leaves it and it still fits."""
        saved = results.recall(gpu, label)
        if saved and saved["index"] < len(self.configs):
            config = self.configs[saved["index"]]
            if config in self._pruned(args, keywords):
                with contextlib.suppress(*_UNFIT):
                    compile_all(drafts := self._attempt(self.fn.drafts, config, args, keywords))
                    if not any(draft.refusal for draft in drafts):
                        return config
        return None

    def _save(self, gpu: str, label: str | None, best: Config, named: dict[str, Any]) -> None:
        if label and best in self.configs:  # Pruning may make configs of its own.
            call = ", ".join(f"{name}={_as_key(named[name])}" for name in self.keys if name in named)
            summary = f"{self.__name__}({call}): {best}"
            results.remember(gpu, label, results.Tuning(index=self.configs.index(best), summary=summary))

    def _first_that_fits(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Config:
        return next(iter(self._try_each(self.fn.written_arrays, args, keywords, only_first=True)))

    def _fastest(self, args: tuple[Any, ...], keywords: dict[str, Any], place: Place) -> Config:
        tuner.compile_ahead(lambda: self.drafts(*args, **keywords))
        written = self._try_each(self.fn.written_arrays, args, keywords)
        if len(written) == 1:
            return next(iter(written))
        start = time.perf_counter()
        times = self._times(written, args, keywords, place)
        self.configs_timings, self.bench_time = times, time.perf_counter() - start
        return tuner.fastest(times)

    @trials()
    def _bench(self, /, *args: Any, config: Config, **keywords: Any) -> list[float]:
        """For a subclass with a search of its own: the config's milliseconds, as each of Triton's three quantiles."""
        try:
            if keywords.get("warmup"):
                self._attempt(self.fn.run, config, args, keywords)
                return [_UNTIMED_MILLISECONDS] * 3
            written = {config: self._attempt(self.fn.written_arrays, config, args, keywords)}
            if driver.active_backend() != "cuda":
                return [_UNTIMED_MILLISECONDS] * 3
            arrays = arrays_in(self._by_name(args, keywords).values())
            place = place_of(arrays, None if "stream" in self.arg_names else keywords.get("stream"))
            if place.is_capturing():
                return [_UNTIMED_MILLISECONDS] * 3
            with tuner.lock:
                return [self._times(written, args, keywords, place)[config]] * 3
        except _UNFIT:
            return [math.inf] * 3

    def _times(
        self, written: dict[Config, list[Array]], args: tuple[Any, ...], keywords: dict[str, Any], place: Place
    ) -> dict[Config, float]:
        """Of each config that the GPU can run. What they write is put back."""
        saved = arrays_in(self._argument(self._by_name(args, keywords), name) for name in self.restore_value)
        snapshot = Snapshot([*saved, *(array for arrays in written.values() for array in arrays)], place.stream)
        calls = {each: functools.partial(self._trial, each, args, keywords | each.all_kwargs()) for each in written}

        def prepare(config: Config) -> None:
            snapshot.restore()
            self._run_pre_hook(self._by_name(args, keywords | config.all_kwargs()), place)

        def prepare_and_launch(config: Config) -> None:
            prepare(config)
            calls[config]()

        def users_timer(config: Config) -> float:
            assert self._do_bench
            measured = self._do_bench(lambda: prepare_and_launch(config), quantiles=(0.5, 0.2, 0.8))
            return float(measured[0] if isinstance(measured, Sequence) else measured)

        timing: dict[str, Any] = {"warmup": self._warmup, "rep": self._rep, "place": place, "prepare": prepare}
        timer, title = users_timer if self._do_bench else None, f"Timing {self.__name__}"
        with snapshot:
            times, refusals = tuner.measure(calls, check=prepare_and_launch, timer=timer, title=title, **timing)
        if not times:
            raise next(iter(refusals.values()))
        return times

    def _trial(self, config: Config, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        named, failure = self._by_name(args, keywords), None
        try:
            if config.pre_hook:  # It runs before every real launch too, so what it queues is timed.
                config.pre_hook(named)
            self.fn.run(*args, **keywords)
        except Exception as error:
            failure = error
            raise
        finally:
            if self.post_hook:
                self.post_hook(named, exception=failure)
            del failure  # Its traceback holds this frame.

    def _run_pre_hook(self, named: dict[str, Any], place: Place, **flags: bool) -> None:
        """A hook works on its framework's current stream, which `stream=` may not be."""
        arrays = arrays_in(named.values()) if "stream" in named else []
        current = place_of(arrays).stream if arrays else place.stream
        with place.device.current():
            if current != place.stream:
                streams.order_streams(place.stream, current)
            self.pre_hook(named, **flags)
            if current != place.stream:
                streams.order_streams(current, place.stream)

    def _try_each(
        self, attempt: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any], only_first: bool = False
    ) -> dict[Config, Any]:
        """The result for each config that is left after pruning, and that compiles within the GPU's limits."""
        found, refusals = {}, []
        for config in self._pruned(args, keywords):
            try:
                found[config] = self._attempt(attempt, config, args, keywords)
            except _UNFIT as refusal:
                refusals.append(detached(refusal))
            if found and only_first:
                break
        if not found:
            refusals[0].add_note(f"This is about the first config of {self.__name__}. No other fits either.")
            raise refusals[0]
        return found

    def _attempt(
        self, attempt: Callable[..., Any], config: Config, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        configured = self._configured(config, keywords)
        if config.pre_hook and TensorDescriptor in map(type, (*args, *keywords.values())):
            config.pre_hook(self._by_name(args, configured))  # It may set their block shapes, which compiling needs.
        return attempt(*args, **configured)

    def _pruned(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Config]:
        configs = self.configs
        if self.early_config_prune:
            configs = list(self.early_config_prune(list(configs), self._by_name(args, {}), **keywords))
            if not configs:
                raise LaunchError(f"early_config_prune left {self.__name__} with no config")
        if model := self.perf_model:
            top = self.configs_top_k
            count = max(int(top * len(configs)), 1) if isinstance(top, float) and top <= 1 else int(top)
            configs = sorted(configs, key=lambda c: model(**self._by_name(args, keywords | c.all_kwargs())))[:count]
        return configs

    def _configured(self, config: Config, keywords: dict[str, Any]) -> dict[str, Any]:
        added = config.all_kwargs()
        if not added.keys().isdisjoint(keywords):
            name = next(name for name in added if name in keywords)
            raise LaunchError(f"'{name}' is set both by the launch of {self.__name__} and by its autotune configs")
        return keywords | added

    def _argument(self, named: dict[str, Any], name: str) -> Any:
        if name not in self.arg_names:
            raise LaunchError(f"autotune names the argument '{name}', which {self.__name__} does not have")
        return named.get(name)

    def _zero(self, named: dict[str, Any], reset_only: bool = False) -> None:
        for name in self.reset_to_zero:
            array = self._argument(named, name)
            if hasattr(array, "zero_"):
                array.detach().zero_()
            elif isinstance(array, DeviceArray):
                array.queue_zeroing(place_of(arrays_in(named.values())).stream)
            elif hasattr(array, "fill"):
                array.fill(0)
            elif array is not None:
                raise LaunchError(f"reset_to_zero needs '{name}' to be an array of NumPy, PyTorch, CuPy or tilec")


class PlanTuner(Autotuner):
    """Times the model's best plans, for each set of constants and hints, and each doubling of the grid."""

    def __init__(self, kernel: JITFunction) -> None:
        configs = [Config({"plan_rank": rank}, None, None, None) for rank in range(TIMED_PLANS)]
        super().__init__(
            kernel, kernel.arg_names, configs, [*sorted(kernel.constexpr_names), "num_warps", "num_stages"]
        )

    def _key(self, named: dict[str, Any]) -> tuple[Hashable, ...]:
        return math.prod(named["grid"]).bit_length(), *super()._key(named)


def _after_trial(named: dict[str, Any], exception: Exception | None) -> None:
    """The default `post_hook`, which a subclass may call. A snapshot puts the arrays back."""


def _as_key(value: Any) -> Hashable:
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) is constexpr and type(value.value) in NEVER_ARRAYS:
        return constexpr, value  # Saved tunings are found by this form.
    return tuple(value.shape) if getattr(value, "shape", ()) else state_key(value)


def _device_of(array: Any) -> Hashable:
    """Every launch asks, so it avoids reading the whole array where it can."""
    reader = reader_for(array)
    if reader is read_torch:
        return None if (ordinal := array.get_device()) < 0 else ordinal
    try:
        return reader and reader(array).kind.device
    except ValueError:  # The launch refuses it, by name.
        return None


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[Any], Autotuner]:
    """Tunes a kernel anew for each combination of the arguments named in `key` and of the arrays' element types.

    What the trial runs write is put back. docs/autotuning.md describes the other parameters.
    """

    def decorate(fn: Any) -> Autotuner:
        require_kernel(fn, "autotune")
        return Autotuner(
            fn, fn.arg_names, configs, key, reset_to_zero, restore_value,
            pre_hook, post_hook, prune_configs_by, warmup, rep, use_cuda_graph, do_bench, cache_results,
        )  # fmt: skip

    return decorate

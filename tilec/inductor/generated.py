"""Compiles the Triton kernels that Inductor writes. Inductor still proposes their configs, and keeps the fastest.

A kernel of a graph that is compiled for this backend is marked in its text, so no cache mistakes it for Inductor's own.
The mark imports this module, in compile workers too. A worker leaves its work in tilec's disk cache, where the first
launch finds it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import tilec
import tilec.language as tl
from tilec import config, dtypes, torch_private
from tilec.compat.translation import Translator
from tilec.errors import Error, KernelFault
from tilec.inductor.reporting import first_line, watch_kernel
from tilec.runtime.cache.fingerprint import compiler_fingerprint
from tilec.targets import target_for
from tilec.torch_private import GeneratedKernel
from tilec.tuning import tuner
from tilec.tuning.places import current_place

WHERE_TUNED, ALWAYS, FASTEST = MODES = "auto", "always", "fastest"
_ALIGNED_INTEGER, _ANY_INTEGER = 16, 3
_TIMED_RUNS = 7


class _Mark(str):
    def __repr__(self) -> str:
        return f"__import__('importlib').import_module({__name__!r}) and {str(self)!r}"


def _mark() -> dict[str, Any]:
    mode = getattr(torch_private.setting({}, torch_private.PASS_OPTION), "kernels", None)
    return {"tilec": _Mark(mode), "tilec_version": compiler_fingerprint()} if mode else {}


class _Typed(Translator):
    """Gives the kernel the types and alignments of Inductor's signature, so that no call needs a new variant."""

    def __init__(self, source: GeneratedKernel) -> None:
        super().__init__()
        self._source = source

    def _decorated(self, copy: FunctionType, wrapped: Any) -> Any:
        source = self._source
        if wrapped is not source.function:
            return super()._decorated(copy, wrapped)
        copy.__annotations__ = {name: _type_named(kind) for name, kind in source.types.items()}
        return tilec.jit(do_not_specialize=source.types.keys() - source.aligned)(copy)


def _type_named(kind: str) -> Any:
    return tl.constexpr if kind == "constexpr" else dtypes.from_name(kind)


class Compiled:
    """What Inductor keeps for one config of one kernel. It may be pickled until it has a launcher."""

    def __init__(self, source: GeneratedKernel) -> None:
        self._source, self.config, self.refusal = source, source.config, ""
        self.kernel: Any = None
        """Inductor reads its `hash`, and its `n_regs` to size reductions."""
        self._triton: Any = None
        try:
            self.kernel = self._compile()
        except Exception as error:
            self.refusal = error.message if isinstance(error, Error) else first_line(error)
        if self.refusal or source.mode == FASTEST:
            self._triton = source.compile_with_triton()
            self.kernel = self.kernel or self._triton.kernel

    def _compile(self) -> Any:
        source = self._source
        if source.keeps_cubin:
            raise Error("Inductor wants its cubin, to launch it from C++")
        arch = {"arch": source.arch} if source.arch else {}
        if source.arch and source.mode == WHERE_TUNED and not target_for(divmod(source.arch, 10)).is_tuned:
            raise Error(f"tilec is not tuned for sm_{source.arch}; set 'tilec.kernels' to {ALWAYS!r} or {FASTEST!r}")
        examples = {name: self._example(name, _type_named(kind)) for name, kind in source.types.items()}
        compiled = _Typed(source)(source.function).warmup(**examples, **source.options, **arch)
        if config.backend() not in (None, "cuda"):
            return SimpleNamespace(hash=compiled.hash, n_regs=0, n_spills=0, shared=0)
        # Inductor halves a reduction until it needs 32 registers. tilec takes more on purpose, so once is enough.
        registers = compiled.n_regs if source.is_first_choice else None
        figures = {"n_regs": registers, "n_spills": compiled.n_spills, "shared": compiled.shared_bytes}
        return SimpleNamespace(hash=compiled.hash, **figures)

    def _example(self, name: str, kind: Any) -> Any:
        if kind is tl.constexpr:
            return self._source.constants[name]
        if kind.is_ptr():
            return kind.element_ty
        return _ALIGNED_INTEGER if name in self._source.aligned else _ANY_INTEGER

    def make_launcher(self) -> Any:
        return _Launcher(self, self._source, self._triton and self._triton.make_launcher())


class _Launcher:
    """Takes the kernel's arguments and `stream`. Its attributes are those of Inductor's launchers."""

    store_cubin = False

    def __init__(self, compiled: Compiled, source: GeneratedKernel, triton: Callable[..., Any] | None) -> None:
        self._source, self._triton, self.config, self.reason = source, triton, source.config, compiled.refusal
        self.cache_hash = compiled.kernel.hash
        if triton and compiled.refusal:
            torch_private.stand_for(self, triton)
        else:
            vars(self).update(vars(compiled.kernel))
        self._launch: Callable[..., Any] = triton if triton and compiled.refusal else self._launch_first
        watch_kernel(source)

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        try:
            self._launch(*arguments, **keywords)
        except Error as error:
            if isinstance(error, KernelFault):
                raise
            self.reason = error.message  # Nothing has run, so Triton can still do it all.
            self._launch = self._triton or self._source.compile_with_triton().make_launcher()
            self._launch(*arguments, **keywords)

    def milliseconds(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> float:
        return _milliseconds([self], self._source, arguments, keywords)[0]

    def _launch_first(self, *arguments: Any, stream: Any, **keywords: Any) -> None:
        source = self._source
        kernel = _Typed(source)(source.function)
        self._launch = ours = source.launcher(functools.partial(_run, kernel, source.options))
        if self._triton:
            mine, theirs = 0.0, math.inf
            with contextlib.suppress(RuntimeError):  # Triton's launch may fail where ours does not.
                mine, theirs = _milliseconds([ours, self._triton], source, arguments, keywords)
            if theirs < mine:
                self._launch, self.reason = self._triton, f"Triton's code is {mine / theirs:.2f}× as fast"
        self._launch(*arguments, stream=stream, **keywords)


def _milliseconds(
    launchers: list[Callable[..., Any]], source: GeneratedKernel, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[float]:
    """Inductor's own timer counts the copying of updated arguments, which can hide a threefold difference."""
    stream, given = current_place().stream, list[Any]()
    with source.rehearsal(arguments, keywords) as fresh:

        def prepare(_: int) -> None:
            given.clear()  # Frees the last copies first.
            given.extend(fresh())

        def run(place: int) -> None:
            launchers[place](*given[0], **given[1], stream=stream)

        def trial(place: int) -> None:
            prepare(place)
            run(place)

        calls = {place: functools.partial(run, place) for place in range(len(launchers))}
        return list(tuner.measure(calls, check=trial, unfit=(), rounds=_TIMED_RUNS, prepare=prepare)[0].values())


def _run(kernel: Any, options: dict[str, Any], grid: tuple[int, int, int], stream: Any, *arguments: Any) -> None:
    kernel[grid](*arguments, stream=stream, **options)


torch_private.take_generated_kernels(_mark, Compiled)

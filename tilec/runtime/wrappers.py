"""Decorators that stand between a launch and its kernel, and `heuristics`, the simplest of them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

from tilec.backend.compiler import CompiledKernel
from tilec.runtime.arrays.readers import Array, has_fake
from tilec.runtime.jit import JITFunction
from tilec.runtime.launch.launchable import KernelInterface
from tilec.runtime.pickling import reference_to
from tilec.torch_private import is_tracing


class KernelWrapper(KernelInterface):
    """Is launched as the kernel is. `fn` is the kernel or another wrapper, and `base_fn` the Python function."""

    def __init__(self, fn: JITFunction | KernelWrapper, arg_names: list[str]) -> None:
        self.fn, self.arg_names = fn, arg_names
        self.base_fn: Callable[..., Any] = fn.base_fn if isinstance(fn, KernelWrapper) else fn.fn
        self.__name__, self.__doc__ = self.base_fn.__name__, self.base_fn.__doc__

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **keywords: Any) -> Any:
        if is_tracing() and has_fake([*args, *keywords.values()]):
            return self.record_launch(grid, args, keywords)
        return self.run(*args, grid=grid, warmup=False, **keywords)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.fn(*args, **keywords)

    def __reduce__(self) -> Any:
        return reference_to(self, self.base_fn) or (object.__new__, (type(self),), vars(self))

    def __copy__(self) -> Self:
        made = object.__new__(type(self))
        vars(made).update(vars(self))
        return made

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        made = memo[id(self)] = object.__new__(type(self))
        vars(made).update(copy.deepcopy(vars(self), memo))
        return made

    def written_arrays(self, /, *args: Any, **keywords: Any) -> list[Array]:
        raise NotImplementedError

    def drafts(self, /, *args: Any, **keywords: Any) -> list[CompiledKernel]:
        raise NotImplementedError

    def _by_name(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arg_names, args), **keywords)


def require_kernel(fn: Any, decorator: str) -> None:
    if not isinstance(fn, JITFunction | KernelWrapper):
        raise TypeError(f"@tilec.{decorator} goes above @tilec.jit, but it was given {fn!r}")


class Heuristics(KernelWrapper):
    def __init__(
        self, fn: JITFunction | KernelWrapper, arg_names: list[str], values: Mapping[str, Callable[..., Any]]
    ) -> None:
        super().__init__(fn, arg_names)
        for name, compute in values.items():
            if not callable(compute):
                raise TypeError(f"the heuristic for '{name}' must be a function of the arguments, not {compute!r}")
        self.values = values

    def run(self, /, *args: Any, **keywords: Any) -> Any:
        return self.fn.run(*args, **self._completed(args, keywords))

    def written_arrays(self, /, *args: Any, **keywords: Any) -> list[Array]:
        return self.fn.written_arrays(*args, **self._completed(args, keywords))

    def drafts(self, /, *args: Any, **keywords: Any) -> list[CompiledKernel]:
        return self.fn.drafts(*args, **self._completed(args, keywords))

    def _completed(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        named = self._by_name(args, keywords)
        for name, compute in self.values.items():
            named[name] = keywords[name] = compute(named)
        return keywords


def heuristics(values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> Callable[[Any], Heuristics]:
    """Computes some of a launch's keywords. Each function gets the arguments by name, and the values before its own."""

    def decorate(fn: Any) -> Heuristics:
        require_kernel(fn, "heuristics")
        return Heuristics(fn, fn.arg_names, values)

    return decorate

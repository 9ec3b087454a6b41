"""Turns the real Triton's objects into tilec's: its kernels, and the types, modules and helpers that they read."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import tilec.language as tl
from tilec.errors import CompilationError
from tilec.language.aggregates import tritons_aggregate
from tilec.language.dependencies import dotted_names
from tilec.language.function import TileFunction

_MODULES = "language", "language.math", "language.core", "language.standard", "language.target_info"
_EXTRAS = "language.extra", "language.extra.libdevice", "language.extra.cuda", "language.extra.cuda.libdevice"
_LEFT_ALONE = {"numpy", "torch", "tilec"}


@functools.cache
def _by_identity() -> dict[int, tuple[Any, Any]]:
    """Each object that Triton names in a module, and what tilec has under the same name."""
    pairs: dict[int, tuple[Any, Any]] = {}
    for path in (*_MODULES, *_EXTRAS):
        theirs = importlib.import_module(f"triton.{path}")
        ours = functools.reduce(getattr, path.split(".")[1:], tl)
        pairs[id(theirs)] = theirs, ours
        for name, value in vars(theirs).items():
            if not name.startswith("__") and is_tritons(value) and hasattr(ours, name):
                pairs.setdefault(id(value), (value, getattr(ours, name)))
    return pairs


def is_tritons(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(home).partition(".")[0] == "triton"


def is_a(value: Any, *names: str) -> bool:
    return any(kind.__name__ in names and is_tritons(kind) for kind in type(value).__mro__)


def _is_builtin(value: Any) -> bool:
    return isinstance(value, FunctionType) and hasattr(value, "__triton_builtin__")


def _is_aggregate(value: Any) -> bool:
    return isinstance(value, type) and hasattr(value, "__triton_aggregate__")


def needs_translating(value: Any) -> bool:
    is_named_by_triton = is_tritons(value if isinstance(value, ModuleType | type) else type(value))
    return is_named_by_triton or _is_builtin(value) or _is_aggregate(value)


def names_read(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from names_read(inner) if isinstance(inner, CodeType) else ()


def _has_new_text(kernel: Any) -> bool:
    """Whether Triton would compile something else than the Python function's own text."""
    is_its_name = re.match(rf"def\s+{re.escape(kernel.fn.__code__.co_name)}\b", kernel.src)
    return not (is_its_name and textwrap.dedent("".join(kernel.raw_src)).endswith(kernel.src))


class FromTriton:
    """Remembers its functions and modules, so that a kernel is compiled once and a helper may call itself."""

    def __init__(self) -> None:
        self._made = dict(_by_identity())
        self._texts: list[tuple[Any, str]] = []

    def is_outdated(self) -> bool:
        """Whether a function has been given new text since it was translated."""
        return any(kernel.src != text for kernel, text in self._texts)

    def __call__(self, value: Any) -> Any:
        """Anything that is not Triton's, such as a tensor, comes back as it is."""
        if id(value) in self._made:
            return self._made[id(value)][1]
        if type(value) in (tuple, list):
            return type(value)(map(self, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self, value))
        if is_a(value, "GluonJITFunction"):
            raise CompilationError(f"{value.fn.__name__} is written in Gluon, which tilec does not compile")
        if is_a(value, "JITFunction", "InterpretedFunction", "ConstexprFunction"):
            return self._function(value, value.fn)
        if is_a(value, "BoundConstexprFunction"):
            return MethodType(self(value.__func__), value.__self__)
        if _is_aggregate(value):
            return self._aggregate(value)
        if _is_builtin(value) and not is_tritons(value):
            return self._function(value, inspect.unwrap(value))
        if is_a(value, "constexpr"):
            is_helper = isinstance(value.value, FunctionType) and not is_tritons(value.value)
            return self._function(value, value.value) if is_helper else tl.constexpr(self(value.value))
        if is_a(value, "pointer_type"):
            return tl.pointer_type(self(value.element_ty))
        if is_a(value, "dtype"):
            return getattr(tl, value.codegen_name())
        return self._module(value) if isinstance(value, ModuleType) else value

    def _module(self, module: ModuleType) -> ModuleType:
        name = module.__name__
        if name in _LEFT_ALONE or name.partition(".")[0] in sys.stdlib_module_names:
            return module
        view = ModuleType(name)
        vars(view)["__getattr__"] = lambda attribute: self(getattr(module, attribute))
        self._made[id(module)] = module, view
        return view

    def _aggregate(self, wrapped: type) -> type:
        """Its methods may name the class, so they are added once it exists."""
        original = inspect.getclosurevars(wrapped.__new__).nonlocals["cls"]
        fields = {"__annotations__": original.__annotations__, "__module__": original.__module__}
        made = tritons_aggregate(type(original.__name__, (), fields))
        self._made[id(wrapped)] = wrapped, made
        for name, member in inspect.getmembers_static(original):
            inner: Any = member.__func__ if isinstance(member, staticmethod) else member
            if isinstance(inner, FunctionType) or is_a(inner, "JITCallable", "InterpretedFunction"):
                ours = self._function(inner, inspect.unwrap(inner) if isinstance(inner, FunctionType) else inner.fn)
                ours = getattr(ours, "fn", ours) if name == "__init__" else ours
                setattr(made, name, staticmethod(ours) if isinstance(member, staticmethod) else ours)
        return made

    def _decorated(self, copy: FunctionType, wrapped: Any) -> Any:
        return TileFunction(copy)

    def _signature(self, theirs: inspect.Signature) -> inspect.Signature:
        ours = [p.replace(default=self(p.default), annotation=self(p.annotation)) for p in theirs.parameters.values()]
        return inspect.Signature(ours)

    def _function(self, wrapped: Any, original: FunctionType) -> Any:
        scope: dict[str, Any] = {"__name__": original.__module__}
        cells = tuple(CellType() for _ in original.__closure__ or ())
        copy = FunctionType(original.__code__, scope, original.__name__, self(original.__defaults__), cells)
        copy.__annotations__ = {name: self(annotation) for name, annotation in original.__annotations__.items()}
        copy.__kwdefaults__ = {name: self(default) for name, default in (original.__kwdefaults__ or {}).items()}
        if hasattr(original, "__signature__"):
            vars(copy)["__signature__"] = self._signature(original.__signature__)
        made: Any = copy
        names = {*names_read(original.__code__), "tl", "triton"}
        if not is_a(wrapped, "ConstexprFunction", "constexpr") and (wrapped is not original or _is_builtin(wrapped)):
            made = self._decorated(copy, wrapped)
            made.original = original
            if is_a(wrapped, "JITFunction"):
                self._texts.append((wrapped, wrapped.src))
                if _has_new_text(wrapped):
                    made._unsafe_update_src(wrapped.src)
                    names.update(path[0] for path in dotted_names(made.tree))
        self._made[id(wrapped)] = wrapped, made
        for name in original.__globals__.keys() & names:
            with contextlib.suppress(AttributeError):  # The compiler reports a missing name, if the kernel reaches it.
                scope[name] = self(original.__globals__[name])
        for cell, source in zip(cells, original.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is still empty.
                cell.cell_contents = self(source.cell_contents)
        return made

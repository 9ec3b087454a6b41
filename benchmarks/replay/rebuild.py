"""Makes a kernel and its arguments from what `capture` wrote, through names that every commit of tilec has."""

import ast
import collections
import contextlib
import enum
import functools
import importlib
import linecache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy the names of its types
import numpy as np

import tilec
import tilec.compat
from benchmarks.replay.launches import Launch, digest_of

_REGION_BYTES = 1 << 44
_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}


def compile_launch(launch: Launch) -> Any:
    """The variant that a GPU would run, as far as PTX. `warmup` would run ptxas, or give the simulator's variant."""
    rebuilt = _Rebuilt(launch.functions)
    keywords = {name: rebuilt.value(item) for name, item in launch.keywords.items()}
    if passes := keywords.get("pipeline"):
        keywords["pipeline"] = [item if isinstance(item, str) else tilec.tile_pass(item) for item in passes]
    grid = launch.grid and tuple(launch.grid)
    arguments, compiled = list(map(rebuilt.value, launch.arguments)), None
    # A compiled draft may show that the launch needs another.
    while (draft := rebuilt.functions[0].drafts(*arguments, grid=grid, warmup=True, **keywords)[0]) is not compiled:
        (compiled := draft).asm["ptx"]
    return compiled


class _Rebuilt:
    def __init__(self, records: list[dict[str, Any]]) -> None:
        self._classes: dict[str, type] = {}
        self._records = records
        self._made: dict[int, Any] = {}
        self._scopes: list[dict[str, Any]] = [{"__name__": "recorded"} for _ in records]
        self.functions = [self._function(index) for index in range(len(records))]
        for record, scope in zip(records, self._scopes):
            for name, item in record["names"].items():
                # What this tilec lacks stays undefined, and is reported if the kernel reaches it.
                with contextlib.suppress(AttributeError, ImportError):
                    scope[name] = self.value(item)

    def value(self, written: Any) -> Any:
        match written:
            case ["import", module, attributes]:
                return functools.reduce(getattr, attributes, _imported(module))
            case ["function", index]:
                return self._function(index)
            case ["array", array]:
                return _array(**array)
            case ["dtype", name]:
                return np.dtype(name)
            case ["scalar", dtype, number]:
                return np.dtype(dtype).type(number)
            case ["call", function, keywords]:
                return self.value(function)(**self._named(keywords))
            case ["dict", items]:
                return {self.value(key): self.value(item) for key, item in items}
            case ["object", attributes]:
                return SimpleNamespace(**self._named(attributes))
            case ["module", name, attributes]:
                module = ModuleType(name)
                for attribute, item in attributes.items():
                    with contextlib.suppress(AttributeError, ImportError):
                        setattr(module, attribute, self.value(item))
                return module
            case ["member", kind, name]:
                return self.value(kind)[name]
            case ["enum", name, base, members]:
                made = enum.Enum(name, self._named(members), type={"int": int, "str": str}.get(base))
                return self._classes.setdefault(repr(written), made)
            case ["namedtuple", name, fields, defaults]:
                made = collections.namedtuple(name, fields, defaults=self.value(defaults))
                return self._classes.setdefault(repr(written), made)
            case [kind, items]:
                return _CONTAINERS[kind](map(self.value, items))
        return written

    def _named(self, items: dict[str, Any]) -> dict[str, Any]:
        return {name: self.value(item) for name, item in items.items()}

    def _function(self, index: int) -> Any:
        if index not in self._made:
            record = self._records[index]
            function = FunctionType(_code(record["source"]), self._scopes[index])
            function.__defaults__ = self.value(record["defaults"])
            function.__kwdefaults__ = self.value(record["keyword_defaults"])
            for name, annotation in record["annotations"].items():
                with contextlib.suppress(AttributeError, ImportError):
                    function.__annotations__[name] = self.value(annotation)
            self._made[index] = tilec.jit(**self._named(record["jit"]))(function) if "jit" in record else function
        return self._made[index]


def _code(source: str) -> CodeType:
    """Of the function alone. Running its `def` would evaluate annotations and defaults, whose names are not kept."""
    name = ast.parse(source).body[0].name
    file = f"<{name} {digest_of(source)[:8]}>"
    linecache.cache[file] = len(source), None, f"{source}\n".splitlines(keepends=True), file
    return next(code for code in compile(source, file, "exec").co_consts if getattr(code, "co_name", "") == name)


def _imported(module: str) -> Any:
    package, *path = module.split(".")
    if package != "triton":
        return importlib.import_module(module)
    return functools.reduce(getattr, path, _tilec_as_triton())


@functools.cache
def _tilec_as_triton() -> ModuleType:
    tilec.compat.install([__name__])
    import triton

    return triton


def _array(dtype: str, shape: list[int], strides: list[int], region: int, offset: int) -> np.ndarray:
    """At an address with no memory behind it. Compiling reads only where an array lies."""
    element = np.dtype(dtype)
    interface = {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"<u{element.itemsize}", "version": 3}
    interface["data"] = (region + 1) * _REGION_BYTES + offset, False
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(element)

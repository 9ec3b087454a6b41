"""The values outside a kernel that its meaning depends on: globals, closures, and the helpers found there."""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from tilec.dtypes import DType
from tilec.language.constants import constexpr
from tilec.signature import constant_key

MISSING = object()
_MUTABLE = (list, dict, set)
_CLASS_CONSTANTS = (int, float, str, tuple, enum.Enum, DType, constexpr)


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@functools.lru_cache(maxsize=4096)
def _outer_paths(code: CodeType) -> tuple[tuple[str, ...], ...]:
    """Each global or free name that the code reads, with the attributes that it takes from it at once."""
    paths: list[list[str]] = []
    current: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append(current := [instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            current.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            current = []
    inner = [path for constant in code.co_consts if isinstance(constant, CodeType) for path in _outer_paths(constant)]
    return tuple(dict.fromkeys([*map(tuple, paths), *inner]))


def _is_fixed(module: str | None) -> bool:
    """The language and Python's library change only with their versions."""
    return (module or "").startswith("tilec.language") or (module or "").partition(".")[0] in sys.stdlib_module_names


def _code_text(code: CodeType) -> Iterator[str]:
    yield f"{code.co_code.hex()} {code.co_names}"
    for constant in code.co_consts:
        yield from _code_text(constant) if isinstance(constant, CodeType) else [repr(constant)]


class Dependencies:
    """A snapshot of all that is reachable from some values: a function, and perhaps its constant arguments.

    `changed()` is cheap enough for every launch. `digest` is the same in any process that has the same values.
    """

    def __init__(self, *roots: Any) -> None:
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._others: list[tuple[Callable[[], Any], Hashable]] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._text: list[str] = []
        for root in roots:
            self._describe(root)
        self.digest = hashlib.sha256("\0".join(self._text).encode(errors="replace")).hexdigest()

    def changed(self) -> bool:
        for namespace, name, value in self._globals:
            if namespace.get(name, MISSING) is not value:
                return True
        for read, key in self._others:  # noqa: SIM110 - a generator would cost more than the checks
            if constant_key(read()) != key:
                return True
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dependencies) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def _watch(self, read: Callable[[], Any]) -> Any:
        value = read()
        self._others.append((read, constant_key(value)))
        return value

    def _watch_name(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace.get(name, MISSING)
        if not any(entry[0] is namespace and entry[1] == name for entry in self._globals):
            self._globals.append((namespace, name, value))
        return value

    def _follow(self, fn: FunctionType) -> None:
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        for name, *attributes in _outer_paths(fn.__code__):
            if name in cells:
                value = self._watch(functools.partial(cell_value, cells[name]))
            elif name in fn.__globals__:
                value = self._watch_name(fn.__globals__, name)
            else:
                continue
            for attribute in attributes:
                if isinstance(value, ModuleType) and _is_fixed(value.__name__):
                    break
                if isinstance(value, ModuleType) and attribute in vars(value):
                    value = self._watch_name(vars(value), attribute)
                elif not inspect.ismethod(found := getattr(value, attribute, MISSING)) and not inspect.isbuiltin(found):
                    value = self._watch(functools.partial(getattr, value, attribute, MISSING))
            self._text.append(name)
            self._describe(value)
        for name in fn.__code__.co_varnames[fn.__code__.co_argcount :]:
            if isinstance(fn.__globals__.get(name), constexpr):  # A local may start from it.
                self._describe(self._watch_name(fn.__globals__, name))
        self._describe((fn.__defaults__, fn.__kwdefaults__ and tuple(fn.__kwdefaults__.items())))

    def _describe(self, value: Any) -> None:
        from tilec.language.function import TileFunction

        write = self._text.append
        write(type(value).__qualname__)
        if value is None or isinstance(value, int | float | str | bytes | enum.Enum):
            return write(repr(value))
        if isinstance(value, tuple):
            write(f"{len(value)} {getattr(value, '_fields', '')}")
            for item in value:
                self._describe(item)
            return None
        if id(value) in self._seen:
            return write(f"#{self._seen[id(value)][0]}")
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, _MUTABLE) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
            self._watch(lambda: value)

        if isinstance(value, TileFunction):
            write(f"{value.file}:{value.tree.lineno}\n{value.src}")
            self._follow(value.fn)
        elif isinstance(value, FunctionType) and not _is_fixed(value.__module__):
            self._text += _code_text(value.__code__)
            self._follow(value)
        elif isinstance(value, constexpr):
            self._describe(value.value)
        elif isinstance(value, type) and not _is_fixed(value.__module__):
            write(f"{value.__module__}.{value.__qualname__}")
            for base in value.__mro__:
                self._describe(tuple(item for item in vars(base).items() if isinstance(item[1], _CLASS_CONSTANTS)))
        elif isinstance(value, ModuleType | type) or inspect.isroutine(value):
            write(f"{getattr(value, '__module__', '')}.{value.__name__}")
        elif isinstance(value, list | dict):
            self._describe(tuple(value.items() if isinstance(value, dict) else value))
        elif isinstance(value, set | frozenset):
            self._describe(tuple(sorted(value, key=repr)))
        elif dataclasses.is_dataclass(value):
            self._describe(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))
        elif hasattr(value, "tobytes"):
            write(repr(constant_key(value)))
        elif hasattr(value, "__dict__") and repr(value) == object.__repr__(value):
            self._describe((type(value), vars(value)))  # Its repr is only an address.
        elif value is not MISSING:
            write(repr(value))
        return None

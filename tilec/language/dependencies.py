"""The values outside a kernel that its text names: globals, closures, and the same for the helpers found there."""

from __future__ import annotations

import ast
import builtins
import enum
import functools
import hashlib
import inspect
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import BuiltinMethodType, CellType, FunctionType, ModuleType
from typing import Any

from tilec.dtypes import DType
from tilec.language.constants import constexpr, unwrap
from tilec.language.function import EDITS, TileFunction
from tilec.language.library import is_library, library_name
from tilec.signature import constant_key, is_numpy_scalar

MISSING = object()
ATOMS = frozenset({type(None), bool, int, float, str, bytes, type(...)})
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)

Path = tuple[str, ...]
"""A name, and the attributes that are taken from it at once."""


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@functools.lru_cache(maxsize=4096)
def dotted_names(definition: ast.FunctionDef) -> tuple[Path, ...]:
    """Those in a function's body."""
    return tuple(dict.fromkeys(path for statement in definition.body for path in _paths_in(statement)))


def _paths_in(root: ast.AST) -> Iterator[Path]:
    pending = [root]
    while pending:
        node, attributes = pending.pop(), list[str]()
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            yield node.id, *attributes
        elif isinstance(node, _COMPREHENSIONS):
            own = {path[0] for clause in node.generators for path in _paths_in(clause.target)}
            yield from (path for part in ast.iter_child_nodes(node) for path in _paths_in(part) if path[0] not in own)
            # A clause's iterable is read before its own target, and those after it, are bound.
            for clause in node.generators:
                yield from _paths_in(clause.iter)
        else:
            pending += reversed(list(ast.iter_child_nodes(node)))


class Dependencies:
    """A snapshot of all that is reachable by name from some values: a function, and perhaps its constant arguments.

    `changed()` is cheap enough for every launch. While `is_complete`, equal digests mean equal kernels, in any process.
    An object of a user's class or a plain function ends that: it is not looked into here, and the frontend records
    what it reads through one.
    """

    def __init__(self, *roots: Any) -> None:
        self.is_complete = True
        self.passes_digest = ""
        self.has_reads = False
        """Whether the frontend has added what it read."""
        self._names: list[tuple[Mapping[str, Any], str, Any]] = []
        self._checks: list[Callable[[], bool]] = []
        self._watched: set[tuple[int, str]] = set()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._text: list[str] = []
        for root in roots:
            self.include(root)
        self.digest = hashlib.sha256("\0".join(self._text).encode(errors="backslashreplace")).hexdigest()

    def changed(self) -> bool:
        for namespace, name, value in self._names:
            if namespace.get(name, MISSING) is not value and not is_same(namespace.get(name, MISSING), value):
                return True
        for has_changed in self._checks:  # noqa: SIM110 - a generator would cost more than the checks
            if has_changed():
                return True
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dependencies) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def is_empty(self) -> bool:
        return not self._text

    def reaches(self, value: Any) -> bool:
        return id(value) in self._seen

    def watches(self, owner: Any, attribute: str) -> bool:
        return (id(owner), attribute) in self._watched

    def add_passes(self, passes: Dependencies) -> None:
        """What a user's passes name. Tile IR does not show that, so it has a digest of its own."""
        self._checks.append(passes.changed)
        self.passes_digest = passes.digest

    def add_reads(self, checks: Iterable[Callable[[], bool]]) -> None:
        """Each says whether something that the frontend read has changed. A kernel's variants all read the same."""
        if not self.has_reads:
            for check in checks:
                self._checks.append(check)
                self.is_complete = False
        self.has_reads = True

    def include(self, value: Any) -> None:
        kind, write = type(value), self._text.append
        write(kind.__qualname__)
        if kind in ATOMS or value is MISSING:
            write("" if value is MISSING else struct.pack(">d", value).hex() if kind is float else repr(value))
        elif kind in (DType, *DType.__subclasses__()):
            write(f"{value.name} {getattr(value, 'const', '')}")
        elif kind is tuple:
            self._include_all(value)
        elif name := library_name(value):
            write(name)
        elif isinstance(value, enum.Enum) and is_library(kind):
            write(repr(value))
        elif id(value) in self._seen:
            write(f"#{self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._include_object(value)

    def _include_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.include(value)
        self._text.append("end")

    def _include_object(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, TileFunction):
            self._text.append(f"{value.file}:{value.tree.lineno} {value.__name__}\n{value.src}")
            self._watch_name(EDITS, EDITS, "latest")
            self._follow(value.original, dotted_names(value.tree), value.local_names)
            for parameter in value.signature.parameters.values():
                self._text.append(str(parameter.annotation))
                self.include(MISSING if parameter.default is parameter.empty else parameter.default)
        elif isinstance(value, constexpr):
            self.include(self._watch_name(value, vars(value), "value"))
        elif kind in (list, dict, set, frozenset):
            if kind is not frozenset:
                self._watch_items(value)
            self._include_all(value.items() if kind is dict else value)
        elif is_numpy_scalar(value):
            if value.flags.writeable or value.base is not None:  # An array with no axes.
                self._watch(value.item)
            self.include((str(value.dtype), unwrap(value)))
        else:
            self._include_other(value)

    def _include_other(self, value: Any) -> None:
        self.is_complete = False
        if isinstance(value, tuple):
            self._include_all(tuple.__iter__(value))
        elif type(value) is slice:
            self._include_all((value.start, value.stop, value.step))
        elif type(value) is BuiltinMethodType:
            self.include(value.__self__)

    def _follow(self, fn: FunctionType, paths: Iterable[Path], local_names: Collection[str]) -> None:
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        for name, *attributes in paths:
            if name in local_names:
                if not isinstance(fn.__globals__.get(name), constexpr):  # A local may start from one.
                    continue
                value = self._watch_name(fn.__globals__, fn.__globals__, name)
            elif name in cells:
                value = cell_value(cells[name])
                if self._is_new(cells[name], name):
                    self._watch(functools.partial(cell_value, cells[name]))
            elif (value := self._watch_name(fn.__globals__, fn.__globals__, name)) is MISSING:
                value = self._attribute(builtins, name)
            while attributes and (found := self._attribute(value, attributes[0])) is not MISSING:
                name, value = f"{name}.{attributes.pop(0)}", found
            self._text.append(name)
            self.include(value)

    def _attribute(self, owner: Any, name: str) -> Any:
        """Of a module or a class, if it is stored there, and not computed."""
        if isinstance(owner, ModuleType) and name in vars(owner):
            value = vars(owner)[name]
            if (is_library(owner) or owner is builtins) and (is_library(value) or isinstance(value, DType)):
                self._watched.add((id(owner), name))  # A kernel has many of these, and each would slow its launches.
                return value
            return self._watch_name(owner, vars(owner), name)
        if isinstance(owner, type):
            value = inspect.getattr_static(owner, name, MISSING)
            if value is not MISSING and not hasattr(type(value), "__get__") and getattr(owner, name) is value:
                if self._is_new(owner, name):
                    self._watch(functools.partial(getattr, owner, name, MISSING))
                return value
        return MISSING

    def _is_new(self, owner: Any, name: str) -> bool:
        is_new = not self.watches(owner, name)
        self._watched.add((id(owner), name))
        return is_new

    def _watch_name(self, owner: Any, namespace: Mapping[str, Any], name: str) -> Any:
        value = namespace.get(name, MISSING)
        if self._is_new(owner, name):
            self._names.append((namespace, name, value))
        return value

    def _watch(self, read: Callable[[], Any]) -> None:
        value = read()
        self._checks.append(lambda: read() is not value and not is_same(read(), value))

    def _watch_items(self, container: Any) -> None:
        """Each item has watches of its own, if it can change."""

        def read() -> tuple[Any, ...]:
            return (*container, *container.values()) if type(container) is dict else tuple(container)

        items = read()
        self._checks.append(lambda: len(now := read()) != len(items) or not all(map(is_same, now, items)))


def is_same(first: Any, second: Any) -> bool:
    """The same object, or equal ones that cannot change."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple:
        return len(first) == len(second) and all(map(is_same, first, second))
    return type(first) in ATOMS and constant_key(first) == constant_key(second)

"""Text that stands for a value or for the compiler, and means the same in every process.

What is not understood in full is refused. Saved tunings are found by this text, so its form must stay as it is.
"""

import builtins
import contextlib
import dataclasses
import enum
import functools
import hashlib
import struct
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from tilec import signature
from tilec.backend import toolkit
from tilec.dtypes import DType
from tilec.errors import Error
from tilec.language.constants import constexpr
from tilec.language.dependencies import MISSING, cell_value, dotted_names
from tilec.language.function import TileFunction
from tilec.language.library import library_name
from tilec.options import Options

_PACKAGE = Path(__file__).parents[2]
_NATIVE_LIBRARIES = {"mlir": "_mlir_libs/lib*", "llvmlite": "binding/lib*.so"}
_OWN_RECORDS = (Options, signature.Scalar, signature.Pointer, signature.Constant, signature.Tuple, signature.Descriptor)


class Opaque(Exception):
    """A value whose meaning cannot be put into text, such as a plain Python function or an object of a user's class."""


def fingerprint(*values: Any, with_places: bool = True) -> str:
    """A kernel counts with all that it reads. `with_places` counts its file and line, as compiled code does."""
    try:
        text = _Describer(with_places).text(values)
    except RecursionError:
        raise Opaque from None
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def compiler_fingerprint() -> str:
    """Of tilec's own source, Python, MLIR, LLVM, ptxas and libdevice. It imports none of them."""
    tools = []
    with contextlib.suppress(Error):  # The emulators need neither.
        tools.append(_stamp(toolkit.find_ptxas()))
        tools.append(_stamp(toolkit.find_libdevice()))
    return fingerprint(_installation(), tools)


@functools.cache
def _installation() -> str:
    source = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        with contextlib.suppress(OSError):  # An editor's lock file is a dangling link.
            source.update(f"\0{path.relative_to(_PACKAGE)}\0".encode() + path.read_bytes())
    libraries: list[tuple[str, int, int]] = []
    for package, pattern in _NATIVE_LIBRARIES.items():
        spec = PathFinder.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            libraries += map(_stamp, sorted(Path(folder).glob(pattern)))
    return fingerprint(source.hexdigest(), sys.version, libraries)


@functools.cache
def _stamp(path: Path) -> tuple[str, int, int]:
    """Tells two builds apart, even of one version, without reading hundreds of megabytes."""
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


class _Describer:
    def __init__(self, with_places: bool) -> None:
        self._with_places = with_places
        self._functions: dict[TileFunction, int] = {}

    def text(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind in (bool, int, str, bytes):
            return repr(value)
        if kind is float:
            return f"float {struct.pack('>d', value).hex()}"
        if kind in (tuple, list, dict):
            return f"{kind.__name__}({', '.join(map(self.text, value.items() if kind is dict else value))})"
        if kind is constexpr:
            return f"constexpr({self.text(value.value)})"
        if kind in _OWN_RECORDS:
            return kind.__name__ + self.text([getattr(value, field.name) for field in dataclasses.fields(value)])
        if isinstance(value, TileFunction):
            return self._function(value)
        if isinstance(value, DType) and not value.is_block():
            return f"type {value.name} {getattr(value, 'const', '')}"
        if isinstance(value, enum.Enum) and library_name(kind):
            return repr(value)
        if kind.__module__ in ("numpy", "ml_dtypes") and getattr(value, "shape", None) == () and hasattr(value, "item"):
            return f"{value.dtype}({self.text(value.item())})"
        if name := library_name(value):
            return name
        raise Opaque(kind.__name__)

    def _function(self, function: TileFunction) -> str:
        if function in self._functions:
            return f"function {self._functions[function]}"
        self._functions[function] = len(self._functions)
        place = (function.file, function.tree.lineno) if self._with_places else None
        annotations = [str(parameter.annotation) for parameter in function.signature.parameters.values()]
        defaults: Any = function.fn.__defaults__, function.fn.__kwdefaults__
        if hasattr(function.fn, "__signature__"):
            defaults = {
                name: p.default for name, p in function.signature.parameters.items() if p.default is not p.empty
            }
        read = dict(_outer_values(function))
        return "function" + self.text((place, function.__name__, function.src, annotations, defaults, read))


def _outer_values(function: TileFunction) -> Iterator[tuple[str, Any]]:
    """What each dotted name in the body stands for, unless it is a local. Only modules and classes are looked into."""
    fn, code = function.fn, function.fn.__code__
    cells = dict(zip(code.co_freevars, fn.__closure__ or ()))
    for name, *attributes in dotted_names(function.tree):
        value = (
            cell_value(cells[name]) if name in cells else fn.__globals__.get(name, vars(builtins).get(name, MISSING))
        )
        if name in function.local_names and not isinstance(
            value, constexpr
        ):  # A local may start from a global constexpr.
            continue
        while attributes and isinstance(value, ModuleType | type):
            name += f".{attributes[0]}"
            value = getattr(value, attributes.pop(0), MISSING)
        if value is not MISSING:
            yield name, value

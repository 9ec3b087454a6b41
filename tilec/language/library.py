"""What changes only with tilec or Python, and reads nothing but its arguments. A kernel's key holds just its name."""

import builtins
import functools
import importlib
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

_PURE_MODULES = ("builtins", "math", "operator", "tilec.dtypes", "tilec.runtime.grid")
_IMPURE_BUILTINS = ("__import__", "eval", "exec", "globals", "hash", "id", "input", "open")


def home_of(value: Any) -> str:
    """The module that defines it. A function's `__module__` may have been copied from one that it wraps."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", "")).lstrip("_")


def is_library(value: Any) -> bool:
    """Whether it is such a module, class or function."""
    if isinstance(value, BuiltinFunctionType):
        return home_of(value) in _PURE_MODULES and value.__name__ not in _IMPURE_BUILTINS
    if not isinstance(value, FunctionType | type | ModuleType) or value is builtins:
        return False
    home = home_of(value)
    return home in _PURE_MODULES or f"{home}.".startswith(("tilec.language.", "tilec.frontend."))


def library_name(value: Any) -> str | None:
    """The same in every process, and different for each such value."""
    found = _names().get(id(value))
    return found[0] if found else None


@functools.cache
def _names() -> dict[int, tuple[str, Any]]:
    language = sorted(name for name in list(sys.modules) if name.startswith("tilec.language"))
    names: dict[int, tuple[str, Any]] = {}
    for module in map(importlib.import_module, (*_PURE_MODULES, *language)):
        if module is not builtins:
            names[id(module)] = module.__name__, module
        for name, value in sorted(vars(module).items()):
            home = home_of(value) if callable(value) else ""
            if (home in _PURE_MODULES or home in language) and name not in _IMPURE_BUILTINS:
                names.setdefault(id(value), (f"{module.__name__}.{name}", value))
    return names

"""Acts on a module once the program has imported it, without causing that import."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    def __init__(self, name: str, act: Callable[[ModuleType], object]) -> None:
        self._name, self._act = name, act

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._act(module))
        return spec  # type: ignore[no-any-return]


def when_imported(name: str, act: Callable[[ModuleType], object]) -> None:
    if sys.modules.get(name):
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, act))

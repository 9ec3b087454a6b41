"""Compiles the Python source that is generated for warm launches, where loops and `*args` would cost too much."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_Watcher = Callable[[Callable[..., Any]], None]
_defined: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
_watchers: list[_Watcher] = []


def define(source: str, namespace: Mapping[str, Any]) -> Callable[..., Any]:
    """The function `launch` of the source, whose globals are a copy of `namespace`."""
    scope = dict(namespace)
    exec(compile(source, "<tilec launch>", "exec"), scope)
    launch: Callable[..., Any] = scope["launch"]
    _defined.add(launch)
    for watcher in _watchers:
        watcher(launch)
    return launch


def watch(watcher: _Watcher) -> None:
    """Calls `watcher` with every generated function: those that exist, and those to come."""
    _watchers.append(watcher)
    for launch in list(_defined):
        watcher(launch)


def listed(items: Iterable[str]) -> str:
    """Joins them with a comma after each, so that even one makes a tuple."""
    return "".join(f"{item}, " for item in items)

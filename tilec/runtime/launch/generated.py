"""The code of a warm launch is written for the case at hand: in Python, loops and `*args` cost more than its work."""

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
    """Shows it every such function: those that exist, and those to come."""
    _watchers.append(watcher)
    for launch in list(_defined):
        watcher(launch)


def listed(items: Iterable[str]) -> str:
    """With a comma after each, so that it makes a tuple however many there are."""
    return "".join(f"{item}, " for item in items)

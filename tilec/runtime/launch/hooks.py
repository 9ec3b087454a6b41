"""Triton's launch hooks, which profilers set through `triton.knobs.runtime`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

Hook = Callable[..., Any]

present: list[Hook] = []
"""Every launch hook, so that a launch finds out at once that there is none."""
_watchers: list[Hook] = []


class HookChain:
    def __init__(self, reversed: bool = False) -> None:
        self.calls: list[Hook] = []
        self.reversed = reversed

    def add(self, func: Hook) -> None:
        if func not in self.calls:
            self.calls.append(func)
        _refresh()

    def remove(self, func: Hook) -> None:
        self.calls = [each for each in self.calls if each != func]
        _refresh()

    def __call__(self, *args: Any, **keywords: Any) -> None:
        for hook in self.calls[:: -1 if self.reversed else 1]:
            hook(*args, **keywords)


class LaunchMetadata:
    """What a hook is given. `get()` adds what the kernel's `launch_metadata` function says."""

    def __init__(self, data: dict[str, Any], more: Callable[[], dict[str, Any]]) -> None:
        self.data, self._more = data, functools.cache(more)

    def get(self) -> dict[str, Any]:
        return self.data | self._more()


chosen: dict[str, Hook | None] = {"launch_enter_hook": HookChain(), "launch_exit_hook": HookChain(reversed=True)}


def choose(name: str, hook: Hook | None) -> None:
    chosen[name] = hook
    _refresh()


def _refresh() -> None:
    present[:] = [each for hook in chosen.values() if hook for each in getattr(hook, "calls", [hook])] + _watchers


@contextlib.contextmanager
def kept_present(watcher: Hook) -> Iterator[None]:
    """Launches take the path with hooks, whichever hooks the program adds or removes."""
    _watchers.append(watcher)
    _refresh()
    try:
        yield
    finally:
        _watchers.remove(watcher)
        _refresh()


def around(launch: Callable[[], Any], metadata: LaunchMetadata) -> Any:
    if before := chosen["launch_enter_hook"]:
        before(metadata)
    try:
        return launch()
    finally:
        if after := chosen["launch_exit_hook"]:
            after(metadata)

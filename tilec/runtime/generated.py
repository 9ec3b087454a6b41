"""The code of a warm launch is written for the case at hand: in Python, loops and `*args` cost more than its work."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any


def define(source: str, namespace: Mapping[str, Any]) -> Callable[..., Any]:
    """The function `launch` of the source, whose globals are a copy of `namespace`."""
    scope = dict(namespace)
    exec(compile(source, "<tilec launch>", "exec"), scope)
    launch: Callable[..., Any] = scope["launch"]
    return launch


def listed(items: Iterable[str]) -> str:
    """With a comma after each, so that it makes a tuple however many there are."""
    return "".join(f"{item}, " for item in items)

"""Kernels are pickled as functions are, by the name under which their module holds them."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


def reference_to(kernel: Any, function: Callable[..., Any]) -> tuple[Any, ...] | None:
    """What `__reduce__` gives for a kernel or one of its wrappers. None if no module holds it."""
    for depth in range(8):
        place = function.__module__, function.__qualname__, depth
        try:
            if find(*place) is kernel:
                return find, place
        except (AttributeError, ImportError):
            break
    return None


def find(module: str, name: str, depth: int) -> Any:
    """`depth` counts the wrappers around it."""
    return functools.reduce(getattr, [*name.split("."), *["fn"] * depth], importlib.import_module(module))

"""A launch that is worked out once for a set of shapes, and then needs only the arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilec import JITFunction

CACHED_PLANS = 4096


@dataclass(frozen=True)
class Launch:
    kernel: JITFunction
    grid: tuple[int, ...]
    trailing: tuple[Any, ...]
    """The arguments after those that change from call to call."""
    keywords: Mapping[str, Any]

    def __call__(self, *leading: Any) -> None:
        self.kernel[self.grid](*leading, *self.trailing, **self.keywords)

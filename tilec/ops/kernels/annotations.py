"""Names for kernels' parameters that satisfy both the compiler and a type checker."""

from typing import TYPE_CHECKING, Any, TypeAlias

Value: TypeAlias = Any
"""A pointer, a scalar, a tile, a tuple of these, or None."""

if TYPE_CHECKING:
    constexpr: TypeAlias = Any  # Inside a kernel it is the plain value, not the wrapper.
else:
    from tilec.language import constexpr

__all__ = ["Value", "constexpr"]

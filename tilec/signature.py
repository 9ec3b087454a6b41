"""What a kernel is compiled for: one hashable description for each argument.

The IR's parameters are the pointers and the scalars that are not `is_one`, flattened, in order.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from tilec.dtypes import DType


@dataclass(frozen=True)
class Scalar:
    dtype: DType
    divisibility: int = 1
    is_one: bool = False


@dataclass(frozen=True)
class Pointer:
    dtype: DType
    """Of the elements."""
    divisibility: int = 1
    """Of the address, in bytes."""


@dataclass(frozen=True, eq=False)
class Constant:
    """A value known at compile time. Equal by type and bits: 1, True and 1.0 differ, as do 0.0 and -0.0."""

    value: Any

    def __post_init__(self) -> None:
        self.__dict__["_key"] = constant_key(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.__dict__["_key"] == other.__dict__["_key"]

    def __hash__(self) -> int:
        return hash(self.__dict__["_key"])


@dataclass(frozen=True)
class Tuple:
    items: tuple[Description, ...]
    named: type | None = None
    """The class of a named tuple."""


@dataclass(frozen=True)
class Descriptor:
    """A tensor descriptor made on the host."""

    base: Pointer
    shape: tuple[Scalar, ...]
    strides: tuple[Scalar, ...]
    block_shape: tuple[int, ...]
    padding: str = "zero"


Description = Scalar | Pointer | Constant | Tuple | Descriptor


def constant_key(value: Any) -> Hashable:
    """A snapshot that is equal only for values that compile alike."""
    kind: Any = type(value)
    if kind in (int, bool, str) or value is None:
        return kind, value
    if isinstance(value, float):
        return kind, struct.pack("d", value)
    if isinstance(value, tuple | list):
        return kind, tuple(map(constant_key, value))
    if isinstance(value, dict):
        return kind, tuple(map(constant_key, value.items()))
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(constant_key, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, tuple(constant_key(getattr(value, field.name)) for field in dataclasses.fields(value))
    if kind.__module__ in ("numpy", "ml_dtypes") and hasattr(value, "tobytes"):
        return kind, str(value.dtype), value.shape, value.tobytes()
    return (kind, value) if isinstance(value, Hashable) else (kind, id(value))

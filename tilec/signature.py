"""What a kernel is compiled for: one hashable description for each argument.

The IR's parameters are the pointers and the scalars that are not `is_one`, flattened, in order.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import struct
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import MemberDescriptorType, SimpleNamespace, WrapperDescriptorType
from typing import Any

from tilec.dtypes import DType

_REMEMBERED_CLASSES = 1024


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
    """A snapshot that is equal only for values that are alike in type and in all their state.

    An object that has no `__eq__`, or that hides its state, stands for itself: what is read through it must be checked
    apart. A user's `__eq__` and `__hash__` are never asked, since they may leave something out.
    """
    kind: Any = type(value)
    if kind in _EXACT:
        return kind, value
    return (kind, tuple(map(constant_key, value))) if kind is tuple else _key(value, ())


def state_key(value: Any) -> Hashable:
    """As `constant_key`, with the public attributes of an object or a class that would only stand for itself."""
    if isinstance(value, type):
        state = {name: item for base in value.__mro__[-2::-1] for name, item in vars(base).items() if name[0] != "_"}
        return constant_key((value, state))
    kind: Any = type(value)
    is_plain = kind.__eq__ is object.__eq__ and native_base(kind) is object
    if is_plain and not isinstance(value, enum.Enum) and not kind.__module__.startswith("tilec."):
        return kind, _key(_state(value), ())
    return constant_key(value)


def _key(value: Any, enclosing: tuple[int, ...]) -> Hashable:
    kind: Any = type(value)
    if kind in _EXACT:
        return kind, value
    if kind is float:
        return kind, struct.pack("d", value)
    if isinstance(value, DType):
        return (kind, value, "const") if getattr(value, "const", False) else (kind, value)
    if kind.__eq__ is object.__eq__ or isinstance(value, enum.Enum | type) or id(value) in enclosing:
        is_member = isinstance(value, enum.Enum) and isinstance(kind.__eq__, WrapperDescriptorType)
        return kind, value if is_member or kind.__hash__ is object.__hash__ else _Identity(value)
    enclosing, base = (*enclosing, id(value)), native_base(kind)
    if base.__module__ in ("numpy", "ml_dtypes") and kind is base and hasattr(value, "tobytes"):
        content = _key(value.tolist(), enclosing) if value.dtype.hasobject else value.tobytes()
        return kind, str(value.dtype), value.shape, content
    if base in _PARTS:
        parts = tuple([_key(part, enclosing) for part in _PARTS[base](value)])
        is_bare = kind is base and kind is not SimpleNamespace
        return (kind, parts) if is_bare else (kind, parts, _key(_state(value), enclosing))
    if kind is base and isinstance(kind.__hash__, WrapperDescriptorType):
        with contextlib.suppress(TypeError, ValueError):  # A view of something that can change refuses.
            hash(value)
            return kind, value
    return kind, _Identity(value)


def _state(value: Any) -> tuple[Any, ...]:
    kind: Any = type(value)
    attributes = getattr(value, "__dict__", {})
    return *attributes, *attributes.values(), *[getattr(value, name, ...) for name in slots_of(kind)]


@functools.lru_cache(_REMEMBERED_CLASSES)
def slots_of(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if type(member) is MemberDescriptorType and name != "__dict__"]


@functools.lru_cache(_REMEMBERED_CLASSES)
def native_base(kind: type) -> Any:
    """The nearest class that is not written in Python. Only such a one can have state that no attribute shows."""
    return next(base for base in kind.__mro__ if getattr(vars(base).get("__new__"), "__self__", None) is base)


def is_numpy_scalar(value: Any) -> bool:
    """Or an array with no axes."""
    return (
        type(value).__module__ in ("numpy", "ml_dtypes") and getattr(value, "shape", 0) == () and hasattr(value, "item")
    )


class _Identity:
    """Holds the object, so that no other can get its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


_EXACT = frozenset({int, bool, str, bytes, type(None)})
_PARTS: dict[type, Callable[[Any], Iterable[Any]]] = {
    **dict.fromkeys((object, SimpleNamespace), lambda value: ()),
    **{kind: kind.__iter__ for kind in (tuple, list, set, frozenset)},
    dict: lambda value: value.items(),
    int: lambda value: [int.__int__(value)],
    float: lambda value: [float.__float__(value)],
    str: lambda value: [str.__str__(value)],
    complex: lambda value: (value.real, value.imag),
    slice: lambda value: (value.start, value.stop, value.step),
}

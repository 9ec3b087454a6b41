"""`tl.constexpr`: the annotation for compile-time values, and the wrapper that host code may put around one."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class constexpr:
    """As an annotation, marks a parameter or a local as known at compile time.

    `tl.constexpr(value)` wraps a constant, and behaves like it. Kernels read plain globals just as well.
    """

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if isinstance(value, constexpr) else value

    def __class_getitem__(cls, _: object) -> Any:
        return cls

    def __repr__(self) -> str:
        return f"constexpr[{self.value!r}]"

    def __hash__(self) -> int:
        return hash(self.value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    @property
    def type(self) -> "constexpr_type":
        return constexpr_type(self.value)


@dataclass(frozen=True)
class constexpr_type:
    """The type of a constant, as `N.type` gives it."""

    value: Any


class Extent(int):
    """One of a shape that plain Python reads. In Triton it is a constexpr."""

    @property
    def value(self) -> int:
        return int(self)


class ListLike(tuple[Any, ...]):
    """A kernel's tuple as plain Python sees it. It may have been written as a list, so it joins and equals one."""

    @property
    def values(self) -> list[Any]:
        return list(self)

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return ListLike(found) if isinstance(key, slice) else found

    def __add__(self, other: Any) -> Any:
        return ListLike((*self, *other)) if isinstance(other, tuple | list) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        if isinstance(other, list):
            return [*other, *self]
        return ListLike((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: Any) -> Any:
        return ListLike(super().__mul__(count))

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return super().__eq__(tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return super().__ne__(tuple(other) if isinstance(other, list) else other)

    __hash__ = tuple.__hash__


def list_like(value: Any) -> Any:
    return ListLike(map(list_like, value)) if type(value) is tuple else value


class const:
    """An annotation for a pointer parameter that the kernel only reads."""


def unwrap(value: Any) -> Any:
    """The plain Python value behind a `constexpr` or a NumPy scalar. Lists become tuples."""
    if isinstance(value, constexpr):
        return unwrap(value.value)
    if type(value) is Extent:
        return int(value)
    if type(value) in (tuple, list, ListLike):
        return tuple(map(unwrap, value))
    if type(value).__module__ in ("numpy", "ml_dtypes") and getattr(value, "shape", None) == ():
        return value.item() if hasattr(value, "item") else value
    return value


def _forward(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def forwarded(*operands: Any) -> Any:
        values = [each.value if isinstance(each, constexpr) else each for each in operands]
        return function(*(values[::-1] if reflected else values))

    return forwarded


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(constexpr, f"__{_name}__", _forward(getattr(operator, f"__{_name}__")))
    setattr(constexpr, f"__r{_name}__", _forward(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "invert", "abs", "index", "getitem"):
    setattr(constexpr, f"__{_name}__", _forward(getattr(operator, _name)))
for _builtin in (bool, int, float, iter, len):
    setattr(constexpr, f"__{_builtin.__name__}__", _forward(_builtin))

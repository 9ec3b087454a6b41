"""Classes of the user's whose instances hold tiles and constants."""

import dataclasses
from typing import Any, NamedTuple

from tilec.errors import CompilationError
from tilec.language.constants import constexpr, unwrap
from tilec.language.function import TileFunction, is_constexpr
from tilec.language.values import Aggregate, describe, tensor


class Method(NamedTuple):
    function: TileFunction
    owner: Aggregate


class _Record(Aggregate):
    def __setattr__(self, name: str, value: Any) -> None:
        if name not in getattr(self, "__dataclass_fields__"):  # noqa: B009
            raise CompilationError(f"{type(self).__name__} has no field `{name}`")
        vars(self)[name] = unwrap(value)


def aggregate(cls: type) -> type:
    """Makes a class a record that kernels can build, pass to helpers and carry through loops and branches.

    Its annotations name the fields. `jit` methods are inlined. Plain ones, and `__init__`, run at compile time.
    """
    members = {name: member for name, member in vars(cls).items() if name not in ("__dict__", "__weakref__")}
    if isinstance(members.get("__init__"), TileFunction):
        members["__init__"] = members["__init__"].fn
    bases = tuple(base for base in cls.__bases__ if base is not object)
    made = type(cls.__name__, bases if issubclass(cls, _Record) else (*bases, _Record), members)
    made.__qualname__ = cls.__qualname__
    if "__init__" not in members:
        made.__init__ = _set_fields  # type: ignore[misc]
    return dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False, kw_only=True)(made)


def tritons_aggregate(cls: type) -> type:
    """As `aggregate`, but to plain Python a field that is annotated `constexpr` is one, and has `.value`."""
    made = aggregate(cls)
    if "__setattr__" not in vars(cls):
        made.__setattr__ = _set_wrapped  # type: ignore[method-assign,assignment]
    return made


def _set_wrapped(self: Any, name: str, value: Any) -> None:
    _Record.__setattr__(self, name, value)
    held = vars(self)[name]
    if is_constexpr(self.__dataclass_fields__[name].type) and _is_constant(held):
        vars(self)[name] = constexpr(held)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else not isinstance(value, tensor | Aggregate)


def _set_fields(self: Any, /, *values: Any, **named: Any) -> None:
    names, kind = list(self.__dataclass_fields__), type(self).__name__
    if len(values) > len(names) or named.keys() & names[: len(values)]:
        raise CompilationError(f"{kind} takes each of its fields once: {', '.join(names)}")
    for name, value in (dict(zip(names, values)) | named).items():
        setattr(self, name, value)
    if missing := [name for name in names if not hasattr(self, name)]:
        raise CompilationError(f"{kind} needs a value for `{missing[0]}`")


def aggregate_replace(instance: Any, **changes: Any) -> Any:
    """A copy of an instance of a `tilec.aggregate` class, with some fields changed."""
    if not isinstance(instance, _Record):
        raise CompilationError(f"expected an instance of an aggregate, not {describe(instance)}")
    copy = object.__new__(type(instance))
    for name, value in (vars(instance) | changes).items():
        setattr(copy, name, value)
    return copy

"""Variables hold tensors, constants, and tuples and aggregates of those. Control flow carries only the tensors."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from tilec import dtypes
from tilec.language.casts import convert
from tilec.language.emitter import emitter, to_tensor
from tilec.language.promotion import common_type, kind
from tilec.language.shapes import stretch
from tilec.language.values import Aggregate, describe, fits, tensor
from tilec.signature import constant_key


class Mismatch(Exception):
    """Two values that cannot be the same variable on different paths."""

    def __init__(self, first: Any, second: Any) -> None:
        self.first, self.second = describe(first), describe(second)


def _parts(value: Any) -> Sequence[Any] | None:
    if isinstance(value, Aggregate) and dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return value if isinstance(value, tuple) else None


def _rebuilt(model: Any, parts: Sequence[Any]) -> Any:
    if isinstance(model, Aggregate):  # A user's constructor may take other arguments than the fields.
        rebuilt = object.__new__(type(model))
        vars(rebuilt).update(zip((field.name for field in dataclasses.fields(cast(Any, model))), parts, strict=True))
        return rebuilt
    return type(model)(*parts) if hasattr(model, "_fields") else tuple(parts)


def settle(value: Any) -> Any:
    """What a value becomes when it is assigned or returned: numbers take their own types."""
    if isinstance(value, tuple):
        return _rebuilt(value, [settle(item) for item in value])
    return to_tensor(value) if type(value) in (int, float, bool) else value


def tensors_in(value: Any) -> list[tensor]:
    if isinstance(value, tensor):
        return [value]
    return [found for part in _parts(value) or () for found in tensors_in(part)]


def map_tensors(function: Callable[[tensor], Any], value: Any) -> Any:
    if isinstance(value, tensor):
        return function(value)
    parts = _parts(value)
    return value if parts is None else _rebuilt(value, [map_tensors(function, part) for part in parts])


def is_same(first: Any, second: Any) -> bool:
    if isinstance(first, tensor) and isinstance(second, tensor):
        if first.known is None or second.known is None:
            return first.dtype == second.dtype and first.handle is second.handle
        return first.dtype == second.dtype and constant_key(first.known) == constant_key(second.known)
    if first is second:
        return True
    translator: Any = emitter()
    return not (tensors_in(first) or tensors_in(second)) and translator.reads.run(_are_alike, first, second)


def _are_alike(first: Any, second: Any) -> bool:
    return constant_key(first) == constant_key(second)


def pair_tensors(first: Any, second: Any) -> list[tuple[tensor, tensor]]:
    """The tensors at the same places in two values, whose other parts must be equal."""
    if isinstance(first, tensor) and isinstance(second, tensor):
        return [(first, second)]
    left, right = _parts(first), _parts(second)
    if left is not None and right is not None and type(first) is type(second) and len(left) == len(right):
        return [pair for a, b in zip(left, right, strict=True) for pair in pair_tensors(a, b)]
    if not is_same(first, second):
        raise Mismatch(first, second)
    return []


def can_become(value: tensor, model: tensor) -> bool:
    """A known number may take the type of the scalar that it meets, if that keeps its kind and value."""
    if value.shape != model.shape or value.dtype == model.dtype:
        return value.shape == model.shape
    if value.known is None or model.dtype.is_ptr():
        return False
    return kind(value.dtype) <= kind(model.dtype) and fits(value.known, model.dtype)


def promoted(first: tensor, second: tensor) -> tensor:
    """A model of the type that arithmetic on both would have. A scalar may become a tile, but no tile grows."""
    has_one_type = first.dtype == second.dtype or not (first.dtype.is_ptr() or second.dtype.is_ptr())
    if not has_one_type or (first.shape and second.shape and first.shape != second.shape):
        raise Mismatch(first, second)
    dtype = common_type(first.dtype, second.dtype)
    if {first.dtype, second.dtype} == {dtypes.float16, dtypes.bfloat16}:
        dtype = dtypes.float32  # Neither holds the other's values.
    if dtype == dtypes.uint32 and any((each.known or 0) < 0 for each in (first, second)):
        dtype = dtypes.int64
    return tensor(None, dtype, first.shape or second.shape)


def meeting_type(first: tensor, second: tensor) -> tensor:
    """A model of a variable that is one or the other."""
    return second if can_become(first, second) else first if can_become(second, first) else promoted(first, second)


def cast_like(value: tensor, model: tensor) -> tensor:
    return stretch(convert(value, model.dtype), model.shape)


def with_tensors(form: Any, tensors: Iterable[tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), form)

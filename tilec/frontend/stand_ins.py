"""What plain Python gets in place of tensors: the numbers that are known, and for the rest only types and shapes."""

import inspect
from typing import Any

from tilec import language as tl
from tilec.errors import CompilationError
from tilec.frontend.structure import map_tensors, tensors_in
from tilec.language.constants import Extent, ListLike
from tilec.language.library import is_library
from tilec.language.values import Aggregate, Withheld, describe, tensor


class StandIns:
    """For one call. They hold nothing of this compile, so a later launch can repeat the call."""

    def __init__(self, function: Any, keeps_known: bool) -> None:
        self._function, self._keeps_known = function, keeps_known
        self._made: dict[int, tensor] = {}
        self._originals: dict[Withheld, tensor] = {}

    def hide(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.hide, value))
        if isinstance(value, Aggregate):
            if not is_library(type(value)):
                return value  # It stays whole, so that plain Python can read its constant fields.
            if any(each.known is None for each in tensors_in(value)):
                return map_tensors(self._stand_in, value)
        return map_tensors(self._stand_in if self._keeps_known else self._number_or_stand_in, value)

    def restore(self, result: Any) -> Any:
        """The function may have handed back what it was given."""
        return map_tensors(self._original, result) if self._originals and tensors_in(result) else result

    def _number_or_stand_in(self, x: tensor) -> Any:
        return self._stand_in(x) if x.known is None else x.known

    def _stand_in(self, x: tensor) -> tensor:
        if x.known is not None:
            return x
        if id(x) not in self._made:
            handle = Withheld(_refusal(self._function, x))
            if not is_python(self._function):
                raise CompilationError(handle.refusal)
            self._made[id(x)], self._originals[handle] = tensor(handle, x.dtype, ListLike(map(Extent, x.shape))), x
        return self._made[id(x)]

    def _original(self, x: tensor) -> tensor:
        if not isinstance(x.handle, Withheld) or (original := self._originals.get(x.handle)) is None:
            return x
        return original if x.dtype == original.dtype else tensor(original.handle, x.dtype, original.shape)


def is_python(function: Any) -> bool:
    return inspect.isfunction(function) or inspect.ismethod(function)


def _refusal(function: Any, value: tensor) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if name in tl.__all__:
        instead = f"use tl.{name}"
    elif name in tl.extra.libdevice.FUNCTIONS:
        instead = f"use tl.extra.libdevice.{name}"
    else:
        instead = "decorate it with @tilec.jit" if inspect.isfunction(function) else "only tl and jit functions do"
    return f"{name} is plain Python, and cannot take {describe(value)} at run time; {instead}"

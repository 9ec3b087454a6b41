"""Calls of everything but jit functions: the language's own, Python's builtins, and plain functions of constants."""

import builtins
import functools
import inspect
from collections.abc import Callable
from typing import Any

from tilec import language as tl
from tilec.errors import CompilationError
from tilec.frontend.diagnostics import blame_user
from tilec.frontend.expressions import attribute_of, items_of
from tilec.frontend.reads import Reads
from tilec.frontend.scope import suggestion
from tilec.frontend.stand_ins import StandIns, is_python
from tilec.frontend.structure import tensors_in
from tilec.language.arithmetic import logical_and, logical_or
from tilec.language.constants import list_like, unwrap
from tilec.language.debug import python_print
from tilec.language.function import TileFunction
from tilec.language.shapes import item
from tilec.language.values import Aggregate, describe, tensor


def _extreme(on_constants: Callable[..., Any], on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, propagate_nan: tl.PropagateNan = tl.PropagateNan.NONE, **kwargs: Any) -> Any:
        items = items_of(args[0]) if len(args) == 1 else args
        if kwargs or not any(isinstance(each, tensor) for each in items):
            return on_constants(items, **kwargs)
        return functools.reduce(lambda a, b: on_tensors(a, b, propagate_nan), items)

    return extreme


def _conversion(on_constants: type, dtype: tl.dtype) -> Callable[..., Any]:
    def convert(*args: Any) -> Any:
        if len(args) != 1 or not isinstance(args[0], tensor):
            return on_constants(*args)
        if args[0].known is not None:
            return on_constants(args[0].known)
        scalar = item(args[0])
        is_wide_enough = scalar.dtype.itemsize >= 4 and scalar.dtype.is_floating() == dtype.is_floating()
        return scalar if is_wide_enough and not dtype.is_bool() else scalar.to(dtype)

    return convert


def _isinstance(value: Any, kinds: Any) -> bool:
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    if tl.constexpr in kinds and not tensors_in(value):
        return True
    if tl.dtype in kinds and isinstance(value, tl.block_type):
        return True
    return isinstance(value, tuple(tuple if kind is list else kind for kind in kinds))


def _getattr(value: Any, name: str, *default: Any) -> Any:
    return attribute_of(value, name) if hasattr(value, name) or not default else default[0]


def _eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """An iterator could be read only once, and perhaps on another path than the one that made it."""
    return lambda *args, **kwargs: items_of(function(*args, **kwargs))


def _on_items(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda items=(), *rest: function(items_of(items), *rest)


_BUILTINS: dict[Any, Callable[..., Any]] = {
    range: tl.range,
    print: python_print,
    min: _extreme(min, tl.minimum),
    max: _extreme(max, tl.maximum),
    int: _conversion(int, tl.int32),
    float: _conversion(float, tl.float32),
    bool: _conversion(bool, tl.int1),
    isinstance: _isinstance,
    getattr: _getattr,
    divmod: lambda a, b: (a // b, a % b),
    list: _on_items(tuple),
    tuple: _on_items(tuple),
    sum: _on_items(sum),
    any: _on_items(lambda items: functools.reduce(logical_or, items, False) if tensors_in(items) else any(items)),
    all: _on_items(lambda items: functools.reduce(logical_and, items, True) if tensors_in(items) else all(items)),
    **{function: _eager(function) for function in (enumerate, zip, reversed)},
    **{function: function for function in (abs, len, hasattr, type, pow, slice, str, repr)},
}


def _takes_tensors(function: Any) -> bool:
    is_record = isinstance(function, type) and issubclass(function, tuple | Aggregate)
    is_method = isinstance(getattr(function, "__self__", None), tuple | Aggregate)
    return is_record or is_method or (getattr(function, "__module__", None) or "").startswith("tilec.language")


def bind(
    name: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            for keyword in sorted(kwargs.keys() - signature.parameters.keys()):
                hint = suggestion(keyword, signature.parameters)
                raise CompilationError(f"{name} has no parameter `{keyword}`{hint}") from None
        raise CompilationError(f"{name}({', '.join(signature.parameters)}): {error}") from None


def _call(function: Any, keywords: tuple[str, ...], *values: Any) -> Any:
    """The last values go to the keywords."""
    count = len(values) - len(keywords)
    return unwrap(function(*values[:count], **dict(zip(keywords, values[count:], strict=True))))


def _call_with_lists(function: Any, keywords: tuple[str, ...], *values: Any) -> Any:
    return _call(function, keywords, *map(list_like, values))


def _is_the_hosts(function: Any) -> bool:
    return (function.__module__ or "").partition(".")[0] in ("tilec", "triton")


def _module_of(function: Any) -> tuple[str, str]:
    return function.__module__, function.__name__


def _run_plain(run: Callable[[tuple[Any, ...]], Any], function: Any, values: tuple[Any, ...]) -> Any:
    """A known scalar goes in as its number, unless the function asks it for what only a tensor has, such as `dtype`."""
    stand_ins = StandIns(function, keeps_known=False)
    try:
        return stand_ins.restore(run(stand_ins.hide(values)))
    except AttributeError as error:
        if not any(each.known is not None and each.known is error.obj for each in tensors_in(values)):
            raise
    stand_ins = StandIns(function, keeps_known=True)
    return stand_ins.restore(run(stand_ins.hide(values)))


def call_python(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reads: Reads) -> Any:
    if not callable(function):
        raise CompilationError(f"cannot call {describe(function)}")
    name = getattr(function, "__name__", type(function).__name__)
    looks_inside = name in ("getattr", "hasattr") and any(isinstance(each, TileFunction) for each in args)
    is_plain = False
    if getattr(builtins, name, None) is function and function in _BUILTINS:
        function = _BUILTINS[function]
    elif name == "cdiv" and not inspect.ismethod(function) and _is_the_hosts(function):
        reads.run(_module_of, function)
        function = tl.cdiv
    else:
        is_plain = not _takes_tensors(function)
    values = *args, *kwargs.values()
    call = _call_with_lists if is_plain and is_python(function) else _call

    def run(values: tuple[Any, ...]) -> Any:
        is_pure = reads.is_pure(function, values)
        return reads.run(call, function, tuple(kwargs), *values, always=looks_inside, is_pure=is_pure)

    with blame_user(f"in this call of {name}"):
        try:
            if function is tl.static_print:
                return _call(function, tuple(kwargs), *values)
            return _run_plain(run, function, values) if is_plain else run(values)
        except TypeError:
            if inspect.isfunction(function) or inspect.ismethod(function):
                bind(name, inspect.signature(function), args, kwargs)
            raise

"""Writes a Python function for each form of call: its keywords, and the types of its arguments.

The function reads the arguments in straight-line code and looks up a route. It decides nothing itself: calls with equal
keys would get the same launcher from the general path, which is asked about each new key. For `kernel[grid](x, n)`:

    v0, v1, = args
    if len(keywords) != 0 or type(v0) is not c0 or type(v1) is not c1: raise LookupError
    v0_at = v0.data_ptr(); v0_size = v0.nbytes if v0.is_contiguous() else torch_span(v0)
    key = (v0.dtype, v0.get_device(), v0_at & 15, (the class of v1), ...)
    route = routes.get(key)
    ...
    return route(grid, None, v0_at, v1, v0_at, v0_size)
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilec import config, dtypes
from tilec.language.constants import constexpr, unwrap
from tilec.language.function import TileFunction
from tilec.runtime.arrays import readers
from tilec.runtime.arrays.descriptor import TensorDescriptor
from tilec.runtime.arrays.device_array import DeviceArray
from tilec.runtime.arrays.streams import stream_handle
from tilec.runtime.grid import checked_grid
from tilec.runtime.launch.arguments import DIVISIBILITY, WIDE_BEHIND_BYTES, Binder, Rule
from tilec.runtime.launch.generated import define, listed
from tilec.runtime.launch.route import STALE
from tilec.signature import constant_key

_TEMPLATE = """
def launch(grid, /, *args, **keywords):
    try:
        {reads}
        key = ({key})
        route = routes.get(key)
    except Exception:
        key = None
    if key is None:
        return mismatch(launch, grid, args, keywords)
    if type(grid) is not tuple:
        grid = checked_grid(grid({{{by_name}}}) if callable(grid) else grid)
    if route and (compiled := route(grid, {stream}, {values}{spans})) is not STALE:
        return compiled
    return learn(routes, key, ({values}), may_be_one, grid, args, keywords)
"""
# The generated code compares all pairs of arrays, and Python cannot compile an expression of thousands.
_MOST_ARRAYS = 256
# Python compares integers below 2**30 fastest.
_INTEGER_KEY = "(DIVISIBILITY[{0} & 15] if 1 < {0} < 0x3FFFFFFF else -{0} if -1 < {0} < 2 else integer_class({0}))"


class Unsupported(Exception):
    """The call has an argument that only the general path reads."""


@dataclass(frozen=True)
class _Variable:
    """A variable of the generated function, with its value in the call that the function is written for."""

    name: str
    value: Any


def form_of(values: Iterable[Any]) -> tuple[Any, ...]:
    """The types of the values, and of their parts. The written function checks exactly these."""
    return tuple([form_of(_parts(value)) if type(value) in _COMPOSITE else type(value) for value in values])


def _parts(value: Any) -> Sequence[Any]:
    return value if type(value) is tuple else (value.base, *value.shape, *value.strides, TensorDescriptor)


def write_launch(
    rules: Sequence[Rule], bind: Binder, args: Sequence[Any], keywords: Mapping[str, Any], **callbacks: Any
) -> Callable[..., Any]:
    """`callbacks` are the template's `mismatch` and `learn`. Raises Unsupported."""
    writer = _Writer()
    positional = writer.unpack("args", args)
    named = {name: writer.read(f"keywords[{name!r}]", value) for name, value in keywords.items()}
    writer.guard([*positional, *named.values()], f"len(keywords) != {len(keywords)}")
    values, others = bind(*positional, **named)
    by_name = {rule.name: writer.variable_for(value) for rule, value in zip(rules, values)}
    for rule in rules:
        writer.argument(by_name[rule.name], rule)
    for name, variable in others.items():
        if name != "stream":
            writer.constant(variable)
    stream = others.get("stream")
    sizes = writer.spans[1::2]
    if not 0 < len(sizes) <= _MOST_ARRAYS:
        raise Unsupported
    writer.key.append(f"({' | '.join(sizes)}) >> 31 and bit_lengths({', '.join(sizes)})")
    writer.key += [f"environment({name!r})" for name in config.LAUNCH_VARIABLES]
    source = _TEMPLATE.format(
        reads="\n        ".join(writer.lines),
        key=listed(writer.key),
        by_name=", ".join(f"{name!r}: {variable.name}" for name, variable in (by_name | others).items()),
        values=listed(writer.values),
        spans=listed(writer.spans),
        stream="None" if stream is None or stream.value is None else f"stream_handle({stream.name})",
    )
    return define(source, {**_HELPERS, **writer.namespace, **callbacks, "routes": {}, "may_be_one": writer.may_be_one})


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self.key: list[str] = []
        self.values: list[str] = []
        """The kernel's parameters, and the integers that would be parameters if they were not 1."""
        self.may_be_one: set[int] = set()
        self.spans: list[str] = []
        """Each array's lowest address, and the bytes that it spans."""
        self._names = (f"v{number}" for number in itertools.count())

    def read(self, expression: str, value: Any) -> _Variable:
        variable = _Variable(next(self._names), value)
        self.lines.append(f"{variable.name} = {expression}")
        return variable

    def unpack(self, expression: str, values: Iterable[Any]) -> list[_Variable]:
        variables = [_Variable(next(self._names), value) for value in values]
        self.lines.append(f"({listed(variable.name for variable in variables)}) = {expression}")
        return variables

    def guard(self, variables: Iterable[_Variable], *more: str) -> None:
        tests = [*more, *(f"type({each.name}) is not {self._global(type(each.value))}" for each in variables)]
        if tests:
            self.lines.append(f"if {' or '.join(tests)}: raise LookupError")

    def variable_for(self, bound: Any) -> _Variable:
        """Binding gives a variable, a tuple of them for `*rest`, or a parameter's default."""
        if isinstance(bound, _Variable):
            return bound
        if type(bound) is tuple and bound and isinstance(bound[0], _Variable):
            return self.read(f"({listed(item.name for item in bound)})", tuple(item.value for item in bound))
        return _Variable(self._global(bound), bound)

    def constant(self, variable: _Variable) -> None:
        if type(variable.value) in (int, bool, str) or isinstance(variable.value, TileFunction | dtypes.DType):
            self.key.append(variable.name)
        elif variable.value is not None:
            self.key.append(f"constant_key(unwrap({variable.name}))")

    def argument(self, variable: _Variable, rule: Rule) -> None:
        value, kind = variable.value, type(variable.value)
        if rule.is_constant or value is None or isinstance(value, str | TileFunction | dtypes.DType | constexpr):
            self.constant(variable)
        elif kind in (int, float, bool):
            self._scalar(variable, rule)
        elif kind is tuple:
            self.guard(items := self.unpack(variable.name, value))
            for item in items:
                self.argument(item, rule)
        elif kind is TensorDescriptor:
            self._descriptor(variable)
        else:
            self._array(variable)

    def _scalar(self, variable: _Variable, rule: Rule) -> None:
        kind, dtype = type(variable.value), rule.dtype
        if dtype is not None:
            given, kind = kind, float if dtype.is_floating() else bool if dtype.is_bool() else int
            if kind is int and (given is float or dtype.is_ptr() or dtype.primitive_bitwidth < 32):
                raise Unsupported
            if given is not kind:
                variable = self.read(f"{kind.__name__}({variable.name})", kind(variable.value))
        if kind is int:
            self.key.append(_INTEGER_KEY.format(variable.name))
            if rule.on_one:
                self.may_be_one.add(len(self.values))
        self.values.append(variable.name)

    def _descriptor(self, variable: _Variable) -> None:
        name, descriptor = variable.name, variable.value
        base = self.read(f"{name}.base", descriptor.base)
        sizes = [*self.unpack(f"{name}.shape", descriptor.shape), *self.unpack(f"{name}.strides", descriptor.strides)]
        self.guard([base, *sizes])
        self._array(base)
        for size in sizes:
            self._scalar(size, Rule(name, dtype=dtypes.int32))
        self.key += [f"tuple({name}.block_shape)", f"{name}.padding"]

    def _array(self, variable: _Variable) -> None:
        x, reader = variable.name, readers.reader_for(variable.value)
        address, low, size = f"{x}_at", f"{x}_at", f"{x}_size"
        if reader is readers.read_torch:
            self.lines.append(f"{address} = {x}.data_ptr()")
            self.lines.append(f"{size} = {x}.nbytes if {x}.is_contiguous() else torch_span({x})")
            self.key += [f"{x}.dtype", f"{x}.get_device()", f"{x}.is_neg()"]
        elif reader is readers.read_cupy:
            low = f"{x}_low"
            self.lines.append(f"{address} = {x}.data.ptr")
            self.lines.append(f"{low}, {size} = ({address}, {x}.nbytes) if {x}._c_contiguous else cupy_span({x})")
            self.key += [f"{x}.dtype", f"{x}.data.device_id"]
        elif type(variable.value) is DeviceArray:
            self.lines.append(f"{address}, {size} = {x}.address, {x}.nbytes")
            self.key.append(f"{x}.kind")
        else:
            raise Unsupported
        self.key.append(f"{address} & 15")
        self.values.append(address)
        self.spans += [low, size]

    def _global(self, value: Any) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name


def _torch_span(tensor: Any) -> int:
    """The bytes spanned by a tensor that is not contiguous, and so not empty. PyTorch has no negative strides."""
    strides = tensor.stride()
    return int((1 + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)) * tensor.itemsize)


def _cupy_span(value: Any) -> tuple[int, int]:
    array = readers.read_cupy(value)
    if array.address - array.low >= WIDE_BEHIND_BYTES:  # It needs 64-bit offsets, which the key would not show.
        raise Unsupported
    return array.low, array.high - array.low


_COMPOSITE = frozenset({tuple, TensorDescriptor})
_HELPERS = {
    "DIVISIBILITY": DIVISIBILITY,
    "STALE": STALE,
    "bit_lengths": lambda *sizes: tuple(map(int.bit_length, sizes)),
    "checked_grid": checked_grid,
    "constant_key": constant_key,
    "cupy_span": _cupy_span,
    "environment": config.raw_variable,
    "integer_class": lambda n: (DIVISIBILITY[n & 15], n < 0, (~n if n < 0 else n).bit_length()),
    "stream_handle": stream_handle,
    "torch_span": _torch_span,
    "unwrap": unwrap,
}

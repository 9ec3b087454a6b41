"""What a function gets in place of arrays while it is traced: tensors that record what is done to them."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tilec.errors import CompilationError, SourceLocation
from tilec.superopt.arithmetics import Floats

SUPPORTED = (
    "matmul, sum, mean, max, add, subtract, multiply, divide, exp, square, sqrt, silu, gelu, relu, rms_norm, softmax "
    "and transposes"
)
METHODS = ("sum", "mean", "max", "amax", "rsqrt", "pow", "swapaxes", "transpose", "permute")
FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What the functions of NumPy and PyTorch do to a tensor, by name. `spellings` builds them on this module."""
_NOT_THE_USER = ("tilec.superopt.", "numpy.", "torch.")


def refuse(message: str) -> NoReturn:
    """Raises an error at the innermost line of the user's."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USER):
        frame = frame.f_back
    if frame is None:
        raise CompilationError(message)
    place = inspect.getframeinfo(frame, 0)
    span = place.positions
    is_one_line = span and span.lineno == span.end_lineno
    start, end = (span.col_offset or 0, (span.end_col_offset or 0) * bool(is_one_line)) if span else (0, 0)
    raise CompilationError(message, SourceLocation(place.filename, place.lineno, start + 1, end + 1))


def unsupported(what: str) -> NoReturn:
    refuse(f"the superoptimizer does not support {what}; it traces {SUPPORTED}")


class Dimension:
    """The extent of an input's dimension. Those that an operator matches are merged."""

    def __init__(self, example: int) -> None:
        self.example = example
        self.is_broadcast = False
        self.is_fixed = False
        self.merged_into: Dimension | None = None

    @property
    def root(self) -> Dimension:
        return self.merged_into.root if self.merged_into else self


Dimensions = tuple[Dimension | None, ...]
"""None has extent 1 at every shape."""


def _size(dimension: Dimension | None) -> int:
    return dimension.example if dimension else 1


def _match(first: Dimension | None, second: Dimension | None) -> Dimension | None:
    """Of two that are equal in the example, or of which one has extent 1."""
    if first is None or second is None:
        return first or second
    if first.example != second.example:
        unit, other = sorted((first, second), key=_size)
        unit.is_broadcast = True
        return other
    if first.root is not second.root:
        second.root.merged_into = first.root
    return first


def _broadcast(first: Dimensions, second: Dimensions, complaint: str) -> Dimensions:
    pairs = list(itertools.zip_longest(first[::-1], second[::-1]))[::-1]
    if any(_size(a) != _size(b) and 1 not in (_size(a), _size(b)) for a, b in pairs):
        refuse(complaint)
    return tuple(_match(a, b) for a, b in pairs)


class Tensor:
    """`places` says, for each dimension of each operand, which of this tensor's it is. None is the reduced one."""

    def __init__(
        self,
        op: str,
        dimensions: Dimensions,
        operands: Sequence[Tensor] = (),
        places: Sequence[Sequence[int | None]] = (),
        detail: Any = None,
    ) -> None:
        self._op, self._dimensions, self._detail = op, dimensions, detail
        self._operands, self._places = operands, places

    @property
    def ndim(self) -> int:
        return len(self._dimensions)

    @property
    def shape(self) -> tuple[Extent | int, ...]:
        return tuple(Extent(dimension) if dimension else 1 for dimension in self._dimensions)

    @property
    def T(self) -> Tensor:
        return self._arranged(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    def swapaxes(self, first: int, second: int) -> Tensor:
        order, a, b = list(range(self.ndim)), self._place(first), self._place(second)
        order[a], order[b] = b, a
        return self._arranged(order)

    def transpose(self, *order: Any) -> Tensor:
        """Two numbers name the axes to swap, as in PyTorch. Any other count is NumPy's whole order."""
        if order == (0, 1) and self.ndim == 2:
            refuse("transpose(0, 1) of a matrix means one thing in NumPy and another in PyTorch; write .T")
        return self.swapaxes(*order) if len(order) == 2 else self.permute(*order) if order else self.T

    def permute(self, *order: Any) -> Tensor:
        places = [self._place(axis) for axis in (order[0] if order and isinstance(order[0], Sequence) else order)]
        if sorted(places) != list(range(self.ndim)):
            refuse(f"{tuple(places)} is no order of {self.ndim} axes")
        return self._arranged(places)

    def __getitem__(self, index: Any) -> Tensor:
        items = list(index) if isinstance(index, tuple) else [index]
        if not all(item is None or item is ... or (isinstance(item, slice) and item == slice(None)) for item in items):
            unsupported("indexing with anything but ':', '...' and None")
        at = items.index(...) if ... in items else len(items)
        unnamed = self.ndim - items.count(slice(None))
        if unnamed < 0 or items.count(...) > 1:
            refuse(f"too many indices for a tensor of {self.ndim} dimensions")
        items[at : at + 1] = [slice(None)] * unnamed
        places = itertools.count()
        return self._arranged([None if item is None else next(places) for item in items])

    def sum(self, axis: Any = None, keepdims: bool = False, **torch_names: Any) -> Tensor:
        return self._folded("sum", axis, keepdims, torch_names)

    def mean(self, axis: Any = None, keepdims: bool = False, **torch_names: Any) -> Tensor:
        return self._folded("mean", axis, keepdims, torch_names)

    def max(self, axis: Any = None, keepdims: bool = False, **torch_names: Any) -> Tensor:
        if torch_names:
            unsupported("PyTorch's max along a dimension, which gives indices too (write amax)")
        return self.amax(axis, keepdims)

    def amax(self, axis: Any = None, keepdims: bool = False, **torch_names: Any) -> Tensor:
        return self._folded("max", axis, keepdims, torch_names)

    def rsqrt(self) -> Tensor:
        return 1 / apply("sqrt", self)

    def __add__(self, other: Any) -> Tensor:
        return apply("add", self, other)

    def __radd__(self, other: Any) -> Tensor:
        return apply("add", other, self)

    def __sub__(self, other: Any) -> Tensor:
        return apply("subtract", self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return apply("subtract", other, self)

    def __mul__(self, other: Any) -> Tensor:
        return apply("multiply", self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return apply("multiply", other, self)

    def __truediv__(self, other: Any) -> Tensor:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return apply("divide", other, self)

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return self * -1

    def __matmul__(self, other: Any) -> Tensor:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return matmul(other, self)

    def __pow__(self, power: Any) -> Tensor:
        if not _is_traced_power(power):
            unsupported("a power other than 2, 1, 0.5 or their negatives")
        raised = self if abs(power) == 1 else apply("square" if abs(power) == 2 else "sqrt", self)
        return raised if power > 0 else 1 / raised

    def pow(self, power: Any) -> Any:
        return self**power

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return (
            functools.partial(_checked(name, FUNCTIONS[name]), self) if name in FUNCTIONS else unsupported(f"'{name}'")
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        return _call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", args, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return _call(function.__name__, args, keywords)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "max" and len(args) > 1:
            unsupported("PyTorch's max of two tensors, or along a dimension, which gives indices too (write amax)")
        return _call(function.__name__, args, kwargs or {})

    def _example_shape(self) -> tuple[int, ...]:
        return tuple(map(_size, self._dimensions))

    def _place(self, axis: Any) -> int:
        if not isinstance(axis, numbers.Integral) or not -self.ndim <= int(axis) < self.ndim:
            refuse(f"a tensor of shape {self._example_shape()} has no axis {axis!r}")
        return int(axis) % self.ndim

    def _arranged(self, order: Sequence[int | None]) -> Tensor:
        """None in `order` is a new dimension, and one that it leaves out has extent 1."""
        dimensions = tuple(None if place is None else self._dimensions[place] for place in order)
        return Tensor("view", dimensions, [self], [[order.index(p) if p in order else None for p in range(self.ndim)]])

    def _folded(self, op: str, axis: Any, keepdims: bool, torch_names: dict[str, Any]) -> Tensor:
        axis, keepdims = torch_names.pop("dim", axis), torch_names.pop("keepdim", keepdims)
        if torch_names:
            unsupported(f"'{next(iter(torch_names))}' in {op}")
        if not isinstance(keepdims, numbers.Integral | np.bool_ | None):
            unsupported(f"'dtype' or 'out' in {op}")  # NumPy has them where PyTorch has keepdim.
        if isinstance(axis, Sequence) and not axis:
            refuse(f"a {op} over no axes means one thing in NumPy and another in PyTorch")
        named = range(self.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        places, folded = sorted({self._place(each) for each in named}, reverse=True), self
        for place in places:
            if dimension := self._dimensions[place]:
                kept = [None if each == place else each for each in range(self.ndim)]
                left = tuple(None if each is None else folded._dimensions[each] for each in kept)
                folded = Tensor("sum" if op == "mean" else op, left, [folded], [kept], dimension)
                folded = folded / Extent(dimension) if op == "mean" else folded
        return folded if keepdims else folded._arranged([each for each in range(self.ndim) if each not in places])


class Number(Tensor):
    """Follows from shapes. Arithmetic keeps it symbolic, but any use as a Python number fixes them for every call."""

    def __init__(self, op: str, operands: Sequence[Any], detail: Any = None) -> None:
        super().__init__(op, (), list(map(as_tensor, operands)), [()] * len(operands), detail)
        self._given = operands

    def _fixed(self) -> Any:
        return np.asarray(Floats(np.float64).apply(self._op, *map(_python_value, self._given))).item()

    def __pow__(self, power: Any) -> Any:
        return super().__pow__(power) if _is_traced_power(power) else self._fixed() ** _python_value(power)


class Extent(Number):
    """An entry of a shape."""

    def __init__(self, dimension: Dimension) -> None:
        super().__init__("extent", (), dimension)

    def _fixed(self) -> int:
        self._detail.is_fixed = True
        return int(self._detail.example)


def _python_value(value: Any) -> Any:
    return value._fixed() if isinstance(value, Number) else value


def _is_traced_power(power: Any) -> bool:
    return isinstance(power, numbers.Real) and abs(power) in (0.5, 1, 2)


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses arguments that it does not take, at the user's line."""
    signature = inspect.signature(function)

    def call(*args: Any, **keywords: Any) -> Any:
        try:
            signature.bind(*args, **keywords)
        except TypeError as error:
            refuse(f"the superoptimizer does not support this call of '{name}': {error}")
        return function(*args, **keywords)

    return call


def _call(name: str, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if name not in FUNCTIONS:
        unsupported(f"'{name}'")
    return _checked(name, FUNCTIONS[name])(*args, **keywords)


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, numbers.Real):
        refuse(f"an operand is of type {type(value).__name__}; pass arrays as arguments, and use numbers as constants")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        refuse("a constant must be finite, and this one is too large for a float")
    if not math.isfinite(value):
        refuse(f"a constant must be finite, not {value}")
    return Tensor("constant", (), detail=float(value))


def apply(op: str, *operands: Any) -> Tensor:
    """An elementwise operator."""
    if all(isinstance(operand, Number | numbers.Real) for operand in operands):
        return Number(op, operands)
    tensors = [as_tensor(operand) for operand in operands]
    first, last = tensors[0], tensors[-1]
    complaint = f"cannot {op} shapes {first._example_shape()} and {last._example_shape()}"
    dimensions = _broadcast(first._dimensions, last._dimensions, complaint)
    return Tensor(op, dimensions, tensors, [range(len(dimensions) - each.ndim, len(dimensions)) for each in tensors])


def matmul(left: Any, right: Any) -> Tensor:
    a, b = as_tensor(left), as_tensor(right)
    complaint = f"cannot multiply matrices of shapes {a._example_shape()} and {b._example_shape()}"
    if not a.ndim or not b.ndim or a._example_shape()[-1] != b._example_shape()[-2:][0]:
        refuse(complaint)
    contracted = _match(a._dimensions[-1], b._dimensions[-2:][0])
    batch = _broadcast(a._dimensions[:-2], b._dimensions[:-2], complaint)
    rows, columns = a._dimensions[-2:-1], b._dimensions[-1:] * (b.ndim > 1)
    first, after = len(batch), len(batch) + len(rows)
    a_places = [*range(first - max(a.ndim - 2, 0), after), None]
    b_places = [*range(first - max(b.ndim - 2, 0), first), None, *range(after, after + len(columns))]
    if contracted and None in (a._dimensions[-1], b._dimensions[-2:][0]):
        contracted.is_broadcast = True
    return Tensor("matmul", (*batch, *rows, *columns), [a, b], [a_places, b_places], contracted)


def _refusing(what: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: unsupported(what)


def _on_values(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values, **keywords: function(*map(_python_value, values), **keywords)


_ON_INTEGERS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "floordiv": "//", "mod": "%"}
_OTHER_BINARY = {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>", "divmod": "divmod"}
_ON_VALUES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_ON_INTEGERS, "index")},
    **{each.__name__: each for each in (bool, int, float, abs, round, hash, format)},
    "array": np.array,
    "rfloordiv": lambda right, left: left // right,
    "rmod": lambda right, left: left % right,
    "rpow": lambda right, left: left**right,
}
_REFUSED = {
    **{name: f"'{sign}'" for name, sign in _ON_INTEGERS.items()},
    **{name: f"'{name}'" for name in ("abs", "len", "float", "int", "round")},
    **{f"r{name}": f"'{_ON_INTEGERS[name]}'" for name in ("floordiv", "mod")},
    **{f"{side}{name}": f"'{sign}'" for name, sign in _OTHER_BINARY.items() for side in ("", "r")},
    "rpow": "a tensor as an exponent",
    "invert": "'~'",
    "bool": "a branch on a tensor",
    "iter": "a loop over a tensor",
    "array": "conversion to an array",
    "setitem": "assignment to part of a tensor",
    **dict.fromkeys(("iadd", "isub", "imul", "itruediv"), "an update in place (write x = x + y)"),
}
for _name, _what in _REFUSED.items():
    setattr(Tensor, f"__{_name}__", _refusing(_what))
for _name, _function in _ON_VALUES.items():
    setattr(Number, f"__{_name}__", _on_values(_function))
for _name in ("add", "sub", "mul", "truediv"):  # A Python number is never updated in place.
    setattr(Number, f"__i{_name}__", getattr(Tensor, f"__{_name}__"))
for _name in METHODS:
    setattr(Tensor, _name, _checked(_name, getattr(Tensor, _name)))

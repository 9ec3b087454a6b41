"""The values that a kernel computes with, and the checks that turn a user's argument into one."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError

Shape = tuple[int, ...]
Operand: TypeAlias = Any
"""A tensor or a Python number, as a kernel passes it."""
Function = TypeVar("Function", bound=Callable[..., Any])

MAX_TILE_ELEMENTS = 2**20
_FLOAT32_NORMAL = (2.0**-126, (2 - 2.0**-23) * 2.0**127)


@dataclass(frozen=True)
class block_type:
    """The type of a tile, as `x.type` gives it."""

    element_ty: DType
    shape: Shape

    @property
    def scalar(self) -> DType:
        return self.element_ty

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def get_block_shapes(self) -> Shape:
        return self.shape

    @property
    def nbytes(self) -> int:
        return self.numel * self.element_ty.itemsize

    def with_element_ty(self, scalar_ty: DType) -> block_type:
        return block_type(scalar_ty, self.shape)

    def is_block(self) -> bool:
        return True

    @property
    def name(self) -> str:
        return f"<{self.shape}, {self.element_ty}>"


for _name in vars(DType):  # As in Triton, a tile's type is no number or pointer; ask its `scalar` about those.
    if _name.startswith("is_") and _name not in ("is_block", "is_dtype"):
        setattr(block_type, _name, lambda self: False)


class tuple_type(tuple[Any, ...]):
    """The types of a tuple's items, as `items.type` gives them."""

    fields: tuple[str, ...] | None = None

    @property
    def types(self) -> tuple[Any, ...]:
        return tuple(self)


@dataclass(frozen=True, eq=False)
class Withheld:
    """The handle of a tensor that only shows plain Python a type and a shape."""

    refusal: str
    """What to say if its value is used."""


class tensor:
    """A tile, or a scalar when `shape` is empty. It has Python's operators, and most `tl` functions as methods.

    A scalar that the compiler has worked out has that number in `known`, and may stand where a constant is needed.
    """

    __slots__ = ("_digits", "dtype", "handle", "known", "shape")

    def __init__(self, handle: Any, dtype: DType, shape: Shape = (), known: float | None = None) -> None:
        self.handle = handle
        self.dtype = dtype
        self.shape = shape
        self.known = known
        self._digits: Digits | None = None
        """Set where the type is fp32 only because Python's floats default to that."""

    @property
    def type(self) -> DType | block_type:
        return block_type(self.dtype, self.shape) if self.shape else self.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return str(self.known) if self.known is not None else f"{self.dtype}{list(self.shape) if self.shape else ''}"

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.known is None else self.known, spec)

    def __hash__(self) -> int:
        return id(self) if self.known is None else hash(self.known)

    def __bool__(self) -> bool:
        return bool(constant_of(self, "a truth value here"))

    def __index__(self) -> int:
        return constant_int(self, "this number")

    def __float__(self) -> float:
        return float(constant_of(self, "this number"))

    def __len__(self) -> int:
        if not self.shape:
            raise CompilationError(f"{describe(self)} has no length")
        return self.shape[0]

    def __iter__(self) -> Any:
        raise CompilationError(f"cannot unpack or loop over {describe(self)}; index it, or use tl.split")

    if TYPE_CHECKING:  # The modules that define the operators and the methods attach them.
        _any: Any = None
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _any
        __floordiv__ = __mod__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __neg__ = __invert__ = _any
        __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = _any

        def __getattr__(self, name: str) -> Any: ...


Digits: TypeAlias = float | Callable[[], tensor]
"""What an fp32 value was before it was rounded: a number, or a function that computes it in fp64."""


class Aggregate:
    """A frozen dataclass of tensors and constants, which control flow carries field by field."""


def method(function: Function) -> Function:
    """Also offers `tl.f(x, ...)` as `x.f(...)`."""
    setattr(tensor, function.__name__, function)
    return function


def describe(value: object) -> str:
    """A value as an error message names it."""
    if isinstance(value, tensor):
        if value.shape:
            return f"a tile of {value.dtype} with shape {list(value.shape)}"
        return f"a scalar of {value.dtype}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if isinstance(value, Aggregate):
        return f"a {type(value).__name__.replace('_', ' ')}"
    if isinstance(value, DType):
        return f"the type {value}"
    if value is None or isinstance(value, int | float | str):
        return reprlib.repr(value)
    return (
        f"the function {value.__name__}"
        if hasattr(value, "__name__") and callable(value)
        else f"a {type(value).__name__}"
    )


def literal_type(number: float) -> DType:
    """The type that a Python number has on its own."""
    if isinstance(number, bool):
        return dtypes.int1
    if isinstance(number, float):
        is_ordinary = (
            number == 0 or not math.isfinite(number) or _FLOAT32_NORMAL[0] <= abs(number) <= _FLOAT32_NORMAL[1]
        )
        return dtypes.float32 if is_ordinary else dtypes.float64
    for dtype in (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64):
        if fits(number, dtype):
            return dtype
    raise CompilationError(f"an integer of {number.bit_length()} bits does not fit in any integer type")


def fits(number: float, dtype: DType) -> bool:
    return not dtype.is_int() or dtype.get_int_min_value() <= number <= dtype.get_int_max_value()


def keep_digits(x: tensor, digits: Digits | None) -> tensor:
    """The same value, which becomes `digits` if it meets a 64-bit type. With None it is an ordinary fp32."""
    if not x.dtype.is_fp32():
        return x
    marked = tensor(x.handle, x.dtype, x.shape, x.known)
    marked._digits = digits
    return marked


def digits_of(x: Operand) -> Digits | None:
    """None unless it is a Python number, or is made of those alone."""
    return x._digits if isinstance(x, tensor) else float(x)


def constant_of(value: Any, what: str) -> Any:
    if not isinstance(value, tensor):
        return value
    if isinstance(value.handle, Withheld):
        raise CompilationError(value.handle.refusal)
    if value.known is None:
        raise CompilationError(
            f"{what} must be known at compile time, but it is {describe(value)} that is computed at run time; "
            "declare the parameters that it comes from as tl.constexpr"
        )
    return value.known


def constant_int(value: Any, what: str) -> int:
    number = constant_of(value, what)
    if not isinstance(number, int):
        raise CompilationError(f"{what} must be an integer, not {describe(number)}")
    return int(number)


def sequence(value: Any) -> tuple[Any, ...]:
    """One item, or a sequence of them, as a tuple."""
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def spread(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """For functions that take both `f(x, 2, 3)` and `f(x, (2, 3))`."""
    return sequence(arguments[0]) if len(arguments) == 1 else arguments


def constant_shape(shape: Any) -> Shape:
    extents = tuple(constant_int(extent, "a tile's extent") for extent in sequence(shape))
    if any(extent < 1 for extent in extents):
        raise CompilationError(f"a tile's extents must be positive, not {list(extents)}")
    return extents


def constant_axis(axis: Any, rank: int) -> int:
    """Counts from the end if it is negative."""
    number = constant_int(axis, "the axis")
    if not -rank <= number < rank:
        raise CompilationError(f"axis {number} is out of range for a tile of rank {rank}")
    return number % rank


def element_type(dtype: Any) -> DType:
    scalar = dtype.scalar if isinstance(dtype, block_type | DType) else dtype
    if not isinstance(scalar, DType):
        raise CompilationError(f"expected a type such as tl.float32, not {describe(dtype)}")
    if not scalar.mlir:
        raise CompilationError(
            f"no value can have the type {scalar}; the 8-bit floats are tl.float8e4nv and tl.float8e5"
        )
    return scalar


def choice(value: Any, choices: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise CompilationError(f"{what} must be one of {', '.join(map(repr, choices))}, not {describe(value)}")
    return value

"""Sorts a call's arguments into what the kernel is compiled for and what it is handed at run time."""

from __future__ import annotations

import inspect
import numbers
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.dtypes import DType
from tilec.errors import CompilationError, LaunchError
from tilec.language.constants import const, constexpr, unwrap
from tilec.language.function import TileFunction
from tilec.runtime.arrays import readers
from tilec.runtime.arrays.descriptor import TensorDescriptor
from tilec.runtime.arrays.readers import READERS, Array
from tilec.runtime.launch.annotations import annotated_type
from tilec.signature import Constant, Description, Descriptor, Pointer, Scalar, Tuple, constant_key

Binder = Callable[..., tuple[tuple[Any, ...], dict[str, Any]]]
DIVISIBILITY = tuple(low_bits & -low_bits or 16 for low_bits in range(16))
_ARGUMENT_INTEGERS = (dtypes.int32, dtypes.int64, dtypes.uint64)
_WIDE_ELEMENTS = 2**31
WIDE_BEHIND_BYTES = 2**29
"""An array with negative strides needs 64-bit offsets once this many bytes lie before its first element.

The limit is below 2**31 because a tensor map may start a tile earlier still.
"""
_low = operator.attrgetter("low")


@dataclass(frozen=True, slots=True)
class Rule:
    """How one parameter's arguments are treated."""

    name: str
    is_constant: bool = False
    dtype: DType | None = None
    """From an annotation: the type of a number, or of a pointer."""
    on_one: bool = True
    on_alignment: bool = True
    may_widen: bool = False
    """Annotated `int`, which has 32 bits unless the number needs more."""


class KernelParam:
    """A parameter as packages written for Triton read it."""

    def __init__(self, num: int, rule: Rule, declared: inspect.Parameter) -> None:
        self.num, self.name, self.is_constexpr = num, rule.name, rule.is_constant
        self.default, self.has_default = declared.default, declared.default is not declared.empty
        self.do_not_specialize, self.do_not_specialize_on_alignment = not rule.on_one, not rule.on_alignment
        self.is_const = declared.annotation in (const, "tl.const")
        self.annotation_type = rule.dtype.signature_name if rule.dtype else ""
        self.annotation = "constexpr" if rule.is_constant else "const" if self.is_const else self.annotation_type


def rules_of(
    function: TileFunction, unspecialized: Collection[str | int], unaligned: Collection[str | int]
) -> list[Rule]:
    """One for each parameter but `**keywords`. The collections name parameters, or give their positions."""
    parameters = [p for p in function.signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    rules = []
    for position, parameter in enumerate(parameters):
        both = {position, parameter.name}
        specialized = both.isdisjoint(unspecialized)
        is_constant, dtype = parameter.name in function.constexpr_names, annotated_type(parameter.annotation)
        on_alignment, is_int = specialized and both.isdisjoint(unaligned), parameter.annotation in (int, "int")
        rules.append(Rule(parameter.name, is_constant, dtype, specialized, on_alignment, is_int))
    return rules


def make_binder(name: str, declared: inspect.Signature) -> Binder:
    """A function with the kernel's parameters that returns their values, and the other keywords.

    Python then binds the arguments itself, many times faster than `inspect` can.
    """
    parameters = [p for p in declared.parameters.values() if p.kind != p.VAR_KEYWORD]
    if any(parameter.name == "_other_keywords" for parameter in parameters):
        raise CompilationError("the parameter name _other_keywords is reserved")
    bare = [parameter.replace(default=parameter.empty, annotation=parameter.empty) for parameter in parameters]
    signature = inspect.Signature([*bare, inspect.Parameter("_other_keywords", inspect.Parameter.VAR_KEYWORD)])
    values = "".join(f"{parameter.name}, " for parameter in parameters)
    binder: Callable[..., Any] = eval(f"lambda {str(signature)[1:-1]}: (({values}), _other_keywords)")
    optional = [parameter for parameter in parameters if parameter.default is not parameter.empty]
    binder.__defaults__ = tuple(p.default for p in optional if p.kind != p.KEYWORD_ONLY)
    binder.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == p.KEYWORD_ONLY}
    binder.__qualname__ = name
    return binder


class Arguments:
    """The arguments of one call. Calls with equal keys have equal descriptions and arrays of the same kinds."""

    __slots__ = ("arrays", "has_bare_address", "key", "parameters", "placeholders", "positions")

    def __init__(self, values: Sequence[Any], rules: Sequence[Rule], placeholders: bool = False) -> None:
        """With `placeholders`, an element type stands for an array."""
        self.placeholders = placeholders
        self.key: list[object] = []
        self.parameters: list[Any] = []
        """What the compiled kernel takes: addresses and numbers."""
        self.arrays: list[Array] = []
        self.positions: list[int] = []
        """The index of each array in `parameters`."""
        self.has_bare_address = False
        """A pointer came as an integer, so it may overlap anything and reach any distance."""

        # This loop repeats the commonest cases of `describe`, and builds no descriptions.
        note, parameters = self.key.append, self.parameters
        for value, rule in zip(values, rules):
            kind = type(value)
            if rule.is_constant:
                note(value if kind is int else constant_key(unwrap(value)))
            elif rule.dtype is not None:
                note(self.describe(value, rule))
            elif kind is int and -0x8000_0000 <= value <= 0x7FFF_FFFF:
                if value == 1 and rule.on_one:
                    note(0)
                else:
                    note(DIVISIBILITY[value & 15] if rule.on_alignment else 1)
                    parameters.append(value)
            elif kind in READERS:
                note(self._add_array(READERS[kind], value, rule))
            elif kind is float or kind is bool:
                note(kind)
                parameters.append(value)
            else:
                note(None if value is None else self.describe(value, rule))
        if any(array.low == array.high for array in self.arrays):
            self._adopt_empty_arrays()

    def describe(self, value: Any, rule: Rule) -> Description:
        """What the kernel is compiled for, given this value. It also adds to `parameters` and `arrays`."""
        if rule.is_constant or value is None or isinstance(value, constexpr):
            return Constant(unwrap(value))
        if isinstance(value, numbers.Real | np.generic) and not isinstance(value, np.str_):
            if rule.dtype and rule.dtype.is_ptr():
                return self._add_address(value, rule.dtype.element_ty, rule)
            return self._add_scalar(value, rule)
        if isinstance(value, tuple):
            items = tuple(self.describe(item, rule) for item in value)
            return Tuple(items, type(value) if hasattr(value, "_fields") else None)
        if isinstance(value, TensorDescriptor):
            return self._add_descriptor(value, rule)
        reader = (
            readers.placeholder if self.placeholders and readers.is_element_type(value) else readers.reader_for(value)
        )
        if reader:
            divisibility = self._add_array(reader, value, rule)
            return Pointer(self.arrays[-1].kind.dtype, divisibility)
        if isinstance(value, TileFunction | DType | str) or type(value).__module__.startswith("triton."):
            return Constant(value)
        raise LaunchError(
            f"argument '{rule.name}' is of type {type(value).__name__}. A kernel takes arrays, numbers, None and "
            "tuples of these; annotate a parameter with tl.constexpr to pass it any other constant"
        )

    def extents(self) -> tuple[bool, bool]:
        """Whether any two arrays overlap, and whether any spans too many elements for 32-bit offsets."""
        overlap = wide = self.has_bare_address
        end = 0
        for array in sorted(self.arrays, key=_low):
            low, high = array.low, array.high
            if low < end and low < high:
                overlap = True
            if high - low >= _WIDE_ELEMENTS and high - low >= _WIDE_ELEMENTS * array.kind.itemsize:
                wide = True
            if array.address - low >= WIDE_BEHIND_BYTES:
                wide = True
            if high > end:
                end = high
        return overlap, wide

    def moved(self, addresses: Sequence[int]) -> list[Any]:
        """The parameters, with the arrays at other addresses."""
        parameters = list(self.parameters)
        for position, address in zip(self.positions, addresses):
            parameters[position] = address
        return parameters

    def _add_array(self, reader: readers.Reader, value: Any, rule: Rule) -> int:
        try:
            array = reader(value)
            if rule.dtype and rule.dtype.is_ptr():
                array.kind = array.kind.holding(rule.dtype.element_ty)
        except ValueError as error:
            raise LaunchError(f"argument '{rule.name}': {error}") from None
        kind, address = array.kind, array.address
        if address % kind.itemsize:
            raise LaunchError(f"argument '{rule.name}' is not aligned to the {kind.itemsize} bytes of its elements")
        self.key.append(kind)
        self.arrays.append(array)
        self.positions.append(len(self.parameters))
        self.parameters.append(address)
        return DIVISIBILITY[address & 15] if rule.on_alignment else kind.itemsize

    def _adopt_empty_arrays(self) -> None:
        """An empty array belongs to no device, so one from elsewhere becomes a null pointer on that of the launch."""
        device = readers.device_of(self.arrays)
        for index, array in enumerate(self.arrays):
            if array.low == array.high and array.kind.device != device and array.owner is not None:
                self.arrays[index] = Array(readers.kind_of(array.kind.dtype, device), 0, 0, 0, None)
                self.parameters[self.positions[index]] = 0
                self.key.append(("empty", index, device))

    def _add_address(self, value: Any, element: DType, rule: Rule) -> Pointer:
        if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**64 or int(value) % element.itemsize:
            raise LaunchError(f"argument '{rule.name}' is {value!r}, which is not the address of an array of {element}")
        self.has_bare_address = True
        self.key.append("address")
        self.parameters.append(int(value))
        return Pointer(element, DIVISIBILITY[int(value) & 15] if rule.on_alignment else element.itemsize)

    def _add_scalar(self, value: Any, rule: Rule) -> Scalar:
        number = value.item() if isinstance(value, np.generic) else value
        kind: type = type(number)
        if not isinstance(number, numbers.Real):
            raise LaunchError(f"argument '{rule.name}' is {value!r}, which is not a real number")
        may_widen = rule.may_widen and kind is int
        dtype = _type_of(number) if rule.dtype is None or may_widen else rule.dtype
        if dtype.is_floating() or dtype.is_bool():
            try:
                self.parameters.append(float(number) if dtype.is_floating() else bool(number))
            except OverflowError:
                raise LaunchError(f"argument '{rule.name}' is too large for a float") from None
            return Scalar(dtype)
        if not isinstance(number, numbers.Integral) or not _holds(dtype, int(number)):
            room = f"{rule.dtype}, the parameter's type" if rule.dtype else "64 bits"
            raise LaunchError(f"argument '{rule.name}' is {value!r}, which does not fit in {room}")
        if number == 1 and rule.on_one:
            return Scalar(dtype, is_one=True)
        self.parameters.append(int(number))
        return Scalar(dtype, DIVISIBILITY[int(number) & 15] if rule.on_alignment else 1)

    def _add_descriptor(self, descriptor: TensorDescriptor, rule: Rule) -> Descriptor:
        base = self.describe(descriptor.base, rule)
        if not isinstance(base, Pointer):
            raise LaunchError(f"argument '{rule.name}' is a descriptor whose base is not an array")
        as_extent, as_stride = Rule(rule.name, dtype=dtypes.int32), Rule(rule.name, dtype=dtypes.int64)
        shape = tuple(self._add_scalar(extent, as_extent) for extent in descriptor.shape)
        strides = tuple(self._add_scalar(stride, as_stride) for stride in descriptor.strides)
        return Descriptor(base, shape, strides, tuple(descriptor.block_shape), descriptor.padding)


def _type_of(number: Any) -> DType:
    if isinstance(number, bool):
        return dtypes.int1
    if not isinstance(number, numbers.Integral):
        return dtypes.float32
    return next((dtype for dtype in _ARGUMENT_INTEGERS if _holds(dtype, int(number))), dtypes.int64)


def _holds(dtype: DType, number: int) -> bool:
    return dtype.get_int_min_value() <= number <= dtype.get_int_max_value()


def run_time_parts(name: str, description: Description) -> list[tuple[str, Scalar | Pointer]]:
    """The parameters that an argument becomes, each with a name for messages."""
    if isinstance(description, Descriptor):
        description = Tuple((description.base, *description.shape, *description.strides))
    if isinstance(description, Tuple):
        return [
            part for index, item in enumerate(description.items) for part in run_time_parts(f"{name}[{index}]", item)
        ]
    if isinstance(description, Constant) or (isinstance(description, Scalar) and description.is_one):
        return []
    return [(name, description)]

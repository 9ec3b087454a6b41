"""Describes, checks and allocates the arrays of an op. No framework is imported: its arrays show that it has been."""

import functools
import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilec import LaunchError, dtypes
from tilec.dtypes import DType
from tilec.ops.launch import CACHED_PLANS
from tilec.runtime import driver
from tilec.runtime.arrays import readers
from tilec.runtime.arrays.device_array import DeviceArray

HALVES = (dtypes.float16, dtypes.bfloat16)
FLOATS = (*HALVES, dtypes.float32)
INDICES = (dtypes.int32, dtypes.int64)
_TYPE_NAMES = {"numpy": "a NumPy array", "torch": "a PyTorch tensor", "cupy": "a CuPy array", "tilec": "a tilec array"}


class Operand(NamedTuple):
    """All that a plan needs to know of an array, and so its key in the cache."""

    name: str
    framework: str
    device: int | None
    """None is the host."""
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""

    def __str__(self) -> str:
        return f"'{self.name}' has shape {self.shape}"


def describe(name: str, array: Any) -> Operand:
    try:
        framework = _framework_of(type(array))  # type: ignore[arg-type]
        if framework == "torch":
            if array.layout is not sys.modules["torch"].strided or array.is_nested:
                raise ValueError("it is not a plain strided tensor")
            readers.require_resolved(array)
            return _torch_operand(name, array.device, array.dtype, array.shape, array.stride())
        device = array.data.device_id if framework == "cupy" else array.kind.device if framework == "tilec" else None
        return _numpy_style_operand(name, framework, device, array.dtype, array.shape, array.strides)
    except ValueError as error:
        raise LaunchError(f"argument '{name}': {error}") from None


@functools.lru_cache(CACHED_PLANS)
def _torch_operand(name: str, device: Any, dtype: Any, shape: Sequence[int], strides: tuple[int, ...]) -> Operand:
    kind = readers.torch_kind(dtype, device)
    return Operand(name, "torch", kind.device, kind.dtype, tuple(shape), strides)


@functools.lru_cache(CACHED_PLANS)
def _numpy_style_operand(
    name: str, framework: str, device: int | None, dtype: Any, shape: tuple[int, ...], byte_strides: tuple[int, ...]
) -> Operand:
    element, size = dtypes.from_numpy(dtype), dtype.itemsize
    if any(stride % size for stride in byte_strides):
        raise ValueError(f"its strides are not multiples of the {size} bytes of its elements")
    return Operand(name, framework, device, element, shape, tuple(stride // size for stride in byte_strides))


def describe_optional(name: str, array: Any) -> Operand | None:
    return None if array is None else describe(name, array)


@functools.cache
def _framework_of(array_type: type) -> str:
    if array_type is DeviceArray:
        return "tilec"
    for module, name in (("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray")):
        if issubclass(array_type, getattr(sys.modules.get(module), name, ())):
            return module
    raise ValueError(f"it is of type {array_type.__name__}, not an array of NumPy, PyTorch, CuPy or tilec")


def dense(name: str, like: Operand, dtype: DType, shape: Sequence[int]) -> Operand:
    """A row-major array that is yet to be allocated."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Operand(name, like.framework, like.device, dtype, tuple(shape), strides)


def allocate(operand: Operand, like: Any) -> Any:
    """On the device of the array `like`, and on its framework's current stream."""
    if operand.framework == "torch":
        return like.new_empty(operand.shape, dtype=_torch_dtype(operand.dtype))
    if operand.framework == "cupy":
        with like.device:
            return sys.modules["cupy"].empty(operand.shape, operand.dtype.numpy)
    if operand.framework == "tilec":
        return DeviceArray(operand.shape, operand.dtype, driver.device(like.kind.device))
    return np.empty(operand.shape, operand.dtype.numpy)


def empty(like: Any, dtype: DType, *shape: int) -> Any:
    return allocate(dense("", describe("", like), dtype, shape), like)


def allocate_transposed(operand: Operand, rows: int, like: Any) -> Any:
    """The first rows of a new array's transpose, which is column-major and padded."""
    if operand.framework != "tilec":
        return allocate(operand, like).swapaxes(-1, -2)[..., :rows, :]
    (*leading, columns, _), (*steps, column_step, row_step) = operand.shape, operand.strides
    device = driver.device(like.kind.device)
    return DeviceArray((*leading, rows, columns), operand.dtype, device, (*steps, row_step, column_step))


@functools.cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.numpy.name)


def is_aligned(operand: Operand, dense_axis: int) -> bool:
    """Whether every run along that axis is dense, and starts a multiple of 16 bytes after the first."""
    steps = [0 if extent == 1 else stride for extent, stride in zip(operand.shape, operand.strides)]
    is_dense = steps.pop(dense_axis) == 1 or operand.shape[dense_axis] == 1
    return is_dense and all(step * operand.dtype.itemsize % 16 == 0 for step in steps)


def float_type(name: str, dtype: Any) -> DType:
    """From a type of tilec, NumPy or PyTorch."""
    try:
        if (element := readers.element_type(dtype)) in FLOATS:
            return element
    except (TypeError, ValueError):
        pass
    raise LaunchError(f"'{name}' must be {_listed(FLOATS)}, not {dtype!r}")


def finite_number(name: str, value: Any) -> float:
    if not isinstance(value, (float, numbers.Real)) or not math.isfinite(value):
        raise LaunchError(f"'{name}' must be a finite number, not {value!r}")
    return float(value)


def count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise LaunchError(f"'{name}' must be an integer of at least {least}, not {value!r}")
    return int(value)


def check_together(allowed: Sequence[DType], first: Operand, *others: Operand | None) -> None:
    """All have allowed types, and are of one framework on one device."""
    for operand in (first, *filter(None, others)):
        if operand.framework != first.framework:
            kinds = (f"'{each.name}' is {_TYPE_NAMES[each.framework]}" for each in (first, operand))
            raise LaunchError(f"the arrays must be of one kind, but {' and '.join(kinds)}")
        if operand.device != first.device:
            places = (f"'{each.name}' is on {_place(each.device)}" for each in (first, operand))
            raise LaunchError(f"the arrays must be on one device, but {' and '.join(places)}")
        if operand.dtype not in allowed:
            raise LaunchError(f"'{operand.name}' must hold {_listed(allowed)}, not {operand.dtype}")


def check_indices(indices: Operand, axes: int, beside: Operand) -> None:
    """Dense along the last axis. Kernels bound their values, which only the device reads."""
    check_together((*INDICES, beside.dtype), beside, indices)
    check_together(INDICES, indices)
    check_axes(indices, axes)


def check_axes(operand: Operand, axes: int) -> None:
    """It has so many, and the last is dense."""
    if len(operand.shape) != axes:
        raise LaunchError(
            f"'{operand.name}' must have {axes} {'axis' if axes == 1 else 'axes'}, not shape {operand.shape}"
        )
    if operand.strides[-1] != 1 and operand.shape[-1] > 1 and 0 not in operand.shape:
        raise LaunchError(f"the last axis of '{operand.name}' must be dense, but its stride is {operand.strides[-1]}")


def check_same_type(first: Operand, *others: Operand) -> None:
    for operand in others:
        if operand.dtype != first.dtype:
            raise LaunchError(f"'{operand.name}' must hold {first.dtype}, as '{first.name}' does, not {operand.dtype}")


def check_shape(operand: Operand | None, shape: Sequence[int]) -> None:
    if operand and operand.shape != tuple(shape):
        raise LaunchError(f"'{operand.name}' must have shape {tuple(shape)}, not {operand.shape}")


def check_output(out: Operand, shape: Sequence[int]) -> None:
    check_shape(out, shape)
    if 0 not in shape and any(extent > 1 and stride == 0 for extent, stride in zip(shape, out.strides)):
        raise LaunchError("'out' is broadcast, so several results would go to one element")


def check_writable(out: Any, **inputs: Any) -> None:
    """Where `out` overlaps an input, one program would overwrite what another has yet to read."""
    written = _span("out", out)
    if not written.kind.writable:
        raise LaunchError("'out' is read-only")
    for name, array in inputs.items():
        if array is not None and written.overlaps(_span(name, array)):
            raise LaunchError(f"'out' overlaps '{name}'")


def _span(name: str, array: Any) -> readers.Array:
    reader = readers.reader_for(array)
    assert reader, "the array has been described"
    try:
        return reader(array)
    except ValueError as error:
        raise LaunchError(f"argument '{name}': {error}") from None


def _place(device: int | None) -> str:
    return "the host" if device is None else f"GPU {device}"


def _listed(types: Sequence[DType]) -> str:
    return f"{', '.join(map(str, types[:-1]))} or {types[-1]}" if types[1:] else str(types[0])

"""Reads where an array lies and what it holds, from NumPy, PyTorch, CuPy, DLPack or the CUDA array interface.

No framework is imported here: whoever passes its arrays has imported it already.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilec import dtypes
from tilec.dtypes import DType
from tilec.runtime import driver
from tilec.runtime.arrays import dlpack
from tilec.torch_private import stream_getter

DEFAULT_STREAM = 0
UNKNOWN_SPAN = 1 << 36
"""The bytes that an array is taken to span if only its address is known."""
_FAKE_TENSORS = ("FakeTensor", "FunctionalTensor")
_PLACEHOLDER_ADDRESS = 1 << 40
_LEGACY_STREAM = 1  # The default stream's name in the exchange protocols, which do not allow 0.


@dataclass(frozen=True, eq=False)
class Kind:
    """What two arrays must share to be launched alike. There is one object for each kind, so it hashes quickly."""

    dtype: DType
    itemsize: int
    device: int | None
    """None is the host."""
    writable: bool
    current_stream: Callable[[int], int] | None
    """Asks the array's framework for its stream on a device."""
    is_lent: bool = False
    """Its producer may reuse the memory, on a stream of its own, once the array's `owner` is gone."""

    def holding(self, dtype: DType) -> Kind:
        """The same memory, read as another type."""
        return kind_of(dtype, self.device, self.writable, self.current_stream, self.is_lent)


class Array:
    """The first element is at `address`, and all of them lie in the bytes from `low` up to `high`."""

    __slots__ = ("address", "high", "kind", "low", "owner", "producer_stream")

    def __init__(self, kind: Kind, address: int, low: int, high: int, owner: Any, stream: int | None = None) -> None:
        self.kind = kind
        self.address = address
        self.low = low
        self.high = high
        self.owner = owner
        self.producer_stream = stream

    def stream(self) -> int | None:
        """The stream on which the array's contents are ready. None if any will do."""
        kind = self.kind
        return kind.current_stream(kind.device or 0) if kind.current_stream else self.producer_stream

    def overlaps(self, other: Array) -> bool:
        return max(self.low, other.low) < min(self.high, other.high)


Reader = Callable[[Any], Array]
"""Raises ValueError for an array that kernels cannot take."""

READERS: dict[type, Reader] = {}


def reader_for(value: Any) -> Reader | None:
    """None if the value is no array."""
    if reader := READERS.get(type(value)):
        return reader
    for module, name, reader in _FRAMEWORKS:
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            READERS[type(value)] = reader
            return reader
    if isinstance(value, type):
        return None
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        return _read_dlpack
    if hasattr(value, "__cuda_array_interface__"):
        return _read_cuda_interface
    return _read_address if hasattr(value, "data_ptr") and hasattr(value, "dtype") else None


def has_fake(values: Iterable[Any]) -> bool:
    """Whether any is a tensor that PyTorch traces with, and that has no memory."""
    for value in values:
        kind = type(value).__name__
        if kind in _FAKE_TENSORS or (kind == "TensorDescriptor" and has_fake([value.base])):
            return True
        if isinstance(value, tuple) and has_fake(value):
            return True
    return False


def device_of(arrays: Sequence[Array]) -> int | None:
    """The GPU for a launch on these arrays, or None. Empty ones count only if all are. Of several, the current one."""
    counted = [array for array in arrays if array.low < array.high] or arrays
    gpus = list(dict.fromkeys(array.kind.device for array in counted if array.kind.device is not None))
    if len(gpus) > 1 and (current := driver.current_device().ordinal) in gpus:
        return current
    return gpus[0] if gpus else None


def element_type(dtype: Any) -> DType:
    """Converts a type of tilec, Triton, NumPy or PyTorch. Raises ValueError for one that kernels cannot hold."""
    if isinstance(dtype, DType):
        return dtype
    if type(dtype).__module__.startswith("triton."):
        return dtypes.from_name(str(dtype))
    if type(dtype).__module__ != "torch":
        return dtypes.from_numpy(dtype)
    try:
        return dtypes.from_name(str(dtype).removeprefix("torch."))
    except ValueError:
        raise ValueError(f"kernels cannot hold elements of type {dtype}") from None


def is_element_type(value: Any) -> bool:
    if isinstance(value, type):
        return issubclass(value, np.generic)
    return isinstance(value, (DType, np.dtype, getattr(sys.modules.get("torch"), "dtype", ())))


def placeholder(dtype: Any) -> Array:
    """Stands for an aligned array that overlaps no other, in a compilation that will not be launched."""
    return Array(kind_of(dtype, None), _PLACEHOLDER_ADDRESS, _PLACEHOLDER_ADDRESS, _PLACEHOLDER_ADDRESS, None)


@functools.cache
def kind_of(
    dtype: Any,
    device: int | None,
    writable: bool = True,
    stream: Callable[[int], int] | None = None,
    is_lent: bool = False,
) -> Kind:
    element = element_type(dtype)
    return Kind(element, element.itemsize, device, writable, stream, is_lent)


def _strided(
    kind: Kind, address: int, shape: Sequence[int], strides: Sequence[int] | None, unit: int, owner: Any
) -> Array:
    """`strides` count `unit` bytes. None means row-major."""
    if strides is None or 0 in shape:
        return Array(kind, address, address, address + math.prod(shape) * kind.itemsize, owner)
    low, high = address, address + kind.itemsize
    for extent, stride in zip(shape, strides):
        if stride < 0:
            low += (extent - 1) * stride * unit
        else:
            high += (extent - 1) * stride * unit
    return Array(kind, address, low, high, owner)


def _read_numpy(array: Any) -> Array:
    kind = kind_of(array.dtype, None, array.flags.writeable)
    return _strided(kind, array.ctypes.data, array.shape, array.strides, 1, array)


@functools.cache
def torch_kind(dtype: Any, device: Any) -> Kind:
    if device.type == "cpu":
        return kind_of(dtype, None)
    if device.type != "cuda":
        raise ValueError(f"it is on the device {device}, which is neither the CPU nor a CUDA GPU")
    return kind_of(dtype, device.index, True, stream_getter())


def require_resolved(tensor: Any) -> None:
    """PyTorch may only note that a tensor is negated. It does so for conjugates too, but no kernel takes those."""
    if tensor.is_neg():
        raise ValueError("PyTorch has yet to negate its memory; call resolve_neg()")


def read_torch(tensor: Any) -> Array:
    kind = torch_kind(tensor.dtype, tensor.device)
    require_resolved(tensor)
    try:
        address = tensor.data_ptr()
    except RuntimeError as error:
        raise ValueError(f"it has no plain storage: {error}") from None
    if tensor.is_contiguous():
        return Array(kind, address, address, address + tensor.nbytes, tensor)
    return _strided(kind, address, tensor.shape, tensor.stride(), kind.itemsize, tensor)


def _cupy_stream(device: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)


def read_cupy(array: Any) -> Array:
    memory = array.data
    kind = kind_of(array.dtype, memory.device_id, True, _cupy_stream)
    return _strided(kind, memory.ptr, array.shape, array.strides, 1, array)


def _read_cuda_interface(array: Any) -> Array:
    described = array.__cuda_array_interface__
    if described.get("mask") is not None:
        raise ValueError("it is a masked array")
    address, read_only = described["data"]
    device = None if 0 in described["shape"] else driver.device_holding(address)
    kind = kind_of(np.dtype(described["typestr"]), device, not read_only)
    result = _strided(kind, address or 0, described["shape"], described.get("strides"), 1, array)
    stream = None if device is None else described.get("stream")
    result.producer_stream = DEFAULT_STREAM if stream == _LEGACY_STREAM else stream
    return result


def _read_address(value: Any) -> Array:
    """Of anything with `data_ptr()` and `dtype`. Its extent is that of its `base`, or of its shape, if it has one."""
    address, dtype, base = int(value.data_ptr()), element_type(value.dtype), getattr(value, "base", None)
    if (reader := reader_for(base)) and (whole := reader(base)).low <= address <= whole.high:
        return Array(whole.kind.holding(dtype), address, whole.low, whole.high, whole.owner, whole.producer_stream)
    device = None
    with contextlib.suppress(ValueError):
        device = driver.device_holding(address) if address and driver.has_gpu() else None
    has_torch = device is not None and "torch" in sys.modules
    kind = kind_of(dtype, device, True, stream_getter() if has_torch else None)
    if address and hasattr(value, "shape") and callable(getattr(value, "stride", None)):
        return _strided(kind, address, value.shape, value.stride(), kind.itemsize, value)
    return Array(kind, address, address, address and address + UNKNOWN_SPAN, value)


def _read_dlpack(array: Any) -> Array:
    tensor = dlpack.export(array, _LEGACY_STREAM)
    # JAX's arrays are immutable, and may share their memory, but its capsules do not say so.
    writable = tensor.writable and not isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))
    kind = kind_of(tensor.dtype, tensor.device, writable, None, True)
    result = _strided(kind, tensor.address, tensor.shape, tensor.strides, kind.itemsize, tensor.capsule)
    result.producer_stream = DEFAULT_STREAM
    return result


_FRAMEWORKS = (("numpy", "ndarray", _read_numpy), ("torch", "Tensor", read_torch), ("cupy", "ndarray", read_cupy))

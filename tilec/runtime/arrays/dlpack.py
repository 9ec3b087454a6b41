"""Reads and writes DLPack capsules. One that is read is left unconsumed, so it is freed with its last reference."""

import ctypes
from typing import Any, NamedTuple

from tilec import dtypes

CUDA_DEVICE = 2
_HOST_DEVICES = (1, 3)  # Plain and page-locked memory.
_CUDA_DEVICES = (CUDA_DEVICE, 13)  # Device and managed memory.
_READ_ONLY = 1
_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported(NamedTuple):
    capsule: Any
    address: int
    dtype: dtypes.DType
    device: int | None
    writable: bool
    shape: list[int]
    strides: list[int] | None
    """In elements."""


def export(array: Any, stream: int) -> Exported:
    """A producer on the GPU makes `stream` wait until the contents are ready."""
    try:
        device_type, device = array.__dlpack_device__()
    except BufferError as error:
        raise ValueError(f"it is not on one device: {error}") from None
    if device_type not in _HOST_DEVICES + _CUDA_DEVICES:
        raise ValueError(f"it is on a device of DLPack type {int(device_type)}, neither the CPU nor a CUDA GPU")
    on_gpu = device_type in _CUDA_DEVICES
    capsule = _capsule(array, stream if on_gpu else None)
    tensor, writable = _tensor_in(capsule)
    if tensor.code not in _TYPE_NAMES or tensor.lanes != 1:
        raise ValueError(f"kernels cannot hold elements of DLPack type {tensor.code} with {tensor.lanes} lanes")
    dtype = dtypes.from_name(_TYPE_NAMES[tensor.code].format(tensor.bits))
    shape, strides = tensor.shape[: tensor.rank], tensor.strides[: tensor.rank] if tensor.strides else None
    return Exported(
        capsule, tensor.data + tensor.byte_offset, dtype, device if on_gpu else None, writable, shape, strides
    )


def relabelled(capsule: Any, dtype: dtypes.DType, device: int) -> Any:
    """Marks a NumPy capsule as being on a GPU. Reusing NumPy's gives a deleter in C, which is safe to call anywhere."""
    tensor, _ = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = CUDA_DEVICE, device
    tensor.code = next(code for code, name in _TYPE_NAMES.items() if name.format(tensor.bits) == dtype.numpy.name)
    return capsule


def _tensor_in(capsule: Any) -> tuple[_Tensor, bool]:
    """The capsule's tensor, and whether it may be written."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(pointer), True
    if name != b"dltensor_versioned":
        raise ValueError(f"its DLPack capsule is named {name!r}, so it is used up or no tensor")
    versioned = _VersionedTensor.from_address(pointer)
    if versioned.version[0] > 1:
        raise ValueError(f"it is exported in version {versioned.version[0]} of DLPack, and tilec reads version 1")
    return versioned.tensor, not versioned.flags & _READ_ONLY


def _capsule(array: Any, stream: int | None) -> Any:
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # A producer from before DLPack 1.0.
            return array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"it cannot be exported through DLPack: {error}") from None

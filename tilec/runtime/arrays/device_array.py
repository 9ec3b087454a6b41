"""Arrays on the GPU for users who have no framework: `tilec.to_device` and `tilec.empty`."""

from __future__ import annotations

import math
import operator
import os
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilec.dtypes import DType
from tilec.errors import LaunchError
from tilec.runtime import driver
from tilec.runtime.arrays import dlpack, readers
from tilec.runtime.driver import active_backend, check

_made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class DeviceArray:
    """`np.asarray` copies it to the host, and any framework's `from_dlpack` shares it. `nbytes` counts padding too."""

    def __init__(
        self, shape: tuple[int, ...], element: DType, device: driver.Device, steps: Sequence[int] | None = None
    ) -> None:
        """`steps` are strides in elements, none negative. Without them it is row-major."""
        steps = steps or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        self.shape, self.dtype, self.itemsize = shape, element.numpy, element.itemsize
        self.size = math.prod(shape)
        self.strides = tuple(self.itemsize * step for step in steps)
        last = sum((extent - 1) * stride for extent, stride in zip(shape, self.strides, strict=True))
        self.nbytes = last + self.itemsize if self.size else 0
        self.kind, self._device = readers.kind_of(element, device.ordinal), device
        with driver.in_context(device.primary.handle):  # The array may outlive any other context.
            self.address = int(check(driver.cuda().cuMemAlloc(self.nbytes or 1), f"allocating {self.nbytes} bytes"))
        weakref.finalize(self, _free, driver.cuda(), device.primary.handle, self.address, os.getpid()).atexit = False

    def __repr__(self) -> str:
        return f"<array of {self.dtype} with shape {self.shape} on GPU {self._device.ordinal}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("an array on the GPU cannot reach NumPy without a copy")
        host: Any = np.ndarray(self.shape, self.dtype, np.empty(self.nbytes, np.uint8), strides=self.strides)
        with self._device.current():
            self._wait()
            if self.nbytes:
                check(driver.cuda().cuMemcpyDtoH(host.ctypes.data, self.address, self.nbytes), "copying to the host")
        return host if dtype is None else host.astype(dtype, copy=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """It names no stream, so the array is finished first."""
        if self.dtype.isbuiltin != 1:
            raise AttributeError(f"the CUDA array interface has no name for {self.dtype}; use DLPack")
        with self._device.current():
            self._wait()
        data = self.address if self.size else 0, False
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "strides": self.strides}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_DEVICE, self._device.ordinal

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("tilec's arrays are only shared, on their own GPU; np.asarray copies one to the host")
        with self._device.current():
            self._wait()
        described = {"version": 3, "shape": self.shape, "typestr": f"<u{self.itemsize}", "data": (self.address, False)}
        never_read = np.asarray(SimpleNamespace(__array_interface__=described | {"strides": self.strides}, owner=self))
        return dlpack.relabelled(never_read.__dlpack__(max_version=max_version), self.kind.dtype, self._device.ordinal)

    def queue_zeroing(self, stream: int) -> None:
        if self.nbytes:
            with self._device.current():
                check(driver.cuda().cuMemsetD8Async(self.address, 0, self.nbytes, stream), "zeroing an array")

    def _wait(self) -> None:
        """Waits for the whole GPU, since a kernel on any stream may be writing the array."""
        self._device.synchronize()


def empty(shape: int | Sequence[int], dtype: Any, device: int | None = None) -> Any:
    """An array that is not initialised, on the GPU. Where kernels do not run on one, it is NumPy's."""
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if min(extents, default=0) < 0 or math.prod(extents) >= 2**60:
            raise TypeError
    except TypeError:
        raise LaunchError(f"'shape' must be an extent or a tuple of extents, not {shape!r}") from None
    try:
        element = readers.element_type(dtype)
    except (TypeError, ValueError) as error:
        raise LaunchError(f"'dtype': {error}") from None
    if active_backend() != "cuda":
        array: Any = np.empty(extents, element.numpy)
    else:
        array = DeviceArray(extents, element, driver.current_device() if device is None else driver.device(device))
    _made[id(array)] = array
    return array


def live_arrays() -> list[readers.Array]:
    """What `empty` and `to_device` have made, and is not yet freed. A kernel may hold the address of any of them."""
    # `values()` would fail if another thread made an array meanwhile.
    alive = [reference() for reference in _made.valuerefs()]
    return [read(array) for array in alive if array is not None and (read := readers.reader_for(array))]


def to_device(array: Any, device: int | None = None) -> Any:
    """Copies anything that `np.asarray` takes into a new array from `empty`."""
    host = np.asarray(array, order="C")
    copy = empty(host.shape, host.dtype, device)
    if not isinstance(copy, DeviceArray):
        copy[...] = host
    elif host.size:
        with copy._device.current():
            check(driver.cuda().cuMemcpyHtoD(copy.address, host.ctypes.data, host.nbytes), "copying to the GPU")
            copy._wait()  # The call returns once the bytes are staged.
    return copy


def _free(api: Any, context: Any, address: int, owning_process: int) -> None:
    """Errors are ignored: after a fault there is nothing left to free."""
    if os.getpid() == owning_process and not api.cuCtxPushCurrent(context)[0]:
        api.cuMemFree(address)
        api.cuCtxPopCurrent()


readers.READERS[DeviceArray] = lambda x: readers.Array(x.kind, x.address, x.address, x.address + x.nbytes, x)

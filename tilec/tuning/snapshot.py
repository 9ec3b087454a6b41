"""Saves the contents of arrays, and puts them back."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from contextlib import ExitStack

from tilec.runtime import driver
from tilec.runtime.arrays.readers import Array
from tilec.runtime.arrays.staging import Mirror
from tilec.runtime.driver import check


class Snapshot:
    """Holds the bytes that the arrays span, so strides and overlaps need no care. Leaving the `with` restores them.

    The arrays are all on the host, or all on one GPU.
    """

    def __init__(self, arrays: Iterable[Array], stream: int) -> None:
        self._stream = stream
        self._arrays = [array for array in arrays if array.kind.writable and array.high > array.low]
        self._mirror = Mirror(self._arrays)
        ordinal = self._arrays[0].kind.device if self._arrays else None
        self._device = None if ordinal is None else driver.device(ordinal)
        self._cleanup = ExitStack()

    def __enter__(self) -> Snapshot:
        with ExitStack() as cleanup:
            self._is_on_gpu = False
            if self._device:
                api = driver.cuda()
                cleanup.enter_context(self._device.current())
                check(api.cuCtxSynchronize(), "waiting for the arguments")
                status, block = api.cuMemAlloc(self._mirror.size)
                if not status:  # Otherwise the GPU is full, and the host holds the copy.
                    self._is_on_gpu, self._block = True, int(block)
                    cleanup.callback(api.cuMemFree, self._block)
                cleanup.callback(api.cuCtxSynchronize)
            if not self._is_on_gpu:
                self._storage = ctypes.create_string_buffer(self._mirror.size)
                self._block = ctypes.addressof(self._storage)
            for address, offset, length in self._mirror.regions:
                self._copy(self._block + offset, address, length, "cuMemcpyDtoHAsync")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.restore()

    def restore(self) -> None:
        """On a GPU, this is queued on the stream."""
        for address, offset, length in self._mirror.regions:
            self._copy(address, self._block + offset, length, "cuMemcpyHtoDAsync")

    def _copy(self, to: int, source: int, length: int, across_the_bus: str) -> None:
        if self._device is None:
            ctypes.memmove(to, source, length)
            return
        copy = getattr(driver.cuda(), "cuMemcpyDtoDAsync" if self._is_on_gpu else across_the_bus)
        check(copy(to, source, length, self._stream), "saving or restoring the arguments")

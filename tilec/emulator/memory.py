"""Global memory for an emulated kernel: its arrays at their real addresses, every access checked."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class BadAccess(Exception):
    """An access that is out of bounds, misaligned, or a write to a read-only array.

    `position` is the flat index of the first bad address among those given, so a caller can name the lane or element.
    """

    def __init__(self, message: str, position: int) -> None:
        super().__init__(message)
        self.position = position


@dataclass(frozen=True)
class _Argument:
    """The bytes from `low` up to `high` belong to this array, whose first element is at `start`."""

    name: str
    array: NDArray[Any]
    start: int
    low: int
    high: int
    shift: int
    """From the addresses that the kernel uses to those of `array`."""

    @staticmethod
    def of(name: str, array: NDArray[Any], shift: int) -> _Argument:
        start = array.ctypes.data - shift
        if array.size == 0:
            return _Argument(name, array, start, start, start, shift)
        reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
        low = start + sum(reach for reach in reaches if reach < 0)
        high = start + sum(reach for reach in reaches if reach > 0) + array.itemsize
        return _Argument(name, array, start, low, high, shift)

    def distance(self, address: int) -> int:
        return max(self.low - address, address - self.high + 1, 0)

    def describe(self, address: int) -> str:
        itemsize = self.array.itemsize
        element, extra = divmod(address - self.start, itemsize)
        place = f"element {element}" + (f" (plus {extra} bytes)" if extra else "")
        size = f"which has {self.array.size} elements"
        if self.high - self.low != self.array.nbytes or self.low != self.start:
            size += f" at offsets {(self.low - self.start) // itemsize} to {(self.high - self.start) // itemsize - 1}"
        return f"{place} of '{self.name}', {size}"


class _Spans:
    """The union of some arguments' bytes. Spans that only touch stay apart, so one access cannot straddle them."""

    def __init__(self, arguments: Iterable[_Argument]) -> None:
        # The sentinel comes before every address and holds none.
        self.lows, self.highs = [-(2**63)], [-(2**62)]
        self.shifts, self.itemsizes = [0], [1]
        for argument in sorted((a for a in arguments if a.high > a.low), key=lambda a: a.low):
            if argument.low < self.highs[-1]:
                self.highs[-1] = max(self.highs[-1], argument.high)
            else:
                self.lows.append(argument.low)
                self.highs.append(argument.high)
                self.shifts.append(argument.shift)
                self.itemsizes.append(argument.array.itemsize)

    def first_outside(self, addresses: NDArray[np.int64], size: int) -> int | None:
        lowest, highest = int(addresses.min()), int(addresses.max())
        span = bisect_right(self.lows, lowest) - 1
        if span and highest + size <= self.highs[span]:
            return None
        spans = np.searchsorted(self.lows, addresses, side="right") - 1
        outside = (spans == 0) | (addresses > np.array(self.highs)[spans] - size)
        return int(outside.argmax()) if outside.any() else None


class GlobalMemory:
    """The memory that a kernel may touch. An argument owns every byte from its lowest element to its highest."""

    def __init__(
        self, arrays: Mapping[str, NDArray[Any]], shifts: Mapping[str, int] | None = None, follows_tables: bool = False
    ) -> None:
        """A copy of an array on a GPU lies `shifts[name]` bytes past the original, whose address the kernel uses.

        With `follows_tables`, the arrays include all that `tilec.to_device` has made, and faults say so.
        """
        self._arguments = {name: _Argument.of(name, x, (shifts or {}).get(name, 0)) for name, x in arrays.items()}
        self.follows_tables = follows_tables
        self._readable = _Spans(self._arguments.values())
        self._writable = _Spans(a for a in self._arguments.values() if a.array.flags.writeable)
        # One window over all the arguments makes any access a single gather. The gaps in it are never touched.
        self._base, self._window = 0, np.empty(0, np.uint8)
        self._is_shifted = any(self._readable.shifts)
        if held := [a for a in self._arguments.values() if a.high > a.low]:
            self._base = min(a.low + a.shift for a in held) // 16 * 16
            length = max(a.high + a.shift for a in held) - self._base
            self._window = np.asarray(_Window(self._base, length + -length % 16))

    def __contains__(self, name: str) -> bool:
        return name in self._arguments

    def only(self, name: str) -> GlobalMemory:
        """A memory that holds this argument alone."""
        return GlobalMemory({name: self._arguments[name].array}, {name: self._arguments[name].shift})

    def address(self, name: str) -> int:
        """The pointer that the kernel gets for this argument."""
        return self._arguments[name].start

    def read(self, addresses: NDArray[np.int64], dtype: DTypeLike) -> NDArray[Any]:
        """One element from each address, in the shape of `addresses`."""
        addresses, dtype = np.asarray(addresses, np.int64), np.dtype(dtype)
        self.check(addresses, dtype.itemsize)
        return np.asarray(self._window.view(dtype)[self._offsets(addresses) // dtype.itemsize])

    def write(self, addresses: NDArray[np.int64], values: NDArray[Any]) -> None:
        """Stores `values`, broadcast to the shape of `addresses`. Of several stores to one address the last stays."""
        addresses, values = np.asarray(addresses, np.int64), np.asarray(values)
        self.check(addresses, values.itemsize, write=True)
        self._window.view(values.dtype)[self._offsets(addresses) // values.itemsize] = values

    def add(self, addresses: NDArray[np.int64], values: NDArray[Any]) -> None:
        """Adds `values` to what is there. Several for one address all count."""
        distinct, places = np.unique(addresses, return_inverse=True)
        totals = self.read(distinct, values.dtype)
        np.add.at(totals, places, values)
        self.write(distinct, totals)

    def _offsets(self, addresses: NDArray[np.int64]) -> NDArray[np.int64]:
        """In the window."""
        if self._is_shifted:
            spans = np.searchsorted(self._readable.lows, addresses, side="right") - 1
            addresses = addresses + np.take(self._readable.shifts, spans)
        return addresses - self._base

    def check(self, addresses: NDArray[np.int64], size: int, *, write: bool = False, alignment: int = 0) -> None:
        """Raises `BadAccess` unless `size` bytes at each address are in bounds and aligned (by default, to `size`)."""
        if addresses.size == 0:
            return
        flat, verb = addresses.reshape(-1), "write" if write else "read"
        position = (self._writable if write else self._readable).first_outside(flat, size)
        if position is not None:
            if write and self._readable.first_outside(flat[position : position + 1], size) is None:
                raise BadAccess(f"write to a read-only array, at {self.describe(int(flat[position]))}", position)
            place = self.describe(int(flat[position]))
            if self.follows_tables:
                place = (
                    f"address {int(flat[position]) % 2**64:#x}, which is in no argument and in no array from "
                    f"tilec.to_device or tilec.empty that is still alive. The nearest would make it {place}"
                )
            raise BadAccess(f"out-of-bounds {verb} of {size} bytes at {place}", position)
        alignment = alignment or size
        if np.bitwise_or.reduce(flat) & (alignment - 1):
            position = int((flat & (alignment - 1) != 0).argmax())
            place = self.describe(int(flat[position]))
            raise BadAccess(f"misaligned {verb}: it needs {alignment}-byte alignment, at {place}", position)

    def touches(self, address: int) -> bool:
        """Whether the address is in an argument or at its end, where an empty one lies."""
        return any(argument.low <= address <= argument.high for argument in self._arguments.values())

    def region(self, address: int) -> int:
        """A number that two addresses share if they lie in one argument, or in arguments that overlap."""
        return bisect_right(self._readable.lows, address)

    def itemsize(self, address: int) -> int:
        """The bytes in an element of the array at this address."""
        return self._readable.itemsizes[self.region(address) - 1]

    def describe(self, address: int) -> str:
        """An address in the user's terms: its offset in the nearest argument."""
        if not self._arguments:
            return f"address {address:#x}; the kernel has no array arguments"
        return min(self._arguments.values(), key=lambda argument: argument.distance(address)).describe(address)


class _Window:
    """Shows NumPy a range of this process's addresses as bytes."""

    def __init__(self, address: int, length: int) -> None:
        self.__array_interface__ = {"version": 3, "shape": (length,), "typestr": "|u1", "data": (address, False)}

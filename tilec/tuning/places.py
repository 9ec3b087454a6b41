"""Finds the arrays among a launch's arguments, and the device and stream that it goes to."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from tilec.runtime import driver
from tilec.runtime.arrays import streams
from tilec.runtime.arrays.descriptor import TensorDescriptor
from tilec.runtime.arrays.readers import DEFAULT_STREAM, Array, device_of, reader_for
from tilec.runtime.launch.arguments import Arguments, Rule

NEVER_ARRAYS = frozenset((int, float, bool, str, type(None)))


class Place(NamedTuple):
    device: driver.Device
    stream: int

    def is_capturing(self) -> bool:
        with self.device.current():
            return streams.is_capturing(self.stream)


def place_of(arrays: list[Array], asked: Any = None) -> Place:
    """`asked` is the launch's `stream=`."""
    if (ordinal := device_of(arrays)) is None:
        return Place(driver.current_device(), DEFAULT_STREAM)
    arrays = [array for array in arrays if array.kind.device == ordinal]
    stream = streams.streams_for(arrays, None if asked is None else streams.stream_handle(asked))[0]
    return Place(driver.device(ordinal), stream)


def current_place() -> Place:
    """PyTorch's or CuPy's current stream, or else the default one."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        return Place(driver.device(torch.cuda.current_device()), torch.cuda.current_stream().cuda_stream)
    if cupy:
        return Place(driver.device(cupy.cuda.runtime.getDevice()), cupy.cuda.get_current_stream().ptr)
    return Place(driver.current_device(), DEFAULT_STREAM)


def raw_arrays(values: Iterable[Any]) -> list[Any]:
    """The arrays among them, and inside tuples and descriptors, as the user gave them."""
    found = []
    for value in values:
        if type(value) in NEVER_ARRAYS:
            continue
        if reader_for(value):
            found.append(value)
        elif isinstance(value, tuple):
            found += raw_arrays(value)
        elif isinstance(value, TensorDescriptor):
            found += raw_arrays([value.base])
    return found


def arrays_in(values: Iterable[Any]) -> list[Array]:
    return [Arguments([array], [Rule("an array")]).arrays[0] for array in raw_arrays(values)]

"""Saves a launch as one file, before it runs: its tile IR and source, its grid, and all that its arguments hold."""

import base64
import ctypes
import fnmatch
import linecache
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilec import config
from tilec.dtypes import DType
from tilec.errors import Error
from tilec.language.constants import unwrap
from tilec.launch_plan import Grid
from tilec.options import LAUNCH_OPTIONS
from tilec.runtime.arrays import streams
from tilec.runtime.arrays.descriptor import TensorDescriptor
from tilec.runtime.arrays.readers import reader_for
from tilec.runtime.arrays.staging import Mirror
from tilec.runtime.cache.files import Format
from tilec.runtime.launch.arguments import Arguments, Rule
from tilec.runtime.launch.launchers import Launcher, on_host

FORMAT = Format("launch", 1)
_FILE = re.compile(r'loc\("([^"\\]+)":\d')


def capture(
    folder: Path, launcher: Launcher, arguments: Arguments, grid: Grid, stream: int | None, given: Mapping[Rule, Any]
) -> None:
    """A launch that cannot be saved still runs, with a warning."""
    compiled, mirror = launcher.specialization.variant(arguments, grid), Mirror(arguments.arrays)
    if not fnmatch.fnmatchcase(compiled.name, config.captured_kernels()):
        return
    try:
        if arguments.has_bare_address:
            raise Error("one of its pointers is a bare address")
        if mirror.size > config.capture_bytes():
            raise Error(f"its arrays take over the {config.capture_bytes() >> 20} MiB of TILEC_CAPTURE_MEGABYTES")
        if launcher.device:
            with launcher.device.current():
                if streams.is_capturing(streams.streams_for(arguments.arrays, stream)[0]):
                    raise Error("it is being captured into a CUDA graph")
        text, numbers = compiled.asm["tile"], iter(range(len(arguments.arrays)))
        options = {name: getattr(compiled.options, name) for name in LAUNCH_OPTIONS if name != "pipeline"}
        record = {
            "name": compiled.name,
            "tile": text,
            "sources": {file: "".join(linecache.getlines(file)) for file in _FILE.findall(text)},
            "options": options,
            "grid": grid,
            "parameters": arguments.moved([None] * len(arguments.arrays)),  # type: ignore[list-item]
            "arrays": [
                [array.kind.dtype.name, mirror.offset(index), array.address - array.low, array.high - array.address]
                for index, array in enumerate(arguments.arrays)
            ],
            "memory": base64.b64encode(_contents(arguments, mirror).data).decode(),
            "arguments": {rule.name: _written(value, rule.is_constant, numbers) for rule, value in given.items()},
        }
        folder.mkdir(parents=True, exist_ok=True)
        FORMAT.write(folder / f"{compiled.name}-{os.getpid()}.launch", record)
    except (Error, OSError) as error:
        if type(error) is not Error and not isinstance(error, OSError):
            raise  # The GPU has reported a fault, and the file of the launch that caused it must stay.
        warnings.warn(f"this launch of {compiled.name} is not saved: {error}", stacklevel=1)


def _contents(arguments: Arguments, mirror: Mirror) -> Any:
    block = np.zeros(mirror.size, np.uint8)
    for index, array in enumerate(arguments.arrays):
        if size := array.high - array.low:
            target = block.ctypes.data + mirror.offset(index) - (array.address - array.low)
            if array.kind.device is None:
                ctypes.memmove(target, array.low, size)
            else:
                with on_host(array.kind.device, {"": array}, ()) as shifts:
                    ctypes.memmove(target, array.low + shifts[""], size)
    return block


def _written(value: Any, is_constant: bool, arrays: Iterator[int]) -> Any:
    """For launching an edited kernel on the same arguments. A list starts with what it stands for."""
    if not is_constant and not isinstance(value, np.generic) and reader_for(value):
        return ["array", next(arrays)]
    value = unwrap(value)
    if isinstance(value, tuple):
        return ["tuple", [_written(item, is_constant, arrays) for item in value]]
    if isinstance(value, TensorDescriptor):
        parts = value.base, value.shape, value.strides, value.block_shape, value.padding
        return ["descriptor", [_written(part, is_constant, arrays) for part in parts]]
    if isinstance(value, DType) and not value.is_ptr():
        return ["type", value.name]
    return value if value is None or type(value) in (bool, int, float, str) else ["other", type(value).__name__]

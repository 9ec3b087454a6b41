"""Runs one kernel on several backends and compares the memory that it leaves. Reproducers hold a copy of this file."""

import os
import sys
import zlib
from dataclasses import dataclass
from unittest import mock

import ml_dtypes  # noqa: F401 - teaches NumPy the names of its types
import numpy as np

from tilec import config

GUARD_BYTES = 256
GUARD_VALUE = 88


@dataclass(frozen=True)
class Buffer:
    """Integers from -bound to bound, `skew` elements past an aligned address, between two guard bands."""

    dtype: str
    size: int
    bound: int = 7
    skew: int = 0
    rtol: float = 0.0
    atol: float = 0.0

    @property
    def start(self):
        return GUARD_BYTES // np.dtype(self.dtype).itemsize + self.skew

    def allocate(self, name):
        dtype = np.dtype(self.dtype)
        raw = np.empty((self.size + self.skew) * dtype.itemsize + 3 * GUARD_BYTES, np.uint8)
        storage = raw[-raw.ctypes.data % GUARD_BYTES :][: raw.size - GUARD_BYTES].view(dtype)
        storage[:] = GUARD_VALUE
        low, high = (0, 1) if dtype.kind == "b" else (0 if dtype.kind == "u" else -self.bound, self.bound)
        random = np.random.default_rng(zlib.crc32(name.encode()))
        storage[self.start :][: self.size] = random.integers(low, high + 1, self.size).astype(dtype)
        return storage


@dataclass(frozen=True)
class Alias:
    """Another argument's memory, from its element `start` on."""

    of: str
    start: int


@dataclass(frozen=True)
class Launch:
    grid: tuple
    target: str
    arguments: dict
    options: dict

    def prepare(self):
        """Fresh memory, guard bands included, and the arguments that point into it."""
        buffers = {name: given for name, given in self.arguments.items() if isinstance(given, Buffer)}
        memory = {name: buffer.allocate(name) for name, buffer in buffers.items()}
        views = {name: memory[name][buffer.start :][: buffer.size] for name, buffer in buffers.items()}
        views |= {name: views[x.of][x.start :] for name, x in self.arguments.items() if isinstance(x, Alias)}
        return memory, [views.get(name, given) for name, given in self.arguments.items()]


class Mismatch(Exception):
    pass


def run(kernel, launch, backend):
    """The memory after a launch. The backend "cubin" only compiles, and gives None."""
    memory, arguments = launch.prepare()
    settings = {"TILEC_BACKEND": "interp" if backend == "cubin" else backend, "TILEC_TARGET": launch.target}
    # The simulator would take the variant for large grids every time.
    defaults = {"few_programs": True} if backend == "sim" and sum(launch.grid) % 2 else {}
    with mock.patch.dict(os.environ, settings), mock.patch.object(config, "options_from_triton", defaults.copy):
        if backend != "cubin":
            kernel[launch.grid](*arguments, **launch.options)
            return memory
        if not kernel.warmup(*arguments, grid=launch.grid, **launch.options).asm["cubin"].startswith(b"\x7fELF"):
            raise Mismatch("the cubin is not an ELF file")
    return None


def compare(launch, expected, got):
    for name in got or ():
        buffer, want, have = launch.arguments[name], expected[name], got[name]
        if buffer.rtol or buffer.atol:
            want, have = want.astype(float), have.astype(float)
            wrong = ~np.isclose(have, want, buffer.rtol, buffer.atol)
        else:
            wrong = have != want
        if wrong.any():
            places = np.flatnonzero(wrong)
            lines = [f"{name}[{i - buffer.start}] is {have[i]}, and interp has {want[i]}" for i in places[:8]]
            is_outside = places[0] < buffer.start or places[-1] >= buffer.start + buffer.size
            headline = "a guard band was overwritten" if is_outside else "results differ"
            raise Mismatch("\n".join([headline, f"{len(places)} of the {buffer.size} elements of {name}:", *lines]))


def reproduce(kernel, launch, backends):
    expected = run(kernel, launch, "interp")
    for backend in sys.argv[1:] or backends:
        compare(launch, expected, run(kernel, launch, backend))
        print(f"{backend}: ok")

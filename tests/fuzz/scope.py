"""The values in reach at a point of a free-form kernel, and the ways to get one of a wanted kind.

Every value is a whole number, in floats too, and has a known bound. No float op may leave the integers that its type
holds exactly, so neither the order of a sum nor a fused multiply-add can change a result.
"""

import math
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tests.fuzz.dtypes import ARITHMETIC, BOOL, EVERY_DTYPE, F32, I32, Dtype
from tests.fuzz.views import draw_view

SMALL = 7
"""The bound of what buffers hold, and of a tamed value."""
EXTENTS = {1: 3, 2: 3, 4: 4, 8: 6, 16: 8, 32: 8, 64: 8, 128: 4, 256: 2, 1024: 2, 3: 2, 5: 1, 7: 1, 12: 1, 24: 2, 33: 1}
EXTENTS |= {48: 1, 56: 1, 96: 2, 112: 1, 200: 1, 931: 1}


@dataclass(eq=False)
class Value:
    name: str
    dtype: Dtype
    shape: tuple
    bound: int
    is_used: bool = False

    def __str__(self):
        self.is_used = True
        return self.name


@dataclass(frozen=True)
class Loop:
    index: str
    reach: int
    """The index is below this, and not negative."""
    trips: int


def tamed(expression, dtype):
    if dtype.is_integer:
        return f"{expression} % {SMALL}"
    return f"({expression}.to(tl.int32) % {SMALL}).to({dtype})"


def broadcast_shape(*shapes):
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


class Scope:
    def __init__(self, writer, programs):
        self.writer, self.choices, self.programs = writer, writer.choices, programs
        self.values = []
        self.loops = []
        self.depth = 0
        self.max_elements = min(4096, 1024 * writer.num_warps)

    @property
    def trips(self):
        """The most times that a program passes this point."""
        return math.prod(loop.trips for loop in self.loops)

    def add(self, name, dtype, shape, bound):
        assert dtype.is_integer or bound <= dtype.limit, f"{name} may not be exact"
        if self.writer.audit:
            wide = f"{name}.to(tl.float32)" if dtype.kind == "fp8" else name
            self.writer.line(
                f"tl.static_assert({name}.dtype == {dtype})",
                f"tl.static_assert(tuple({name}.shape) == {tuple(shape)})",
                f"tl.device_assert(tl.abs({wide}.to(tl.float64)) <= {float(bound)})",
            )
        self.values.append(Value(name, dtype, tuple(shape), bound))
        return self.values[-1]

    def define(self, expression, dtype, shape, bound):
        return self.add(self.writer.assign("v", expression), dtype, shape, dtype.wrapped(bound))

    @contextmanager
    def nested(self, header, loop=None):
        """A block whose values end with it. Those that nothing used are stored, so that every one is compared."""
        start = len(self.values)
        self.depth += 1
        self.loops += [loop] if loop else []
        with self.writer.block(header):
            yield
            self.store_unused(start)
        del self.values[start:]
        self.loops = [outer for outer in self.loops if outer is not loop]
        self.depth -= 1

    def store_unused(self, start=0):
        for value in self.values[start:]:
            if not value.is_used:
                self.store(value)

    def draw_shape(self, rank=None):
        shape = []
        for _ in range(self.choices.weighted({1: 6, 2: 10, 3: 3, 0: 1}) if rank is None else rank):
            room = self.max_elements // math.prod(shape)
            shape.insert(0, self.choices.weighted({extent: n for extent, n in EXTENTS.items() if extent <= room}))
        return tuple(shape)

    def find(self, accepts):
        """A value that suits, most likely a recent one, or None."""
        found = [value for value in reversed(self.values) if accepts(value)]
        return self.choices.weighted({value: 1 / (age + 1) for age, value in enumerate(found)}) if found else None

    def tile(self, rank=None):
        found = self.find(lambda value: value.shape and rank in (None, len(value.shape)))
        return found or self.load(self.draw_shape(rank or self.choices.pick(1, 2, 2, 3)))

    def numeric(self, value):
        return value if value.dtype.has_arithmetic else self.cast(value, self.choices.weighted(ARITHMETIC))

    def shaped(self, shape, dtype):
        found = self.find(lambda value: value.shape == shape) if self.choices.chance(0.8) else None
        return self.cast(found, dtype) if found else self.load(shape, dtype)

    def partner(self, value, dtype):
        """An operand to go with `value`, which it may broadcast with."""

        def fits(other):
            shape = broadcast_shape(value.shape, other.shape)
            return other is not value and shape is not None and math.prod(shape) <= self.max_elements

        found = self.find(fits) if self.choices.chance(0.7) else None
        if found:
            return self.cast(found, dtype)
        return self.load(tuple(1 if self.choices.chance(0.25) else extent for extent in value.shape), dtype)

    def tame(self, value, bound=SMALL):
        if value.bound <= bound:
            return value
        if value.dtype.kind == "fp8":
            return self.cast(self.tame(self.cast(value, F32)), value.dtype)
        return self.define(tamed(value, value.dtype), value.dtype, value.shape, SMALL)

    def cast(self, value, dtype):
        if value.dtype == dtype:
            return value
        if "fp8" in (value.dtype.kind, dtype.kind) and F32 not in (value.dtype, dtype):
            value = self.cast(value, F32)
        if dtype == BOOL:
            return self.define(f"{self.tame(value)} > 1", BOOL, value.shape, 1)
        if not dtype.is_integer:
            value = self.tame(value, dtype.limit)
        elif value.dtype.kind == "float" and (dtype.kind == "unsigned" or value.bound > dtype.limit):
            value = self.cast(value, I32)  # Out of range, a float's conversion is not defined.
        bound = dtype.wrapped(value.bound, may_be_negative=value.dtype.kind == "signed")
        return self.define(f"{value}.to({dtype})", dtype, value.shape, bound)

    def fill(self, mask, dtype):
        """The keywords of a load."""
        if not mask:
            return ""
        return f", mask={mask}" + (f", other={self.choices.pick(0, 1, 5)}" if self.choices.chance(0.6) else "")

    def load(self, shape, dtype=None, bound=SMALL):
        dtype = dtype or self.choices.weighted(EVERY_DTYPE)
        view = draw_view(self, shape, is_written=False)
        buffer = self.writer.input(self.writer.name("x"), dtype, view.size, bound)
        bound = min(max(bound, 5 if view.mask else 0), dtype.limit)
        return self.define(f"tl.load({view.at(buffer)}{self.fill(view.mask, dtype)})", dtype, shape, bound)

    def store(self, value, expression=None, dtype=None, **tolerance):
        view = draw_view(self, value.shape, is_written=True)
        buffer = self.writer.output(self.writer.name("out"), dtype or value.dtype, view.size, **tolerance)
        self.writer.line(f"tl.store({view.at(buffer)}, {expression or value}{view.mask_keyword})")

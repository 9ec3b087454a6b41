"""Moves a thread's elements between registers and shared memory, with the widest instruction that fits."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from tilec.backend.lowering.context import Context
from tilec.backend.lowering.emitter import Index, i32_attribute, parsed
from tilec.backend.lowering.packing import vector_of, width_of
from tilec.ir.types import named
from tilec.layout.core import Layout
from tilec.layout.registers import Digit, Mode, Point, RegisterLayout, moved, power_of_two_part
from tilec.layout.shared import CHUNK_BYTES
from tilec.layout.swizzle import SwizzledLayout


@cache
def _axis_tables(layout: Layout) -> list[NDArray[np.int64]]:
    return [mode.table() for mode in layout]


@cache
def _thread_table(digits: tuple[Digit, ...], rank: int) -> list[NDArray[np.int64]]:
    modes = [digit.mode for digit in digits]
    return [Layout.from_modes((m.extent, m.stride * (m.axis == axis)) for m in modes).table() for axis in range(rank)]


@cache
def _split_offset(mapping: SwizzledLayout, digits: tuple[Digit, ...], point: Point) -> tuple[int, int] | None:
    """(x, c) such that every thread's element at `point` lies at (its origin's offset XOR x) + c, if there are any."""
    tables, origins = _axis_tables(mapping.layout), _thread_table(digits, len(point))

    def offsets(point: Sequence[int]) -> NDArray[np.int64]:
        parts = [table[origin + at] for table, origin, at in zip(tables, origins, point, strict=True)]
        return mapping.swizzle(np.asarray(sum(parts), np.int64))

    first, wanted = offsets([0] * len(point)), offsets(point)
    for flipped in (0, int(wanted[0]) & (mapping.swizzle.mask >> mapping.swizzle.shift)):
        if ((first ^ flipped) + (wanted[0] - flipped) == wanted).all():
            return flipped, int(wanted[0]) - flipped
    return None


class SharedTile:
    """A tile at `base` in shared memory, whose `mapping` takes coordinates to bytes."""

    def __init__(self, lower: Context, base: Index, mapping: SwizzledLayout, element: ir.Type) -> None:
        self._lower, self._base, self._mapping, self._element = lower, base, mapping, element
        self._width = width_of(element)

    def offset(self, coordinates: Sequence[Index]) -> Index:
        emit, swizzle = self._lower.emit, self._mapping.swizzle
        terms = []
        for coordinate, mode in zip(coordinates, self._mapping.layout, strict=True):
            *inner, (_, last_stride) = mode.flat_modes
            for extent, stride in inner:
                terms.append(emit.mul(emit.rem(coordinate, extent), stride))
                coordinate = emit.div(coordinate, extent)
            terms.append(emit.mul(coordinate, last_stride))
        offset = emit.add(*terms)
        if isinstance(offset, int) or not swizzle.bits:
            return swizzle(offset) if isinstance(offset, int) else offset
        return emit.xor(offset, emit.arith("shrui", emit.arith("andi", offset, swizzle.mask), swizzle.shift))

    def pointer(self, digits: tuple[Digit, ...], point: Point) -> ir.Value:
        """To the element at `point` from the origin that these digits give."""
        lower, emit = self._lower, self._lower.emit
        origin, split = lower.origin(digits, len(point)), _split_offset(self._mapping, digits, point)
        with emit.outside(lower.team.depth):
            if split:
                first = emit.remember((self._mapping, digits), lambda: self.offset(origin))
                offset = emit.xor(first, split[0])
            else:
                offset = self.offset([emit.add(*pair) for pair in zip(origin, point, strict=True)])
        return lower.shared(emit.add(self._base, offset), split[1] if split else 0)

    def _contiguous_axis(self) -> int:
        strides = [mode.flat_modes[0] for mode in self._mapping.layout]
        return max(range(len(strides)), key=lambda axis: (strides[axis][1] == self._width, strides[axis][0]))

    def _alignment(self) -> int:
        """Of its rows, in bytes."""
        strides = [stride for mode in self._mapping.layout for extent, stride in mode.flat_modes if extent > 1]
        return math.gcd(CHUNK_BYTES, *(stride for stride in strides if stride != self._width))

    def _runs(self, layout: RegisterLayout) -> Iterator[list[Point]]:
        axis = self._contiguous_axis()
        is_dense = self._mapping.layout[axis].flat_modes[0][1] == self._width
        count = min(power_of_two_part(layout.run(axis)), self._alignment() // self._width) if is_dense else 1
        return ([moved(point, axis, i) for i in range(count)] for point in layout.values if point[axis] % count == 0)

    def _matrices(self, layout: RegisterLayout) -> tuple[tuple[Digit, ...], bool, list[list[list[Point]]]] | None:
        """For `ldmatrix` and `stmatrix`: the digits of each lane's row, whether to transpose, and for each
        instruction the points in each of its registers."""
        lanes = [digit.mode for digit in layout.digits if digit.is_lane]
        inner, run = self._contiguous_axis(), 4 // self._width
        if len(layout.shape) != 2 or len(lanes) != 2 or self._alignment() < CHUNK_BYTES or not run:
            return None
        along = lanes[0].axis
        if lanes != [Mode(4, along, run), Mode(8, 1 - along, 1)] or (along != inner and self._width != 2):
            return None
        # An instruction takes up to four matrices: two steps, along different axes if it can.
        outer = [mode for mode in layout.value_modes if mode.extent % 2 == 0 and mode.stride >= 4]
        firsts = [next((m for m in outer if m.axis == axis), None) for axis in (0, 1)]
        steps = [Mode(2, mode.axis, mode.stride) for mode in firsts if mode]
        if len(steps) == 1 and (mode := firsts[steps[0].axis]) and mode.extent % 4 == 0:
            steps.append(Mode(2, mode.axis, 2 * mode.stride))
        row_modes = [Mode(8, 1 - inner, 1), *steps, Mode(4 >> len(steps))]
        units = np.cumprod([1, *(mode.extent for mode in row_modes)])
        digits = (*(Digit(int(u), m) for u, m in zip(units, row_modes, strict=False)), *layout.digits[2:])
        instructions = []
        for point in layout.values:
            if point[along] % run == 0 and all(point[step.axis] // step.stride % 2 == 0 for step in steps):
                corners = [point]
                for step in steps:
                    corners += [moved(corner, step.axis, step.stride) for corner in corners]
                instructions.append([[moved(corner, along, i) for i in range(run)] for corner in corners])
        return digits, along != inner, instructions

    def write(self, layout: RegisterLayout, element: Callable[[Point], ir.Value]) -> None:
        lower, emit, pack = self._lower, self._lower.emit, self._lower.pack
        with emit.when(lower.are_zero(digit for digit in layout.digits if digit.mode.is_replicated)):
            if lower.gpu.has_stmatrix and (matrices := self._matrices(layout)):
                digits, transposed, instructions = matrices
                for registers in instructions:
                    words = [pack.words([element(point) for point in points])[0] for points in registers]
                    emit.op(
                        "nvvm.stmatrix", [self.pointer(digits, registers[0][0]), *words], **_matrix_options(transposed)
                    )
                return
            for points in self._runs(layout):
                words = pack.vector(pack.words([element(point) for point in points]))
                emit.store(self.pointer(layout.digits, points[0]), words, len(points) * self._width)

    def read(self, layout: RegisterLayout, corner: Point | None = None) -> dict[Point, ir.Value]:
        """A part of the tile, which starts at `corner` and has the layout's shape."""
        emit, pack = self._lower.emit, self._lower.pack
        values: dict[Point, ir.Value] = {}

        def pointer(digits: tuple[Digit, ...], point: Point) -> ir.Value:
            return self.pointer(digits, tuple(map(sum, zip(point, corner, strict=True))) if corner else point)

        if matrices := self._matrices(layout):
            digits, transposed, instructions = matrices
            for registers in instructions:
                count = len(registers)
                type_ = named(f"!llvm.struct<({', '.join(['i32'] * count)})>") if count > 1 else emit.i32
                source, options = pointer(digits, registers[0][0]), _matrix_options(transposed)
                loaded = emit.op("nvvm.ldmatrix", [source], [type_], num=i32_attribute(count), **options).result
                words = emit.fields(loaded, [emit.i32] * count) if count > 1 else [loaded]
                points = (point for register in registers for point in register)
                values.update(zip(points, pack.unpack(words, self._element), strict=True))
            return values
        for run in self._runs(layout):
            types = pack.word_types(self._element, len(run))
            loaded = emit.load(pointer(layout.digits, run[0]), vector_of(types[0], len(types)), len(run) * self._width)
            values.update(zip(run, pack.unpack(pack.elements(loaded), self._element), strict=True))
        return values

    def _pointer_at(self, coordinates: Sequence[Index]) -> ir.Value:
        return self._lower.shared(self._lower.emit.add(self._base, self.offset(coordinates)))

    def write_at(self, coordinates: Sequence[Index], value: ir.Value) -> None:
        self._lower.emit.store(self._pointer_at(coordinates), self._lower.pack.words([value])[0], self._width)

    def read_at(self, coordinates: Sequence[Index]) -> ir.Value:
        lower = self._lower
        (word,) = lower.pack.word_types(self._element, 1)
        return lower.pack.unpack([lower.emit.load(self._pointer_at(coordinates), word, self._width)], self._element)[0]


def _matrix_options(transposed: bool) -> dict[str, ir.Attribute]:
    return {
        "layout": parsed(f"#nvvm.mma_layout<{'col' if transposed else 'row'}>"),
        "shape": parsed("#nvvm.ld_st_matrix_shape<m = 8, n = 8>"),
        "eltType": parsed("#nvvm.ld_st_matrix_elt_type<b16>"),
    }

"""Which thread holds which elements of a tile."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias, TypeVar

from tilec.errors import LayoutError
from tilec.layout.algebra import complement
from tilec.layout.core import Layout
from tilec.targets import WARP_SIZE

Point: TypeAlias = tuple[int, ...]
Item = TypeVar("Item")


class Mode(NamedTuple):
    """One digit of an index: it counts to `extent`, and each count moves `stride` along `axis`."""

    extent: int
    axis: int = -1
    stride: int = 0

    @property
    def is_replicated(self) -> bool:
        return self.stride == 0


class Digit(NamedTuple):
    """A mode of the thread index, which is `thread // unit % mode.extent`."""

    unit: int
    mode: Mode

    @property
    def is_lane(self) -> bool:
        return self.unit < WARP_SIZE


def row_major_strides(shape: Sequence[int]) -> Point:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def power_of_two_part(number: int) -> int:
    return number & -number


def _merged(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    merged: list[Mode] = []
    for mode in (Mode(mode.extent) if mode.is_replicated else mode for mode in modes if mode.extent > 1):
        if merged and (last := merged[-1]).axis == mode.axis and last.extent * last.stride == mode.stride:
            merged[-1] = last._replace(extent=last.extent * mode.extent)
        else:
            merged.append(mode)
    return tuple(merged)


@lru_cache(maxsize=4096)
def _value_modes(shape: Point, threads: tuple[Mode, ...]) -> tuple[Mode, ...]:
    modes = []
    for axis in reversed(range(len(shape))):
        taken = Layout.from_modes((mode.extent, mode.stride) for mode in threads if mode.axis == axis)
        modes += [Mode(extent, axis, stride) for extent, stride in complement(taken, shape[axis]).flat_modes]
    return _merged(modes)


def _unordered(values: Layout) -> tuple[Mode, ...]:
    return _merged(Mode(extent, 0, stride) for extent, stride in sorted(values.flat_modes, key=lambda mode: mode[1]))


def _along_axes(shape: Point, flat: Layout) -> list[Mode]:
    """Cuts modes of a row-major index wherever they cross from one axis to the next."""
    modes = []
    units = row_major_strides(shape)
    for extent, stride in flat.flat_modes:
        while extent > 1 and stride:
            axis = next((axis for axis, unit in enumerate(units) if unit <= stride < unit * shape[axis]), None)
            if axis is None or stride % units[axis] or shape[axis] % (stride // units[axis]):
                raise LayoutError(f"{flat} does not follow the axes of a tile of shape {shape}")
            step = stride // units[axis]
            taken = min(extent, shape[axis] // step)
            if extent % taken:
                raise LayoutError(f"{flat} does not follow the axes of a tile of shape {shape}")
            modes.append(Mode(taken, axis, step))
            extent, stride = extent // taken, stride * taken
        modes.append(Mode(extent))
    return modes


@dataclass(frozen=True, init=False)
class RegisterLayout:
    """A (thread, value) layout of a tile. The thread modes say it all, since the values are their complement.

    A thread holds the elements at its own origin plus each of `values`. Of the threads that differ only in replicated
    modes, the one in which those are zero is the owner.
    """

    shape: Point
    threads: tuple[Mode, ...]

    def __init__(self, shape: Sequence[int], threads: Iterable[Mode]) -> None:
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "threads", _merged(threads))
        if any(self.shape[mode.axis] % (mode.extent * mode.stride) for mode in self.threads if mode.stride):
            raise LayoutError(f"the threads {self._flat(self.threads)} do not divide a tile of shape {self.shape}")
        units = itertools.accumulate((mode.extent for mode in self.threads), operator.mul, initial=1)
        if any(
            low < WARP_SIZE < high and (WARP_SIZE % low or high % WARP_SIZE) for low, high in itertools.pairwise(units)
        ):
            raise LayoutError(f"the threads {self._flat(self.threads)} do not split evenly into lanes and warps")
        if math.prod(mode.extent for mode in (*self.value_modes, *self.threads) if mode.stride) != math.prod(shape):
            raise LayoutError(f"the threads {self._flat(self.threads)} do not tile the shape {self.shape}")

    @staticmethod
    def parse(shape: Point, text: str) -> RegisterLayout:
        """Any spelling will do that gives each thread the same elements, in whatever order."""
        mapping = Layout.parse(text)
        layout = RegisterLayout(shape, _along_axes(shape, mapping[0]))
        if mapping.rank != 2 or _unordered(mapping[1]) != _unordered(layout.mapping[1]):
            raise LayoutError(f"for a tile of shape {shape}, the layout with these threads is {layout.mapping}")
        return layout

    @staticmethod
    def blocked(shape: Point, threads: int, axis: int = -1, run: int = 1, span: int | None = None) -> RegisterLayout:
        """Neighbouring threads hold neighbouring runs along `axis`, for at most `span` elements if they can."""
        axis %= len(shape)
        size = math.prod(shape)
        run = math.gcd(run, shape[axis], size // math.gcd(size, threads))
        covered = [run if other == axis else 1 for other in range(len(shape))]
        order = [axis, *(other for other in reversed(range(len(shape))) if other != axis)]
        first_limit = math.gcd(shape[axis], max(span or shape[axis], run))
        steps = [(axis, first_limit), *((other, shape[other]) for other in [*order[1:], axis])]
        modes = []
        # Lanes go first, so that an odd number of warps never splits one.
        for left in (WARP_SIZE, threads // WARP_SIZE):
            for along, limit in steps:
                taken = math.gcd(left, max(limit // covered[along], 1))
                modes.append(Mode(taken, along, covered[along]))
                covered[along] *= taken
                left //= taken
            modes.append(Mode(left))
        return RegisterLayout(shape, modes)

    @staticmethod
    def in_pieces(shape: Point, threads: int, axis: int, whole: Collection[int] = ()) -> RegisterLayout:
        """Each warp holds a contiguous piece along `axis`, as long as can be, and deals it out to its lanes in turn.

        Warps do not divide the other axes that are in `whole`.
        """
        modes, warps = [Mode(WARP_SIZE, axis, 1)], threads // WARP_SIZE
        for other in (other for other in reversed(range(len(shape))) if other != axis and other not in whole):
            modes.append(Mode(math.gcd(warps, shape[other]), other, 1))
            warps //= modes[-1].extent
        return RegisterLayout(shape, [*modes, Mode(warps, axis, shape[axis] // warps)])

    @staticmethod
    def in_strips(shape: Point, threads: int, axis: int, run: int, across: int, depth: int) -> RegisterLayout:
        """As `blocked`, but a thread also holds `depth` neighbours along `across`, or as many as leave none idle."""
        spare = math.prod(shape) // math.gcd(math.prod(shape), threads * math.gcd(run, shape[axis]))
        depth = math.gcd(depth, shape[across], spare)
        coarse = RegisterLayout.blocked(placed(shape, across, shape[across] // depth), threads, axis, run)
        modes = [Mode(m.extent, m.axis, m.stride * depth) if m.axis == across else m for m in coarse.threads]
        return RegisterLayout(shape, modes)

    def _flat(self, modes: Iterable[Mode]) -> Layout:
        units = row_major_strides(self.shape)
        return Layout.from_modes((mode.extent, mode.stride and mode.stride * units[mode.axis]) for mode in modes)

    @cached_property
    def value_modes(self) -> tuple[Mode, ...]:
        """From the last axis to the first, and within an axis by rising stride."""
        return _value_modes(self.shape, self.threads)

    @cached_property
    def mapping(self) -> Layout:
        """From (thread, value) to the row-major index in the tile."""
        return Layout.stack(self._flat(self.threads), self._flat(self.value_modes))

    @cached_property
    def thread_count(self) -> int:
        return math.prod(mode.extent for mode in self.threads)

    @cached_property
    def digits(self) -> tuple[Digit, ...]:
        """The thread modes, cut where lanes end and warps begin."""
        digits, unit = [], 1
        for mode in self.threads:
            if unit < WARP_SIZE < unit * mode.extent:
                lanes = WARP_SIZE // unit
                digits.append(Digit(unit, mode._replace(extent=lanes)))
                mode, unit = Mode(mode.extent // lanes, mode.axis, mode.stride * lanes), WARP_SIZE
            digits.append(Digit(unit, mode))
            unit *= mode.extent
        return tuple(digits)

    def offsets_along(self, axis: int) -> list[int]:
        modes = [range(0, m.extent * m.stride, m.stride) for m in reversed(self.value_modes) if m.axis == axis]
        return list(map(sum, itertools.product(*modes)))

    @cached_property
    def values(self) -> tuple[Point, ...]:
        """Where a thread's elements lie from its origin, in row-major order."""
        return tuple(itertools.product(*map(self.offsets_along, range(len(self.shape)))))

    @cached_property
    def paired_values(self) -> tuple[Point, ...]:
        """The same, in twos that would share a register: neighbours along the axis that the first lanes follow."""
        axis = self.threads[0].axis if self.threads else -1
        if axis < 0 or self.run(axis) % 2:
            return self.values
        return tuple(moved(point, axis, step) for point in self.values if point[axis] % 2 == 0 for step in (0, 1))

    @property
    def is_replicated(self) -> bool:
        return any(mode.is_replicated for mode in self.threads)

    def run(self, axis: int) -> int:
        """How many neighbours along `axis` one thread holds in a row."""
        return min((mode.stride for mode in self.threads if mode.axis == axis), default=self.shape[axis])

    def span(self, axis: int) -> int:
        """The extent along `axis` after which the pattern of threads repeats."""
        return max((mode.stride * mode.extent for mode in self.threads if mode.axis == axis), default=1)

    def stretched(self, shape: Sequence[int], axis: int, factor: int) -> RegisterLayout:
        """The same threads, so many times as far apart along `axis`, where each thus holds longer runs."""
        modes = (mode._replace(stride=mode.stride * factor) if mode.axis == axis else mode for mode in self.threads)
        return RegisterLayout(shape, modes)

    def halved_span(self, axis: int) -> RegisterLayout:
        """The threads that are farthest apart along `axis` trade places with a thread's own values along another."""
        spare = [mode for mode in self.value_modes if mode.axis != axis and mode.extent % 2 == 0]
        along = [mode for mode in self.threads if mode.axis == axis and mode.extent % 2 == 0]
        if not spare or not along:
            raise LayoutError(f"no thread of {self.mapping} can hold more along axis {axis}")
        given, taken = max(along, key=lambda mode: mode.stride), max(spare, key=lambda mode: (-mode.axis, mode.stride))
        halves = given._replace(extent=given.extent // 2), Mode(2, taken.axis, taken.stride * taken.extent // 2)
        return RegisterLayout(self.shape, (new for old in self.threads for new in (halves if old == given else [old])))

    def spread_over_lanes(self) -> RegisterLayout:
        """Lanes that hold copies share those elements out instead, nearest first. Each warp keeps what it has."""
        spare = [
            Mode(2, mode.axis, mode.stride << bit)
            for mode in self.value_modes
            for bit in range(power_of_two_part(mode.extent).bit_length() - 1)
        ]
        modes = []
        for digit in self.digits:
            count = digit.mode.extent.bit_length() - 1 if digit.is_lane and digit.mode.is_replicated else 0
            taken, spare = spare[:count], spare[count:]
            modes += [*taken, digit.mode._replace(extent=digit.mode.extent >> len(taken))]
        return RegisterLayout(self.shape, modes)

    def with_shape(self, shape: Sequence[int]) -> RegisterLayout:
        """The same threads over a longer or shorter tile."""
        return RegisterLayout(shape, self.threads)

    def collapsed(self, shape: Sequence[int]) -> RegisterLayout:
        """For a tile that broadcasts to this one: threads along its axes of extent 1 hold copies."""
        return RegisterLayout(shape, (Mode(m.extent) if m.stride and shape[m.axis] == 1 else m for m in self.threads))

    def reduced(self, axis: int) -> RegisterLayout:
        kept = self.collapsed([1 if other == axis else extent for other, extent in enumerate(self.shape)])
        return kept.reshaped(self.shape[:axis] + self.shape[axis + 1 :])

    def reshaped(self, shape: Point) -> RegisterLayout:
        """Every thread keeps its elements. Raises if a mode would straddle two axes unevenly."""
        return RegisterLayout(shape, _along_axes(shape, self._flat(self.threads)))

    def permuted(self, order: Sequence[int]) -> RegisterLayout:
        modes = (mode._replace(axis=list(order).index(mode.axis)) if mode.stride else mode for mode in self.threads)
        return RegisterLayout([self.shape[axis] for axis in order], modes)


def corners(shape: Point, chunk: Point) -> Iterator[Point]:
    """Where each chunk of a tile starts, in row-major order."""
    return itertools.product(*(range(0, extent, step) for extent, step in zip(shape, chunk, strict=True)))


def moved(point: Point, axis: int, distance: int) -> Point:
    return placed(point, axis, point[axis] + distance)


def placed(point: tuple[Item, ...], axis: int, position: Item) -> tuple[Item, ...]:
    return (*point[:axis], position, *point[axis + 1 :])

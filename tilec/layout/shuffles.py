"""How a tile changes layout without leaving its warps."""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tilec.layout.registers import Point, RegisterLayout
from tilec.targets import WARP_SIZE

Sources: TypeAlias = dict[Point, int]
"""Where an element lies in the lane that holds it, and a mask of the lanes that want it from there."""


def _lane_origins(layout: RegisterLayout) -> list[Point]:
    digits = [digit for digit in layout.digits if digit.is_lane]
    return [
        tuple(
            sum(lane // unit % mode.extent * mode.stride for unit, mode in digits if mode.axis == axis)
            for axis in range(len(layout.shape))
        )
        for lane in range(WARP_SIZE)
    ]


def _lane_bits(layout: RegisterLayout) -> set[tuple[int, int, int]]:
    """Each bit of the lane that moves along an axis, with that axis and how far."""
    digits = [digit for digit in layout.digits if digit.is_lane and digit.mode.stride]
    return {
        (unit << bit, mode.axis, mode.stride << bit)
        for unit, mode in digits
        for bit in range(mode.extent.bit_length() - 1)
    }


def stays_in_thread(source: RegisterLayout, target: RegisterLayout) -> bool:
    """Of a conversion within warps: whether each thread already has its elements, and only has to pick them."""
    return _lane_bits(source) <= _lane_bits(target)


class Swap(NamedTuple):
    """A bit of the lane trades places with a bit of a thread's values. Each of those is an axis and a stride."""

    lane: int
    before: tuple[int, int]
    after: tuple[int, int]


def plan_swaps(source: RegisterLayout, target: RegisterLayout) -> list[Swap] | None:
    """The swaps that turn one layout into the other, or None. Each sends half of a thread's elements to one lane."""
    before, after = ({lane: (axis, stride) for lane, axis, stride in _lane_bits(each)} for each in (source, target))
    if before.keys() != after.keys():
        return None
    swaps = [Swap(lane, before[lane], after[lane]) for lane in sorted(before) if before[lane] != after[lane]]
    return None if any(swap.after in before.values() for swap in swaps) else swaps


@lru_cache(maxsize=256)
def plan_shuffles(source: RegisterLayout, target: RegisterLayout) -> dict[Point, Sources] | None:
    """For each of a thread's new elements, the shuffles that it chooses among. None if data must cross warps.

    Also None unless every extent is a power of two, so that an index is a set of bits.
    """
    if [d for d in source.digits if not d.is_lane] != [d for d in target.digits if not d.is_lane]:
        return None
    if any(extent.bit_count() > 1 for extent in source.shape):
        return None
    modes = [digit.mode for digit in source.digits if digit.is_lane and digit.mode.stride]
    origins = _lane_origins(target)
    plan: dict[Point, Sources] = {}
    for point in target.values:
        sources = plan[point] = {}
        for lane, origin in enumerate(origins):
            place = [start + at for start, at in zip(origin, point, strict=True)]
            for extent, axis, stride in modes:
                place[axis] -= place[axis] // stride % extent * stride
            sources[tuple(place)] = sources.get(tuple(place), 0) | 1 << lane
    return plan

"""For `assign-layouts`: which axes a tile's lanes and warps should go along, once its accesses have had their say.

Threads along an axis share the work of the vectors that vary along it, and repeat the work of those that do not. A
reduction along it needs shuffles between lanes, and a barrier between warps.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mlir import ir

from tilec.analysis.plan.workload import times_run
from tilec.ir.declare import Op
from tilec.ir.ops import Broadcast, Reduce, Reshape
from tilec.ir.traverse import owner_of, producer
from tilec.ir.types import bytes_of, is_tile, pointee_of, shape_of
from tilec.layout.registers import Mode, Point, RegisterLayout, placed
from tilec.passes.schedule.access_widths import AccessFacts
from tilec.passes.schedule.spreading import Traffic
from tilec.targets import LINE_BYTES, PARTITIONS, SECTOR_BYTES, WARP_SIZE
from tilec.targets.rates import BARRIER_CYCLES, MODEL_ERROR, SHUFFLE_INSTRUCTIONS


class Transfer(NamedTuple):
    element_bytes: int
    vector: int
    times: float


@dataclass
class Neighbours:
    """What the tiles of one group exchange with others. Ops count as often as their loops run them."""

    instructions: float
    """For each of the group's own elements."""
    smaller: list[tuple[Point, float]] = field(default_factory=list)
    """The shapes that are broadcast into it or reduced from it, each with its instructions for an element."""
    reductions: list[tuple[int, int, float]] = field(default_factory=list)
    """The axis, the number of operands, and the times run."""
    transfers: list[Transfer] = field(default_factory=list)


def neighbours_of(
    group: Hashable,
    ops: Iterable[Op],
    group_of: Callable[[Op | ir.Value], Hashable],
    traffic: Mapping[Hashable, Traffic],
    accesses: Iterable[AccessFacts],
) -> Neighbours:
    found, smaller = Neighbours(traffic[group].instructions), dict[ir.Value, Point]()
    for op in ops:
        if isinstance(op, Broadcast) and group_of(op.result) == group:
            smaller[op.source] = shape_of(op.source)
        elif isinstance(op, Reduce) and group_of(op) == group:
            found.reductions.append((op.axis, len(op.tiles), times_run(op)))
            smaller |= dict.fromkeys(filter(is_tile, op.results), placed(shape_of(op.tiles[0]), op.axis, 1))
    counted: set[Hashable] = set()
    for tile, shape in smaller.items():
        reshape = producer(tile, Reshape)  # As in `x[:, None]`, where the work is done on `x`.
        groups = {group_of(tile), group_of(reshape.source if reshape else tile)} - counted
        found.smaller.append((shape, times_run(owner_of(tile)) + sum(traffic[each].instructions for each in groups)))
        counted |= groups
    for each in accesses:
        if each.axis is not None:
            width = bytes_of(pointee_of(each.op.pointer))
            found.transfers.append(Transfer(width, each.vectors[each.axis], times_run(each.op)))
    return found


def reordered_if_cheaper(layout: RegisterLayout, neighbours: Neighbours) -> RegisterLayout:
    """The layout is a blocked one. Each thread keeps its run along the first axis."""
    axis = layout.threads[0].axis
    if len([extent for extent in layout.shape if extent > 1]) < 2 or axis < 0 or layout.is_replicated:
        return layout
    run, given = layout.run(axis), [digit.mode for digit in layout.digits]
    width = min((each.element_bytes for each in neighbours.transfers), default=4)

    def cost(modes: list[Mode]) -> float:
        return _cost(layout.shape, modes, run, neighbours)

    fewest = min(max(2 * SECTOR_BYTES // (run * width), 1), given[0].extent)
    best = min(_orders(layout.shape, layout.thread_count, axis, run, fewest), key=cost, default=given)
    return RegisterLayout(layout.shape, best) if cost(best) * (1 + MODEL_ERROR) < cost(given) else layout


def _orders(shape: Point, threads: int, axis: int, run: int, fewest: int) -> Iterator[list[Mode]]:
    """At least `fewest` lanes go side by side along the axis."""
    axes = [each for each in reversed(range(len(shape))) if shape[each] > 1]
    others = [each for each in axes if each != axis]
    firsts = [count for count in (32, 16, 8, 4, 2, 1) if count >= fewest and shape[axis] % (count * run) == 0]
    for first, lanes, warps in itertools.product(firsts, itertools.permutations(others), itertools.permutations(axes)):
        covered, modes = dict.fromkeys(others, 1) | {axis: run * first}, [Mode(first, axis, run)]
        for left, order in ((WARP_SIZE // first, lanes), (threads // WARP_SIZE, warps)):
            for along in order:
                modes.append(Mode(taken := math.gcd(left, shape[along] // covered[along]), along, covered[along]))
                covered[along] *= taken
                left //= taken
        if math.prod(mode.extent for mode in modes) == threads:
            yield modes


def _cost(shape: Point, modes: list[Mode], run: int, neighbours: Neighbours) -> float:
    """In instructions of each warp."""
    lanes, warps, unit = [1] * len(shape), [1] * len(shape), 1
    for mode in modes:
        (lanes if unit < WARP_SIZE else warps)[mode.axis] *= mode.extent
        unit *= mode.extent

    def held(part: Point) -> float:
        return math.prod(max(extent / (lanes[axis] * warps[axis]), 1) for axis, extent in enumerate(part))

    cost = held(shape) * neighbours.instructions + sum(held(part) * each for part, each in neighbours.smaller)
    for axis, operands, times in neighbours.reductions:
        results, steps = held(shape) / (shape[axis] / (lanes[axis] * warps[axis])), math.log2(lanes[axis])
        exchanged = min(results * steps, 2 * results + steps) + (warps[axis] > 1) * results * (1 + min(warps[axis], 4))
        cost += times * (operands * exchanged * (SHUFFLE_INSTRUCTIONS + 1) + (warps[axis] > 1) * 4 * BARRIER_CYCLES)
    for width, vector, times in neighbours.transfers:
        lines = WARP_SIZE / modes[0].extent * math.ceil(modes[0].extent * run * width / LINE_BYTES)
        cost += times * held(shape) / min(vector, run) * lines * PARTITIONS
    return cost

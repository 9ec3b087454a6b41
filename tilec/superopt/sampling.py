"""Gives a graph sizes: draws some at random, and improves the best by local search under the cost model."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilec import cdiv, dtypes, next_power_of_2
from tilec.ops.operands import dense
from tilec.superopt.evaluation import shape_of
from tilec.superopt.exponentials import levelling_of
from tilec.superopt.graph import Graph
from tilec.superopt.lowering import SPLIT, Kernel, lower
from tilec.superopt.program import Extents
from tilec.superopt.terms import Axes, Term, View, extent_symbol
from tilec.superopt.tiling import Setting, Sizes, Tiling
from tilec.superopt.workload import estimate
from tilec.tuning.cost import Estimate

_DRAWS, _WALKS = 60, 4
_SECOND_NEIGHBOURS = 3
"""A second kernel's sizes matter little, so they would crowd out the first's."""
_LONGEST_SPAN = 8192
_SPLITS = (2, 4, 8, 16, 32, 64, 128)
_STEPS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_WARPS = (1, 2, 4, 8, 16)
_STAGES = (2, 3, 4, 6, 8)
Point = tuple[int, ...]
"""For each size, the place of its value among its options."""


class Instance(NamedTuple):
    """A graph with sizes."""

    estimate: Estimate
    graph: Graph
    tilings: tuple[Tiling, ...]

    def __str__(self) -> str:
        return "; then ".join(map(str, self.tilings))


class Sampler:
    def __init__(self, graph: Graph, target: Term, result: View, setting: Setting) -> None:
        self._graph, self._setting = graph, setting
        self._kernels = lower(graph, result, levelling_of(target))
        self._space = _Space(self._kernels[0], setting.extents)
        self._second = functools.cache(self._best_second)
        self._setting_for = functools.cache(self._with_partials)

    def instances(self) -> list[Instance]:
        """All that were tried, from the best."""
        tried: dict[Sizes, Instance] = {}

        def rank(sizes: Sizes) -> Estimate:
            if sizes not in tried:
                tried[sizes] = self.instance(sizes)
            return tried[sizes].estimate

        self._space.descend(rank)
        return sorted(tried.values(), key=lambda instance: instance.estimate)

    def neighbours(self, instance: Instance) -> list[Instance]:
        """Instances in which one size, of either kernel, has the next larger or smaller value."""
        first, *later = instance.tilings
        found = [self.instance(sizes) for sizes in self._space.around(first.sizes)]
        for second in later:
            around = _Space(second.kernel, second.setting.extents).around(second.sizes)
            varied = [self._joined(first, Tiling(second.kernel, sizes, second.setting)) for sizes in around]
            found += sorted(varied, key=lambda each: each.estimate)[:_SECOND_NEIGHBOURS]
        return sorted((each for each in found if not each.estimate.excess), key=lambda each: each.estimate)

    def instance(self, sizes: Sizes, of_second: Sizes | None = None) -> Instance:
        """A second kernel, if it has one, gets the best sizes by the cost model unless they are given."""
        first = Tiling(self._kernels[0], sizes, self._setting_for(sizes.splits))
        if len(self._kernels) == 1:
            return Instance(estimate(first), self._graph, (first,))
        if of_second:
            return self._joined(first, Tiling(self._kernels[1], of_second, first.setting))
        return self._joined(first, *self._second(sizes.splits))

    def _joined(self, first: Tiling, second: Tiling, of_second: Estimate | None = None) -> Instance:
        both = estimate(first), of_second or estimate(second)
        total = Estimate(max(each.excess for each in both), sum(each.microseconds for each in both))
        return Instance(total, self._graph, (first, second))

    def _best_second(self, splits: int) -> tuple[Tiling, Estimate]:
        kernel, setting = self._kernels[1], self._setting_for(splits)
        rank = functools.cache(lambda sizes: estimate(Tiling(kernel, sizes, setting)))
        best = _Space(kernel, setting.extents).descend(rank, effort=0.25)
        return Tiling(kernel, best, setting), rank(best)

    def _with_partials(self, splits: int) -> Setting:
        extents, arrays = {**self._setting.extents, SPLIT: splits}, dict(self._setting.arrays)
        like = next(iter(arrays.values()))
        for view, _ in self._kernels[0].stores if len(self._kernels) > 1 else ():
            arrays[view.array] = dense(view.array, like, dtypes.float32, shape_of(view, extents))
        return self._setting._replace(extents=extents, arrays=arrays)


class _Space:
    def __init__(self, kernel: Kernel, extents: Extents) -> None:
        def longest(axes: Axes) -> int:
            return max((extents[extent_symbol(axis)] for axis in axes), default=1)

        self._looped = [(longest(frozenset([axis])), axis in kernel.split) for axis in kernel.loop]
        has_matmul = any(term.op == "matmul" for term in kernel.terms)
        # A product with a vector is no dot, so it has no orientation.
        has_dot = any(
            term.op == "matmul" and all(longest(arg.axes - {term.detail}) > 1 for arg in term.args)
            for term in kernel.terms
        )
        self._options: list[Sequence[int]] = [
            *(_spans(extents[extent_symbol(axis)]) for axis in sorted(kernel.grid)),
            _up_to(_SPLITS, longest(kernel.split)) if kernel.split else (1,),
            _up_to(_STEPS, next_power_of_2(longest(kernel.loop))),
            _WARPS[1:] if has_matmul else _WARPS,
            _STAGES if kernel.loop and has_matmul else (1,),
            (False, True) if has_dot else (False,),
        ]
        self._points: dict[Sizes, Point] = {}

    def descend(self, rank: Callable[[Sizes], Estimate], effort: float = 1) -> Sizes:
        def height(point: Point) -> Estimate:
            return rank(self._sizes(point))

        generator = random.Random(0)
        drawn = [tuple(generator.randrange(len(each)) for each in self._options) for _ in range(int(_DRAWS * effort))]
        drawn.sort(key=height)
        # Transposing the dots changes which sizes suit tensor cores, so each orientation is searched by itself.
        starts = [[point for point in drawn if point[-1] == side] for side in range(len(self._options[-1]))]
        ends = []
        for point in (point for side in starts for point in side[: cdiv(int(_WALKS * effort), len(starts))]):
            while True:
                better = min(self._steps(point), key=height)
                if height(better) >= height(point):
                    better = min(self._trades(point), key=height, default=point)
                if height(better) >= height(point):
                    break
                point = better
            ends.append(point)
        return self._sizes(min(ends, key=height))

    def around(self, sizes: Sizes) -> list[Sizes]:
        point = self._points.get(sizes) or next(p for p in self._all_points() if self._sizes(p) == sizes)
        return [each for each in dict.fromkeys(map(self._sizes, self._steps(point))) if each != sizes]

    def _all_points(self) -> Iterator[Point]:
        return itertools.product(*(range(len(each)) for each in self._options))

    def _steps(self, point: Point, changes: Sequence[int] = (-1, 1)) -> Iterator[Point]:
        for place, options in enumerate(self._options[:-1]):
            for change in changes:
                if 0 <= point[place] + change < len(options):
                    yield (*point[:place], point[place] + change, *point[place + 1 :])

    def _trades(self, point: Point) -> Iterator[Point]:
        return (traded for raised in self._steps(point, [1]) for traded in self._steps(raised, [-1]))

    def _sizes(self, point: Point) -> Sizes:
        *spans, splits, step, warps, stages, transposed = (each[place] for each, place in zip(self._options, point))
        trips = max((cdiv(extent, step * (splits if is_split else 1)) for extent, is_split in self._looped), default=1)
        sizes = Sizes(tuple(spans), splits, trips, warps, min(stages, trips + (trips > 1)), bool(transposed))
        self._points.setdefault(sizes, point)
        return sizes


def _spans(extent: int) -> list[int]:
    return sorted({min(1 << power, extent) for power in range(_LONGEST_SPAN.bit_length())})


def _up_to(options: Sequence[int], most: int) -> Sequence[int]:
    return [option for option in options if option <= most] or options[:1]

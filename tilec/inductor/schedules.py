"""Ranks the ways to tile a product, by the cost model."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilec import cdiv, next_power_of_2
from tilec.inductor.recipe import Product, Schedule
from tilec.inductor.shapes import shape_of
from tilec.runtime.gemm_model import Gemm, Tiling, estimate_cycles
from tilec.runtime.machine import Machine

SCALE_SPAN = 128

_Tile = tuple[int, int, int]
"""Rows, columns and warps."""
_TILES = ((128, 256, 8), (256, 128, 8), (128, 192, 8), (128, 128, 4), (128, 64, 4), (64, 128, 4), (64, 64, 4))
_TWO_SUM_TILES = ((128, 128, 8), (128, 64, 8), (64, 128, 4), (64, 64, 4))
"""For loops that hold a step's product beside the sum."""
_COPIED_TILES = ((128, 128, 8), (128, 64, 4), (64, 128, 4), (64, 64, 4), (32, 64, 4))
"""For operands that threads must copy."""
_FEWEST_ROWS, _FEW_ROWS = 16, 32
_STEP_BYTES, _SPLITS, _SHORTEST_SPLIT = (128, 256), (1, 2, 4, 8), 512
_STAGING_BYTES, _FEWEST_STAGES, _MOST_STAGES = 34 << 10, 3, 8
_TIMED, _SLOWEST_WORTH_TIMING = 5, 2.0
_SLOWEST_WORTH_KEEPING = 1.25


def best_schedules(product: Product, tensors: Sequence[Any], machine: Machine) -> list[Schedule]:
    """The most promising first. Each has a tile of its own, since the model is surest about the rest."""
    cycles = {schedule: _cycles(product, tensors, schedule, machine) for schedule in _all(product, tensors, machine)}
    least, by_tile = min(cycles.values()), {}  # type: ignore[var-annotated]
    for schedule in sorted(cycles, key=cycles.__getitem__):
        if cycles[schedule] <= least * _SLOWEST_WORTH_TIMING:
            by_tile.setdefault((schedule.tiling[:2], schedule.tiling.splits > 1, schedule.is_swapped), schedule)
    return list(by_tile.values())[:_TIMED]


def suited(tuned: Schedule, product: Product, tensors: Sequence[Any], machine: Machine) -> Schedule:
    """The schedule that was timed at other sizes, unless the model finds another much faster at these."""
    best = best_schedules(product, tensors, machine)[0]
    kept, changed = (_cycles(product, tensors, schedule, machine) for schedule in (tuned, best))
    return tuned if kept <= changed * _SLOWEST_WORTH_KEEPING else best


def _all(product: Product, tensors: Sequence[Any], machine: Machine) -> Iterator[Schedule]:
    gemm = _gemm(product, tensors)
    by_tma = machine.is_hopper and gemm.is_aligned
    has_two_sums = product.promotes or product.a_block > 0
    usual = _COPIED_TILES if not by_tma else _TWO_SUM_TILES if has_two_sums else _TILES
    # The kernel can cut only its rows into groups.
    tiles: list[tuple[_Tile, bool]] = [(tile, product.grouping == "columns") for tile in usual]
    if by_tma and not product.grouping and min(gemm.M, gemm.N) <= _FEW_ROWS:
        few = max(next_power_of_2(min(gemm.M, gemm.N)), _FEWEST_ROWS)
        tiles += [((many, few, 4), gemm.M < gemm.N) for many in (64, 128)]
        tiles += [((few, many, 4), gemm.M > gemm.N) for many in (32, 64, 128)]
    steps = [SCALE_SPAN] if has_two_sums else [size // gemm.itemsize for size in _STEP_BYTES] if by_tma else [32]
    can_split = not (product.grouping or product.a_block)
    splits = [count for count in _SPLITS if count == 1 or (can_split and count * _SHORTEST_SPLIT <= gemm.K)]
    for ((m, n, warps), is_swapped), k, count in itertools.product(tiles, steps, splits):
        fitting = (machine.shared_bytes - _STAGING_BYTES) // ((m + n) * k * gemm.itemsize)
        if fitting >= _FEWEST_STAGES:
            stages = min(fitting, _MOST_STAGES) if by_tma else _FEWEST_STAGES
            yield Schedule(Tiling(m, n, k, warps, stages, count), is_swapped)


def _cycles(product: Product, tensors: Sequence[Any], schedule: Schedule, machine: Machine) -> float:
    gemm = _gemm(product, tensors)
    return estimate_cycles(gemm._replace(M=gemm.N, N=gemm.M) if schedule.is_swapped else gemm, schedule.tiling, machine)


def _gemm(product: Product, tensors: Sequence[Any]) -> Gemm:
    """Groups are taken to be equal."""
    a, b = tensors[product.a], tensors[product.b]
    matrices, M, N = (1, *shape_of(product, tensors))[-3:]
    gemm = Gemm(M, N, a.shape[-1], a.element_size(), matrices, _is_aligned(a) and _is_aligned(b))
    if product.offsets is None or product.grouping is None:
        return gemm
    groups, cut = max(len(tensors[product.offsets]), 1), {"rows": "M", "columns": "N", "depth": "K"}[product.grouping]
    return gemm._replace(batch=groups, **{cut: cdiv(getattr(gemm, cut), groups)})


def _is_aligned(matrix: Any) -> bool:
    steps = sorted(stride for extent, stride in zip(matrix.shape, matrix.stride()) if extent > 1 and stride)
    return steps[:1] == [1] and math.gcd(0, *steps[1:]) * matrix.element_size() % 16 == 0

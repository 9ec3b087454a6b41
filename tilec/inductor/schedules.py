"""Ranks the ways to tile a product, by the cost model."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tilec import cdiv, next_power_of_2
from tilec.inductor.recipe import Product, Schedule
from tilec.inductor.shapes import shape_of
from tilec.ops.kernels.gemm import SCALE_SPAN, fitting_stages
from tilec.runtime.machine import Machine
from tilec.tuning.cost import Gemm, Tiling, estimate_cycles

_Tile = tuple[int, int, int]
"""Rows, columns and warps."""
_TILES = ((128, 256, 8), (256, 128, 8), (128, 192, 8), (128, 128, 4), (128, 64, 4), (64, 128, 4), (64, 64, 4))
_TWO_SUM_TILES = ((192, 128, 12), (128, 128, 8), (128, 64, 8), (64, 128, 4), (64, 64, 4))
"""For loops that hold a step's product beside the sum."""
_COPIED_TILES = ((128, 128, 8), (128, 64, 4), (64, 128, 4), (64, 64, 4), (32, 64, 4))
"""For operands that threads must copy."""
_VECTOR_TILES = {1: ((1, 4096), (2, 2048)), 2: ((4, 2048), (2, 4096))}
"""Columns and K, by the count of rows. With more rows, the arithmetic takes longer than the reading."""
_SHORTEST_VECTOR = 1024
_FEWEST_ROWS, _FEW_ROWS = 16, 32
_STEP_BYTES, _SPLITS, _SHORTEST_SPLIT = (128, 256), (1, 2, 4, 8), 512
_FEWEST_STAGES, _MOST_STAGES = 4, 8
_COPIED_STAGES = 3
_TIMED, _SLOWEST_WORTH_TIMING = 5, 2.0
_LARGE, _TIMED_IF_LARGE = 512, 2
"""With M, N and K all this large, the better of the model's first two is within about 1% of the best of five."""
_MOST_SPARSE = 2
"""Of the timed schedules, how many may leave half of the GPU idle."""
_SLOWEST_WORTH_KEEPING = 1.25


def best_schedules(product: Product, tensors: Sequence[Any], machine: Machine) -> list[Schedule]:
    """The most promising first. They are kept varied, since the model cannot tell near rivals apart."""
    gemm = _gemm(product, tensors)
    cycles = {schedule: _cycles(gemm, schedule, machine) for schedule in _all(product, gemm, machine)}
    ranked = sorted(cycles, key=cycles.__getitem__)
    kept: dict[Hashable, Schedule] = {}
    sparse = 0
    for schedule in ranked:
        tiling, seen = schedule.tiling, _as_seen(gemm, schedule)
        kind = tiling.block_m, tiling.block_n, tiling.splits > 1, schedule.is_swapped
        programs = seen.batch * tiling.splits * cdiv(seen.M, tiling.block_m) * cdiv(seen.N, tiling.block_n)
        is_sparse = 2 * programs <= machine.multiprocessors
        is_hopeless = cycles[schedule] > cycles[ranked[0]] * _SLOWEST_WORTH_TIMING
        if kind not in kept and not is_hopeless and not (is_sparse and sparse == _MOST_SPARSE):
            kept[kind] = schedule
            sparse += is_sparse
    return [*_for_vectors(product, tensors), *kept.values()][:_TIMED]


def worth_timing(product: Product, tensors: Sequence[Any]) -> int:
    """How many of the best schedules, where the loop over K takes nearly all of the time."""
    gemm = _gemm(product, tensors)
    is_plain = gemm.is_aligned and gemm.itemsize == 2 and not product.grouping
    return _TIMED_IF_LARGE if is_plain and min(gemm.M, gemm.N, gemm.K) >= _LARGE else _TIMED


def suited(tuned: Schedule, product: Product, tensors: Sequence[Any], machine: Machine) -> Schedule:
    """The schedule that was timed at other sizes, unless the model finds another much faster at these."""
    best = best_schedules(product, tensors, machine)[0]
    if tuned.is_vectors or best.is_vectors:  # The model is only of tensor cores.
        return tuned if tuned in _for_vectors(product, tensors) else best
    kept, changed = (_cycles(_gemm(product, tensors), schedule, machine) for schedule in (tuned, best))
    return tuned if kept <= changed * _SLOWEST_WORTH_KEEPING else best


def _for_vectors(product: Product, tensors: Sequence[Any]) -> list[Schedule]:
    """Those without tensor cores. K must be long, and contiguous in both operands, as it is in a linear layer."""
    a, b = tensors[product.a], tensors[product.b].mT
    M, (N, K) = a.shape[-2], b.shape[-2:]
    if product.grouping or product.a_block or K < _SHORTEST_VECTOR or (a.stride(-1), b.stride(-1)) != (1, 1):
        return []
    rows, depth = min(M, N), next_power_of_2(K)
    tiles = dict.fromkeys((n * cdiv(k, depth), min(k, depth)) for n, k in _VECTOR_TILES.get(rows, ()))
    return [Schedule(Tiling(rows, n, k, warps=4, stages=1), M > N) for n, k in tiles]


def _all(product: Product, gemm: Gemm, machine: Machine) -> Iterator[Schedule]:
    by_tma = machine.gpu.has_tma and gemm.is_aligned
    has_two_sums = product.promotes or product.a_block > 0
    usual: tuple[_Tile, ...] = _COPIED_TILES if not by_tma else _TWO_SUM_TILES if has_two_sums else _TILES
    if product.a_block > 1:
        usual = tuple(tile for tile in usual if SCALE_SPAN % tile[0] == 0)
    # The kernel can cut only its rows into groups.
    tiles: list[tuple[_Tile, bool]] = [(tile, product.grouping == "columns") for tile in usual]
    if by_tma and not product.grouping and min(gemm.M, gemm.N) <= _FEW_ROWS:
        few = max(next_power_of_2(min(gemm.M, gemm.N)), _FEWEST_ROWS)
        tiles = [((many, few, 4), gemm.M < gemm.N) for many in (64, 128)]
        tiles += [((few, many, 4), gemm.M > gemm.N) for many in (32, 64, 128)]
    steps = [SCALE_SPAN] if has_two_sums else [size // gemm.itemsize for size in _STEP_BYTES] if by_tma else [32]
    can_split = not (product.grouping or product.a_block)
    splits = [count for count in _SPLITS if count == 1 or (can_split and count * _SHORTEST_SPLIT <= gemm.K)]
    for ((m, n, warps), is_swapped), k, count in itertools.product(tiles, steps, splits):
        fitting = fitting_stages((m + n) * k * gemm.itemsize, machine)
        stages = min(max(fitting, _FEWEST_STAGES), _MOST_STAGES) if by_tma else _COPIED_STAGES
        if stages <= fitting:
            yield Schedule(Tiling(m, n, k, warps, stages, count), is_swapped)


def _cycles(gemm: Gemm, schedule: Schedule, machine: Machine) -> float:
    return estimate_cycles(_as_seen(gemm, schedule), schedule.tiling, machine)


def _as_seen(gemm: Gemm, schedule: Schedule) -> Gemm:
    return gemm._replace(M=gemm.N, N=gemm.M) if schedule.is_swapped else gemm


def _gemm(product: Product, tensors: Sequence[Any]) -> Gemm:
    """Groups are taken to be equal."""
    a, b = tensors[product.a], tensors[product.b]
    matrices, M, N = (1, *shape_of(product, tensors))[-3:]
    sizes = {"rows": M, "columns": N, "depth": a.shape[-1]}
    if product.offsets is not None and product.grouping:
        matrices = max(len(tensors[product.offsets]), 1)
        sizes[product.grouping] = cdiv(sizes[product.grouping], matrices)
    M, N, K = sizes.values()
    return Gemm(M, N, K, a.element_size(), matrices, _is_aligned(a) and _is_aligned(b))


def _is_aligned(matrix: Any) -> bool:
    steps = sorted(stride for extent, stride in zip(matrix.shape, matrix.stride()) if extent > 1 and stride)
    return steps[:1] == [1] and math.gcd(0, *steps[1:]) * matrix.element_size() % 16 == 0

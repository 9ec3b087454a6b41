"""Which unit multiplies a dot, and how a number of warps share it."""

import math
from functools import lru_cache
from typing import NamedTuple

from tilec.analysis.operands import FEWEST_WGMMA_COLUMNS, MOST_OPERAND_BYTES, is_computed_in_loop
from tilec.ir.ops import Dot
from tilec.ir.types import ELEMENT_BITS, element_name, shape_of
from tilec.layout.registers import power_of_two_part
from tilec.layout.tiling import FMA, MMA_SYNC, WGMMA, Tiling, wgmma_width
from tilec.targets import WARP_SIZE, WARPGROUP_WARPS, WGMMA_ROWS, Target


class DotForm(NamedTuple):
    m: int
    n: int
    k: int
    element: str
    precision: str
    is_decoded: bool
    """Every trip of a loop computes its A, from data that is contiguous along k."""
    keeps_rows: bool
    """The kernel chains dots, which needs no conversion if each warp keeps its rows."""
    batches: int = 1

    @property
    def width(self) -> int:
        return ELEMENT_BITS[self.element] // 8

    def a_fits_in_registers(self, warps: int) -> bool:
        return self.m * self.k * self.width <= MOST_OPERAND_BYTES * warps


def form_of(dot: Dot, a_axis: int | None, keeps_rows: bool) -> DotForm:
    (m, n), is_decoded = shape_of(dot.result), is_computed_in_loop(dot, dot.a) and a_axis == 1
    keeps_rows = keeps_rows or dot.batches > 1
    return DotForm(m, n, len(dot.depths), element_name(dot.a), dot.precision, is_decoded, keeps_rows, dot.batches)


@lru_cache(maxsize=1024)
def tile_over(dot: DotForm, warps: int, gpu: Target) -> tuple[Tiling, str | None]:
    """Also gives the reason, if the unit is not wgmma."""
    m, n, threads = dot.m, dot.n, warps * WARP_SIZE
    if dot.element == "f32" and dot.precision == "ieee":
        grid = _square_grid(m, n, threads, (1, 1), keep_rows=False)
        return Tiling(FMA, dot.element, (m, n, dot.k), grid, threads), "the tensor cores have no ieee fp32"
    is_decoded = dot.is_decoded and dot.a_fits_in_registers(warps)
    refusal = _why_not_wgmma(dot, warps, gpu)
    if not refusal and is_decoded and not dot.keeps_rows and n < FEWEST_WGMMA_COLUMNS:
        refusal = f"it is quicker than wgmma for {n} columns"
    if refusal:
        grid = _square_grid(m, n, warps, (16, 8), dot.keeps_rows or is_decoded)
        return Tiling(MMA_SYNC, dot.element, (m, n, dot.k), grid, threads), refusal
    return Tiling(WGMMA, dot.element, (m, n, dot.k), _wgmma_grid(m, n, warps // WARPGROUP_WARPS), threads), None


def _why_not_wgmma(dot: DotForm, warps: int, gpu: Target) -> str | None:
    if not gpu.has_wgmma:
        return f"{gpu.name} has no wgmma"
    if dot.batches > 1:
        return "each warp takes batches of its own"
    if dot.element == "f64":
        return "wgmma does not take fp64"
    if dot.precision == "tf32x3" and 2 * dot.k * dot.n * dot.width > gpu.shared_bytes:
        return "shared memory has no room for the two parts of B that wgmma needs for tf32x3"
    if warps % WARPGROUP_WARPS:
        return "wgmma needs num_warps to be a multiple of 4"
    if dot.m % WGMMA_ROWS:
        return f"wgmma needs a multiple of 64 rows, not {dot.m}"
    across = _wgmma_grid(dot.m, dot.n, warps // WARPGROUP_WARPS)[1]
    return (
        None
        if wgmma_width(dot.n) and wgmma_width(dot.n // across, warps * WARP_SIZE)
        else f"no wgmma covers {dot.n} columns"
    )


def _wgmma_grid(m: int, n: int, groups: int) -> tuple[int, int]:
    down = math.gcd(groups, m // WGMMA_ROWS)
    # A warpgroup's columns must start where a swizzled panel of B does, or lie within one.
    smallest = 16 if n == power_of_two_part(n) else 64
    return down, math.gcd(groups // down, n // smallest) if n % smallest == 0 else 1


def _square_grid(m: int, n: int, units: int, smallest: tuple[int, int], keep_rows: bool) -> tuple[int, int]:
    """A unit reads least when its share is nearly square."""
    down = math.gcd(units, m // smallest[0]) if keep_rows else 1
    across = 1
    while units % (2 * down * across) == 0:
        splits_m, splits_n = m % (2 * down * smallest[0]) == 0, n % (2 * across * smallest[1]) == 0
        if splits_m and (m // down >= n // across or not splits_n):
            down *= 2
        elif splits_n:
            across *= 2
        else:
            break
    return down, across

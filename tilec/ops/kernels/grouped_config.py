"""The choice of tiles for `grouped_gemm`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilec import cdiv
from tilec.runtime.machine import Machine

_STEP_BYTES = 128
_TILES = {
    1: [*((m, n) for m in (64, 128) for n in range(16, 129, 16)), (128, 192), (192, 128)],
    2: [(m, n) for m in (64, 128) for n in range(16, 257, 16)],
}
"""By the size of an operand's element. An fp8 tile needs a second accumulator, and meets at most two of B's scales."""
_PRODUCTS_PER_LOADED_ROW = 48
"""How many of a tile's elements take as long to multiply as one row of an operand takes to load."""
_STRADDLING_COST = 1.1
_SHORTEST_MULTICAST = 1024
_OUTPUT_STAGING_BYTES, _SCALE_BYTES = 34 << 10, 1 << 10
_FEWEST_STAGES, _MOST_STAGES = 4, 16


@dataclass(frozen=True)
class GroupedConfig:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    options: Mapping[str, bool] = field(default_factory=dict, hash=False)
    """Launch options, such as `multicast`."""


def choose_config(matrices: int, M: int, N: int, itemsize: int, is_contiguous: bool, machine: Machine) -> GroupedConfig:
    """For so many results of M by N. In a contiguous product, a tile must lie within 128 rows of one group."""
    block_k = _STEP_BYTES // itemsize
    if not machine.is_hopper:
        return GroupedConfig(64, 64, block_k, 4, 3)

    def waves(m: int, n: int) -> int:
        return cdiv(matrices * cdiv(M, m) * cdiv(N, n), machine.multiprocessors)

    def duration(tile: tuple[int, int]) -> float:
        m, n = tile
        straddles = itemsize == 1 and 128 % n
        # The last wave takes as long as any other, however few programs it has.
        return waves(m, n) * (m * n + (m + n) * _PRODUCTS_PER_LOADED_ROW) * (_STRADDLING_COST if straddles else 1)

    m, n = min((tile for tile in _TILES[itemsize] if tile[0] <= 128 or not is_contiguous), key=duration)
    # Small tiles wait on memory, so they prefetch as far as shared memory allows.
    fitting = (machine.shared_bytes - _OUTPUT_STAGING_BYTES) // ((m + n) * _STEP_BYTES + _SCALE_BYTES)
    # A lone wave starts sooner with no loop over programs, but multicast needs one.
    is_tall = M >= _SHORTEST_MULTICAST
    options = {"persistent": is_tall or waves(m, n) > 1, "multicast": is_tall}
    return GroupedConfig(m, n, block_k, m // 16, min(max(fitting, _FEWEST_STAGES), _MOST_STAGES), options)

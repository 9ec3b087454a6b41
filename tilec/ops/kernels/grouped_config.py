"""The choice of tiles for `grouped_gemm`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilec import cdiv
from tilec.ops.machine import Machine

_STEP_BYTES = 128
_NARROW = range(16, 129, 16)
_WIDTHS: dict[int, dict[int, Sequence[int]]] = {
    1: {64: _NARROW, 128: (*_NARROW, 144, 160, 192), 256: _NARROW},
    2: {64: range(16, 257, 16), 128: range(16, 257, 16)},
}
"""By the size of an operand's element, and the tile's height. An fp8 tile meets at most two of B's scales."""
_PRODUCTS_PER_LOADED_ROW = 48
"""How many of a tile's elements take as long to multiply as one row of an operand takes to load."""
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


def ranked_configs(matrices: int, M: int, N: int, tallest: int, itemsize: int, machine: Machine) -> list[GroupedConfig]:
    """For so many results of M by N, the most promising first."""
    block_k = _STEP_BYTES // itemsize
    if not machine.is_hopper:
        return [GroupedConfig(64, 64, block_k, 4, 3)]

    def duration(tile: tuple[int, int]) -> int:
        # The last wave takes as long as any other, however few programs it has.
        m, n = tile
        waves = cdiv(matrices * cdiv(M, m) * cdiv(N, n), machine.multiprocessors)
        return waves * (m * n + (m + n) * _PRODUCTS_PER_LOADED_ROW)

    def config(m: int, n: int) -> GroupedConfig:
        fitting = (machine.shared_bytes - _OUTPUT_STAGING_BYTES) // ((m + n) * _STEP_BYTES + _SCALE_BYTES)
        options = {"persistent": True, "multicast": M >= _SHORTEST_MULTICAST}
        return GroupedConfig(m, n, block_k, min(m // 16, 8), min(max(fitting, _FEWEST_STAGES), _MOST_STAGES), options)

    tiles = [(m, n) for m, widths in _WIDTHS[itemsize].items() if m <= tallest for n in widths]
    return [config(*tile) for tile in sorted(tiles, key=duration)]

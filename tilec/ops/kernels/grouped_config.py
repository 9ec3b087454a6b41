"""The choice of tiles for `grouped_gemm`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilec import cdiv
from tilec.ops.machine import Machine

_STEP_BYTES = 128
_WIDTHS = {1: range(16, 129, 8), 2: range(16, 257, 16)}
"""By the size of an operand's element. Scaling needs a second accumulator, so an fp8 tile is half as wide."""
_SHORTEST_MULTICAST = 1024


@dataclass(frozen=True)
class GroupedConfig:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    options: Mapping[str, bool] = field(default_factory=dict, hash=False)
    """Launch options, such as `multicast`."""


def choose_config(matrices: int, M: int, N: int, itemsize: int, machine: Machine) -> GroupedConfig:
    """For so many results of M by N."""
    block_k = _STEP_BYTES // itemsize
    if not machine.is_hopper:
        return GroupedConfig(64, 64, block_k, 4, 3)
    block_m = 64 if M <= 64 else 128

    def waves(width: int) -> int:
        return cdiv(matrices * cdiv(M, block_m) * cdiv(N, width), machine.multiprocessors)

    # Of the widths that need the fewest waves, the narrowest fills them best.
    block_n = min(_WIDTHS[itemsize], key=lambda width: (waves(width), width))
    # The ring of a persistent kernel grows from these stages into all of shared memory.
    options = {"persistent": True, "multicast": M >= _SHORTEST_MULTICAST}
    return GroupedConfig(block_m, block_n, block_k, block_m // 16, 4, options)

"""How many blocks of a kernel one multiprocessor holds, worked out with no GPU."""

from dataclasses import dataclass

from tilec.analysis.shared_memory import aligned
from tilec.options import Options
from tilec.targets import (
    PARTITIONS,
    REGISTER_GRAIN,
    REGISTERS_PER_BLOCK,
    RESERVED_SHARED_BYTES,
    SHARED_GRAIN,
    WARP_SIZE,
)


@dataclass(frozen=True)
class Occupancy:
    warps_per_block: int
    limits: dict[str, int]
    """The blocks that each resource alone would allow."""

    @property
    def blocks(self) -> int:
        return min(self.limits.values())

    @property
    def warps(self) -> int:
        return self.blocks * self.warps_per_block

    @property
    def limited_by(self) -> list[str]:
        return [resource for resource, blocks in self.limits.items() if blocks == self.blocks]


def occupancy(options: Options, *, threads: int, registers: int, shared_bytes: int, barriers: int) -> Occupancy:
    gpu, warps = options.gpu, threads // WARP_SIZE
    per_warp = aligned(max(registers, 1), REGISTER_GRAIN) * WARP_SIZE
    warps_by_registers = REGISTERS_PER_BLOCK // PARTITIONS // per_warp * PARTITIONS
    per_block = aligned(shared_bytes + RESERVED_SHARED_BYTES, SHARED_GRAIN)
    limits = {
        "registers": warps_by_registers // warps,
        "shared memory": (options.shared_bytes + RESERVED_SHARED_BYTES) // per_block,
        "warp slots": gpu.resident_threads // threads,
        "block slots": gpu.resident_blocks,
    }
    if barriers and gpu.resident_barriers:
        limits["barriers"] = gpu.resident_barriers // barriers
    return Occupancy(warps, limits)

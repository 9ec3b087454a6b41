"""How many blocks of a kernel one multiprocessor holds, worked out with no GPU."""

import math
from dataclasses import dataclass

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


def occupancy(options: Options, *, threads: int, registers: int, shared_bytes: int, barriers: int = 0) -> Occupancy:
    gpu, warps = options.gpu, threads // WARP_SIZE
    per_warp = math.ceil(max(registers, 1) / REGISTER_GRAIN) * REGISTER_GRAIN * WARP_SIZE
    warps_by_registers = REGISTERS_PER_BLOCK // PARTITIONS // per_warp * PARTITIONS
    per_block = math.ceil((shared_bytes + RESERVED_SHARED_BYTES) / SHARED_GRAIN) * SHARED_GRAIN
    limits = {
        "registers": warps_by_registers // warps,
        "shared memory": (options.shared_bytes + RESERVED_SHARED_BYTES) // per_block,
        "warp slots": gpu.resident_threads // threads,
        "block slots": gpu.resident_blocks,
    }
    if barriers and gpu.resident_barriers:
        limits["barriers"] = gpu.resident_barriers // barriers
    return Occupancy(warps, limits)


def registers_for(blocks: int, threads: int) -> int:
    """The most that a thread can have, if a multiprocessor is to hold this many blocks."""
    warps_of_a_partition = math.ceil(blocks * threads / WARP_SIZE / PARTITIONS)
    return REGISTERS_PER_BLOCK // PARTITIONS // WARP_SIZE // warps_of_a_partition // REGISTER_GRAIN * REGISTER_GRAIN

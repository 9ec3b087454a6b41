"""How many blocks of a kernel one multiprocessor holds, worked out with no GPU."""

from dataclasses import dataclass

from tilec.analysis.shared_memory import aligned
from tilec.targets import REGISTERS_PER_BLOCK, WARP_SIZE

# These are the same on an A100 and an H100.
RESIDENT_WARPS = 64
_RESIDENT_BLOCKS = 32
_REGISTER_FILES = 4
_REGISTER_GRAIN = 8
_SHARED_GRAIN = 128
_RESERVED_SHARED_BYTES = 1024
_HOPPER_BARRIERS = 64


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


def occupancy(*, threads: int, registers: int, shared_bytes: int, shared_limit: int, barriers: int = 0) -> Occupancy:
    """`shared_limit` is the most that one block may have. Only Hopper counts `barriers`."""
    warps = threads // WARP_SIZE
    # A warp's registers all come from one of the files.
    per_warp = aligned(max(registers, 1), _REGISTER_GRAIN) * WARP_SIZE
    warps_by_registers = REGISTERS_PER_BLOCK // _REGISTER_FILES // per_warp * _REGISTER_FILES
    per_block = aligned(shared_bytes + _RESERVED_SHARED_BYTES, _SHARED_GRAIN)
    limits = {
        "registers": warps_by_registers // warps,
        "shared memory": (shared_limit + _RESERVED_SHARED_BYTES) // per_block,
        "warp slots": RESIDENT_WARPS // warps,
        "block slots": _RESIDENT_BLOCKS,
    }
    return Occupancy(warps, limits | ({"barriers": _HOPPER_BARRIERS // barriers} if barriers else {}))

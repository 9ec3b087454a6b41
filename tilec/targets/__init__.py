"""The GPU architectures that tilec compiles for."""

from collections.abc import Iterable
from dataclasses import dataclass

from tilec.errors import CompilationError, OutOfResources

WARP_SIZE = 32
WARPGROUP_WARPS = 4
MAX_WARPS = 32
REGISTERS_PER_BLOCK = 65536
MAX_CLUSTER = 16
MAX_PARAMETER_BYTES = 32_764
"""From PTX 8.1 on. Before that it was 4 KB."""


@dataclass(frozen=True)
class Target:
    name: str
    ptx_version: int
    shared_bytes: int
    is_hopper: bool
    has_tma: bool = False
    has_wgmma: bool = False
    has_clusters: bool = False
    has_warp_roles: bool = False
    """mbarriers that count bytes, and `setmaxnreg`: what a producer of its own needs."""
    mma_sync_operands: tuple[str, ...] = ("f16", "bf16", "f32", "f64", "i8")


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", ptx_version=81, shared_bytes=166_912, is_hopper=False),
        Target(
            "sm_90a",
            ptx_version=84,
            shared_bytes=232_448,
            is_hopper=True,
            has_tma=True,
            has_wgmma=True,
            has_clusters=True,
            has_warp_roles=True,
            mma_sync_operands=("f16", "bf16", "f32", "f64", "i8", "f8E4M3FN", "f8E5M2"),
        ),
    )
}
DEFAULT_TARGET = "sm_90a"


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise CompilationError(f"unknown target {name!r}; tilec compiles for {' and '.join(TARGETS)}")
    return TARGETS[name]


def require_parameters_fit(sizes: Iterable[int]) -> None:
    """`sizes` are the bytes of a kernel's parameters, in order. Each is aligned to its size."""
    end = 0
    for size in sizes:
        end += -end % size + size
    if end > MAX_PARAMETER_BYTES:
        raise OutOfResources(
            f"the kernel's arguments take {end:,} bytes, and a GPU accepts {MAX_PARAMETER_BYTES:,}; "
            "put the numbers or addresses in an array, and load them"
        )

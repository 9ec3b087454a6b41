"""The GPU architectures that tilec compiles for."""

from dataclasses import dataclass

from tilec.errors import CompilationError

WARP_SIZE = 32
WARPGROUP_WARPS = 4
MAX_WARPS = 32
REGISTERS_PER_BLOCK = 65536


@dataclass(frozen=True)
class Target:
    name: str
    ptx_version: int
    shared_bytes: int
    is_hopper: bool
    """Has wgmma, TMA, clusters and stmatrix."""


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", ptx_version=78, shared_bytes=166_912, is_hopper=False),
        Target("sm_90a", ptx_version=84, shared_bytes=232_448, is_hopper=True),
    )
}
DEFAULT_TARGET = "sm_90a"


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise CompilationError(f"unknown target {name!r}; tilec compiles for {' and '.join(TARGETS)}")
    return TARGETS[name]

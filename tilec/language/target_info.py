"""Compile-time questions about the GPU that a kernel is compiled for."""

from typing import NamedTuple

from tilec.language.emitter import CURRENT
from tilec.targets import DEFAULT_TARGET, WARP_SIZE, target_named

__all__ = ["cuda_capability_geq", "current_target", "is_cuda", "is_hip"]


class GPUTarget(NamedTuple):
    backend: str
    arch: int
    """The compute capability, as 90 for 9.0."""
    warp_size: int

    @staticmethod
    def named(target: str) -> "GPUTarget":
        major, minor = target_named(target).compute_capability
        return GPUTarget("cuda", 10 * major + minor, WARP_SIZE)


def current_target() -> GPUTarget:
    """What the kernel is compiled for: `backend`, `arch` and `warp_size`. Outside a kernel, the default target."""
    current = CURRENT.get()
    return GPUTarget.named(current.options.target if current else DEFAULT_TARGET)


def is_cuda() -> bool:
    """Always true."""
    return True


def is_hip() -> bool:
    """Always false."""
    return False


is_hip_cdna3 = is_hip_cdna4 = is_hip_gfx1250 = is_hip


def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    """Whether the compute capability of `current_target()` is at least this."""
    return current_target().arch >= major * 10 + minor

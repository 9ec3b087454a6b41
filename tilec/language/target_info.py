"""Compile-time questions about the GPU that a kernel is compiled for."""

from tilec.language.emitter import CURRENT
from tilec.target import DEFAULT_TARGET


def is_cuda() -> bool:
    """Always true."""
    return True


def is_hip() -> bool:
    """Always false."""
    return False


is_hip_cdna3 = is_hip_cdna4 = is_hip


def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    """Whether the target's compute capability is at least this. Outside a kernel, it asks about the default target."""
    current = CURRENT.get()
    target = current.options.target if current else DEFAULT_TARGET
    return int(target.removeprefix("sm_").rstrip("a")) >= major * 10 + minor

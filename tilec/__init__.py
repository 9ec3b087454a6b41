"""tilec compiles tile kernels, written in Triton's language, for NVIDIA GPUs.

Importing it imports neither MLIR, LLVM nor any framework, and does not touch CUDA.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilec.errors import CompilationError, Error, InternalError, KernelFault, LaunchError, OutOfResources

if TYPE_CHECKING:
    from tilec.runtime.autotune import Config, autotune
    from tilec.runtime.descriptor import TensorDescriptor
    from tilec.runtime.grid import cdiv, next_power_of_2
    from tilec.runtime.jit import JITFunction, active_backend, jit
    from tilec.runtime.wrappers import heuristics

__version__ = "0.1.0"
__all__ = [
    "CompilationError",
    "Config",
    "Error",
    "InternalError",
    "JITFunction",
    "KernelFault",
    "LaunchError",
    "OutOfResources",
    "TensorDescriptor",
    "active_backend",
    "autotune",
    "cdiv",
    "heuristics",
    "jit",
    "next_power_of_2",
]

# Imported at first use, so that a lower folder such as `tilec.layout` does not pull in the ones above it.
_HOMES = {
    "Config": "tilec.runtime.autotune",
    "JITFunction": "tilec.runtime.jit",
    "TensorDescriptor": "tilec.runtime.descriptor",
    "active_backend": "tilec.runtime.jit",
    "autotune": "tilec.runtime.autotune",
    "cdiv": "tilec.runtime.grid",
    "heuristics": "tilec.runtime.wrappers",
    "jit": "tilec.runtime.jit",
    "next_power_of_2": "tilec.runtime.grid",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "language", "ops", "testing"):
        return importlib.import_module(f"tilec.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tilec' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value

"""tilec compiles tile kernels, written in Triton's language, for NVIDIA GPUs.

Importing it imports neither MLIR, LLVM nor any framework, and does not touch CUDA.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tilec.errors import CompilationError, Error, InternalError, KernelFault, LaunchError, OutOfResources

if TYPE_CHECKING:
    from tilec.runtime.descriptor import TensorDescriptor
    from tilec.runtime.grid import cdiv, next_power_of_2
    from tilec.runtime.jit import JITFunction, active_backend, jit

__version__ = "0.1.0"
__all__ = [
    "CompilationError",
    "Error",
    "InternalError",
    "JITFunction",
    "KernelFault",
    "LaunchError",
    "OutOfResources",
    "TensorDescriptor",
    "active_backend",
    "cdiv",
    "jit",
    "next_power_of_2",
]

# Imported at first use, so that a lower folder such as `tilec.layout` does not pull in the ones above it.
_HOMES = {
    "JITFunction": "tilec.runtime.jit",
    "TensorDescriptor": "tilec.runtime.descriptor",
    "active_backend": "tilec.runtime.jit",
    "cdiv": "tilec.runtime.grid",
    "jit": "tilec.runtime.jit",
    "next_power_of_2": "tilec.runtime.grid",
}


def __getattr__(name: str) -> Any:
    if name == "language":
        return importlib.import_module("tilec.language")
    if name not in _HOMES:
        raise AttributeError(f"module 'tilec' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value

"""tilec compiles tile kernels, written in Triton's language, for NVIDIA GPUs.

Importing it imports neither MLIR, LLVM nor any framework, and does not touch CUDA.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tilec.errors import CompilationError, Error, InternalError, KernelFault, LaunchError, OutOfResources

if TYPE_CHECKING:
    from tilec.backend.pipeline import default_pipeline
    from tilec.language.aggregates import aggregate
    from tilec.passes.registry import tile_pass
    from tilec.runtime.arrays.descriptor import TensorDescriptor
    from tilec.runtime.arrays.device_array import empty, to_device
    from tilec.runtime.arrays.wrapper import reinterpret
    from tilec.runtime.driver import active_backend
    from tilec.runtime.edited import from_ir
    from tilec.runtime.grid import cdiv, next_power_of_2
    from tilec.runtime.jit import JITFunction, jit
    from tilec.runtime.saved import load
    from tilec.runtime.wrappers import heuristics
    from tilec.targets import define_target
    from tilec.tuning.autotune import Config, autotune
    from tilec.tuning.pruning import gemm_model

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
    "aggregate",
    "autotune",
    "cdiv",
    "default_pipeline",
    "define_target",
    "empty",
    "from_ir",
    "gemm_model",
    "heuristics",
    "jit",
    "load",
    "next_power_of_2",
    "reinterpret",
    "tile_pass",
    "to_device",
]

# Imported at first use, so that a lower folder such as `tilec.layout` does not pull in the ones above it.
_HOMES = {
    "Config": "tilec.tuning.autotune",
    "JITFunction": "tilec.kernels",
    "TensorDescriptor": "tilec.runtime.arrays.descriptor",
    "active_backend": "tilec.runtime.driver",
    "aggregate": "tilec.language.aggregates",
    "autotune": "tilec.tuning.autotune",
    "cdiv": "tilec.runtime.grid",
    "default_pipeline": "tilec.backend.pipeline",
    "define_target": "tilec.targets",
    "empty": "tilec.runtime.arrays.device_array",
    "from_ir": "tilec.runtime.edited",
    "gemm_model": "tilec.tuning.pruning",
    "heuristics": "tilec.runtime.wrappers",
    "jit": "tilec.kernels",
    "load": "tilec.runtime.saved",
    "next_power_of_2": "tilec.runtime.grid",
    "reinterpret": "tilec.runtime.arrays.wrapper",
    "tile_pass": "tilec.passes.registry",
    "to_device": "tilec.runtime.arrays.device_array",
}


def __getattr__(name: str) -> Any:
    if name in ("compat", "language", "ops", "superopt", "testing"):
        return importlib.import_module(f"tilec.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tilec' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


if os.environ.get("TILEC_COMPAT"):
    importlib.import_module("tilec.compat.imports").install_from_environment()

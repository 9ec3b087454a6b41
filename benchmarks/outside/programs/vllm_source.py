"""Imports vLLM's Triton kernels from its source, unedited, with stand-ins for the rest. So vLLM need not be built."""

import importlib.util
import sys
from pathlib import Path

import torch
import triton

_MODULES = {
    "v1.attention.ops": "prefix_prefill triton_attention_helpers triton_decode_attention triton_unified_attention",
    "lora.ops.triton_ops": "kernel_utils lora_expand_op lora_kernel_metadata lora_shrink_op utils",
    "model_executor.layers": "batch_invariant fused_moe.fused_moe",
    "model_executor.layers.quantization": "awq_triton compressed_tensors.triton_scaled_mm utils.fp8_utils",
}
_REAL = {f"vllm.{package}.{module}" for package, modules in _MODULES.items() for module in modules.split()}
_ANSWERS = {
    "triton": triton,
    "tl": triton.language,
    "VLLM_BATCH_INVARIANT": False,
    "VLLM_TUNED_CONFIG_FOLDER": None,
    # With `is_cuda`, vLLM would leave some of its Triton kernels for compiled operators.
    **dict.fromkeys(("is_cuda", "is_rocm", "is_fp8_fnuz", "is_deep_gemm_e8m0_used"), lambda: False),
    "fp8_dtype": lambda: torch.float8_e4m3fn,
    "get_fp8_min_max": lambda: (-448.0, 448.0),
    "get_device_name": torch.cuda.get_device_name,
    "num_compute_units": lambda device: torch.cuda.get_device_properties(device).multi_processor_count,
}


def _look_up(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _ANSWERS[name] if name in _ANSWERS else _StandIn(name, (), {})


class _StandIn(type):
    """Serves as a base class, a logger or a namespace."""

    def __getattr__(cls, name):
        return _look_up(name)

    def __call__(cls, *args, **keywords):
        return cls


class _Importer:
    def __init__(self):
        self._site = Path(next(iter(importlib.util.find_spec("vllm").submodule_search_locations))).parent

    def find_spec(self, name, path, target=None):
        if name in _REAL:
            return importlib.util.spec_from_file_location(name, self._site / f"{name.replace('.', '/')}.py")
        return importlib.util.spec_from_loader(name, self, is_package=True) if name.split(".")[0] == "vllm" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = _look_up


def load(name):
    if "vllm" not in sys.modules:
        sys.meta_path.insert(0, _Importer())
    return importlib.import_module(f"vllm.{name}")

"""Triton's modules, with tilec's objects under their names."""

import importlib
from types import ModuleType, SimpleNamespace
from typing import Any

import tilec
import tilec.language as tl
from tilec import config, errors
from tilec.backend.compiler import CompiledKernel
from tilec.compat import ragged
from tilec.compat.active_driver import ActiveDriver
from tilec.compat.ahead_of_time import ASTSource, AsyncCompileMode, MockTensor, compile
from tilec.compat.knobs import GROUPS
from tilec.runtime.arrays.wrapper import TensorWrapper
from tilec.runtime.launch.arguments import KernelParam
from tilec.runtime.launch.hooks import HookChain
from tilec.runtime.launch.launchable import KernelInterface
from tilec.runtime.wrappers import Heuristics
from tilec.testing import do_bench
from tilec.tuning.autotune import Autotuner

VERSION = "3.9.0"
"""The newest Triton whose language and public host names tilec has."""

# These have nothing to do with a compiler, so the real ones serve, where Triton is installed.
_BORROWED_FROM_TESTING = (
    "Benchmark",
    "Mark",
    "assert_close",
    "do_bench_cudagraph",
    "perf_report",
    "nvsmi",
    "_summarize_statistics",
    "set_gpu_clock",
    "get_dram_gbps",
    "get_max_simd_tflops",
    "get_max_tensorcore_tflops",
)


def _module(name: str, borrowed: tuple[str, ...] = (), /, **members: Any) -> ModuleType:
    # Under Triton's own name, `from triton import x` would fall back on the real `triton.x` in `sys.modules`.
    module = ModuleType(f"tilec.compat.{name}")

    def missing(attribute: str) -> Any:
        message = f"{name}.{attribute} is not in tilec, which stands in for Triton here"
        if attribute not in borrowed:
            raise AttributeError(message)
        try:
            return getattr(importlib.import_module(name), attribute)
        except ImportError:
            raise AttributeError(f"{message}; install Triton to use its own") from None

    vars(module).update(members, __getattr__=missing)
    return module


def _set_allocator(allocator: Any) -> None:
    """Descriptors made in a kernel need no scratch memory here, so the allocator is never called."""


def _refresh_knobs() -> None:
    """A knob reads its variable each time."""


def _constexpr_function(function: Any) -> Any:
    """Kernels call plain functions at compile time as they are."""
    return function


_JIT = {
    "jit": tilec.jit,
    "JITFunction": tilec.JITFunction,
    "constexpr_function": _constexpr_function,
    "KernelInterface": KernelInterface,
}
_ARGUMENTS = {"reinterpret": tilec.reinterpret, "TensorWrapper": TensorWrapper, "MockTensor": MockTensor}
_COMPILING = {"compile": compile, "ASTSource": ASTSource, "CompiledKernel": CompiledKernel}
_TUNING = {"autotune": tilec.autotune, "heuristics": tilec.heuristics, "Config": tilec.Config}
_WRAPPERS = {"Autotuner": Autotuner, "Heuristics": Heuristics}
_LAUNCH_ERRORS = {"OutOfResources": errors.OutOfResources, "InterpreterError": errors.KernelFault}
_RUNTIME_ERRORS = {**_LAUNCH_ERRORS, "PTXASError": errors.CompilationError, "AutotunerError": errors.LaunchError}
_COMPILE_ERRORS = {
    "CompilationError": errors.CompilationError,
    "CompileTimeAssertionFailure": errors.StaticAssertionError,
    "UnsupportedLanguageConstruct": errors.CompilationError,
}

# In Triton, `runtime.driver` names both a module and an object inside it.
_driver = _module("triton.runtime.driver", active=ActiveDriver())
vars(_driver)["driver"] = _driver
_knobs = _module("triton.knobs", HookChain=HookChain, refresh_knobs=_refresh_knobs, **GROUPS)

TRITON = _module(
    "triton",
    __version__=config.compat_version() or VERSION,
    **_ARGUMENTS,
    AsyncCompileMode=AsyncCompileMode,
    FutureKernel=CompiledKernel,
    aggregate=tl._aggregate,
    compile=compile,
    knobs=_knobs,
    must_use_result=tl.must_use_result,
    **_JIT,
    **_TUNING,
    **_LAUNCH_ERRORS,
    CompilationError=errors.CompilationError,
    TritonError=errors.Error,
    cdiv=tilec.cdiv,
    next_power_of_2=tilec.next_power_of_2,
    set_allocator=_set_allocator,
    language=tl,
    backends=_module(
        "triton.backends",
        backends={"nvidia": SimpleNamespace(driver=ActiveDriver)},
        compiler=_module("triton.backends.compiler", GPUTarget=tl.target_info.GPUTarget),
    ),
    compiler=_module(
        "triton.compiler",
        **_COMPILE_ERRORS,
        **_COMPILING,
        compiler=_module(
            "triton.compiler.compiler",
            **_COMPILING,
            GPUTarget=tl.target_info.GPUTarget,
            OutOfResources=errors.OutOfResources,
        ),
        errors=_module("triton.compiler.errors", **_COMPILE_ERRORS, TritonError=errors.Error),
    ),
    errors=_module("triton.errors", TritonError=errors.Error),
    runtime=_module(
        "triton.runtime",
        JITFunction=tilec.JITFunction,
        KernelInterface=KernelInterface,
        **_ARGUMENTS,
        **_TUNING,
        **_WRAPPERS,
        **_LAUNCH_ERRORS,
        autotuner=_module(
            "triton.runtime.autotuner",
            **_TUNING,
            **_WRAPPERS,
            **_RUNTIME_ERRORS,
            JITFunction=tilec.JITFunction,
            KernelInterface=KernelInterface,
            driver=_driver,
            knobs=_knobs,
        ),
        # A package may subclass these. tilec's own cache never calls them.
        cache=_module("triton.runtime.cache", ("CacheManager", "FileCacheManager")),
        driver=_driver,
        errors=_module("triton.runtime.errors", **_RUNTIME_ERRORS, TritonError=errors.Error),
        jit=_module("triton.runtime.jit", **_JIT, **_ARGUMENTS, KernelParam=KernelParam, driver=_driver, knobs=_knobs),
    ),
    testing=_module("triton.testing", _BORROWED_FROM_TESTING, do_bench=do_bench),
    tools=_module(
        "triton.tools",
        mxfp=_module("triton.tools.mxfp", ("MXFP4Tensor", "MXScaleTensor")),
        ragged_tma=_module(
            "triton.tools.ragged_tma",
            create_ragged_descriptor=ragged.create_ragged_descriptor,
            load_ragged=ragged.load_ragged,
            store_ragged=ragged.store_ragged,
            atomic_add_ragged=ragged.atomic_add_ragged,
        ),
        tensor_descriptor=_module("triton.tools.tensor_descriptor", TensorDescriptor=tilec.TensorDescriptor),
    ),
)

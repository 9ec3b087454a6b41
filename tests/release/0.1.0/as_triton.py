"""Under `python -m tilec.compat`, reaches every name of Triton's that this release's manual lists."""

import importlib
import operator

import triton

NAMES = {
    "triton": "jit autotune heuristics Config JITFunction constexpr_function cdiv next_power_of_2 set_allocator",
    "triton.language": "load core.load standard.sum math.exp random.rand target_info.is_cuda extra.libdevice.tanh "
    "extra.cuda.smid",
    "triton.tools.tensor_descriptor": "TensorDescriptor",
    "triton.runtime": "JITFunction Autotuner Heuristics autotune heuristics",
    "triton.runtime.jit": "JITFunction jit",
    "triton.runtime.autotuner": "Autotuner Heuristics autotune heuristics",
    "triton.errors": "TritonError",
    "triton.runtime.errors": "OutOfResources InterpreterError PTXASError",
    "triton.compiler.errors": "CompilationError CompileTimeAssertionFailure UnsupportedLanguageConstruct",
    "triton.testing": "do_bench",
}
DRIVER = """get_current_target get_current_device get_current_stream get_active_torch_device get_device_interface
get_benchmarker utils.get_device_properties"""

assert triton.jit.__module__.startswith("tilec") and triton.__version__ == "3.6.0"
for module, names in NAMES.items():
    operator.attrgetter(*names.split())(importlib.import_module(module))
operator.attrgetter(*DRIVER.split())(triton.runtime.driver.active)

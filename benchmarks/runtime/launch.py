"""The host's time for one warm launch, from `kernel[grid]` to its return, on PyTorch's tensors."""

import ctypes
import itertools
import statistics
import time
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language
from triton.tools.tensor_descriptor import TensorDescriptor

import tilec
import tilec.language as tl
from benchmarks.harness.cases import kernels_under
from benchmarks.runtime.rows import emit, surviving
from tilec.runtime import driver
from tilec.runtime.launch import gpu

ROUNDS, LAUNCHES = 21, 200
"""A round is too short to fill the driver's queue, so it never waits for the GPU."""
COMPILERS = {"tilec": tilec, "triton": triton}
_SIZE = 128
_OUTPUTS = 4096  # More than launches remember.

Call = Callable[[], Any]


def fourteen(a, b, c, d, e, out, n, a_step, b_step, c_step, d_step, e_step, out_step, scale):
    i = tl.program_id(0)
    total = tl.load(a + i * a_step) + tl.load(b + i * b_step) + tl.load(c + i * c_step) + tl.load(d + i * d_step)
    tl.store(out + i * out_step, (total + tl.load(e + i * e_step)) * scale, mask=i < n)


def two_arguments(compiler: str) -> Call:
    kernel, x, out = kernels_under(compiler).copy_one, _random(8), _random(8)
    kernel[(1,)](x, out)
    assert out[0] == x[0]
    return lambda: kernel[(1,)](x, out)


def fourteen_arguments(compiler: str, varying: bool = False) -> Call:
    language = {"tl": COMPILERS[compiler].language, "__name__": __name__}
    kernel = COMPILERS[compiler].jit(types.FunctionType(fourteen.__code__, language))
    a, b, c, d, e, out = (_random(8) for _ in range(6))
    kernel[(1,)](a, b, c, d, e, out, 16, 16, 32, 48, 64, 80, 96, 0.5)
    assert out[0] == (a + b + c + d + e)[0] / 2
    if not varying:
        return lambda: kernel[(1,)](a, b, c, d, e, out, 16, 16, 32, 48, 64, 80, 96, 0.5)
    sizes, outs = itertools.count(16, 16), itertools.cycle(_random(_OUTPUTS, 8).unbind())
    return lambda: kernel[(1,)](a, b, c, d, e, next(outs), next(sizes), 16, 32, 48, 64, 80, 96, 0.5)


def tensor_maps(compiler: str, varying: bool = False) -> Call:
    """tilec finds its maps in a kernel with plain pointers. Triton needs descriptors, which are made ahead."""
    a, b, n = _random(_SIZE, _SIZE), _random(_SIZE, _SIZE), _SIZE
    results = _random(_OUTPUTS if varying else 1, n, n).unbind()
    if compiler == "tilec":
        kernel, outs = kernels_under(compiler).matmul, itertools.cycle(results)

        def launch() -> Any:
            return kernel[(4,)](a, b, next(outs), n, n, n, n, 1, n, 1, n, 1, BM=64, BN=64, BK=64)

        assert len(launch().plan.tensor_maps) == 3
    else:
        kernel = kernels_under(compiler).matmul_with_descriptors
        left, right, *described = (TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b, *results))
        outs = itertools.cycle(described)

        def launch() -> Any:
            return kernel[(4,)](left, right, next(outs), n, n, n, BM=64, BN=64, BK=64)

        launch()
    assert torch.equal(results[0], (a.float() @ b.float()).bfloat16())
    return launch


def autotuned(compiler: str) -> Call:
    module, x, out = COMPILERS[compiler], _random(1024), _random(1024)
    configs = [module.Config({"BLOCK": 1024}, num_warps=warps) for warps in (4, 8)]
    kernel = module.autotune(configs, key=["width"])(kernels_under(compiler).softmax)
    return lambda: kernel[(1,)](x, out, 1024)


def bare_call() -> Call:
    """`cuLaunchKernel` through cuda-python, with its parameters packed ahead."""
    x, out, api = _random(8), _random(8), driver.cuda()
    function = gpu.load_function(
        kernels_under("tilec").copy_one.warmup(x, out, planning="given"), driver.current_device()
    )
    addresses = (ctypes.c_void_p * 2)(x.data_ptr(), out.data_ptr())
    table = (ctypes.c_void_p * 2)(ctypes.addressof(addresses), ctypes.addressof(addresses) + 8)
    arguments = function, 1, 1, 1, 128, 1, 1, 0, api.CUstream(0), ctypes.addressof(table), 0
    driver.check(api.cuLaunchKernel(*arguments))
    return lambda keep=(x, out, addresses, table): api.cuLaunchKernel(*arguments)


def microseconds(calls: Mapping[str, Call]) -> dict[str, float]:
    """The median of rounds that take turns."""
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(LAUNCHES):
                call()
            rounds[name].append((time.perf_counter() - start) / LAUNCHES * 1e6)
    return {name: statistics.median(times) for name, times in rounds.items()}


def _random(*shape: int) -> Any:
    return torch.randint(-2, 3, shape, device="cuda", dtype=torch.bfloat16)


CASES: dict[str, Callable[[str], Call]] = {
    "2 arguments": two_arguments,
    "14 arguments": fourteen_arguments,
    "14 arguments, a new size and address each time": lambda compiler: fourteen_arguments(compiler, varying=True),
    "3 tensor maps": tensor_maps,
    "3 tensor maps, a new address each time": lambda compiler: tensor_maps(compiler, varying=True),
    "through autotune": autotuned,
}


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    for name, make in CASES.items():
        calls = {}
        for compiler in COMPILERS:
            with surviving(f"Warm launch, {name}, {compiler}"):
                calls[compiler] = make(compiler)
        if "tilec" in calls:
            with surviving(f"Warm launch, {name}"):
                emit(f"Warm launch, {name}", "µs", **microseconds(calls))
    emit("A bare cuLaunchKernel from cuda-python", "µs", **microseconds({"tilec": bare_call()}))

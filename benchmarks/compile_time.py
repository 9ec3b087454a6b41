"""Cold compile time and peak memory, from source to cubin for Hopper, each in a fresh process. Needs no GPU.

Imports and a one-line kernel come first, and count as start-up, for both compilers.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import suites
from benchmarks.harness.cases import Launch

REPEATS = 3
_SECONDS = 120
LAUNCHES = {
    "softmax": lambda compiler: suites.row_launch(compiler, "softmax", 4096, 8),
    "matmul": lambda compiler: suites.matmul_launch(compiler, (4096,) * 3, (128, 256, 64, 8, 3)),
    "attention": lambda compiler: suites.attention_launch(compiler, 128, True, (128, 64, 8, 3)),
}


def measure_compiles(kernels: Sequence[str], compilers: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2, 1)) as pool:
        probes = {(k, c): [pool.submit(_probe, c, k) for _ in range(REPEATS)] for k in kernels for c in compilers}
        for kernel in kernels:
            yield kernel, {c: _summary(LAUNCHES[kernel](c), [p.result() for p in probes[kernel, c]]) for c in compilers}


def _summary(launch: Launch, runs: list[dict[str, float] | str]) -> dict[str, Any]:
    if failures := [run for run in runs if isinstance(run, str)]:
        return {"failed": {launch.label: failures[0]}}
    medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    columns = {"start-up, s": f"{medians['startup_seconds']:.2f}", "peak, MB": f"{medians['peak_megabytes']:.0f}"}
    return {**medians, "columns": columns, "failed": {}}


def _probe(compiler: str, kernel: str) -> dict[str, float] | str:
    with tempfile.TemporaryDirectory() as cache:
        settings = {"TRITON_CACHE_DIR": cache, "TILEC_CACHE_DIR": cache, "TILEC_BACKEND": "", "TILEC_TARGET": "sm_90a"}
        command = [sys.executable, "-m", __name__, compiler, kernel]
        root, environment = Path(__file__).parent.parent, os.environ | settings
        try:
            done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            return f"not compiled within {_SECONDS} s"
    if done.returncode:
        return done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    return json.loads(done.stdout.splitlines()[-1])


def _compile_with_tilec(launch: Launch) -> bytes:
    import tilec.language as tl

    values = launch.values(lambda name: tl.bfloat16)
    return launch.kernel.warmup(*values, grid=launch.grid, **launch.keywords).asm["cubin"]


def _compile_with_triton(launch: Launch) -> bytes:
    """Specialised as a launch would be. Its `warmup` would need PyTorch and a GPU, and count their memory."""
    import triton
    from triton.backends.compiler import GPUTarget

    names = launch.kernel.arg_names
    options = {name: value for name, value in launch.keywords.items() if name not in names}
    constants = {name: value for name, value in launch.keywords.items() if name in names}
    signature, facts = dict.fromkeys(names, "constexpr"), {}
    for position, (name, value) in enumerate(zip(names, launch.arguments)):
        if type(value) is int and value == 1:
            constants[name] = 1
            continue
        signature[name] = {str: "*bf16", int: "i32", float: "fp32"}[type(value)]
        if type(value) is str or (type(value) is int and value % 16 == 0):
            facts[position,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(launch.kernel, signature, constants, facts)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options).asm["cubin"]


def _peak_megabytes() -> float:
    """Of this process or of ptxas. `ru_maxrss` of this one would start from its parent's."""
    own = [int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line]
    return max([*own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]) / 1024


def _report_one_compile(compiler: str, kernel: str) -> None:
    compile_one = _compile_with_tilec if compiler == "tilec" else _compile_with_triton
    start = time.perf_counter()
    compile_one(Launch(compiler, "copy_one", (1,), ("x", "out"), {}, ""))
    started = time.perf_counter()
    compile_one(LAUNCHES[kernel](compiler))
    seconds = time.perf_counter() - started
    print(json.dumps({"value": seconds, "startup_seconds": started - start, "peak_megabytes": _peak_megabytes()}))


if __name__ == "__main__":
    _report_one_compile(*sys.argv[1:])

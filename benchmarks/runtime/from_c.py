"""Compiles a matmul ahead of time, builds matmul_main.c around its launcher, and runs that."""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

from cuda import pathfinder

from benchmarks.runtime.rows import emit

_SIGNATURE = ", ".join([*["*bf16:16"] * 3, *["i32:16"] * 3, *["i32:16, i32:1"] * 3, "BM=128, BN=128, BK=64"])


def _driver_library() -> str:
    ctypes.CDLL("libcuda.so.1")
    return next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libcuda.so" in line)


def main() -> None:
    here, headers = (
        Path(__file__).parent,
        pathfinder.find_nvidia_header_directory("cudart") or "/usr/local/cuda/include",
    )
    with tempfile.TemporaryDirectory() as folder:
        kernel, saved = f"{here.parent}/kernels.py:matmul", f"{folder}/matmul.tilec"
        subprocess.run(
            [sys.executable, "-m", "tilec", "compile", kernel, "-s", _SIGNATURE, "-o", saved, "--c"], check=True
        )
        sources = [here / "matmul_main.c", "matmul.c", _driver_library()]
        subprocess.run(["cc", "-O2", "-I.", "-isystem", headers, *sources, "-o", "main"], cwd=folder, check=True)
        microseconds, wrong = subprocess.check_output([f"{folder}/main"]).split()
    emit("Launch from C, 3 tensor maps", "µs", float(microseconds), note=f"{int(wrong)} wrong elements")
    assert not int(wrong), "the products are wrong"

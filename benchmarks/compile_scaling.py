"""Does a kernel ten times as long take at most twelve times as long to compile to a cubin? Needs no GPU.

    python -m benchmarks.compile_scaling [--steps 10] [kernel ...]

Each kernel repeats one step, written out in full. Times are processor time, that of ptxas included: the least of three.
"""

import argparse
import collections
import linecache
import os
import resource
import sys
import time
from typing import Any

import tilec
import tilec.language as tl

GROWTH, LIMIT = 10, 12
_REPEATS = 3
_START = """def kernel(x_ptr, out_ptr, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    x = tl.load(x_ptr + at, mask=at < n).to(tl.float32)
    total = tl.zeros((64, 64), tl.float32)
"""
_END = "    tl.store(out_ptr + at, x, mask=at < n)\n"
STEPS = {
    "arithmetic": ["x = tl.where(x > {i}, x * 0.5, tl.exp(x) + {i})"],
    "memory": [
        "x += tl.load(x_ptr + {i} * n + at, mask=at < n)",
        "tl.store(out_ptr + {i} * n + at, x, mask=at < n)",
    ],
    "reductions": ["x = x / (tl.sum(x) + {i})"],
    "branches": ["if n > {i} * 16:", "    x += tl.load(x_ptr + {i} * n + at, mask=at < n)"],
    "loops": ["for k in range({i}, n):", "    x += tl.load(x_ptr + k * n + at, mask=at < n)"],
    "dots": [
        "total = tl.dot(tl.load(x_ptr + {i} * n + square), tl.load(x_ptr + {i} * 4096 + square), total)",
    ],
}


def kernel_of(kind: str, steps: int) -> Any:
    body = "".join(f"    {line.format(i=i + 1)}\n" for i in range(steps) for line in STEPS[kind])
    text = _START + body + ("    tl.store(out_ptr + square, total)\n" if kind == "dots" else _END)
    file, namespace = f"<{steps} steps of {kind}>", {"tl": tl}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), namespace)
    return tilec.jit(namespace["kernel"])


def _processor_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def compile_once(kind: str, steps: int) -> tuple[float, dict[str, float]]:
    """The time in all, and each step's time by the clock."""
    kernel, start = kernel_of(kind, steps), _processor_seconds()
    compiled = kernel.warmup(tl.float16, tl.float32, 4096, grid=(4,))
    return _processor_seconds() - start, compiled.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10, help="in the shorter kernel")
    parser.add_argument("kernels", nargs="*", metavar="kernel", help=f"of {', '.join(STEPS)}; all by default")
    given = parser.parse_args()
    if unknown := set(given.kernels) - STEPS.keys():
        parser.error(f"there is no kernel {unknown.pop()}")
    steps, is_linear = given.steps, True
    os.environ |= {"TILEC_BACKEND": "cuda", "TILEC_CACHE_DIR": "off"}
    print(f"{'kernel':18} {steps:>5} steps {GROWTH * steps:>5} steps   ratio   most of the longer one's time")
    for kind in given.kernels or STEPS:
        compile_once(kind, 1)  # Imports, and caches that every kernel shares.
        runs = [(compile_once(kind, steps), compile_once(kind, GROWTH * steps)) for _ in range(_REPEATS)]
        (short, _), (long, parts) = (min(side, key=lambda run: run[0]) for side in zip(*runs))
        shares = [
            f"{name} {part / sum(parts.values()):.0%}" for name, part in collections.Counter(parts).most_common(3)
        ]
        is_linear &= long <= LIMIT * short
        print(f"{kind:18} {short:9.2f} s {long:9.2f} s {long / short:7.1f}   {', '.join(shares)}", flush=True)
    print(f"{'Every' if is_linear else 'Not every'} ratio is within {LIMIT}.")
    sys.exit(0 if is_linear else 1)


if __name__ == "__main__":
    main()

"""Runs the softmax and the matmul against NumPy, then shows what the compiler made of the matmul."""

import collections
import re
import sys

import matmul
import softmax

import tilec
import tilec.language as tl

WHERE = {"cuda": "on the GPU", "interp": "in the interpreter, on the CPU", "sim": "in the simulator, on the CPU"}
TELLING_INSTRUCTIONS = r"\b(wgmma\.mma_async|mma\.sync|cp\.async\.bulk\.tensor|cp\.async\.c[ag]|ldmatrix|stmatrix)\b"


def run_examples():
    backend = tilec.active_backend()
    print(f"Backend: {backend}. Kernels run {WHERE[backend]}.\n")
    passed = True
    for name, example, tolerance in (("softmax, fp32", softmax, 1e-5), ("matmul, fp16", matmul, 1e-3)):
        error = example.error_against_numpy()
        passed &= error < tolerance
        print(f"  {name:14} relative error against NumPy {error:.1e}  {'ok' if error < tolerance else 'WRONG'}")
    return passed


def show_compiled_matmul():
    n, half = 4096, tl.float16
    compiled = matmul.matmul_kernel.warmup(half, half, half, n, n, n, n, 1, n, 1, 128, 128, 64, num_warps=8)
    print(f"\nThe matmul, compiled for {compiled.options.target}:\n")
    for stage, what in (("tile", "tile IR"), ("nvvm", "NVVM IR"), ("ptx", "PTX")):
        print(f"  {what:8} {len(compiled.asm[stage].splitlines()):6} lines")
    print(f"  cubin    {len(compiled.asm['cubin']):6} bytes: {compiled.registers} registers, ", end="")
    print(f"{compiled.spill_bytes} bytes spilled, {compiled.shared_bytes} bytes of shared memory")
    counts = collections.Counter(re.findall(TELLING_INSTRUCTIONS, compiled.asm["ptx"]))
    print("  in its PTX:", ", ".join(f"{count} {name}" for name, count in counts.items()), end="\n\n")
    for remark in compiled.remarks:
        print(" ", remark[remark.find("matmul.py") :])


if __name__ == "__main__":
    try:
        correct = run_examples()
        show_compiled_matmul()
    except tilec.Error as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if correct else 1)

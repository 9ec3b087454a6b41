"""Runs each kind of GEMM through the backend on the GPU, and compares it with eager mode.

python -m benchmarks.pytorch.check [NAME ...]
"""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import tilec.inductor
from examples.pytorch import Block

TOLERANCE = 1e-2
Problem = tuple[Callable[..., Any], list[list[Any]], dict[str, Any]]
"""A function, the arguments of each call, and what else `torch.compile` is given."""
UNTIMED = {"tilec.tune": False}


def normal(*shape: int, dtype: Any = torch.bfloat16, grad: bool = False) -> Any:
    return (torch.randn(shape) / 2).to(dtype).requires_grad_(grad)


def offsets() -> Any:
    return torch.tensor([48, 64, 400, 512], dtype=torch.int32)


def fused_and_timed() -> Problem:
    calls = [[normal(512, 256), normal(384, 256), normal(384), normal(512, 384)] for _ in range(3)]
    return lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r, calls, {"mode": "reduce-overhead"}


def training_under_cuda_graphs() -> Problem:
    calls = [[normal(2, 96, 256, grad=True), normal(256, 256, grad=True), normal(256, grad=True)] for _ in range(3)]
    return lambda x, w, b: F.silu(F.linear(x, w, b)) @ w, calls, {"options": UNTIMED | {"triton.cudagraphs": True}}


def dynamic_batches() -> Problem:
    calls = [[normal(3, rows, 64, dtype=torch.float16), normal(3, 64, 72, dtype=torch.float16)] for rows in (5, 333)]
    return lambda a, b: (a @ b).relu(), calls, {"options": UNTIMED, "dynamic": True}


def decoding() -> Problem:
    """A chain of short kernels, each of which starts before the last has ended."""

    def model(x: Any, first: Any, second: Any) -> Any:
        for _ in range(4):
            x = F.linear(F.linear(x, first).tanh(), second).tanh()
        return x

    weights = normal(1024, 4096) / 32, normal(4096, 1024) / 16
    calls = [[normal(rows, 4096), *weights] for rows in (1, 2, 16) for _ in range(3)]
    return model, calls, {"options": UNTIMED | {"triton.cudagraphs": True}, "dynamic": False}


def scaled() -> Problem:
    def model(a: Any, b: Any, of_rows: Any, of_columns: Any, of_a_blocks: Any, of_b_blocks: Any) -> Any:
        by_row = torch._scaled_mm(a, b.T, of_rows, of_columns, out_dtype=torch.bfloat16)
        return by_row + torch._scaled_mm(a, b.T, of_a_blocks.T, of_b_blocks.T, out_dtype=torch.bfloat16)

    data = [normal(rows, 512, dtype=torch.float8_e4m3fn) for rows in (256, 384)]
    scales = [torch.rand(shape) + 0.5 for shape in ((256, 1), (1, 384), (4, 256), (3, 4))]
    return model, [data + scales], {"options": UNTIMED}


def grouped_training() -> Problem:
    calls = [[normal(512, 128, grad=True), normal(4, 256, 128, grad=True), offsets()]]
    return lambda x, experts, ends: torch._grouped_mm(x, experts.mT, ends).tanh(), calls, {"options": UNTIMED}


def scaled_groups_timed() -> Problem:
    data = [normal(*shape, dtype=torch.float8_e4m3fn) for shape in ((512, 128), (4, 256, 128))]
    calls = [[*data, torch.rand(512) + 0.5, torch.rand(4, 256) + 0.5, offsets()]]
    return lambda a, b, *rest: torch._scaled_grouped_mm(a, b.mT, *rest, out_dtype=torch.bfloat16), calls, {}


def own_kernel() -> Problem:
    calls = [[normal(64, 128, grad=True)] for _ in range(3)]
    return Block(128).bfloat16(), calls, {"options": UNTIMED | {"triton.cudagraphs": True}}


PROBLEMS = {
    make.__name__: make
    for make in (
        fused_and_timed, training_under_cuda_graphs, dynamic_batches, decoding, scaled, grouped_training,
        scaled_groups_timed, own_kernel,
    )
}  # fmt: skip


def check(name: str, device: str = "cuda") -> str:
    """Gives the error and the report. Raises if the result is wrong, or if tilec passed a GEMM over untimed."""
    torch.manual_seed(0)
    tilec.inductor.report(clear=True)
    with torch.device(device):
        function, calls, settings = PROBLEMS[name]()
    compiled, errors = torch.compile(function, backend="tilec", fullgraph=True, **settings), []
    for arguments in calls:
        torch.compiler.cudagraph_mark_step_begin()
        pairs = zip(_with_gradients(compiled, arguments), _with_gradients(function, arguments))
        errors += [((got - want).norm() / want.norm()).item() for got, want in pairs]
    report = tilec.inductor.report()
    is_sound = all(each.runner == "tilec" or each.speedup for each in report.entries) and report.entries
    if not is_sound or not all(error < TOLERANCE for error in errors):
        raise ArithmeticError(f"the relative errors are {errors}\n{report}")
    return f"error {max(errors):.1e}; {report}"


def _with_gradients(function: Callable[..., Any], arguments: list[Any]) -> list[Any]:
    result, leaves = function(*arguments), [each for each in arguments if each.requires_grad]
    gradients = torch.autograd.grad(result, leaves, result.detach().clone()) if leaves else ()
    return [each.detach().float() for each in (result, *gradients)]


def main() -> int:
    failures = 0
    for name in sys.argv[1:] or PROBLEMS:
        try:
            print(f"{name}: OK, {check(name)}", flush=True)
        except Exception:
            failures += 1
            print(f"{name}: FAILED", *traceback.format_exc().splitlines()[-20:], sep="\n", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())

"""Liger's kernels, unedited, under Triton and under tilec.compat: do the results match, and which is faster?

    pip install liger-kernel
    python -m benchmarks.liger [operator ...]

Needs a GPU. Only the time of Liger's own kernels on the GPU counts, with a cold L2 cache and the same inputs each run.
Each operator has a process of its own. They compile at once, and then take turns at the GPU.
"""

import argparse
import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import many_processes, report, timing
from benchmarks.harness.check import require_within, worst_row_error
from benchmarks.harness.machine import GpuLock
from benchmarks.harness.many_processes import Entrant, Entry

TOLERANCE = 1e-2
"""Of the worst row's relative difference. One step of bf16 is up to 8e-3."""
_ROUNDS, _RUNS = 5, 5


@dataclass(frozen=True)
class Model:
    """Llama 3 8B."""

    batch: int = 4
    length: int = 2048
    hidden: int = 4096
    intermediate: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 128256
    device: str = "cuda"


FUNCTIONS = {
    "rms_norm": "LigerRMSNormFunction",
    "layer_norm": "LigerLayerNormFunction",
    "swiglu": "LigerSiLUMulFunction",
    "geglu": "LigerGELUMulFunction",
    "rope": "LigerRopeFunction",
    "cross_entropy": "LigerCrossEntropyFunction",
}


def inputs_of(operator: str, model: Model) -> tuple[list[Any], list[Any]]:
    """The arguments that get gradients, and the rest. They are the same at each call."""
    import torch

    def normal(*shape: int) -> Any:
        return torch.randn(shape, device=model.device, dtype=torch.bfloat16)

    torch.manual_seed(0)
    tokens = model.batch * model.length
    if operator == "rms_norm":
        return [normal(tokens, model.hidden), normal(model.hidden)], [1e-5]
    if operator == "layer_norm":
        return [normal(tokens, model.hidden), normal(model.hidden), normal(model.hidden)], [1e-5]
    if operator == "rope":
        q, k = (normal(model.batch, model.length, heads, model.head_size) for heads in (model.heads, model.kv_heads))
        angles = normal(1, model.length, model.head_size // 2).repeat(1, 1, 2)
        return [q.transpose(1, 2), k.transpose(1, 2)], [angles.cos(), angles.sin()]
    if operator == "cross_entropy":
        labels = torch.randint(model.vocabulary, (model.length,), device=model.device)
        labels[::16] = -100
        return [normal(model.length, model.vocabulary)], [labels, None]
    return [normal(tokens, model.intermediate), normal(tokens, model.intermediate)], []


class Launch:
    """One launch that Liger made, to be repeated on the inputs that it had."""

    def __init__(self, launch: Callable[..., Any], /, *args: Any, **keywords: Any) -> None:
        tensors = [value.data for value in (*args, *keywords.values()) if hasattr(value, "data_ptr")]
        self._saved = [(tensor, tensor.clone()) for tensor in tensors]
        self.run = functools.partial(launch, *args, **keywords)
        self.compiled = self.run()

    def restore(self) -> None:
        for tensor, contents in self._saved:
            tensor.copy_(contents)


@dataclass
class Pass:
    results: list[Any]
    launches: list[Launch]


@contextlib.contextmanager
def _recording(kernel_class: Any) -> Iterator[list[Launch]]:
    launches: list[Launch] = []
    on_grid = kernel_class.__getitem__
    kernel_class.__getitem__ = lambda kernel, grid: (
        lambda *args, **keywords: launches.append(Launch(on_grid(kernel, grid), *args, **keywords))
    )
    try:
        yield launches
    finally:
        kernel_class.__getitem__ = on_grid


def run_passes(module: Any, operator: str, model: Model) -> dict[str, Pass]:
    import torch

    leaves, others = inputs_of(operator, model)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    with _recording(module.triton.JITFunction) as launches:
        returned = getattr(module, FUNCTIONS[operator]).apply(*leaves, *others)
    outputs = [output for output in (returned if isinstance(returned, tuple) else [returned]) if output is not None]
    forward = Pass([output.detach().clone() for output in outputs], launches)
    with _recording(module.triton.JITFunction) as launches:
        gradients = torch.autograd.grad(outputs, leaves, [torch.randn_like(output) for output in outputs])
    return {"forward": forward, "backward": Pass([gradient.detach().clone() for gradient in gradients], launches)}


def _import_twice(operator: str) -> dict[str, Any]:
    import tilec.compat

    theirs = importlib.import_module(f"liger_kernel.ops.{operator}")
    for name in [name for name in sys.modules if name.partition(".")[0] == "liger_kernel"]:
        del sys.modules[name]
    tilec.compat.install(packages=["liger_kernel"])
    return {"triton": theirs, "tilec": importlib.import_module(f"liger_kernel.ops.{operator}")}


def difference(got: Any, expected: Any) -> float:
    """The worst row's, relative to its norm."""
    return worst_row_error(*(x.float().reshape(-1, x.shape[-1] if x.ndim else 1) for x in (got, expected)))


class Operator(Entrant):
    """Both passes of one operator, under both compilers."""

    def __init__(self, operator: str, model: Model) -> None:
        self._cases = {way: ("liger", f"{operator} {way}") for way in ("forward", "backward")}
        super().__init__([(case, peer) for case in self._cases.values() for peer in ("tilec", "triton")], model.device)
        self._operator, self._model = operator, model

    def prepare(self, scratch: Path, lock: GpuLock) -> dict[Entry, dict[str, Any]]:
        self._passes = {
            (self._cases[way], compiler): made
            for compiler, module in _import_twice(self._operator).items()
            for way, made in run_passes(module, self._operator, self._model).items()
        }
        facts = {}
        for entry, made in self._passes.items():
            registers = " ".join(f"{each.compiled.n_regs}+{each.compiled.n_spills}" for each in made.launches)
            facts[entry] = {"columns": {"registers + spilled": registers}}
        for case in self._cases.values():
            pairs = zip(self._passes[case, "tilec"].results, self._passes[case, "triton"].results)
            error = max(require_within(TOLERANCE, difference(*pair)) for pair in pairs)
            facts[case, "tilec"]["columns"]["difference"] = f"{error:.1e}"
        return facts

    def time(self) -> dict[Entry, float]:
        calls = {launch: launch.run for made in self._passes.values() for launch in made.launches}
        times = timing.cold(calls, _RUNS, prepare=Launch.restore)
        return {entry: sum(times[launch] for launch in made.launches) for entry, made in self._passes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operators", nargs="*", metavar="operator", help=f"of {', '.join(FUNCTIONS)}; all by default")
    parser.add_argument("--seconds", type=float, default=38, help="leave out what is not compiled by then")
    report.add_output_flag(parser)
    given = parser.parse_args()
    if unknown := set(given.operators) - FUNCTIONS.keys():
        parser.error(f"there is no operator {unknown.pop()}")
    entrants = [Operator(operator, Model()) for operator in dict.fromkeys(given.operators or FUNCTIONS)]
    rows = many_processes.measure(
        entrants, jobs=len(entrants), seconds=given.seconds, rounds=_ROUNDS, wait_for_all=True
    )
    sys.exit(report.exit_status(report.record(rows, given.out / "liger", speed_ups=True)))


if __name__ == "__main__":
    main()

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
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

TOLERANCE = 1e-2
"""Of the worst row's relative difference. One step of bf16 is up to 8e-3."""
_ROUNDS, _RUNS = 5, 5
_FLUSH_BYTES = 256 << 20
_HEAD_START_CYCLES = 2_000_000
Row = dict[str, Any]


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
    """The worst row's, relative to its norm. NaN counts as infinite."""
    got, expected = (tensor.float().reshape(-1, tensor.shape[-1] if tensor.ndim else 1) for tensor in (got, expected))
    relative = (got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(relative.nan_to_num(float("inf"), float("inf")).max())


def _microseconds(passes: dict[str, Pass], device: str) -> dict[str, float]:
    """The GPU is kept busy while the host queues the runs, and the compilers alternate."""
    import torch

    flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)

    def median_of_runs(launch: Launch) -> float:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_RUNS)]
        torch.cuda._sleep(_HEAD_START_CYCLES)
        for start, end in events:
            launch.restore()
            flush.zero_()
            start.record()
            launch.run()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3

    rounds = [{name: sum(map(median_of_runs, each.launches)) for name, each in passes.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in passes}


def work(operator: str, model: Model, parent: Connection) -> None:
    """Sends its rows twice: checked, and then, when it is told that the GPU is free, timed. Or it sends a failure."""
    try:
        runs = {compiler: run_passes(module, operator, model) for compiler, module in _import_twice(operator).items()}
        by_direction = {way: {compiler: runs[compiler][way] for compiler in runs} for way in ("forward", "backward")}
        rows: dict[str, Row] = {}
        for way, passes in by_direction.items():
            rows[way] = {"difference": max(map(difference, passes["tilec"].results, passes["triton"].results))}
            rows[way]["registers"] = {
                compiler: " ".join(f"{each.compiled.n_regs}+{each.compiled.n_spills}" for each in made.launches)
                for compiler, made in passes.items()
            }
        parent.send(rows)
        parent.recv()
        for way, passes in by_direction.items():
            if passes["tilec"].launches:
                rows[way]["microseconds"] = _microseconds(passes, model.device)
        parent.send(rows)
    except Exception:
        parent.send(traceback.format_exc(limit=-4))


def measure(operators: list[str], model: Model, seconds: float) -> dict[str, dict[str, Row] | str]:
    """Each operator's rows, or why it has none."""
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    pipes, workers = {}, []
    for operator in operators:
        pipes[operator], theirs = context.Pipe()
        workers.append(context.Process(target=work, args=(operator, model, theirs)))
        workers[-1].start()
        theirs.close()

    def receive(pipe: Connection, share_of_the_time: float) -> Any:
        try:
            left = max(start + share_of_the_time * seconds - time.monotonic(), 0)
            return pipe.recv() if pipe.poll(left) else "it ran out of time"
        except (EOFError, OSError):
            return "its process ended"

    try:
        results = {operator: receive(pipe, 0.85) for operator, pipe in pipes.items()}
        for operator, pipe in pipes.items():
            if not isinstance(results[operator], str):
                pipe.send("go")
                results[operator] = receive(pipe, 1)
        return results
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def report(results: dict[str, dict[str, Row] | str]) -> bool:
    """Prints the table, and says whether everything ran and matched."""
    line = "{:24} {:>10} {:>10} {:>7} {:>11} {:>12} {:>12}  {}".format
    print(line("", "Triton µs", "tilec µs", "speed", "difference", "Triton regs", "tilec regs", ""))
    ratios, is_good = [], True
    for operator, rows in results.items():
        if isinstance(rows, str):
            is_good = False
            print(f"{operator} FAILED: {rows}")
            continue
        for way, row in rows.items():
            times = ["", "", ""]
            if taken := row.get("microseconds"):
                ratios.append(taken["triton"] / taken["tilec"])
                times = [f"{taken['triton']:.1f}", f"{taken['tilec']:.1f}", f"{ratios[-1]:.2f}×"]
            matches, registers = row["difference"] < TOLERANCE, row["registers"].values()
            is_good &= matches
            print(line(f"{operator} {way}", *times, f"{row['difference']:.1e}", *registers, "" if matches else "WRONG"))
    if ratios:
        print(f"\nGeometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.3f}×. Least: {min(ratios):.2f}×")
        print("Speed is Triton's time over tilec's. Registers are per thread: used + spilled.")
    return is_good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operators", nargs="*", metavar="operator", help=f"of {', '.join(FUNCTIONS)}; all by default")
    parser.add_argument("--seconds", type=float, default=38, help="gives up on what has not ended by then")
    given = parser.parse_args()
    if unknown := set(given.operators) - FUNCTIONS.keys():
        parser.error(f"there is no operator {unknown.pop()}")
    sys.exit(0 if report(measure(given.operators or list(FUNCTIONS), Model(), given.seconds)) else 1)


if __name__ == "__main__":
    main()

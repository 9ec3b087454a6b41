"""Measures one case on the GPU: checks every candidate, picks each peer's best, and times those side by side."""

import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch

import tilec
from benchmarks.cases import Case, Launch, Library, Tensors

TOLERANCE = 2e-2
"""Of the worst row's relative error. Rounding to bf16 alone gives up to 4e-3."""
ROUNDS = 7
_ROUND_MILLISECONDS = 8
_FLUSH_BYTES = 256 << 20
_HEAD_START_CYCLES = 1_000_000


def measure(case: Case, excuse: Callable[[str, Any], str | None], announce: Callable[[str], None]) -> dict[str, Any]:
    """Each peer's result. `excuse` says why not to run a candidate; `announce` is told whose code runs next."""
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape, device="cuda", dtype=torch.bfloat16) for name, shape in case.shapes.items()}
    exact = case.reference({name: tensor.float() for name, tensor in tensors.items() if name != "out"})
    results: dict[str, Any] = {}
    best: dict[str, Callable[[], Any]] = {}
    for peer, candidates in case.peers.items():
        result = results[peer] = {"tried": {}, "failed": {}}
        for candidate in candidates:
            announce(peer)
            try:
                if reason := excuse(peer, candidate):
                    result["failed"][candidate.label] = reason
                    continue
                call = _bind(candidate, tensors)
                error, returned = _check(candidate, call, tensors, exact)
                rate = result["tried"][candidate.label] = case.work / statistics.median(_time(call, 7)) * 1e3
            except Exception as failure:
                torch.cuda.synchronize()  # Raises in turn if CUDA is lost, which ends this process.
                result["failed"][candidate.label] = f"{type(failure).__name__}: {failure}"
                continue
            if rate >= max(result["tried"].values()):
                best[peer] = call
                result.update(config=candidate.label, error=error, value=rate, kernel=returned)
    announce("")
    for peer, milliseconds in _side_by_side(
        best, {peer: case.work / results[peer]["value"] * 1e3 for peer in best}
    ).items():
        results[peer].update(value=case.work / milliseconds * 1e3, milliseconds=milliseconds)
        compiled = results[peer]["kernel"]
        results[peer]["kernel"] = _kernel_facts(compiled) if compiled and peer.startswith("tilec") else None
    return results


def describe_machine() -> dict[str, str]:
    return {"card": torch.cuda.get_device_name(), "cuda": str(torch.version.cuda), "torch": str(torch.__version__)}


def _bind(candidate: Launch | Library, tensors: Tensors) -> Callable[[], Any]:
    if isinstance(candidate, Library):
        return functools.partial(candidate.call, tensors)
    grid = candidate.grid
    if candidate.one_program_per_sm:
        grid = (min(grid[0], torch.cuda.get_device_properties(0).multi_processor_count),)
    return functools.partial(candidate.kernel[grid], *candidate.values(tensors.__getitem__), **candidate.keywords)


def _check(candidate: Launch | Library, call: Callable[[], Any], tensors: Tensors, exact: Any) -> tuple[float, Any]:
    """The error, and the compiled kernel if there is one."""
    tensors["out"].fill_(torch.nan)
    returned, is_library = call(), isinstance(candidate, Library)
    if isinstance(candidate, Library) and not candidate.is_checked:
        return 0.0, None
    got = (returned if is_library else tensors["out"]).reshape(exact.shape)
    error = ((got - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
    if not error < TOLERANCE:
        raise ArithmeticError(f"WRONG RESULT: a row has a relative error of {error:.2g}")
    return error, None if is_library else returned


@functools.cache
def _flush_buffer() -> Any:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


def _time(call: Callable[[], Any], runs: int) -> list[float]:
    """Milliseconds on the GPU. It is kept busy while the host queues the runs, so their launch cost does not count."""
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(runs)]
    torch.cuda._sleep(_HEAD_START_CYCLES + runs * _HEAD_START_CYCLES // 8)
    for start, end in events:
        _flush_buffer().zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _side_by_side(calls: Mapping[str, Callable[[], Any]], estimates: Mapping[str, float]) -> dict[str, float]:
    """The median of each peer's rounds. The order rotates, so that all meet the same clocks and temperatures."""
    order, rounds = list(calls), {peer: [] for peer in calls}
    for _ in range(ROUNDS):
        for peer in order:
            runs = min(max(round(_ROUND_MILLISECONDS / estimates[peer]), 5), 25)
            rounds[peer].append(statistics.median(_time(calls[peer], runs)))
        order = order[1:] + order[:1]
    return {peer: statistics.median(times) for peer, times in rounds.items()}


def _kernel_facts(compiled: Any) -> dict[str, Any]:
    try:
        has_hgmma = "HGMMA" in compiled.asm["sass"] if "tile.dot" in compiled.asm["tile"] else None
    except tilec.Error:  # No disassembler.
        has_hgmma = None
    plan = compiled.plan
    return {
        "hgmma": has_hgmma,
        "registers": compiled.registers,
        "spill_bytes": compiled.spill_bytes,
        "shared_bytes": plan.shared_bytes,
        "threads": plan.threads,
        "cluster": plan.cluster,
        "tensor_maps": len(plan.tensor_maps),
        "persistent": plan.persistent,
    }

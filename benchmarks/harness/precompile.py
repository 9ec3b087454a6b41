"""Compiles launches in parallel before anything is timed. Triton's land in its disk cache, and tilec's in memory."""

import time
from collections.abc import Iterable
from typing import Any

from benchmarks.harness.cases import Launch
from benchmarks.harness.worker import Failure, Worker, answering, cores, describe


def precompile(launches: Iterable[Launch], seconds: float) -> dict[tuple[Any, ...], str]:
    """Why each binary that is not ready after `seconds` is not, by its key."""
    compiler = _Compiler(sorted({launch.binary_key: launch for launch in launches}.values(), key=_turn))
    deadline, queue = time.monotonic() + seconds, list(range(len(compiler.launches)))
    late = f"not compiled within {seconds:.0f} s"
    failures = {launch.binary_key: late for launch in compiler.launches}
    idle: list[Worker] = []
    busy: dict[Worker, Launch] = {}
    try:
        while (queue or busy) and time.monotonic() < deadline:
            while queue and len(busy) < cores():
                worker = idle.pop() if idle else Worker(compiler)
                busy[worker] = compiler.launches[queue[0]]
                worker.ask("compile", queue.pop(0))
            for worker in answering(busy, deadline):
                launch = busy.pop(worker)
                try:
                    variants, reason = worker.answer(0)
                    idle.append(worker)
                except Failure as failure:
                    variants, reason = {}, str(failure) if time.monotonic() < deadline else late
                if variants:
                    launch.kernel.variants.update(variants)
                failures[launch.binary_key] = reason
    finally:
        for worker in (*idle, *busy):
            worker.stop()
    return {key: reason for key, reason in failures.items() if reason}


def _turn(launch: Launch) -> tuple[int, str]:
    """The widest rows go last, so that those which never finish hold up no others."""
    return launch.keywords.get("BLOCK", 0) // launch.keywords.get("num_warps", 4), launch.compiler


class _Compiler:
    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches

    def compile(self, index: int) -> tuple[dict[Any, Any], str]:
        """tilec's compiled variants, and the reason if it failed."""
        import torch

        launch = self.launches[index]

        def element_type(name: str) -> Any:
            return getattr(torch, launch.element_type(name))

        try:
            if launch.compiler == "tilec":
                launch.kernel.variants.clear()
                launch.kernel.warmup(*launch.values(element_type), grid=launch.grid, **launch.keywords)
                return dict(launch.kernel.variants), ""
            values = launch.values(lambda name: torch.empty(8, dtype=element_type(name)))
            compiled = launch.kernel.warmup(*values, grid=launch.grid, **launch.keywords)
            compiled[1, 1, 1]  # Builds its launcher, with a C compiler, and checks its resources.
            return {}, ""
        except Exception as error:
            return {}, describe(error)

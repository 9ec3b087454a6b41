"""Tuning a matmul on a new shape, with its 40 configs compiled already: by the model's best five, and by all."""

import statistics
import time
from typing import Any

import torch
import triton

import tilec
from benchmarks.harness.cases import kernels_under
from benchmarks.harness.precompile import precompile
from benchmarks.runtime.rows import emit, surviving
from benchmarks.suites import matmul_launch
from tilec.testing import do_bench

SHAPES = [(4096,) * 3, (2048,) * 3, (1024,) * 3, (3072, 5120, 2560), (128, 8192, 8192), (8192, 512, 1024)]
"""Triton takes seconds for each, whatever its size, so it tunes only the first."""
_STEPS_AND_STAGES = {  # By BM, BN and warps.
    ((128, 256, 8), (256, 128, 8), (64, 256, 4)): ((64, 3), (64, 4), (32, 4), (32, 6)),
    ((128, 128, 4), (128, 128, 8)): ((64, 3), (64, 4), (64, 6), (128, 3)),
    ((128, 64, 4), (64, 128, 4)): ((64, 4), (64, 6), (128, 3), (128, 4)),
    ((64, 64, 4), (64, 32, 4), (32, 64, 4)): ((64, 4), (64, 8), (128, 4), (128, 6)),
}
CONFIGS = [(m, n, k, w, s) for tiles, depths in _STEPS_AND_STAGES.items() for m, n, w in tiles for k, s in depths]
_COMPILE_SECONDS = 25
_RETIMED, _RETIMING_ROUNDS = 3, 3


def tuner(module: Any, configs: list[tuple[int, ...]], **settings: Any) -> Any:
    made = [module.Config({"BM": m, "BN": n, "BK": k}, num_warps=w, num_stages=s) for m, n, k, w, s in configs]
    return module.autotune(made, key=["M", "N", "K"], **settings)(kernels_under(module.__name__).matmul)


class Problem:
    def __init__(self, M: int, N: int, K: int) -> None:
        a, b, out = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((M, K), (K, N), (M, N)))
        self.arguments = a, b, out, M, N, K, K, 1, N, 1, N, 1
        self.grid = lambda named: (tilec.cdiv(M, named["BM"]) * tilec.cdiv(N, named["BN"]),)

    def launch(self, kernel: Any, config: Any = None) -> None:
        kernel[self.grid](*self.arguments, **config.all_kwargs() if config else {})

    def seconds_to_tune(self, kernel: Any) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.launch(kernel)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def loss(self, chosen: Any, every: Any) -> float:
        """Of the chosen config against the best of all. The least of 40 timings is biased, so they are timed again."""
        rivals = sorted(every.configs_timings, key=every.configs_timings.get)[:_RETIMED]
        times: dict[Any, list[float]] = {config: [] for config in [chosen, *rivals]}
        for config in list(times) * _RETIMING_ROUNDS:
            times[config].append(do_bench(lambda c=config: self.launch(every.fn, c), 2, 15, return_mode="median"))
        return statistics.median(times[chosen]) / min(map(statistics.median, times.values())) - 1


def main() -> None:
    launches = {(m, c): matmul_launch(m.__name__, SHAPES[0], c) for m in (tilec, triton) for c in CONFIGS}
    failures = precompile(launches.values(), _COMPILE_SECONDS)
    print(*failures.items(), sep="\n")
    ours, theirs = ([c for c in CONFIGS if launches[m, c].binary_key not in failures] for m in (tilec, triton))
    model = tilec.gemm_model(blocks=("BM", "BN", "BK"))
    modelled, every = tuner(tilec, ours, prune_configs_by=model), tuner(tilec, ours)
    first = Problem(*SHAPES[0])
    for config in every.configs:  # Loads the code, which only a first shape would have to.
        first.launch(every.fn, config)
    triton_seconds = None
    with surviving("Tuning by Triton"):
        rival = tuner(triton, theirs)
        for config in rival.configs:
            first.launch(rival.fn, config)
        triton_seconds = first.seconds_to_tune(rival)
    for shape in SHAPES:
        with surviving(case := f"Tuning {'x'.join(map(str, shape))}"):
            problem = Problem(*shape)
            seconds, seconds_for_all = problem.seconds_to_tune(modelled), problem.seconds_to_tune(every)
            loss, share = problem.loss(modelled.best_config, every), seconds / seconds_for_all
            note = (
                f"{loss:.1%} slower than the best of {len(every.configs_timings)}; {share:.2f} of tilec's time for all"
            )
            timings = [[*c.all_kwargs().values(), ms] for c, ms in every.configs_timings.items()]
            compared = triton_seconds if shape == SHAPES[0] else None
            note += f"; Triton timed {len(theirs)}" * bool(compared)
            emit(case, "s", seconds, compared, note=note, chosen=str(modelled.best_config), milliseconds=timings)

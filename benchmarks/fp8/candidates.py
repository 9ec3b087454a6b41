"""The launches that tilec and Triton enter for a problem. Both compile the one kernel of `tilec.ops.fp8`."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.fp8.problems import Problem
from benchmarks.harness.cases import Launch
from tilec.ops.kernels import gemm, grouped_gemm
from tilec.ops.kernels.gemm import GemmConfig
from tilec.tuning.cost import Tiling

_TRITON_IMPORTS = {
    "import tilec\n": "import triton as tilec\n",
    "import tilec.language": "import triton.language",
    "tilec.ops.kernels.annotations import Value,": "triton.language import tensor as Value,",
}


class ProductLaunch(Launch):
    @property
    def kernel(self) -> Any:
        return grouped_gemm.multiply_groups if self.compiler == "tilec" else _triton_kernel()


@functools.cache
def _triton_kernel() -> Any:
    loop, kernel = map(_under_triton, (gemm, grouped_gemm))
    kernel["sum_products"] = loop["sum_products"]
    return kernel["multiply_groups"]


def _under_triton(module: Any) -> dict[str, Any]:
    text, names = Path(module.__file__).read_text(), {"__name__": module.__name__}
    for ours, theirs in _TRITON_IMPORTS.items():
        text = text.replace(ours, theirs)
    exec(compile(text, module.__file__, "exec"), names)
    return names


def launch_of(compiler: str, problem: Problem, config: GemmConfig | None = None) -> ProductLaunch:
    config, planned = problem.plan(config)
    described = problem.described()._asdict()
    types = {name: operand.dtype.numpy.name for name, operand in described.items() if operand}
    arguments = *(name if name in types else None for name in described), *planned.trailing
    features = "".join(f" {'' if wanted else 'no-'}{name}" for name, wanted in config.options.items())
    m, n, _, warps, stages, _ = config.tiling
    label = f"{m}x{n} w{warps} s{stages}{features.replace(' persistent', '')}"
    keywords = planned.pinned_keywords if compiler == "tilec" else dict(planned.keywords)
    return ProductLaunch(compiler, "", planned.grid, arguments, keywords, label, element_types=types)


def triton_configs(problem: Problem) -> list[GemmConfig]:
    """Triton takes only widths that are powers of two."""
    if problem.M > 128:
        return [GemmConfig(Tiling(128, 128, 128, 8, 4)), GemmConfig(Tiling(64, 128, 128, 4, 4))]
    return [GemmConfig(Tiling(64, 32, 128, 4, 6)), GemmConfig(Tiling(64, 128, 128, 4, 4))]


def other_configs(problem: Problem) -> list[GemmConfig]:
    """What the heuristic might have chosen instead."""
    chosen = problem.plan().config

    def flipped(option: str) -> GemmConfig:
        return replace(chosen, options={**chosen.options, option: chosen.options.get(option) is False})

    if problem.M > 128:
        tiles = [(128, 128), (128, 192), *[(192, 128)] * (problem.grouping != "contiguous")]
    else:
        tiles = [(64, 64), (64, 128), *[(128, 96)] * (problem.M > 64)]
    tiles = [tile for tile in tiles if tile != chosen.tiling[:2]]
    resized = [replace(chosen, tiling=Tiling(m, n, chosen.tiling.block_k, m // 16, 4)) for m, n in tiles]
    return [*resized, flipped("overlap"), flipped("multicast" if problem.M > 256 else "persistent")]

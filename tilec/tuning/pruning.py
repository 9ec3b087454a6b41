"""`tilec.gemm_model`: lets the cost model choose which of a GEMM's configs are worth timing."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilec import config as settings
from tilec.errors import LaunchError
from tilec.options import Options
from tilec.runtime.arrays import readers
from tilec.runtime.arrays.descriptor import TensorDescriptor
from tilec.runtime.machine import machine_for, typical_machine
from tilec.targets import DEFAULT_TARGET
from tilec.tuning.autotune import Config
from tilec.tuning.cost import Gemm, Tiling, estimate_cycles
from tilec.tuning.tuner import places_within_kinds

_TIMED_CONFIGS, _TIMED_PER_TILE = 5, 2


def gemm_model(
    sizes: Sequence[str] = ("M", "N", "K"),
    blocks: Sequence[str] = ("BLOCK_M", "BLOCK_N", "BLOCK_K"),
    batch: str | None = None,
    top_k: int = _TIMED_CONFIGS,
) -> dict[str, Any]:
    """For `autotune(prune_configs_by=...)`, which then compiles and times only the `top_k` best estimates.

    The other parameters name the kernel's. The operands are taken to have the element type of its first array.
    """
    if isinstance(sizes, str) or isinstance(blocks, str) or not len(sizes) == len(blocks) == 3:
        raise ValueError("gemm_model's sizes and blocks must each be three names: for M, N and K")
    if top_k < 1:
        raise ValueError(f"gemm_model's top_k must be at least 1, not {top_k}")

    def best_estimates(configs: list[Config], positional: Mapping[str, Any], /, **keywords: Any) -> list[Config]:
        kind = _first_array([*positional.values(), *keywords.values()])
        is_on_host = kind.device is None
        machine = typical_machine(settings.target() or DEFAULT_TARGET) if is_on_host else machine_for(kind.device)
        cycles, tiles = [], []
        for config in configs:
            named = {"num_warps": Options.num_warps, "num_stages": Options.num_stages, **positional, **keywords}
            named |= config.all_kwargs()
            M, N, K, warps, stages = (_integer(named, name, 0) for name in (*sizes, "num_warps", "num_stages"))
            m, n, k = (_integer(named, name, 1) for name in blocks)
            gemm = Gemm(
                M, N, K, kind.itemsize, _integer(named, batch, 0) if batch else 1, named.get("tma") is not False
            )
            cycles.append(estimate_cycles(gemm, Tiling(m, n, k, warps or 1, stages), machine))
            tiles.append((m, n, warps))
        places = places_within_kinds(sorted(range(len(configs)), key=cycles.__getitem__), tiles.__getitem__)
        ranked = sorted(places, key=lambda index: (cycles[index] == math.inf, places[index] >= _TIMED_PER_TILE))
        return [configs[index] for index in ranked[:top_k]]

    return {"early_config_prune": best_estimates}


def _integer(named: Mapping[str, Any], name: str, least: int) -> int:
    if not isinstance(named.get(name), numbers.Integral) or named[name] < least:
        raise LaunchError(f"gemm_model needs '{name}' to be an integer argument of at least {least}")
    return int(named[name])


def _first_array(values: Iterable[Any]) -> readers.Kind:
    for value in values:
        array = value.base if isinstance(value, TensorDescriptor) else value
        if reader := readers.placeholder if readers.is_element_type(array) else readers.reader_for(array):
            with contextlib.suppress(ValueError):  # The launch will say what is wrong with it.
                return reader(array).kind
    raise LaunchError("gemm_model needs the kernel to have an array among its arguments")

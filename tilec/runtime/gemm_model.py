"""Estimates how long a GEMM-like kernel takes with a given tiling, well enough to rank tilings.

Times are in a multiprocessor's cycles. The rates are round figures for an H100, and for an A100 where they differ.
"""

from __future__ import annotations

import contextlib
import math
import numbers
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tilec import config as settings
from tilec.errors import LaunchError
from tilec.options import Options
from tilec.runtime import arrays
from tilec.runtime.autotune import Config
from tilec.runtime.descriptor import TensorDescriptor
from tilec.runtime.grid import cdiv
from tilec.runtime.machine import Machine, machine_for, typical_machine
from tilec.target import DEFAULT_TARGET, REGISTERS_PER_BLOCK, WARP_SIZE, WARPGROUP_WARPS

_TIMED_CONFIGS, _TIMED_PER_TILE = 5, 2

# What one multiprocessor does in a cycle.
_WGMMA_PRODUCTS, _MMA_PRODUCTS = 2048, 1024  # Of 16-bit elements.
_FMA_PRODUCTS = 128
_SHARED_BYTES, _L2_BYTES, _DRAM_BYTES, _STORED_BYTES = 128, 56, 12, 32
_MULTICAST_SAVING = 0.75

_LOAD_LATENCY, _STEP_OVERHEAD, _TILE_OVERHEAD, _LAUNCH = 900, 24, 400, 4000
_L2_CAPACITY = 32 << 20
_WGMMA_ROWS, _WGMMA_COLUMNS = 64, 256
_OTHER_REGISTERS, _MOST_REGISTERS, _SPILL_SLOWDOWN = 40, 255, 4
_STAGING_BYTES = 17 << 10  # The least that a persistent kernel needs to store its tiles.


class Gemm(NamedTuple):
    M: int
    N: int
    K: int
    itemsize: int
    batch: int = 1
    is_aligned: bool = True
    """TMA can load the operands."""
    on_tensor_cores: bool = True


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int = 1
    """Programs that share the K of one tile. A second kernel adds their sums."""


def estimate_cycles(gemm: Gemm, tiling: Tiling, machine: Machine) -> float:
    """Infinite if the tiling does not fit in shared memory."""
    m, n, k, warps, stages, splits = tiling
    ring_bytes = max(stages, 1) * (m + n) * k * gemm.itemsize
    if ring_bytes > machine.shared_bytes:
        return math.inf
    programs = max(gemm.batch * splits * cdiv(gemm.M, m) * cdiv(gemm.N, n), 1)
    waves = cdiv(programs, machine.multiprocessors)
    has_producer = gemm.is_aligned and _has_wgmma(gemm, tiling, machine)
    has_producer &= ring_bytes + _STAGING_BYTES <= machine.shared_bytes
    registers = m * n // (warps * WARP_SIZE) + _OTHER_REGISTERS
    room = min(machine.shared_bytes // ring_bytes, REGISTERS_PER_BLOCK // (registers * warps * WARP_SIZE))
    resident = 1 if has_producer else max(min(room, waves), 1)

    loop = cdiv(gemm.K, k * splits) * _step_cycles(gemm, tiling, machine, has_producer, resident)
    if registers > min(_MOST_REGISTERS, REGISTERS_PER_BLOCK // (warps * WARP_SIZE)):
        loop *= _SPILL_SLOWDOWN
    store = m * n * (4 if splits > 1 else max(gemm.itemsize, 2)) / _STORED_BYTES + _TILE_OVERHEAD
    # Two consumers, or two blocks, multiply while the other stores.
    takes_turns = resident > 1 or (has_producer and warps == WARPGROUP_WARPS)
    tile = max(loop, (loop + store) / 2) if takes_turns else loop + store + (0 if has_producer else _LOAD_LATENCY)
    # A last wave that is part full still takes most of a wave: it gains only the bandwidth and power of the idle.
    fill = programs / machine.multiprocessors - (waves - 1)
    computing = (waves - 0.15 * (1 - fill)) * tile + _LOAD_LATENCY + store * takes_turns

    dram_rate = _DRAM_BYTES * machine.multiprocessors
    adding = _LAUNCH + gemm.batch * splits * gemm.M * gemm.N * 4 / dram_rate if splits > 1 else 0
    return _LAUNCH + _slowest(computing, _dram_bytes(gemm, tiling, machine, programs) / dram_rate) + adding


def _has_wgmma(gemm: Gemm, tiling: Tiling, machine: Machine) -> bool:
    fits = tiling.warps % WARPGROUP_WARPS == 0 and tiling.block_m >= _WGMMA_ROWS
    return machine.is_hopper and gemm.on_tensor_cores and fits


def _step_cycles(gemm: Gemm, tiling: Tiling, machine: Machine, has_producer: bool, resident: int) -> float:
    """For one `block_k` of one tile, while `resident` blocks share the multiprocessor."""
    m, n, k, warps, stages, _ = tiling
    loaded = (m + n) * k * gemm.itemsize
    if _has_wgmma(gemm, tiling, machine):
        # Each wgmma reads 64 rows of one operand, and its warpgroup's columns of the other.
        across = max(cdiv(n, _WGMMA_COLUMNS), warps // WARPGROUP_WARPS * _WGMMA_ROWS // m)
        products, read = float(_WGMMA_PRODUCTS), m // _WGMMA_ROWS * (_WGMMA_ROWS * across + n) * k * gemm.itemsize
    else:
        products, read = _MMA_PRODUCTS * min(warps * resident / 4, 1), loaded * math.isqrt(warps)
    return _STEP_OVERHEAD * (1 if has_producer else 4) / resident + _slowest(
        m * n * k / (products * 2 / gemm.itemsize if gemm.on_tensor_cores else _FMA_PRODUCTS),
        (read + loaded / 2) / _SHARED_BYTES,
        loaded * (_MULTICAST_SAVING if has_producer else 1) / _L2_BYTES,
        _LOAD_LATENCY / (max(stages - 1.5, 0.5) * resident),  # A slot is refilled only once it has been read.
    )


def _dram_bytes(gemm: Gemm, tiling: Tiling, machine: Machine, programs: int) -> float:
    once = gemm.batch * (gemm.M + gemm.N) * gemm.K * gemm.itemsize
    # Operands that L2 cannot hold are read again by each wave, which covers a roughly square patch of tiles.
    patch = 2 * math.sqrt(machine.multiprocessors * tiling.block_m * tiling.block_n) * gemm.K / tiling.splits
    again = programs / machine.multiprocessors * patch * gemm.itemsize if once > _L2_CAPACITY else 0
    return max(once, again) + gemm.batch * gemm.M * gemm.N * max(gemm.itemsize, 2)


def _slowest(*cycles: float) -> float:
    """Work that overlaps takes as long as its slowest part, and somewhat longer when others come near it."""
    return float(sum(part**6 for part in cycles) ** (1 / 6))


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
        estimates = []
        for config in configs:
            named = {"num_warps": Options.num_warps, "num_stages": Options.num_stages, **positional, **keywords}
            named |= config.all_kwargs()
            M, N, K, warps, stages = (_integer(named, name, 0) for name in (*sizes, "num_warps", "num_stages"))
            m, n, k = (_integer(named, name, 1) for name in blocks)
            gemm = Gemm(
                M, N, K, kind.itemsize, _integer(named, batch, 0) if batch else 1, named.get("tma") is not False
            )
            estimates.append(
                (estimate_cycles(gemm, Tiling(m, n, k, warps or 1, stages), machine), (m, n, warps), config)
            )
        return _varied(estimates)[:top_k]

    return {"early_config_prune": best_estimates}


def _varied(estimates: Sequence[tuple[float, Hashable, Config]]) -> list[Config]:
    """The best first, but a tile's third config after the others: estimates err by tile more than within one."""
    seen: Counter[Hashable] = Counter()
    ranked = []
    for cycles, tile, config in sorted(estimates, key=lambda estimate: estimate[0]):
        seen[tile] += 1
        ranked.append(((cycles == math.inf, seen[tile] > _TIMED_PER_TILE), config))
    return [config for _, config in sorted(ranked, key=lambda entry: entry[0])]


def _integer(named: Mapping[str, Any], name: str, least: int) -> int:
    if not isinstance(named.get(name), numbers.Integral) or named[name] < least:
        raise LaunchError(f"gemm_model needs '{name}' to be an integer argument of at least {least}")
    return int(named[name])


def _first_array(values: Iterable[Any]) -> arrays.Kind:
    for value in values:
        array = value.base if isinstance(value, TensorDescriptor) else value
        if reader := arrays.placeholder if arrays.is_element_type(array) else arrays.reader_for(array):
            with contextlib.suppress(ValueError):  # The launch will say what is wrong with it.
                return reader(array).kind
    raise LaunchError("gemm_model needs the kernel to have an array among its arguments")

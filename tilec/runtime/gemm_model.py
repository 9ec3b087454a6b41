"""Estimates how long a GEMM-like kernel takes with a given tiling, well enough to rank tilings.

Times are in a multiprocessor's cycles. The rates are round figures for an H100, and for an A100 where they differ.
"""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tilec import config
from tilec.errors import LaunchError
from tilec.options import Options
from tilec.runtime import arrays
from tilec.runtime.descriptor import TensorDescriptor
from tilec.runtime.grid import cdiv
from tilec.runtime.machine import Machine, machine_for, typical_machine
from tilec.target import DEFAULT_TARGET, REGISTERS_PER_BLOCK, WARP_SIZE, WARPGROUP_WARPS

TIMED_CONFIGS = 5

# What one multiprocessor does in a cycle.
_WGMMA_PRODUCTS, _MMA_PRODUCTS = 2048, 1024  # Of 16-bit elements.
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
    has_producer = machine.is_hopper and gemm.is_aligned and warps % WARPGROUP_WARPS == 0 and m >= _WGMMA_ROWS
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


def _step_cycles(gemm: Gemm, tiling: Tiling, machine: Machine, has_producer: bool, resident: int) -> float:
    """For one `block_k` of one tile, while `resident` blocks share the multiprocessor."""
    m, n, k, warps, stages, _ = tiling
    loaded = (m + n) * k * gemm.itemsize
    if machine.is_hopper and warps % WARPGROUP_WARPS == 0 and m >= _WGMMA_ROWS:
        # Each wgmma reads 64 rows of one operand, and its warpgroup's columns of the other.
        across = max(cdiv(n, _WGMMA_COLUMNS), warps // WARPGROUP_WARPS * _WGMMA_ROWS // m)
        products, read = float(_WGMMA_PRODUCTS), m // _WGMMA_ROWS * (_WGMMA_ROWS * across + n) * k * gemm.itemsize
    else:
        products, read = _MMA_PRODUCTS * min(warps * resident / 4, 1), loaded * math.isqrt(warps)
    return _STEP_OVERHEAD * (1 if has_producer else 4) / resident + _slowest(
        m * n * k * gemm.itemsize / 2 / products,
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
    top_k: int = TIMED_CONFIGS,
) -> dict[str, Any]:
    """For `autotune(prune_configs_by=...)`, which then compiles and times only the `top_k` best estimates.

    The other parameters name the kernel's. The operands are taken to have the element type of its first array.
    """
    if isinstance(sizes, str) or isinstance(blocks, str) or not len(sizes) == len(blocks) == 3:
        raise ValueError("gemm_model's sizes and blocks must each be three names: for M, N and K")

    def estimate(**named: Any) -> float:
        def number(name: str, least: int) -> int:
            if not isinstance(named.get(name), numbers.Integral) or named[name] < least:
                raise LaunchError(f"gemm_model needs '{name}' to be an integer argument of at least {least}")
            return int(named[name])

        kind = _first_array(named.values())
        machine = (
            typical_machine(config.target() or DEFAULT_TARGET) if kind.device is None else machine_for(kind.device)
        )
        (M, N, K), (m, n, k) = (number(name, 0) for name in sizes), (number(name, 1) for name in blocks)
        gemm = Gemm(M, N, K, kind.itemsize, number(batch, 0) if batch else 1, named.get("tma") is not False)
        warps, stages = (named.get(name) or getattr(Options, name) for name in ("num_warps", "num_stages"))
        return estimate_cycles(gemm, Tiling(m, n, k, warps, stages), machine)

    return {"perf_model": estimate, "top_k": top_k}


def _first_array(values: Iterable[Any]) -> arrays.Kind:
    for value in values:
        array = value.base if isinstance(value, TensorDescriptor) else value
        if reader := arrays.placeholder if arrays.is_element_type(array) else arrays.reader_for(array):
            with contextlib.suppress(ValueError):  # The launch will say what is wrong with it.
                return reader(array).kind
    raise LaunchError("gemm_model needs the kernel to have an array among its arguments")

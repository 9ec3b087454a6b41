"""Estimates how long a launch takes, well enough to rank the ways to tile it.

`estimate_cycles` is for a GEMM, which is known by its sizes. `estimate` is for any short kernel with one loop, whose
work the caller counts. Both take the slowest of the units that work at once, over as many waves as the grid needs.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tilec.runtime.grid import cdiv
from tilec.runtime.machine import Machine
from tilec.targets import REGISTERS_PER_BLOCK, WARP_SIZE, WARPGROUP_WARPS
from tilec.tuning import rates
from tilec.tuning.rates import PerCycle, PerMicrosecond

_OTHER_REGISTERS = 40
"""What a thread needs beside its tiles, for addresses and counters."""
_SAFE_REGISTERS = 240
"""Counted registers are a guess, so they keep a margin below the limit."""
_LIVE_TILES = 1.5
_SPILL_SLOWDOWN = 4
_STAGING_BYTES = 17 << 10  # The least that a persistent kernel needs to store its tiles.
_SPARE_SHARED_BYTES = 12 << 10
_OPERATIONS_PER_COPIED_BYTE = 0.14
_UNHIDDEN = 0.18
"""Of two things that overlap, the share of the shorter that still adds to the time."""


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
    if registers > min(rates.THREAD_REGISTERS, REGISTERS_PER_BLOCK // (warps * WARP_SIZE)):
        loop *= _SPILL_SLOWDOWN
    store = m * n * (4 if splits > 1 else max(gemm.itemsize, 2)) / PerCycle.STORED_BYTES + PerCycle.TILE_OVERHEAD
    # Two consumers, or two blocks, multiply while the other stores.
    takes_turns = resident > 1 or (has_producer and warps == WARPGROUP_WARPS)
    first_load = 0 if has_producer else PerCycle.LOAD_LATENCY
    tile = max(loop, (loop + store) / 2) if takes_turns else loop + store + first_load
    # A last wave that is part full still takes most of a wave: it gains only the bandwidth and power of the idle.
    fill = programs / machine.multiprocessors - (waves - 1)
    computing = (waves - 0.15 * (1 - fill)) * tile + PerCycle.LOAD_LATENCY + store * takes_turns

    dram_rate = PerCycle.DRAM_BYTES * machine.multiprocessors
    adding = PerCycle.LAUNCH + gemm.batch * splits * gemm.M * gemm.N * 4 / dram_rate if splits > 1 else 0
    return PerCycle.LAUNCH + _slowest(computing, _dram_bytes(gemm, tiling, machine, programs) / dram_rate) + adding


def _has_wgmma(gemm: Gemm, tiling: Tiling, machine: Machine) -> bool:
    fits = tiling.warps % WARPGROUP_WARPS == 0 and tiling.block_m >= rates.WGMMA_ROWS
    return machine.is_hopper and gemm.on_tensor_cores and fits


def _step_cycles(gemm: Gemm, tiling: Tiling, machine: Machine, has_producer: bool, resident: int) -> float:
    """For one `block_k` of one tile, while `resident` blocks share the multiprocessor."""
    m, n, k, warps, stages, _ = tiling
    loaded = (m + n) * k * gemm.itemsize
    if _has_wgmma(gemm, tiling, machine):
        # Each wgmma reads 64 rows of one operand, and its warpgroup's columns of the other.
        across = max(cdiv(n, rates.WGMMA_COLUMNS), warps // WARPGROUP_WARPS * rates.WGMMA_ROWS // m)
        products = float(PerCycle.WGMMA_PRODUCTS)
        read = m // rates.WGMMA_ROWS * (rates.WGMMA_ROWS * across + n) * k * gemm.itemsize
    else:
        products, read = PerCycle.MMA_PRODUCTS * min(warps * resident / 4, 1), loaded * math.isqrt(warps)
    return PerCycle.STEP_OVERHEAD * (1 if has_producer else 4) / resident + _slowest(
        m * n * k / (products * 2 / gemm.itemsize if gemm.on_tensor_cores else PerCycle.FMA_PRODUCTS),
        (read + loaded / 2) / PerCycle.SHARED_BYTES,
        loaded * (PerCycle.MULTICAST_TRAFFIC if has_producer else 1) / PerCycle.L2_BYTES,
        PerCycle.LOAD_LATENCY / (max(stages - 1.5, 0.5) * resident),  # A slot is refilled only after it is read.
    )


def _dram_bytes(gemm: Gemm, tiling: Tiling, machine: Machine, programs: int) -> float:
    once = gemm.batch * (gemm.M + gemm.N) * gemm.K * gemm.itemsize
    # Operands that L2 cannot hold are read again by each wave, which covers a roughly square patch of tiles.
    patch = 2 * math.sqrt(machine.multiprocessors * tiling.block_m * tiling.block_n) * gemm.K / tiling.splits
    again = programs / machine.multiprocessors * patch * gemm.itemsize if once > rates.L2_CAPACITY else 0
    return max(once, again) + gemm.batch * gemm.M * gemm.N * max(gemm.itemsize, 2)


def _slowest(*cycles: float) -> float:
    """Work that overlaps takes as long as its slowest part, and somewhat longer when others come near it."""
    return float(sum(part**6 for part in cycles) ** (1 / 6))


@dataclass
class Work:
    """What a block does in one trip of its loop, or outside the loop. Times are in microseconds."""

    bytes: float = 0
    operations: float = 0
    tensor_time: float = 0
    waits: float = 0
    largest_tile: float = 0
    """In elements."""

    def add_dot(self, m: int, n: int, k: int, warps: int, on_wgmma: bool) -> None:
        """Of 16-bit operands. It takes as long as its products, or as reading its operands from shared memory."""
        if on_wgmma:
            repeats = max(warps // WARPGROUP_WARPS / (m // rates.WGMMA_ROWS * max(n // 16, 1)), 1)
            products, read = m * n * k / PerMicrosecond.WGMMA_PRODUCTS, 2 * k * (m + n * m / rates.WGMMA_ROWS)
        else:
            repeats, share = 1, max(m * n / warps, 16 * 8)
            products = share * warps * k / PerMicrosecond.MMA_PRODUCTS
            read = 2 * k * warps * max(2 * math.sqrt(share), min(m, n) + share / min(m, n))
            self.waits += k / 16 * PerMicrosecond.MMA_LATENCY
        self.tensor_time += repeats * max(products, read / PerMicrosecond.SHARED_BYTES)


@dataclass
class Workload:
    """A launch of a kernel with one loop. `blocks` and `distinct_bytes` are for the grid, and the rest for a block."""

    warps: int
    trips: int
    stages: int
    blocks: int
    distinct_bytes: float
    trip: Work = field(default_factory=Work)
    once: Work = field(default_factory=Work)
    shared_bytes: int = 0
    carried_elements: int = 0
    is_prefetched: bool = False
    has_producer: bool = False
    starts_early: bool = False
    """It is launched while the kernel before it finishes."""


class Estimate(NamedTuple):
    excess: float
    """How many times over a resource limit it is, or 0 if it fits. It comes first, so that sorting heeds it."""
    microseconds: float


def estimate(load: Workload, machine: Machine) -> Estimate:
    threads = load.warps * WARP_SIZE
    # What follows the loop mostly works in place of the accumulators.
    held = max(load.carried_elements + _LIVE_TILES * load.trip.largest_tile, _LIVE_TILES * load.once.largest_tile)
    registers = _OTHER_REGISTERS + held / threads
    by_registers = REGISTERS_PER_BLOCK / registers / threads
    by_shared = machine.shared_bytes / (load.shared_bytes + _SPARE_SHARED_BYTES)
    room = min(_SAFE_REGISTERS / registers, by_registers, by_shared)

    has_several_consumers = load.has_producer and load.warps > WARPGROUP_WARPS  # They fill a multiprocessor.
    fitting = 1 if has_several_consumers else min(by_registers, by_shared, rates.RESIDENT_THREADS / threads)
    waves = cdiv(load.blocks, machine.multiprocessors)
    resident = max(min(int(fitting), waves), 1)
    start = PerMicrosecond.PRODUCER_START * load.has_producer
    start = PerMicrosecond.WIDE_PRODUCER_START if has_several_consumers else start
    block = start + PerMicrosecond.LOAD_LATENCY + sum(_times(load, load.once, resident)) + _loop_time(load, resident)

    traffic = load.blocks * (load.once.bytes + load.trips * load.trip.bytes) / PerMicrosecond.L2_BYTES
    memory = PerMicrosecond.LOAD_LATENCY + max(load.distinct_bytes / PerMicrosecond.DRAM_BYTES, traffic)
    launch = PerMicrosecond.DEPENDENT_LAUNCH if load.starts_early else PerMicrosecond.LAUNCH
    return Estimate(1 / room if room < 1 else 0, launch + _overlapped(waves / resident * block, memory))


def least_time(kernels: int, bytes_read: int) -> float:
    """The microseconds of so many kernels in a row, each of which has to wait for a load and a store."""
    return kernels * (PerMicrosecond.LAUNCH + 2 * PerMicrosecond.LOAD_LATENCY) + bytes_read / PerMicrosecond.DRAM_BYTES


def _loop_time(load: Workload, resident: int) -> float:
    compute, transfer = _times(load, load.trip, resident)
    in_flight = resident * (max(load.stages - 1, 1) if load.is_prefetched else 1)
    supply = max(transfer, (PerMicrosecond.BUSY_LOAD_LATENCY + transfer) / in_flight)
    supply += PerMicrosecond.EXCHANGE * (not load.has_producer)
    steady = _overlapped(compute, supply) if load.is_prefetched or resident > 1 else compute + supply
    return compute + transfer + (load.trips - 1) * steady


def _times(load: Workload, work: Work, resident: int) -> tuple[float, float]:
    """Of computing, and of moving data, while `resident` blocks share the multiprocessor."""
    rate = min(load.warps * WARP_SIZE * resident * PerMicrosecond.OPERATIONS_OF_A_THREAD, PerMicrosecond.OPERATIONS)
    operations = work.operations + work.bytes * _OPERATIONS_PER_COPIED_BYTE * (not load.has_producer)
    slowdown = max(rates.TENSOR_CORES / (load.warps * resident), 1)  # Too few warps leave tensor cores idle.
    compute = resident * (operations / rate + work.tensor_time * slowdown) + work.waits
    return compute, resident * work.bytes / PerMicrosecond.LOADED_BYTES


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _UNHIDDEN * min(first, second)

"""Estimates how long a launch takes, well enough to rank the ways to tile it.

`estimate_cycles` is for a GEMM, which is known by its sizes. `estimate` is for any short kernel with one loop, whose
work the caller counts. Both take the slowest of the units that work at once, over as many waves as the grid needs.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tilec.runtime.grid import cdiv
from tilec.runtime.machine import Machine
from tilec.targets import (
    PARTITIONS,
    REGISTERS_PER_BLOCK,
    THREAD_REGISTERS,
    WARP_SIZE,
    WARPGROUP_WARPS,
    WGMMA_COLUMNS,
    WGMMA_ROWS,
)
from tilec.targets.rates import PerMicrosecond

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


def estimate_cycles(gemm: Gemm, tiling: Tiling, machine: Machine, programs: int = 0) -> float:
    """Infinite if the tiling does not fit in shared memory. `programs` is for a launch of only some of the tiles."""
    (m, n, k, warps, stages, splits), rates = tiling, machine.gpu.per_cycle
    ring_bytes = max(stages, 1) * (m + n) * k * gemm.itemsize
    if ring_bytes > machine.shared_bytes:
        return math.inf
    programs = programs or max(gemm.batch * splits * cdiv(gemm.M, m) * cdiv(gemm.N, n), 1)
    waves = cdiv(programs, machine.multiprocessors)
    has_producer = gemm.is_aligned and machine.gpu.has_warp_roles and _has_wgmma(gemm, tiling, machine)
    has_producer &= ring_bytes + _STAGING_BYTES <= machine.shared_bytes
    registers = m * n // (warps * WARP_SIZE) + _OTHER_REGISTERS
    room = min(machine.shared_bytes // ring_bytes, REGISTERS_PER_BLOCK // (registers * warps * WARP_SIZE))
    resident = 1 if has_producer else max(min(room, waves), 1)

    loop = cdiv(gemm.K, k * splits) * _step_cycles(gemm, tiling, machine, has_producer, resident)
    if registers > min(THREAD_REGISTERS, REGISTERS_PER_BLOCK // (warps * WARP_SIZE)):
        loop *= _SPILL_SLOWDOWN
    store = m * n * (4 if splits > 1 else max(gemm.itemsize, 2)) / rates.stored_bytes + rates.tile_overhead
    # Two consumers, or two blocks, multiply while the other stores.
    takes_turns = resident > 1 or (has_producer and warps == WARPGROUP_WARPS)
    first_load = 0 if has_producer else rates.load_latency
    tile = max(loop, (loop + store) / 2) if takes_turns else loop + store + first_load
    # A last wave that is part full still takes most of a wave: it gains only the bandwidth and power of the idle.
    fill = programs / machine.multiprocessors - (waves - 1)
    computing = (waves - 0.15 * (1 - fill)) * tile + rates.load_latency + store * takes_turns

    dram_rate = rates.dram_bytes * machine.multiprocessors
    adding = rates.launch + gemm.batch * splits * gemm.M * gemm.N * 4 / dram_rate if splits > 1 else 0
    return rates.launch + _slowest(computing, _dram_bytes(gemm, tiling, machine, programs) / dram_rate) + adding


def estimate_stream_k(gemm: Gemm, tiling: Tiling, machine: Machine) -> float:
    """The cycles of the whole waves, and of two kernels that share out the K of the other tiles."""
    m, n, count = tiling.block_m, tiling.block_n, machine.multiprocessors
    waves, rest = divmod(cdiv(gemm.M, m) * cdiv(gemm.N, n), count)
    if gemm.batch != 1 or not waves or not 0 < rest <= count // 2 or not gemm.K:
        return math.inf
    rates = machine.gpu.per_cycle
    whole = estimate_cycles(gemm, tiling, machine, waves * count)
    shares = estimate_cycles(gemm._replace(K=cdiv(gemm.K, count // rest)), tiling, machine, count)
    slots = (count + rest) * m * n * 4
    return whole + shares + rates.launch + slots / (rates.l2_bytes * count)


def _has_wgmma(gemm: Gemm, tiling: Tiling, machine: Machine) -> bool:
    fits = tiling.warps % WARPGROUP_WARPS == 0 and tiling.block_m >= WGMMA_ROWS
    return machine.gpu.has_wgmma and gemm.on_tensor_cores and fits


def _step_cycles(gemm: Gemm, tiling: Tiling, machine: Machine, has_producer: bool, resident: int) -> float:
    """For one `block_k` of one tile, while `resident` blocks share the multiprocessor."""
    (m, n, k, warps, stages, _), rates = tiling, machine.gpu.per_cycle
    loaded = (m + n) * k * gemm.itemsize
    if _has_wgmma(gemm, tiling, machine):
        # Each wgmma reads 64 rows of one operand, and its warpgroup's columns of the other.
        across = max(cdiv(n, WGMMA_COLUMNS), warps // WARPGROUP_WARPS * WGMMA_ROWS // m)
        products = rates.wgmma_products
        read = m // WGMMA_ROWS * (WGMMA_ROWS * across + n) * k * gemm.itemsize
    else:
        products, read = rates.mma_products * min(warps * resident / PARTITIONS, 1), loaded * math.isqrt(warps)
    return rates.step_overhead * (1 if has_producer else 4) / resident + _slowest(
        m * n * k / (products * 2 / gemm.itemsize if gemm.on_tensor_cores else rates.fma_products),
        (read + loaded / 2) / rates.shared_bytes,
        loaded * (rates.multicast_traffic if has_producer else 1) / rates.l2_bytes,
        rates.load_latency / (max(stages - 1.5, 0.5) * resident),  # A slot is refilled only after it is read.
    )


def _dram_bytes(gemm: Gemm, tiling: Tiling, machine: Machine, programs: int) -> float:
    once = gemm.batch * (gemm.M + gemm.N) * gemm.K * gemm.itemsize
    # Operands that L2 cannot hold are read again by each wave, which covers a roughly square patch of tiles.
    patch = 2 * math.sqrt(machine.multiprocessors * tiling.block_m * tiling.block_n) * gemm.K / tiling.splits
    again = programs / machine.multiprocessors * patch * gemm.itemsize if once > machine.gpu.l2_bytes else 0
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

    def add_dot(self, m: int, n: int, k: int, warps: int, on_wgmma: bool, rates: PerMicrosecond) -> None:
        """Of 16-bit operands. It takes as long as its products, or as reading its operands from shared memory."""
        if on_wgmma:
            repeats = max(warps // WARPGROUP_WARPS / (m // WGMMA_ROWS * max(n // 16, 1)), 1)
            products, read = m * n * k / rates.wgmma_products, 2 * k * (m + n * m / WGMMA_ROWS)
        else:
            repeats, share = 1, max(m * n / warps, 16 * 8)
            products = share * warps * k / rates.mma_products
            read = 2 * k * warps * max(2 * math.sqrt(share), min(m, n) + share / min(m, n))
            self.waits += k / 16 * rates.mma_latency
        self.tensor_time += repeats * max(products, read / rates.shared_bytes)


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
    threads, rates = load.warps * WARP_SIZE, machine.gpu.per_microsecond
    # What follows the loop mostly works in place of the accumulators.
    held = max(load.carried_elements + _LIVE_TILES * load.trip.largest_tile, _LIVE_TILES * load.once.largest_tile)
    registers = _OTHER_REGISTERS + held / threads
    by_registers = REGISTERS_PER_BLOCK / registers / threads
    by_shared = machine.shared_bytes / (load.shared_bytes + _SPARE_SHARED_BYTES)
    room = min(_SAFE_REGISTERS / registers, by_registers, by_shared)

    has_several_consumers = load.has_producer and load.warps > WARPGROUP_WARPS  # They fill a multiprocessor.
    fitting = 1 if has_several_consumers else min(by_registers, by_shared, machine.gpu.resident_threads / threads)
    waves = cdiv(load.blocks, machine.multiprocessors)
    resident = max(min(int(fitting), waves), 1)
    start = rates.producer_start * load.has_producer
    start = rates.wide_producer_start if has_several_consumers else start
    block = (
        start + rates.load_latency + sum(_times(load, load.once, resident, rates)) + _loop_time(load, resident, rates)
    )

    traffic = load.blocks * (load.once.bytes + load.trips * load.trip.bytes) / rates.l2_bytes
    memory = rates.load_latency + max(load.distinct_bytes / rates.dram_bytes, traffic)
    launch = rates.dependent_launch if load.starts_early else rates.launch
    return Estimate(1 / room if room < 1 else 0, launch + _overlapped(waves / resident * block, memory))


def least_time(kernels: int, bytes_read: int, machine: Machine) -> float:
    """The microseconds of so many kernels in a row, each of which has to wait for a load and a store."""
    rates = machine.gpu.per_microsecond
    return kernels * (rates.launch + 2 * rates.load_latency) + bytes_read / rates.dram_bytes


def _loop_time(load: Workload, resident: int, rates: PerMicrosecond) -> float:
    compute, transfer = _times(load, load.trip, resident, rates)
    in_flight = resident * (max(load.stages - 1, 1) if load.is_prefetched else 1)
    supply = max(transfer, (rates.busy_load_latency + transfer) / in_flight)
    supply += rates.exchange * (not load.has_producer)
    steady = _overlapped(compute, supply) if load.is_prefetched or resident > 1 else compute + supply
    return compute + transfer + (load.trips - 1) * steady


def _times(load: Workload, work: Work, resident: int, rates: PerMicrosecond) -> tuple[float, float]:
    """Of computing, and of moving data, while `resident` blocks share the multiprocessor."""
    rate = min(load.warps * WARP_SIZE * resident * rates.operations_of_a_thread, rates.operations)
    operations = work.operations + work.bytes * _OPERATIONS_PER_COPIED_BYTE * (not load.has_producer)
    slowdown = max(PARTITIONS / (load.warps * resident), 1)  # Too few warps leave tensor cores idle.
    compute = resident * (operations / rate + work.tensor_time * slowdown) + work.waits
    return compute, resident * work.bytes / rates.loaded_bytes


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _UNHIDDEN * min(first, second)

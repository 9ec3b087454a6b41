"""Estimates a kernel's time and resources. It only has to rank. Its rates are fitted to small kernels on an H200."""

import math
from typing import NamedTuple

from tilec import cdiv
from tilec.superopt.lowering import SPLIT
from tilec.superopt.terms import FOLDS, READS, Stage, Term, View, extent_symbol, spanned
from tilec.superopt.tiling import Dot, Tiling
from tilec.target import REGISTERS_PER_BLOCK, WARPGROUP_WARPS

# Times are in microseconds, and rates are for each of those.
_LAUNCH = 0.95
_CHAINED_LAUNCH = 0.25
_MEMORY_BYTES = 4.1e6
_L2_BYTES = 7.8e6
_MULTIPROCESSOR_BYTES = 1.2e5
_SHARED_BYTES = 4.3e5
_LATENCY = 0.4
_LOADED_LATENCY = 0.6
_EXCHANGE = 0.11
"""Of values among a block's threads, with its barrier."""
_PARTIAL_READ = 3.4e-5
"""Where warps share a sum down columns, each reads every other's result for each column."""
_PRODUCER_START = 0.45
_WIDE_PRODUCER_START = 3.0
"""Warps that feed wgmma take a while to set up, and longer for several consumers, which also fill a multiprocessor."""
_MMA_LATENCY = 0.016
_WGMMA_PRODUCTS = 6e6
_MMA_PRODUCTS = 3e6
_THREAD_OPERATIONS = 900
_MULTIPROCESSOR_OPERATIONS = 1e5
_OPERATIONS_PER_COPIED_BYTE = 0.14
_UNHIDDEN = 0.18
"""The share of the lesser bottleneck that the greater fails to hide."""
_BURST_BYTES = 32

_OPERATIONS = {"exp": 4, "sqrt": 4, "divide": 3, "silu": 10, "gelu": 25, "accumulate_faded": 2}
_TENSOR_CORES = 4
_SECTOR_BYTES = 32
_VECTOR = 4
_LIVE_TILES = 1.5
_BASE_REGISTERS, _MOST_REGISTERS = 40, 240
_SPARE_SHARED_BYTES = 12 << 10
_MOST_RESIDENT_THREADS = 2048


class Estimate(NamedTuple):
    excess: float
    """How many times over a resource limit it is, or 0 if it fits. It comes first, so that sorting heeds it."""
    microseconds: float


def estimate(tiling: Tiling) -> Estimate:
    block, machine = _Block(tiling), tiling.setting.machine
    # What follows the loop mostly works in place of the accumulators.
    held = max(block.carried + _LIVE_TILES * block.trip.largest, _LIVE_TILES * block.once.largest)
    registers = _BASE_REGISTERS + held / tiling.threads
    by_registers = REGISTERS_PER_BLOCK / registers / tiling.threads
    by_shared = machine.shared_bytes / (block.shared + _SPARE_SHARED_BYTES)
    room = min(_MOST_REGISTERS / registers, by_registers, by_shared)

    resident = (
        1 if block.has_several_consumers else min(by_registers, by_shared, _MOST_RESIDENT_THREADS / tiling.threads)
    )
    queued = cdiv(tiling.blocks, machine.multiprocessors)
    together = max(min(int(resident), queued), 1)
    traffic = tiling.blocks * (block.once.bytes + tiling.sizes.trips * block.trip.bytes) / _L2_BYTES
    memory = _LATENCY + max(_distinct_bytes(tiling) / _MEMORY_BYTES, traffic)
    launch = _CHAINED_LAUNCH if machine.is_hopper and SPLIT in tiling.extents else _LAUNCH
    return Estimate(1 / room if room < 1 else 0, launch + _overlapped(queued / together * block.time(together), memory))


def least_time(kernels: int, bytes_read: int) -> float:
    """Of so many kernels in a row, each of which has to wait for a load and a store."""
    return kernels * (_LAUNCH + 2 * _LATENCY) + bytes_read / _MEMORY_BYTES


class _Work:
    def __init__(self) -> None:
        self.bytes = self.operations = self.tensor_time = self.waits = self.largest = 0.0


class _Block:
    """What one block does in each trip and outside the loop, and the elements and bytes that it holds."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling, self._sizes = tiling, tiling.sizes
        self._dots = {term: dot for term in tiling.kernel.terms if (dot := tiling.dot(term))}
        self._is_prefetched = self._uses_wgmma = False
        self.trip, self.once = _Work(), _Work()
        self.shared = self.carried = 0
        for term in tiling.kernel.terms:
            self._add(term, self.trip if term.stage == Stage.LOOP or term.op.startswith("accumulate") else self.once)
        for view, term in tiling.kernel.stores:
            self.once.bytes += tiling.elements(term) * _bytes_moved(tiling, view, Stage.AFTER)
        self._has_producer = self._uses_wgmma and tiling.sizes.trips > 1
        self.has_several_consumers = self._has_producer and tiling.sizes.warps > WARPGROUP_WARPS

    def time(self, together: int) -> float:
        """For so many blocks that share a multiprocessor."""
        start = _WIDE_PRODUCER_START if self.has_several_consumers else _PRODUCER_START * self._has_producer
        compute, transfer = self._times(self.trip, together)
        ahead = together * (max(self._sizes.stages - 1, 1) if self._is_prefetched else 1)
        supply = max(transfer, (_LOADED_LATENCY + transfer) / ahead) + _EXCHANGE * (not self._has_producer)
        steady = _overlapped(compute, supply) if self._is_prefetched or together > 1 else compute + supply
        loop = compute + transfer + (self._sizes.trips - 1) * steady
        return start + _LATENCY + sum(self._times(self.once, together)) + loop

    def _times(self, work: _Work, together: int) -> tuple[float, float]:
        """Of computing, and of moving data."""
        rate = min(self._tiling.threads * together * _THREAD_OPERATIONS, _MULTIPROCESSOR_OPERATIONS)
        operations = work.operations + work.bytes * _OPERATIONS_PER_COPIED_BYTE * (not self._has_producer)
        idle_tensor_cores = max(_TENSOR_CORES / (self._sizes.warps * together), 1)
        compute = together * (operations / rate + work.tensor_time * idle_tensor_cores) + work.waits
        return compute, together * work.bytes / _MULTIPROCESSOR_BYTES

    def _add(self, term: Term, work: _Work) -> None:
        tiling, users = self._tiling, self._tiling.kernel.users[term]
        elements, feeds_dot = tiling.elements(term), any(user in self._dots for user in users)
        if feeds_dot:
            self._is_prefetched |= term.op == "stream"
            self.shared += elements * tiling.setting.dtype.itemsize * (self._sizes.stages if term.op == "stream" else 1)
        if term.op in READS:
            work.bytes += elements * _bytes_moved(tiling, term.detail, term.stage)
            elements *= not (users and all(user in self._dots for user in users))  # Those bypass the registers.
            work.operations += 2 * elements
        elif term in self._dots:
            self._add_dot(term, self._dots[term], work)
            elements *= not (users and all(user.op.startswith("accumulate") for user in users))  # It adds in place.
        elif term.args:
            elements = math.prod(map(tiling.lengths(term.stage).__getitem__, spanned(term)))
            work.operations += max(elements, tiling.threads) * _OPERATIONS.get(term.op, 1)
            work.waits += _EXCHANGE * feeds_dot
            if tiling.is_deferred(term) or term.op.startswith("accumulate"):
                self.carried, elements = self.carried + elements, 0
            elif term.op in (*FOLDS, "matmul"):
                self._add_fold(term, elements, work)
        work.largest = max(work.largest, elements)

    def _add_fold(self, term: Term, elements: int, work: _Work) -> None:
        tiling = self._tiling
        if self._dots or any(view.named[-1:] == (term.detail,) for view in tiling.kernel.reads):
            work.waits += 2 * _EXCHANGE
            return
        columns, vector = tiling.elements(term), min(max(elements // tiling.threads, 1), _VECTOR)
        if (sharing := min(tiling.threads * vector // columns, self._sizes.warps, elements // columns)) > 1:
            work.waits += _EXCHANGE
            work.tensor_time += columns * sharing**2 * _PARTIAL_READ

    def _add_dot(self, term: Term, dot: Dot, work: _Work) -> None:
        setting, lengths, warps = self._tiling.setting, self._tiling.lengths(term.stage), self._sizes.warps
        m, n, k = max(lengths[dot.rows], 16), max(lengths[dot.columns], 8), max(lengths[term.detail], 16)
        if setting.dtype.itemsize > 2:
            work.operations += 2 * m * n * k
        elif setting.machine.is_hopper and m % 64 == 0 and warps % WARPGROUP_WARPS == 0:
            self._uses_wgmma = True
            repeats = max(warps // WARPGROUP_WARPS / (m // 64 * max(n // 16, 1)), 1)
            work.tensor_time += repeats * max(m * n * k / _WGMMA_PRODUCTS, 2 * k * (m + n * m / 64) / _SHARED_BYTES)
        else:
            share = max(m * n / warps, 16 * 8)
            fragments = 2 * k * warps * max(2 * math.sqrt(share), min(m, n) + share / min(m, n))
            work.tensor_time += max(share * warps * k / _MMA_PRODUCTS, fragments / _SHARED_BYTES)
            work.waits += k / 16 * _MMA_LATENCY


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _UNHIDDEN * min(first, second)


def _bytes_moved(tiling: Tiling, view: View, stage: Stage) -> float:
    """For each element. A short run wastes part of a sector, and of a burst."""
    array, lengths, run = tiling.setting.arrays[view.array], tiling.lengths(stage), 1
    for stride, axis in sorted((abs(step), axis) for step, axis in zip(array.strides, view.axes) if axis in lengths):
        run *= lengths[axis] if stride == run else 1
    return (max(run * array.dtype.itemsize, _SECTOR_BYTES) + _BURST_BYTES) / run


def _distinct_bytes(tiling: Tiling) -> float:
    views = {view.array: view for view in (*tiling.kernel.reads, *(view for view, _ in tiling.kernel.stores))}
    extents, arrays = tiling.setting.extents, tiling.setting.arrays
    return sum(
        math.prod(extents[extent_symbol(axis)] for axis in view.named) * arrays[name].dtype.itemsize
        for name, view in views.items()
    )

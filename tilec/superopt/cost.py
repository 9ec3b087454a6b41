"""Estimates a kernel's time and resources. It only has to rank: its rates are round figures for a Hopper GPU."""

import math
from typing import NamedTuple

from tilec import cdiv
from tilec.superopt.terms import FOLDS, READS, Stage, Term, View, extent_symbol, spanned
from tilec.superopt.tiling import Dot, Tiling
from tilec.target import REGISTERS_PER_BLOCK

# Times are in microseconds, and rates are for each of those.
LAUNCH = 1.5
_MEMORY_BYTES = 3.5e6
_L2_BYTES = 5e6
_MULTIPROCESSOR_BYTES = 6e4
_SHARED_BYTES = 2e5
_LATENCY, _LOADED_LATENCY = 0.7, 1.2
_EXCHANGE = 0.05
"""Of values among a block's threads, with its barrier."""
_MMA_LATENCY = 0.015
_WGMMA_PRODUCTS, _MMA_PRODUCTS = 6e6, 3e6
_THREAD_OPERATIONS, _MULTIPROCESSOR_OPERATIONS = 700, 2e5
_OPERATIONS = {"exp": 4, "sqrt": 4, "divide": 3, "silu": 10, "gelu": 25, "accumulate_faded": 2}
_OPERATIONS_PER_BYTE = 0.2
_TENSOR_CORES = 4
_SECTOR_BYTES = 32
_BASE_REGISTERS, _MOST_REGISTERS = 40, 240
_SPARE_SHARED_BYTES = 12 << 10
_MOST_RESIDENT_THREADS = 2048
_UNHIDDEN = 0.3
"""The share of the lesser bottleneck that the greater fails to hide."""


class Estimate(NamedTuple):
    excess: float
    """How many times over a resource limit it is, or 0 if it fits. It comes first, so that sorting heeds it."""
    microseconds: float


class _Work:
    """One block's, in one trip of the loop or outside it."""

    def __init__(self) -> None:
        self.bytes = self.operations = self.tensor_time = self.waits = 0.0


def estimate(tiling: Tiling) -> Estimate:
    kernel, sizes, machine = tiling.kernel, tiling.sizes, tiling.setting.machine
    dots = {term: dot for term in kernel.terms if (dot := tiling.dot(term))}
    trip, once = _Work(), _Work()
    shared = carried = largest = 0.0
    is_prefetched = False
    for term in kernel.terms:
        work = trip if term.stage == Stage.LOOP or term.op.startswith("accumulate") else once
        elements, users = tiling.elements(term), kernel.users[term]
        feeds_dot = any(user in dots for user in users)
        if term.op in READS:
            work.bytes += elements * _bytes_moved(tiling, term.detail, term.stage)
            is_prefetched |= feeds_dot and term.op == "stream"
        elif term in dots:
            _add_dot(tiling, term, dots[term], work)
        elif term.args:
            lengths = tiling.lengths(term.stage)
            elements = math.prod(lengths[axis] for axis in spanned(term))
            work.operations += max(elements, tiling.threads) * _OPERATIONS.get(term.op, 1)
            is_deferred = tiling.is_deferred(term)
            work.waits += _EXCHANGE * (feeds_dot + 2 * (term.op in (*FOLDS, "matmul") and not is_deferred))
            carried += elements * (is_deferred or term.op.startswith("accumulate"))
        if feeds_dot:
            shared += (
                tiling.elements(term) * tiling.setting.dtype.itemsize * (sizes.stages if term.op == "stream" else 1)
            )
        if term.op not in READS or not users or not all(user in dots for user in users):
            is_added_in_place = term in dots and users and all(user.op.startswith("accumulate") for user in users)
            largest = max(largest, 0 if is_added_in_place else elements)
            work.operations += 2 * elements * (term.op in READS)
    once.bytes += sum(tiling.elements(term) * _bytes_moved(tiling, view, Stage.AFTER) for view, term in kernel.stores)

    registers = _BASE_REGISTERS + (carried + 1.5 * largest) / tiling.threads
    rooms = (
        min(_MOST_REGISTERS, REGISTERS_PER_BLOCK / tiling.threads) / registers,
        machine.shared_bytes / (shared + _SPARE_SHARED_BYTES),
    )
    resident = min(REGISTERS_PER_BLOCK / registers / tiling.threads, rooms[1], _MOST_RESIDENT_THREADS / tiling.threads)
    queued = cdiv(tiling.blocks, machine.multiprocessors)
    together = max(min(int(resident), queued), 1)

    def times(work: _Work) -> tuple[float, float]:
        """Of computing and of moving data, for the blocks that share a multiprocessor."""
        rate = min(tiling.threads * together * _THREAD_OPERATIONS, _MULTIPROCESSOR_OPERATIONS)
        operations = work.operations + work.bytes * _OPERATIONS_PER_BYTE
        idle_tensor_cores = max(_TENSOR_CORES / (sizes.warps * together), 1)
        compute = together * (operations / rate + work.tensor_time * idle_tensor_cores) + work.waits
        return compute, together * work.bytes / _MULTIPROCESSOR_BYTES

    block = _LATENCY + sum(times(once))
    if kernel.loop:
        compute, transfer = times(trip)
        ahead = together * (max(sizes.stages - 1, 1) if is_prefetched else 1)
        supply = max(transfer, (_LOADED_LATENCY + transfer) / ahead) + _EXCHANGE
        steady = _overlapped(compute, supply) if is_prefetched or together > 1 else compute + supply
        block += compute + transfer + (sizes.trips - 1) * steady
    traffic = tiling.blocks * (once.bytes + sizes.trips * trip.bytes) / _L2_BYTES
    memory = _LATENCY + max(_distinct_bytes(tiling) / _MEMORY_BYTES, traffic)
    return Estimate(1 / min(rooms) if min(rooms) < 1 else 0, LAUNCH + _overlapped(queued / together * block, memory))


def least_time(kernels: int, bytes_read: int) -> float:
    """Of so many kernels in a row, each of which has to wait for a load and a store."""
    return kernels * (LAUNCH + 2 * _LATENCY) + bytes_read / _MEMORY_BYTES


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _UNHIDDEN * min(first, second)


def _add_dot(tiling: Tiling, term: Term, dot: Dot, work: _Work) -> None:
    lengths, warps = tiling.lengths(term.stage), tiling.sizes.warps
    m, n, k = max(lengths[dot.rows], 16), max(lengths[dot.columns], 8), max(lengths[term.detail], 16)
    if tiling.setting.dtype.itemsize > 2:
        work.operations += 2 * m * n * k
    elif tiling.setting.machine.is_hopper and m % 64 == 0 and warps % 4 == 0:
        repeats = max(warps // 4 / (m // 64 * max(n // 16, 1)), 1)
        work.tensor_time += repeats * max(m * n * k / _WGMMA_PRODUCTS, 2 * k * (m + n * m / 64) / _SHARED_BYTES)
    else:
        share = max(m * n / warps, 16 * 8)
        fragments = 2 * k * warps * max(2 * math.sqrt(share), min(m, n) + share / min(m, n))
        work.tensor_time += max(share * warps * k / _MMA_PRODUCTS, fragments / _SHARED_BYTES)
        work.waits += k / 16 * _MMA_LATENCY


def _bytes_moved(tiling: Tiling, view: View, stage: Stage) -> float:
    """For each element. A short run wastes part of a sector, and of a burst."""
    array, lengths, run = tiling.setting.arrays[view.array], tiling.lengths(stage), 1
    for stride, axis in sorted(
        (abs(stride), axis) for stride, axis in zip(array.strides, view.axes) if axis in lengths
    ):
        run *= lengths[axis] if stride == run else 1
    run_bytes = run * array.dtype.itemsize
    return array.dtype.itemsize * (
        max(_SECTOR_BYTES / run_bytes, 1) + _SECTOR_BYTES / 2 / max(run_bytes, _SECTOR_BYTES)
    )


def _distinct_bytes(tiling: Tiling) -> float:
    views = {view.array: view for view in (*tiling.kernel.reads, *(view for view, _ in tiling.kernel.stores))}
    extents, arrays = tiling.setting.extents, tiling.setting.arrays
    return sum(
        math.prod(extents[extent_symbol(axis)] for axis in view.named) * arrays[name].dtype.itemsize
        for name, view in views.items()
    )

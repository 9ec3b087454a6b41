"""Counts the work in a kernel's terms, for the cost model to price."""

import math

from tilec.superopt.lowering import SPLIT
from tilec.superopt.terms import FOLDS, READS, Stage, Term, View, extent_symbol, spanned
from tilec.superopt.tiling import Dot, Tiling
from tilec.targets import BURST_BYTES, SECTOR_BYTES, WARPGROUP_WARPS, WGMMA_ROWS
from tilec.tuning import cost
from tilec.tuning.cost import Estimate, Work, Workload

_OPERATIONS = {"exp": 4, "sqrt": 4, "divide": 3, "silu": 10, "gelu": 25, "accumulate_faded": 2}
"""For each element, where it is more than one."""
_VECTOR = 4


def estimate(tiling: Tiling) -> Estimate:
    return cost.estimate(_Counter(tiling).load, tiling.setting.machine)


class _Counter:
    def __init__(self, tiling: Tiling) -> None:
        self._tiling, sizes = tiling, tiling.sizes
        self._rates = tiling.setting.machine.gpu.per_microsecond
        self._dots = {term: dot for term in tiling.kernel.terms if (dot := tiling.dot(term))}
        self.load = load = Workload(sizes.warps, sizes.trips, sizes.stages, tiling.blocks, _distinct_bytes(tiling))
        load.starts_early = tiling.setting.machine.gpu.has_dependent_launch and SPLIT in tiling.extents
        for term in tiling.kernel.terms:
            self._add(term, load.trip if term.stage == Stage.LOOP or term.op.startswith("accumulate") else load.once)
        for view, term in tiling.kernel.stores:
            load.once.bytes += tiling.elements(term) * _bytes_moved(tiling, view, Stage.AFTER)

    def _add(self, term: Term, work: Work) -> None:
        tiling, load, users = self._tiling, self.load, self._tiling.kernel.users[term]
        elements, feeds_dot = tiling.elements(term), any(user in self._dots for user in users)
        if feeds_dot:
            load.is_prefetched |= term.op == "stream"
            load.shared_bytes += elements * tiling.setting.dtype.itemsize * (load.stages if term.op == "stream" else 1)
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
            work.waits += self._rates.exchange * feeds_dot
            if tiling.is_deferred(term) or term.op.startswith("accumulate"):
                load.carried_elements, elements = load.carried_elements + elements, 0
            elif term.op in (*FOLDS, "matmul"):
                self._add_reduction(term, elements, work)
        work.largest_tile = max(work.largest_tile, elements)

    def _add_reduction(self, term: Term, elements: int, work: Work) -> None:
        tiling = self._tiling
        if self._dots or any(view.named[-1:] == (term.detail,) for view in tiling.kernel.reads):
            work.waits += 2 * self._rates.exchange
            return
        # Where warps share a sum down columns, each reads every other's result for each column.
        columns, vector = tiling.elements(term), min(max(elements // tiling.threads, 1), _VECTOR)
        if (sharing := min(tiling.threads * vector // columns, self.load.warps, elements // columns)) > 1:
            work.waits += self._rates.exchange
            work.tensor_time += columns * sharing**2 * self._rates.partial_sum

    def _add_dot(self, term: Term, dot: Dot, work: Work) -> None:
        setting, lengths, load = self._tiling.setting, self._tiling.lengths(term.stage), self.load
        m, n, k = max(lengths[dot.rows], 16), max(lengths[dot.columns], 8), max(lengths[term.detail], 16)
        if setting.dtype.itemsize > 2:
            work.operations += 2 * m * n * k
            return
        on_wgmma = setting.machine.gpu.has_wgmma and m % WGMMA_ROWS == 0 and load.warps % WARPGROUP_WARPS == 0
        load.has_producer |= on_wgmma and load.trips > 1
        work.add_dot(m, n, k, load.warps, on_wgmma, self._rates)


def _bytes_moved(tiling: Tiling, view: View, stage: Stage) -> float:
    """For each element. A short run wastes part of a sector, and of a burst."""
    array, lengths, run = tiling.setting.arrays[view.array], tiling.lengths(stage), 1
    for stride, axis in sorted((abs(step), axis) for step, axis in zip(array.strides, view.axes) if axis in lengths):
        run *= lengths[axis] if stride == run else 1
    return (max(run * array.dtype.itemsize, SECTOR_BYTES) + BURST_BYTES) / run


def _distinct_bytes(tiling: Tiling) -> float:
    views = {view.array: view for view in (*tiling.kernel.reads, *(view for view, _ in tiling.kernel.stores))}
    extents, arrays = tiling.setting.extents, tiling.setting.arrays
    return sum(
        math.prod(extents[extent_symbol(axis)] for axis in view.named) * arrays[name].dtype.itemsize
        for name, view in views.items()
    )

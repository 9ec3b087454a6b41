"""Routes the accesses of a batch's lanes to global, shared or local memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from tilec.emulator.memory import BadAccess
from tilec.emulator.races import Ordering
from tilec.emulator.simulator.hardware.addresses import (
    CLUSTER_SHARED,
    GENERIC,
    GLOBAL,
    LOCAL,
    LOCAL_WINDOW,
    RANK_SHIFT,
    SHARED,
    SHARED_WINDOW,
    WINDOW_SHIFT,
)
from tilec.emulator.simulator.hardware.clocks import PLAIN, agent
from tilec.emulator.simulator.hardware.shared_memory import SharedMemory
from tilec.emulator.simulator.values import RAW, Array, Fault, Lanes
from tilec.emulator.simulator.warp_batch import Selection, WarpBatch


def resolve(space: int, addresses: Lanes) -> tuple[int, Lanes]:
    """The space that a generic address points into, and the address within it. Lanes go by the first."""
    if space != GENERIC:
        return space, addresses
    window = int(addresses.flat[0]) >> WINDOW_SHIFT << WINDOW_SHIFT
    if window == SHARED_WINDOW:
        return CLUSTER_SHARED, addresses - SHARED_WINDOW
    return LOCAL if window == LOCAL_WINDOW else GLOBAL, addresses


@contextmanager
def blame_lane(batch: WarpBatch, lanes: Selection) -> Iterator[None]:
    """Turns a bad global access by one of the selected lanes into a fault of that lane's warp."""
    try:
        yield
    except BadAccess as bad:
        raise Fault(str(bad), int(batch.lane_warps[lanes][bad.position])) from None


def note_read(
    batch: WarpBatch, lanes: Selection, addresses: Array, values: Array, ordering: Ordering | None = None
) -> None:
    """Shows a load from global memory to the searches for deadlocks and races."""
    batch.strand.saw(values, polled=ordering is not None)
    if order := batch.block.order:
        with blame_lane(batch, lanes):
            order.read(batch.location(), addresses, values.itemsize, ordering)


def noting_write(
    batch: WarpBatch, space: int, lanes: Selection, addresses: Array, size: int, ordering: Ordering | None
) -> AbstractContextManager[None]:
    """Surrounds a store or an atomic, for the search for races."""
    if space != GLOBAL or not (order := batch.block.order):
        return nullcontext()

    @contextmanager
    def checked() -> Iterator[None]:
        with blame_lane(batch, lanes), order.writing(batch.location(), addresses, size, ordering):
            yield

    return checked()


def count_traffic(batch: WarpBatch, space: int, lanes: Selection, addresses: Array, size: int) -> None:
    profile = batch.block.launch.profile
    if profile and space == GLOBAL:
        profile.count_global(batch.pc, batch.threads[lanes], addresses)
    elif profile and space != LOCAL:
        profile.count_shared(batch.pc, batch.threads[lanes], addresses, size)


def _shared_targets(
    batch: WarpBatch, space: int, lanes: Selection, addresses: Array
) -> Iterator[tuple[SharedMemory, Selection, Selection]]:
    """Each block's memory that the addresses reach, with the rows of `addresses` and the lanes that go there."""
    if space == SHARED:
        yield batch.block.shared, slice(None), lanes
        return
    ranks = addresses >> RANK_SHIFT
    for rank in np.unique(ranks).tolist():
        owner, rows = batch.block.cluster.owner(rank << RANK_SHIFT), (ranks == rank).nonzero()[0]
        visitors = np.arange(batch.size)[lanes][rows]
        if owner is not batch.block:
            for warp in np.unique(batch.lane_warps[visitors]).tolist():
                owner.visit(int(agent(warp, PLAIN)), warp, batch.pc)
        yield owner.shared, rows, visitors


def local_cells(batch: WarpBatch, lanes: Selection, addresses: Array, size: int) -> tuple[Array, Array]:
    """The block's local memory as cells of this size, and the cell of each lane."""
    frame_bytes, offsets = batch.block.launch.program.local_bytes, addresses - LOCAL_WINDOW
    if offsets.min() < 0 or offsets.max() + size > frame_bytes or (offsets % size).any():
        raise Fault(f"out-of-bounds or misaligned access of {size} bytes to a thread's {frame_bytes} local bytes")
    return batch.block.local.view(RAW[size]), (batch.threads[lanes] * frame_bytes + offsets) // size


def read(batch: WarpBatch, space: int, lanes: Selection, addresses: Array, size: int, *, atomic: bool = False) -> Array:
    """`size` raw bytes for each selected lane."""
    if space == GLOBAL:
        with blame_lane(batch, lanes):
            return batch.block.launch.memory.read(addresses, RAW[size])
    if space == LOCAL:
        cells, indices = local_cells(batch, lanes, addresses, size)
        return cells[indices]
    values = np.empty(len(addresses), RAW[size])
    for shared, rows, visitors in _shared_targets(batch, space, lanes, addresses):
        values[rows] = shared.read(addresses[rows], size, batch.access(visitors, atomic=atomic))
    return values


def write(
    batch: WarpBatch, space: int, lanes: Selection, addresses: Array, values: Array, *, atomic: bool = False
) -> None:
    """Stores raw values, one for each selected lane."""
    if space == GLOBAL:
        with blame_lane(batch, lanes):
            batch.block.launch.memory.write(addresses, values)
        if writes := batch.block.launch.global_writes:
            writes.write(batch.block.cluster, batch.lane_warps[lanes], batch.pc, addresses, values.itemsize)
    elif space == LOCAL:
        cells, indices = local_cells(batch, lanes, addresses, values.itemsize)
        cells[indices] = values
    else:
        for shared, rows, visitors in _shared_targets(batch, space, lanes, addresses):
            shared.write(addresses[rows], values[rows], batch.access(visitors, atomic=atomic))

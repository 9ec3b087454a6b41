"""Routes the accesses of a gang's lanes to global, shared or local memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from tilec.emulator.memory import BadAccess
from tilec.emulator.races import Ordering
from tilec.emulator.simulator.gang import Gang, Selection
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


def resolve(space: int, addresses: Lanes) -> tuple[int, Lanes]:
    """The space that a generic address points into, and the address within it. Lanes go by the first."""
    if space != GENERIC:
        return space, addresses
    window = int(addresses.flat[0]) >> WINDOW_SHIFT << WINDOW_SHIFT
    if window == SHARED_WINDOW:
        return CLUSTER_SHARED, addresses - SHARED_WINDOW
    return LOCAL if window == LOCAL_WINDOW else GLOBAL, addresses


@contextmanager
def blame_lane(gang: Gang, lanes: Selection) -> Iterator[None]:
    """Turns a bad global access by one of the selected lanes into a fault of that lane's warp."""
    try:
        yield
    except BadAccess as bad:
        raise Fault(str(bad), int(gang.lane_warps[lanes][bad.position])) from None


def note_read(gang: Gang, lanes: Selection, addresses: Array, values: Array, ordering: Ordering | None = None) -> None:
    """Shows a load from global memory to the searches for deadlocks and races."""
    gang.strand.saw(values, polled=ordering is not None)
    if order := gang.block.order:
        with blame_lane(gang, lanes):
            order.read(gang.location(), addresses, values.itemsize, ordering)


def noting_write(
    gang: Gang, space: int, lanes: Selection, addresses: Array, size: int, ordering: Ordering | None
) -> AbstractContextManager[None]:
    """Surrounds a store or an atomic, for the search for races."""
    if space != GLOBAL or not (order := gang.block.order):
        return nullcontext()

    @contextmanager
    def checked() -> Iterator[None]:
        with blame_lane(gang, lanes), order.writing(gang.location(), addresses, size, ordering):
            yield

    return checked()


def count_traffic(gang: Gang, space: int, lanes: Selection, addresses: Array, size: int) -> None:
    profile = gang.block.launch.profile
    if profile and space == GLOBAL:
        profile.count_global(gang.pc, gang.threads[lanes], addresses)
    elif profile and space != LOCAL:
        profile.count_shared(gang.pc, gang.threads[lanes], addresses, size)


def _shared_targets(
    gang: Gang, space: int, lanes: Selection, addresses: Array
) -> Iterator[tuple[SharedMemory, Selection, Selection]]:
    """Each block's memory that the addresses reach, with the rows of `addresses` and the lanes that go there."""
    if space == SHARED:
        yield gang.block.shared, slice(None), lanes
        return
    ranks = addresses >> RANK_SHIFT
    for rank in np.unique(ranks).tolist():
        owner, rows = gang.block.cluster.owner(rank << RANK_SHIFT), (ranks == rank).nonzero()[0]
        visitors = np.arange(gang.size)[lanes][rows]
        if owner is not gang.block:
            for warp in np.unique(gang.lane_warps[visitors]).tolist():
                owner.visit(int(agent(warp, PLAIN)), warp, gang.pc)
        yield owner.shared, rows, visitors


def local_cells(gang: Gang, lanes: Selection, addresses: Array, size: int) -> tuple[Array, Array]:
    """The block's local memory as cells of this size, and the cell of each lane."""
    frame_bytes, offsets = gang.block.launch.program.local_bytes, addresses - LOCAL_WINDOW
    if offsets.min() < 0 or offsets.max() + size > frame_bytes or (offsets % size).any():
        raise Fault(f"out-of-bounds or misaligned access of {size} bytes to a thread's {frame_bytes} local bytes")
    return gang.block.local.view(RAW[size]), (gang.threads[lanes] * frame_bytes + offsets) // size


def read(gang: Gang, space: int, lanes: Selection, addresses: Array, size: int, *, atomic: bool = False) -> Array:
    """`size` raw bytes for each selected lane."""
    if space == GLOBAL:
        with blame_lane(gang, lanes):
            return gang.block.launch.memory.read(addresses, RAW[size])
    if space == LOCAL:
        cells, indices = local_cells(gang, lanes, addresses, size)
        return cells[indices]
    values = np.empty(len(addresses), RAW[size])
    for shared, rows, visitors in _shared_targets(gang, space, lanes, addresses):
        values[rows] = shared.read(addresses[rows], size, gang.access(visitors, atomic=atomic))
    return values


def write(gang: Gang, space: int, lanes: Selection, addresses: Array, values: Array, *, atomic: bool = False) -> None:
    """Stores raw values, one for each selected lane."""
    if space == GLOBAL:
        with blame_lane(gang, lanes):
            gang.block.launch.memory.write(addresses, values)
        if writes := gang.block.launch.global_writes:
            writes.write(gang.block.cluster, gang.lane_warps[lanes], gang.pc, addresses, values.itemsize)
    elif space == LOCAL:
        cells, indices = local_cells(gang, lanes, addresses, values.itemsize)
        cells[indices] = values
    else:
        for shared, rows, visitors in _shared_targets(gang, space, lanes, addresses):
            shared.write(addresses[rows], values[rows], gang.access(visitors, atomic=atomic))

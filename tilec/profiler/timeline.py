"""Marks the ops at which a kernel's warps may wait, and reads what the probes recorded there."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

import tilec
from tilec.backend.lowering.probes import ROWS, TRACKS
from tilec.explain.listings import Place, places_of
from tilec.ir import hardware
from tilec.ir.declare import set_attribute
from tilec.ir.gpu_ops import Mma, MmaWait, OrderWait, RingAcquire, RingWait, TakeTurn, TmaStore, TmaStoreWait
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of
from tilec.ir.ops import Barrier
from tilec.ir.traverse import walk

FULL_SLOT, EMPTY_SLOT, DOT, OTHER = "a full slot", "an empty slot", "a dot", "other work"
_ALL = "all warps"
_SHORTEST_WAIT = 48
"""In cycles. An op that finds nothing to wait for takes about as long."""
_WAITS = {
    FULL_SLOT: (RingWait,),
    EMPTY_SLOT: (RingAcquire,),
    DOT: (Mma, MmaWait),
    "a barrier": (Barrier,),
    "a turn": (OrderWait, TakeTurn),
    "a TMA store": (TmaStore, TmaStoreWait),
}


class Site(NamedTuple):
    role: str
    awaits: str
    places: tuple[Place, ...] = ()


class Track(NamedTuple):
    """The first warp of one warpgroup of one block. Times are cycles since the first track began."""

    role: str
    warp: int
    start: int
    end: int
    waits: list[tuple[int, int, Site]]


@dataclass
class Timeline:
    tracks: list[Track]
    microseconds: float
    """From the first track's start to the last one's end."""
    is_cut: bool
    """Whether the table filled up."""

    @property
    def cycles(self) -> int:
        return max(track.end for track in self.tracks)

    def shares(self) -> dict[Site, float]:
        """Of each role's cycles, the largest first."""
        cycles, totals = Counter[Site](), Counter[str]()
        for track in self.tracks:
            totals[track.role] += track.end - track.start
            cycles[Site(track.role, OTHER)] += track.end - track.start
            for start, end, site in track.waits:
                cycles[site._replace(role=track.role)] += end - start
                cycles[Site(track.role, OTHER)] -= end - start
        return {site: count / max(totals[site.role], 1) for site, count in cycles.most_common()}


def marking(address: int, sites: list[Site]) -> Any:
    """A pass to run just before the lowering. It fills `sites`."""

    @tilec.tile_pass
    def mark_waits(module: ir.Module) -> None:
        sites.clear()
        set_attribute(module.operation, hardware.TIMELINE, address)
        for awaits, kinds in _WAITS.items():
            for op in walk(kernel_of(module), *kinds):
                role = hardware.role_of(op)
                sites.append(Site(role.role if role else _ALL, awaits, places_of(source_location(op))))
                set_attribute(op, hardware.SITE, len(sites))

    return mark_waits


def read_timeline(table: Any, sites: list[Site]) -> Timeline:
    """`table` is (rows, tracks, 4) unsigned words, as `backend/lowering/probes.py` writes them."""
    taken = int(table[0, 0, 0])
    columns = table[:, : min(taken, TRACKS)]
    columns = columns[:, columns[1, :, 2] == columns[1, :, 2].min()]  # Each multiprocessor has a clock of its own.
    # The words wrap, so they are taken as signed distances from one of them.
    cycles = (columns[..., :2] - columns[1, 0, 0]).view(np.int32).astype(np.int64)
    cycles -= cycles[1, :, 0].min()
    nanoseconds = (columns[1:3, :, 1] - columns[1, 0, 1]).view(np.int32)
    tracks, is_cut = [], taken > TRACKS
    for column in range(columns.shape[1]):
        numbers = columns[3:, column, 2]
        waits = [(*cycles[3 + row, column].tolist(), sites[numbers[row] - 1]) for row in np.flatnonzero(numbers)]
        end = waits[-1][1] if len(waits) == ROWS - 3 else int(cycles[2, column, 0])
        is_cut |= len(waits) == ROWS - 3
        waits = [wait for wait in waits if wait[1] - wait[0] > _SHORTEST_WAIT]
        tracks.append(Track(_ALL, int(columns[1, column, 3]), int(cycles[1, column, 0]), end, waits))
    # A warp has one role in every block, but may not have waited in it, and may also wait outside it.
    roles = {track.warp: site.role for track in tracks for _, _, site in track.waits if site.role != _ALL}
    tracks = [track._replace(role=roles.get(track.warp, _ALL)) for track in tracks]
    return Timeline(tracks, float(np.ptp(nanoseconds)) / 1e3, is_cut)

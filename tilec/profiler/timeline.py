"""Marks the ops at which a kernel's warps may wait, and reads what the probes recorded there."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

import tilec
from tilec.backend.lowering.probes import ROWS, TRACKS
from tilec.explain.listings import Place, places_of
from tilec.ir import hardware
from tilec.ir.declare import Op, set_attribute
from tilec.ir.gpu_ops import (
    Mma,
    MmaStart,
    MmaWait,
    OrderArrive,
    OrderWait,
    RingAcquire,
    RingRelease,
    RingWait,
    TakeTurn,
    TmaStore,
    TmaStoreWait,
)
from tilec.ir.locations import source_location
from tilec.ir.module import kernel_of
from tilec.ir.ops import Barrier
from tilec.ir.traverse import is_pure, ops_in, walk
from tilec.ir.types import has_layout, is_tile

FULL_SLOT, EMPTY_SLOT, DOT, OTHER = "a full slot", "an empty slot", "a dot", "other work"
_ALL = "all warps"
_SHORTEST_WAIT = 48
"""In cycles. An op that finds nothing to wait for takes about as long."""
_WAITS = {
    FULL_SLOT: (RingWait,),
    EMPTY_SLOT: (RingAcquire,),
    DOT: (Mma, MmaStart, MmaWait),
    "a barrier": (Barrier,),
    "a turn": (OrderWait, TakeTurn),
    "a TMA store": (TmaStore, TmaStoreWait),
}
_OF_WGMMAS = OrderWait, MmaStart, MmaWait


class Site(NamedTuple):
    role: str
    awaits: str
    places: tuple[Place, ...] = ()


Wait = tuple[int, int, Site]


class Track(NamedTuple):
    """The first warp of one warpgroup of one block. Times are cycles since the first track began."""

    role: str
    warp: int
    start: int
    end: int
    waits: list[Wait]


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
        for first, last in _spans(kernel_of(module)):
            role, awaits = hardware.role_of(last), next(name for name in _WAITS if isinstance(last, _WAITS[name]))
            sites.append(Site(role.role if role else _ALL, awaits, places_of(source_location(last))))
            set_attribute(first, hardware.SITE_START, len(sites))
            set_attribute(last, hardware.SITE, len(sites))

    return mark_waits


def _spans(kernel: Op) -> list[tuple[Op, Op]]:
    """The first and last op of each. A warp stalls in starting a wgmma as well as in waiting for one.

    Probes take time, so such ops share one, with the turn that they take, if no arithmetic lies between them. Where
    warpgroups take turns, a wait amid arithmetic gets none: `ptxas` moves it up, and a probe would hold it in place.
    """
    spans, waits = list[tuple[Op, Op]](), tuple(itertools.chain(*_WAITS.values()))
    for block in dict.fromkeys(op.block for op in walk(kernel, *waits)):
        takes_turns = any(isinstance(op, OrderWait) for op in ops_in(block))
        for _, run in itertools.groupby(ops_in(block), _is_brief):
            sites = [op for op in run if isinstance(op, waits)]
            joined = [op for op in sites if isinstance(op, _OF_WGMMAS)]
            if joined and not (takes_turns and all(isinstance(op, MmaWait) for op in joined)):
                spans.append((joined[0], joined[-1]))
            spans += [(op, op) for op in sites if op not in joined]
    return spans


def _is_brief(op: Op) -> bool:
    if isinstance(op, (*_OF_WGMMAS, OrderArrive, RingWait, RingRelease)):
        return True
    return is_pure(op) and not any(map(has_layout, filter(is_tile, op.results)))


def _flattened(waits: list[Wait]) -> list[Wait]:
    """They come in the order of their ends. One that lies within another is cut out of it."""
    flat: list[Wait] = []
    for start, end, site in waits:
        pieces = []
        while flat and flat[-1][0] >= start:
            inner = flat.pop()
            pieces += [(inner[1], end, site), inner]
            end = inner[0]
        flat += [(start, end, site), *reversed(pieces)]
    return flat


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
        waits = [wait for wait in _flattened(waits) if wait[1] - wait[0] > _SHORTEST_WAIT]
        tracks.append(Track(_ALL, int(columns[1, column, 3]), int(cycles[1, column, 0]), end, waits))
    # A warp has one role in every block, but may not have waited in it, and may also wait outside it.
    roles = {track.warp: site.role for track in tracks for _, _, site in track.waits if site.role != _ALL}
    tracks = [track._replace(role=roles.get(track.warp, _ALL)) for track in tracks]
    return Timeline(tracks, float(np.ptp(nanoseconds)) / 1e3, is_cut)

"""One block's shared memory, with the checks for races, missing proxy fences and reads of unwritten bytes.

Every granule remembers its last write as a *stamp*. Reads go in a log, which later writes are checked against and
which barriers empty. A granule is as large as the smallest access so far, so wide accesses stay cheap.
A barrier is no proxy fence, so threads' accesses also stay in a table of their own until TMA overwrites the bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilec.emulator.simulator.hardware.addresses import RANK_SHIFT, SHARED_START
from tilec.emulator.simulator.hardware.clocks import AGENTS_PER_WARP, COPY, FENCED, PLAIN, VISIBLE
from tilec.emulator.simulator.hardware.cluster import ClusterInfo
from tilec.emulator.simulator.values import RAW, Array, Fault

# The fields of a stamp, from bit 0: lane, agent, whether atomic, step, epoch. Zero means never written.
_AGENT_SHIFT, _ATOMIC, _PC_SHIFT, _EPOCH_SHIFT = 5, 1 << 17, 18, 39
_LANE_MASK, _AGENT_MASK, _PC_MASK = 31, (1 << 12) - 1, (1 << 21) - 1


def make_stamps(agents: Any, epochs: Any, lanes: Any, pc: int, *, atomic: bool = False) -> Any:
    return epochs << _EPOCH_SHIFT | agents << _AGENT_SHIFT | lanes | (pc << _PC_SHIFT | _ATOMIC * atomic)


def _agents(stamps: Any) -> Any:
    return stamps >> _AGENT_SHIFT & _AGENT_MASK


@dataclass
class Access:
    """Who touches memory. Each array has one entry for each address, or a single entry for all of them."""

    stamps: Array
    warps: Array
    lanes: Array
    """-1 where a whole warpgroup acts, so that no earlier access counts as the thread's own."""
    clock: Array | None = None
    """What all the acting warps know, if there are several for each address."""
    async_proxy: bool = False

    def pick(self, rows: Array) -> Access:
        stamps, warps, lanes = (x[rows] if len(x) > 1 else x for x in (self.stamps, self.warps, self.lanes))
        return Access(stamps, warps, lanes, self.clock, self.async_proxy)


class _Read(NamedTuple):
    low: int
    high: int
    offsets: Array
    size: int
    stamps: Array


class SharedMemory:
    def __init__(self, cluster: ClusterInfo, rank: int, size: int, *, uses_tma: bool) -> None:
        self._cluster = cluster
        self._clocks = cluster.clocks
        self.start = (rank << RANK_SHIFT) + SHARED_START
        self._size = size
        self._bytes = np.zeros(size + -size % 16, np.uint8)
        self._granule = 16
        self._writes = np.zeros(len(self._bytes) // 16, np.int64)
        self._reads: dict[tuple[bytes, bytes], _Read] = {}
        self._generic: Array | None = None
        """The last access through the generic proxy to each 16 bytes, by each agent of a warp."""
        if uses_tma:
            self._generic = np.zeros((len(self._writes), self._clocks.warp_agents), np.int64)

    def read(self, addresses: Array, size: int, access: Access) -> Array:
        """`size` raw bytes from each address."""
        offsets, low, high = self._locate(addresses, size, access, "read")
        indices = offsets // size
        earlier = self._writes.reshape(-1, size // self._granule).take(indices, axis=0)
        if not earlier.all():
            row = int(earlier.all(axis=1).argmin())
            raise self._fault(f"read of shared memory that nothing wrote, at byte {offsets[row]}", access, row)
        if (earlier == earlier[:, :1]).all():
            earlier = earlier[:, :1]
        self._refuse_race(self._unordered(earlier, access), earlier, offsets, access, "read", "write")
        if access.async_proxy:
            unfenced = earlier >> _EPOCH_SHIFT > self._known(access, FENCED, _agents(earlier))
            if unfenced.any():
                row, column = np.argwhere(unfenced)[0]
                writer = self.describe(int(earlier[row, column]), "write")
                message = f"no proxy fence between {writer} and this asynchronous read of shared byte {offsets[row]}"
                raise self._fault(message, access, row)
        else:
            self._note_generic(offsets, access)
        # A thread's later read of the same bytes stands for its earlier one, which bounds the log.
        readers = access.stamps & (1 << _EPOCH_SHIFT) - 1
        self._reads[offsets.tobytes(), readers.tobytes()] = _Read(low, high, offsets, size, access.stamps)
        return self._bytes.view(RAW[size]).take(indices)

    def write(self, addresses: Array, values: Array, access: Access) -> None:
        size = values.itemsize
        offsets, low, high = self._locate(addresses, size, access, "write")
        indices = offsets // size
        self._check_earlier_reads(offsets, size, low, high, access)
        cells, stamps = self._bytes.view(RAW[size]), self._writes.reshape(-1, size // self._granule)
        values, earlier = np.ascontiguousarray(values).view(RAW[size]), stamps.take(indices, axis=0)
        racing = self._unordered(earlier, access)
        if racing.any():
            # Copies of a replicated value may all be stored.
            racing &= self._differs(cells[indices], values)
            self._refuse_race(racing, earlier, offsets, access, "write", "write")
        if access.async_proxy:
            self._check_fenced(offsets, access)
        else:
            self._note_generic(offsets, access)
        cells[indices] = values
        stamps[indices] = access.stamps[:, None]
        stored = cells[indices]
        if stored.tobytes() != values.tobytes():
            self._refuse_race(self._differs(stored, values), stamps[indices], offsets, access, "write", "write")

    def overwrite(self, addresses: Array, values: Array) -> None:
        """Changes the bytes of a write that has been checked already."""
        self._bytes.view(values.dtype)[(addresses - self.start) // values.itemsize] = values

    def last_write(self, address: int) -> int:
        """The stamp of the last write to this byte."""
        return int(self._writes[(address - self.start) // self._granule])

    def forget_ordered_reads(self) -> None:
        """Drops the reads that every warp of the cluster knows to be over."""
        if self._reads:
            known = self._clocks.known[:, VISIBLE].min(axis=0)
            self._reads = {
                key: read
                for key, read in self._reads.items()
                if (read.stamps >> _EPOCH_SHIFT > known[_agents(read.stamps)]).any()
            }

    def _locate(self, addresses: Array, size: int, access: Access, verb: str) -> tuple[Array, int, int]:
        offsets = addresses - self.start
        low, high = int(offsets.min()), int(offsets.max()) + size
        if low < 0 or high > self._size:
            row = int(((offsets < 0) | (offsets > self._size - size)).argmax())
            message = f"out-of-bounds {verb} of {size} bytes at byte {offsets[row]} of {self._size} in shared memory"
            raise self._fault(message, access, row)
        if np.bitwise_or.reduce(offsets) & size - 1:
            row = int((offsets % size).argmax())
            raise self._fault(f"misaligned {verb} of {size} bytes at byte {offsets[row]} of shared memory", access, row)
        if size < self._granule:
            self._writes = self._writes.repeat(self._granule // size)
            self._granule = size
        return offsets, low, high

    def _note_generic(self, offsets: Array, access: Access) -> None:
        if self._generic is not None and _agents(access.stamps[0]) < self._clocks.warp_agents:
            self._generic[offsets // 16, _agents(access.stamps)] = access.stamps

    def _check_fenced(self, offsets: Array, access: Access) -> None:
        """For a TMA load, which must not overtake the threads that used the bytes before it."""
        assert self._generic is not None
        earlier = self._generic.take(offsets // 16, axis=0)
        unfenced = earlier >> _EPOCH_SHIFT > self._clocks.known[access.warps[0], FENCED, : earlier.shape[1]]
        if unfenced.any():
            row, column = np.argwhere(unfenced)[0]
            stamp, granules = int(earlier[row, column]), self._writes.reshape(-1, 16 // self._granule)
            user = self.describe(stamp, "write" if stamp in granules[offsets[row] // 16] else "read")
            message = f"no proxy fence between {user} and this asynchronous write of shared byte {offsets[row]}"
            raise self._fault(message, access, row)
        self._generic[offsets // 16] = 0

    def _differs(self, a: Array, b: Array) -> Array:
        granule = RAW[self._granule]
        return np.asarray(a.view(granule) != b.view(granule)).reshape(len(a), -1)

    def _known(self, access: Access, plane: int, agents: Array) -> Array:
        if access.clock is not None:
            return np.asarray(access.clock[plane].take(agents))
        return np.asarray(self._clocks.known[access.warps[:, None], plane, agents])

    def _unordered(self, earlier: Array, access: Access) -> Array:
        """Which earlier accesses, a row of stamps for each address, do not happen before this one."""
        agents, epochs = _agents(earlier), earlier >> _EPOCH_SHIFT
        unordered: Array = epochs > self._known(access, VISIBLE, agents)
        if unordered.any():
            own = (agents // AGENTS_PER_WARP == access.warps[:, None]) & (earlier & _LANE_MASK == access.lanes[:, None])
            unordered &= ~(own & (epochs <= self._clocks.finished[agents]))
            unordered &= earlier & access.stamps[:, None] & _ATOMIC == 0
        return unordered

    def _check_earlier_reads(self, offsets: Array, size: int, low: int, high: int, access: Access) -> None:
        nearby = [read for read in self._reads.values() if read.low < high and low < read.high]
        if not nearby:
            return
        # For each granule in the range that matters, the row of this write that covers it.
        origin = min(low, *(read.low for read in nearby)) // 16 * 16
        end = max(high, *(read.high for read in nearby))
        writers = np.full((end + -end % 16 - origin) // self._granule, -1, np.int32)
        writers.reshape(-1, size // self._granule)[(offsets - origin) // size] = np.arange(len(offsets))[:, None]
        for read in nearby:
            met = writers.reshape(-1, read.size // self._granule).take((read.offsets - origin) // read.size, axis=0)
            read_rows, columns = (met >= 0).nonzero()
            if len(read_rows):
                rows = met[read_rows, columns]
                earlier = np.broadcast_to(read.stamps, read.offsets.shape)[read_rows, None]
                writer = access.pick(rows)
                self._refuse_race(self._unordered(earlier, writer), earlier, offsets[rows], writer, "write", "read")

    def _refuse_race(
        self, racing: Array, earlier: Array, offsets: Array, access: Access, verb: str, other_verb: str
    ) -> None:
        if racing.any():
            row, column = np.argwhere(racing)[0]
            other = self.describe(int(earlier[row, column]), other_verb)
            message = f"race in shared memory: this {verb} of byte {offsets[row]} is not ordered after {other}"
            raise self._fault(message, access, row)

    def describe(self, stamp: int, verb: str) -> str:
        place = self._cluster.name_line(stamp >> _PC_SHIFT & _PC_MASK)
        if _agents(stamp) >= self._clocks.warp_agents:
            return f"the asynchronous copy at {place}"
        warp, kind = divmod(_agents(stamp), AGENTS_PER_WARP)
        what = (verb, "cp.async", "TMA store", "wgmma")[kind]
        lane = f", lane {stamp & _LANE_MASK}" if kind in (PLAIN, COPY) else ""
        return f"the {what} at {place} by {self._cluster.name_warp(warp)}{lane}"

    def _fault(self, message: str, access: Access, row: int) -> Fault:
        return Fault(message, int(access.warps[row % len(access.warps)]))

"""The three kinds of barrier: a block's named barriers, the cluster barrier, and mbarriers in shared memory."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tilec.emulator.simulator.hardware.clocks import PLAIN, Clocks, agent
from tilec.emulator.simulator.values import Array, Fault

_MBARRIER_LIMIT = 2**20


@dataclass
class _Gathering:
    expected: int
    message: Array
    arrived: int = 0
    waiting: list[int] = field(default_factory=list)


class NamedBarriers:
    """`bar.sync` and `bar.arrive`. Counts are in threads."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._open: dict[int, _Gathering] = {}
        self.waiting: dict[int, int] = {}
        """The barrier that each waiting warp is at."""

    def arrive(self, number: int, expected: int, warps: list[int], *, wait: bool) -> None:
        if not 0 <= number < 16 or expected <= 0 or expected % 32:
            raise Fault(f"barriers are numbered 0 to 15 and count whole warps: got {number} for {expected} threads")
        while warps:
            gathering = self._open.setdefault(number, _Gathering(expected, self._clocks.blank()))
            if gathering.expected != expected:
                raise Fault(f"barrier {number} is in use for {gathering.expected} threads, not {expected}", warps[0])
            room = (expected - gathering.arrived) // 32
            batch, warps = warps[:room], warps[room:]
            np.maximum(gathering.message, self._clocks.release(np.array(batch)), out=gathering.message)
            gathering.arrived += 32 * len(batch)
            if wait:
                gathering.waiting += batch
                self.waiting.update(dict.fromkeys(batch, number))
            if gathering.arrived == expected:
                self._clocks.acquire(gathering.waiting, gathering.message)
                for warp in gathering.waiting:
                    del self.waiting[warp]
                del self._open[number]

    def describe(self, number: int) -> str:
        return f"barrier {number}, where {self._open[number].arrived} of {self._open[number].expected} threads are"


class ClusterBarrier:
    """`barrier.cluster`. A warp that has exited counts as arrived."""

    def __init__(self, clocks: Clocks, warps: int) -> None:
        self._clocks = clocks
        self._running = set(range(warps))
        self.missing = set(self._running)
        self._gathered = clocks.blank()
        self._passed: dict[int, Array] = {}
        """For each warp that has not yet waited for a completed phase, what that phase tells it."""

    def arrive(self, warps: Array, *, relaxed: bool) -> None:
        for warp in warps.tolist():
            if warp not in self.missing or warp in self._passed:
                raise Fault("a second arrival at the cluster barrier with no wait between", warp)
        np.maximum(self._gathered, self._clocks.release(warps, relaxed=relaxed), out=self._gathered)
        self._count(warps)

    def exit(self, warps: Array) -> None:
        self._running.difference_update(warps.tolist())
        self._count(warps)

    def _count(self, warps: Array) -> None:
        self.missing.difference_update(warps.tolist())
        if not self.missing:
            self._passed.update(dict.fromkeys(self._running, self._gathered))
            self.missing, self._gathered = set(self._running), self._clocks.blank()

    def has_passed(self, warp: int) -> bool:
        return warp in self._passed

    def leave(self, warps: Array) -> None:
        for warp in warps.tolist():
            self._clocks.acquire(warp, self._passed.pop(warp))


class Mbarrier:
    """A phase ends when all its arrivals have come, and all the bytes that they announced."""

    def __init__(self, clocks: Clocks, offset: int, count: int, warp: int, stamp: int) -> None:
        if not 0 < count < _MBARRIER_LIMIT:
            raise Fault(f"an mbarrier cannot count {count} arrivals", warp)
        self.offset = offset
        self.stamp = stamp
        """The write that initialised it."""
        self.creator, self.created = warp, int(clocks.current[agent(warp, PLAIN)])
        self.phase = 0
        self.message = clocks.blank()
        """What the phases that have ended tell a waiter."""
        self._count = self._arrivals_due = count
        self._bytes_due = 0
        self._gathered = clocks.blank()

    def update(self, *, arrivals: int = 0, expected_bytes: int = 0, message: Array | None = None) -> None:
        """Negative `expected_bytes` are bytes that have landed."""
        if arrivals > self._arrivals_due:
            raise Fault(f"too many arrivals on {self}")
        self._arrivals_due -= arrivals
        self._bytes_due += expected_bytes
        if abs(self._bytes_due) >= _MBARRIER_LIMIT:
            raise Fault(f"the byte count overflows on {self}")
        if message is not None:
            np.maximum(self._gathered, message, out=self._gathered)
        if self._arrivals_due == 0 and self._bytes_due == 0:
            self.phase += 1
            self._arrivals_due = self._count
            self.message = self._gathered.copy()

    def has_ended(self, parity: int) -> bool:
        return self.phase % 2 != parity % 2

    def __str__(self) -> str:
        return (
            f"the mbarrier at shared byte {self.offset}, "
            f"whose phase {self.phase} lacks {self._arrivals_due} arrivals and {self._bytes_due} bytes"
        )

"""Happens-before within a cluster, by vector clocks.

An *agent* is a stream of accesses: a warp's ordinary ones, its cp.async copies, its TMA stores, a warpgroup's wgmmas,
or the copies that signal one mbarrier. Each access belongs to an *epoch* of its agent. A warp's clock holds, for each
agent, the last epoch known to be over.
"""

from __future__ import annotations

from collections import defaultdict, deque

import numpy as np

from tilec.emulator.simulator.values import Array, Fault

PLAIN, COPY, BULK_STORE, WGMMA = range(4)
AGENTS_PER_WARP = 4
_MBARRIERS_PER_BLOCK = 128

# A clock has four planes, because there are four senses of "over".
VISIBLE = 0
"""Ordinary accesses are ordered after it."""
FENCED = 1
"""A proxy fence on shared memory has followed it, so wgmma and TMA are ordered after it too."""
FENCED_GLOBAL = 2
"""The same, for global memory."""
EXECUTED = 3
"""It has run. Even a relaxed barrier tells this much."""


def agent(warp: Array | int, kind: int) -> Array:
    return np.asarray(warp * AGENTS_PER_WARP + kind)


class Clocks:
    def __init__(self, warps: int, blocks: int) -> None:
        self.warp_agents = warps * AGENTS_PER_WARP
        count = self.warp_agents + blocks * _MBARRIERS_PER_BLOCK + 1
        self.flags = count - 1
        """Stands for all writes to global memory, which a warp learns of by reading a flag there."""
        self.known = np.zeros((warps, 4, count), np.int32)
        self.current = np.ones(count, np.int64)
        """The epoch of each agent's next access."""
        self.finished = np.zeros(count, np.int64)
        """The last epoch that is over for the thread that issued it, though perhaps for no other lane."""
        self.finished[PLAIN : self.warp_agents : AGENTS_PER_WARP] = 1
        self._groups: dict[int, deque[int]] = defaultdict(deque)
        self._next_agent = self.warp_agents

    def new_agent(self) -> int:
        if self._next_agent == self.flags:
            raise Fault(f"the simulator follows copies on at most {_MBARRIERS_PER_BLOCK} mbarriers a block")
        self._next_agent += 1
        return self._next_agent - 1

    def blank(self) -> Array:
        return np.zeros(self.known.shape[1:], np.int32)

    def sync_lanes(self, warps: Array) -> None:
        """Within each warp, every lane learns what the others have finished."""
        self._close_epoch(warps, slice(VISIBLE, None, EXECUTED))

    def fence_proxy(self, warps: Array, plane: int, agents: slice = slice(None)) -> None:
        """Covers what the warps did themselves, and what they know these agents to have done."""
        self.known[warps, plane, agents] = self.known[warps, VISIBLE, agents]
        self._close_epoch(warps, slice(plane, plane + 1))

    def _close_epoch(self, warps: Array, planes: slice) -> None:
        plain, copy = agent(warps, PLAIN), agent(warps, COPY)
        self.known[warps, planes, plain] = self.finished[plain, None]
        self.known[warps, planes, copy] = np.maximum(self.known[warps, planes, copy], self.finished[copy, None])
        self.current[plain] += 1
        self.finished[plain] += 1

    def release(self, warps: Array, *, relaxed: bool = False) -> Array:
        """What these warps tell whoever waits for their arrival."""
        message: Array = self.known[warps].max(axis=0)
        plain = agent(warps, PLAIN)
        own = np.concatenate([plain, plain + COPY])
        message[VISIBLE::EXECUTED, own] = np.maximum(message[VISIBLE::EXECUTED, own], self.finished[own])
        self.current[plain] += 1
        self.finished[plain] += 1
        if relaxed:
            message[:EXECUTED] = 0
        return message

    def acquire(self, warps: Array | list[int] | int, message: Array) -> None:
        self.known[warps] = np.maximum(self.known[warps], message)

    def commit(self, warps: Array, kind: int) -> None:
        """Closes each warp's open group of asynchronous operations."""
        agents = agent(warps, kind)
        for one in agents.tolist():
            self._groups[one].append(int(self.current[one]))
        self.current[agents] += 1

    def wait(self, warps: Array, kind: int, pending: int) -> None:
        """Ends all but the last `pending` groups of each warp."""
        for one in agent(warps, kind).tolist():
            groups = self._groups[one]
            while len(groups) > pending:
                self.finished[one] = groups.popleft()

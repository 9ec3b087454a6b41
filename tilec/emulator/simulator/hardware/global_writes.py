"""Threads' writes to global memory, kept until TMA touches the same bytes, which takes a proxy fence between.

Within a cluster, its clocks tell whether a fence followed a write. Between clusters, order passes through global
memory: a warp that reads a flag is taken to learn of every write so far, and of the fences that came before a write.
"""

from __future__ import annotations

import numpy as np

from tilec.emulator.memory import GlobalMemory
from tilec.emulator.shadow import Shadow
from tilec.emulator.simulator.hardware.clocks import FENCED_GLOBAL, PLAIN, VISIBLE, agent
from tilec.emulator.simulator.hardware.cluster import ClusterInfo
from tilec.emulator.simulator.values import Array, Fault


class GlobalWrites:
    def __init__(self, memory: GlobalMemory) -> None:
        self._memory = memory
        self._shadow = Shadow(5)
        """The last write: its time (zero for none), cluster, warp, epoch and step."""
        self._time = 0
        self._announced: dict[int, Array] = {}
        """For each cluster, the epochs of its warps that were fenced before some later write, which may be a flag."""

    def write(self, cluster: ClusterInfo, warps: Array, pc: int, addresses: Array, size: int) -> None:
        """Notes a store or an atomic. `warps` has one entry for each address."""
        clocks = cluster.clocks
        self._time += 1
        record = np.broadcast_arrays(self._time, cluster.number, warps, clocks.current[agent(warps, PLAIN)], pc)
        cells = self._shadow.locate(addresses, size)
        self._shadow.rows[cells] = np.stack(record, axis=1)[:, None]
        fenced = clocks.known[np.unique(warps), FENCED_GLOBAL, : clocks.warp_agents].max(axis=0)
        if fenced.any():
            self._announced[cluster.number] = np.maximum(fenced, self._announced.get(cluster.number, 0))

    def read_flag(self, cluster: ClusterInfo, warps: Array) -> None:
        """Notes an atomic or a volatile load."""
        cluster.clocks.known[warps, VISIBLE, cluster.clocks.flags] = self._time

    def require_fence(self, cluster: ClusterInfo, warp: int, addresses: Array, size: int, action: str) -> None:
        """Raises unless a fence lies between the last write to each address and the copy that this warp issues."""
        if not self._time:
            return
        cells = self._shadow.locate(addresses, size)
        known, flags = cluster.clocks.known[warp], cluster.clocks.flags
        rows, columns = (self._shadow.rows[cells, 0] > known[FENCED_GLOBAL, flags]).nonzero()
        times, clusters, writers, epochs, pcs = self._shadow.rows[cells[rows, columns]].T
        agents, is_here, is_known = agent(writers, PLAIN), clusters == cluster.number, times <= known[VISIBLE, flags]
        # No fence would order a write that this cluster has not heard of. That is a race between programs.
        unfenced = np.where(is_here, epochs > known[FENCED_GLOBAL, agents], is_known)
        for number in self._announced.keys() & np.unique(clusters[unfenced]).tolist():
            unfenced &= ~((clusters == number) & is_known & (epochs <= self._announced[number][agents]))
        if unfenced.any():
            first = unfenced.argmax()
            writer = cluster.name_warp(writers[first]) if is_here[first] else "another block"
            raise Fault(
                f"no proxy fence on global memory between the write at {cluster.name_line(pcs[first])} by {writer} "
                f"and this {action} of {self._memory.describe(int(addresses[rows[first]]))}",
                warp,
            )

"""Decides who runs next, in seeded order, and turns faults and deadlocks into located errors."""

from __future__ import annotations

import itertools
import math

import numpy as np

from tilec.emulator.residency import BLOCKS_PER_MULTIPROCESSOR, MULTIPROCESSORS, Index, indices, run_tasks
from tilec.emulator.simulator.block import Block, Cluster
from tilec.emulator.simulator.launch import Launch
from tilec.emulator.simulator.program import Blocked, Pause
from tilec.emulator.simulator.values import Array, Fault
from tilec.emulator.simulator.warp_batch import WarpBatch
from tilec.emulator.spin_loops import Strand, now
from tilec.errors import KernelFault

# More batches try more orders of warps in one run, but each costs as much as a whole block in lockstep.
_INTERLEAVED_BATCHES = 4
_THREADS_PER_MULTIPROCESSOR, _SHARED_BYTES_PER_MULTIPROCESSOR = 2048, 228 * 1024


def run_grid(launch: Launch) -> None:
    """Runs one cluster after another. A cluster that spins stays resident while later ones start."""
    program = launch.program
    counts = [blocks // size for blocks, size in zip(launch.grid, program.cluster, strict=True)]
    room = min(
        BLOCKS_PER_MULTIPROCESSOR,
        _THREADS_PER_MULTIPROCESSOR // program.threads,
        _SHARED_BYTES_PER_MULTIPROCESSOR // max(launch.shared_bytes, 1),
    )
    clusters = (_ClusterRun(Cluster(launch, index)) for index in indices(counts))
    run_tasks(clusters, MULTIPROCESSORS * room // math.prod(program.cluster))


class _ClusterRun:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.launch = cluster.launch
        self.ready = [batch for block in cluster.blocks for batch in self._first_batches(block)]
        self.blocked: dict[WarpBatch, Blocked] = {}
        self.spinning: list[WarpBatch] = []
        self.exited: list[WarpBatch] = []

    def _first_batches(self, block: Block) -> list[WarpBatch]:
        whole = WarpBatch(block, block.warps, self.launch.registers.copy())
        count = min(len(block.warps), _INTERLEAVED_BATCHES)
        if count == 1 or not self.launch.order_matters:
            return [whole]
        batch_of = np.array(self.launch.random.sample(range(len(block.warps)), len(block.warps))) % count
        return [whole.subset(batch_of == number) for number in range(count)]

    def strands(self) -> list[tuple[Index, Strand]]:
        return [(batch.block.program_id, batch.strand) for batch in (*self.spinning, *self.blocked, *self.exited)]

    def resume(self) -> bool:
        """Runs until every warp has exited, is blocked, or has had a turn of its spin loop."""
        self.ready += self.spinning
        self.spinning.clear()
        while self.ready or self._split_a_blocked_batch() or self._complete_async_work():
            if not self.ready:
                continue
            batch = self.ready.pop(self.launch.random.randrange(len(self.ready)))
            outcome = self._advance(batch)
            if batch.advanced:
                batch.strand.blocked_at = None
                self._wake_all()
            if isinstance(outcome, Blocked):
                self.blocked[batch] = outcome
                batch.strand.blocked_at = batch.strand.blocked_at or now()
            elif outcome is Pause.YIELD:
                self.ready.append(batch)
            elif outcome is Pause.EXIT:
                batch.strand.blocked_at = now()
                self.exited.append(batch)
            elif len(batch.active_warps()) == len(batch.warps):
                self.spinning.append(batch)
            else:  # What it polls for may be up to its own inactive warps.
                self._split(batch, np.isin(batch.warps, batch.active_warps()))
        if self.blocked and not self.spinning:
            raise self._deadlock()
        return bool(self.spinning)

    def _advance(self, batch: WarpBatch) -> Pause | Blocked:
        try:
            outcome = batch.run()
            # A batch that yields at every access would otherwise never get far ahead of the others.
            stay = self.launch.random.choice((0.5, 0.9, 1.0))
            while outcome is Pause.YIELD and self.launch.random.random() < stay:
                outcome = batch.run()
                batch.advanced = True
            if outcome is Pause.EXIT:
                batch.block.exit(batch.warps)
        except Fault as fault:
            warp = batch.active_warps()[0] if fault.warp is None else fault.warp
            message = f"{fault} (in {self.cluster.name_warp(warp)})"
            pc = batch.pc if fault.pc is None else fault.pc
            raise KernelFault(message, self.launch.program.location(pc)) from None
        return outcome

    def _wake_all(self) -> None:
        self.ready += self.blocked
        self.blocked.clear()

    def _split(self, batch: WarpBatch, chosen: Array) -> None:
        self.ready += [batch.subset(chosen), batch.subset(~chosen)]

    def _split_a_blocked_batch(self) -> bool:
        for batch, blocked in self.blocked.items():
            if len(blocked.reasons) < len(batch.warps):
                del self.blocked[batch]
                self._split(batch, np.isin(batch.warps, list(blocked.reasons)))
                return True
        return False

    def _complete_async_work(self) -> bool:
        if not (self.cluster.in_flight and (self.blocked or self.spinning)):
            return False
        pc, warp, complete = self.cluster.in_flight.popleft()
        try:
            complete()
        except Fault as fault:
            message = f"{fault} (in {self.cluster.name_warp(warp)})"
            raise KernelFault(message, self.launch.program.location(pc)) from None
        self._wake_all()
        return True

    def _deadlock(self) -> KernelFault:
        program = self.launch.program
        waits = sorted(
            (warp, batch.pc, reason)
            for batch, blocked in self.blocked.items()
            for warp, reason in blocked.reasons.items()
        )
        states = {warp: f"waiting at {program.place(pc)} for {reason}" for warp, pc, reason in waits}
        lines = ["deadlock:"]
        for block in self.cluster.blocks:
            for state, group in itertools.groupby(block.warps.tolist(), lambda warp: states.get(warp, "exited")):
                first, *others = (warp - block.first_warp for warp in group)
                who = f"warps {first} to {others[-1]}" if others else f"warp {first}"
                lines.append(f"  block {block.index}, {who}: {state}")
        return KernelFault("\n".join(lines), program.location(waits[0][1]))

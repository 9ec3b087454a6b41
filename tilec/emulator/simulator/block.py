"""A cluster and its blocks: everything that outlives one instruction, apart from registers."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilec.emulator.races import ProgramOrder
from tilec.emulator.simulator.hardware.addresses import RANK_SHIFT
from tilec.emulator.simulator.hardware.barriers import ClusterBarrier, Mbarrier, NamedBarriers
from tilec.emulator.simulator.hardware.clocks import AGENTS_PER_WARP, BULK_STORE, EXECUTED, PLAIN, Clocks, agent
from tilec.emulator.simulator.hardware.shared_memory import SharedMemory
from tilec.emulator.simulator.launch import Launch
from tilec.emulator.simulator.values import Array, Fault


class Completion(NamedTuple):
    """The end of an asynchronous operation, put off until no warp can run without it."""

    pc: int
    warp: int
    complete: Callable[[], None]


class Transfer(NamedTuple):
    """The global side of a cp.async or a TMA store, put off until a wait covers its epoch."""

    agents: Array
    epochs: Array
    move: Callable[[], None]


class Cluster:
    def __init__(self, launch: Launch, index: tuple[int, int, int]) -> None:
        self.launch = launch
        self.index = index
        self.number = next(launch.cluster_numbers)
        shape = launch.program.cluster
        self.warps_per_block = launch.program.threads // 32
        warps = math.prod(shape) * self.warps_per_block
        self.clocks = Clocks(warps, math.prod(shape))
        self.barrier = ClusterBarrier(self.clocks, warps)
        self.in_flight: deque[Completion] = deque()
        places = itertools.product(*map(range, reversed(shape)))
        self.blocks = [Block(self, rank, (x, y, z)) for rank, (z, y, x) in enumerate(places)]
        self.orders = {
            block.program_id: ProgramOrder(launch.races, block.program_id) for block in self.blocks if launch.races
        }

    def name_warp(self, warp: int) -> str:
        rank, local = divmod(int(warp), self.warps_per_block)
        return f"block {self.blocks[rank].index}, warp {local}"

    def name_line(self, pc: int) -> str:
        return self.launch.program.place(pc)

    def owner(self, address: int) -> Block:
        """The block whose shared memory an address of the cluster lies in."""
        if not 0 <= address >> RANK_SHIFT < len(self.blocks):
            raise Fault(f"out-of-bounds shared address {address:#x}: the cluster has {len(self.blocks)} blocks")
        return self.blocks[address >> RANK_SHIFT]


class Block:
    def __init__(self, cluster: Cluster, rank: int, place: tuple[int, int, int]) -> None:
        self.cluster = cluster
        self.launch: Launch = cluster.launch
        self.clocks = cluster.clocks
        program = self.launch.program
        self.rank: int = rank
        self.place = place
        """Its position within the cluster."""
        self.index: tuple[int, ...] = tuple(
            c * size + p for c, size, p in zip(cluster.index, program.cluster, place, strict=True)
        )
        self.program_id = self.index[0] // self.launch.blocks_per_program, self.index[1], self.index[2]
        self.first_warp = rank * cluster.warps_per_block
        self.warps = self.first_warp + np.arange(cluster.warps_per_block)
        self.agents = slice(self.first_warp * AGENTS_PER_WARP, (self.warps[-1] + 1) * AGENTS_PER_WARP)
        self.shared = SharedMemory(cluster, rank, self.launch.shared_bytes, uses_tma=bool(self.launch.tensor_maps))
        self.local = np.zeros(program.threads * program.local_bytes, np.uint8)
        self.barriers = NamedBarriers(self.clocks)
        self.mbarriers: dict[int, Mbarrier] = {}
        self.transfers: list[Transfer] = []
        self.wgmma_fenced: set[int] = set()
        self.register_limits = dict.fromkeys(self.warps.tolist(), program.registers_per_thread)
        self._copy_agents: dict[int, int] = {}
        self._visits: dict[int, tuple[int, int, int]] = {}
        self._running = len(self.warps)

    @property
    def order(self) -> ProgramOrder | None:
        """Its program's place among the others, if races in global memory are checked."""
        return self.cluster.orders.get(self.program_id)

    def mbarrier(self, address: int, warp: int) -> Mbarrier:
        barrier = self.mbarriers.get(address)
        if barrier is None:
            raise Fault(f"no mbarrier has been initialised at shared byte {address - self.shared.start}", warp)
        stamp = self.shared.last_write(address)
        if stamp != barrier.stamp:
            raise Fault(f"{barrier}, was overwritten by {self.shared.describe(stamp, 'write')}", warp)
        known = self.clocks.known[warp, EXECUTED, agent(barrier.creator, PLAIN)]
        if warp != barrier.creator and known < barrier.created:
            initialisation = self.shared.describe(stamp, "mbarrier.init")
            raise Fault(f"race in shared memory: this use of an mbarrier is not ordered after {initialisation}", warp)
        return barrier

    def copy_agent(self, mbarrier_address: int) -> int:
        """The agent for the copies that signal this mbarrier."""
        if mbarrier_address not in self._copy_agents:
            self._copy_agents[mbarrier_address] = self.clocks.new_agent()
        return self._copy_agents[mbarrier_address]

    def visit(self, visitor: int, warp: int, pc: int) -> None:
        """Notes an access by a peer or by a copy engine, which the block must know to be over before it exits."""
        if not self._running:
            raise Fault(f"access to the shared memory of block {self.index}, which has exited", warp)
        self._visits[visitor] = int(self.clocks.current[visitor]), warp, pc

    def finish_transfers(self, kind: int) -> None:
        """Moves the data of the transfers of one kind that a wait has covered."""
        pending, self.transfers = self.transfers, []
        for transfer in pending:
            is_of_kind = transfer.agents[0] % AGENTS_PER_WARP == kind
            if is_of_kind and (transfer.epochs <= self.clocks.finished[transfer.agents]).any():
                transfer.move()
            else:
                self.transfers.append(transfer)

    def exit(self, warps: Array) -> None:
        self.cluster.barrier.exit(warps)
        self._running -= len(warps)
        if self._running:
            return
        known = self.clocks.known[self.warps, EXECUTED].max(axis=0)
        for visitor, (epoch, warp, pc) in self._visits.items():
            if known[visitor] < epoch:
                is_store = visitor == agent(warp, BULK_STORE)
                action = "this TMA store may still be reading" if is_store else "this access may still reach"
                raise Fault(f"block {self.index} exits while {action} its shared memory", warp, pc)
        for transfer in self.transfers:
            transfer.move()

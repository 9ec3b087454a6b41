"""Barriers, mbarriers, fences and `setmaxnreg`. A step that waits is tried again until it passes."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.hardware.addresses import CLUSTER_SHARED, GENERIC, GLOBAL, SHARED
from tilec.emulator.simulator.hardware.barriers import Mbarrier
from tilec.emulator.simulator.hardware.clocks import FENCED, FENCED_GLOBAL, PLAIN, agent
from tilec.emulator.simulator.instructions.control_flow import guarded
from tilec.emulator.simulator.instructions.loads_and_stores import change_space
from tilec.emulator.simulator.instructions.warp_collectives import check_members
from tilec.emulator.simulator.op import Op, Rule, ignore
from tilec.emulator.simulator.program import Blocked, Outcome, Pause, Registers
from tilec.emulator.simulator.values import I1, I32, I64, Fault, Slot, Unsupported, Value
from tilec.emulator.simulator.warp_batch import WarpBatch


def barrier(b: Builder, number: Slot | None = None, threads: Slot | None = None, *, wait: bool = True) -> None:
    number = b.integer(0, I32) if number is None else number
    threads = b.integer(b.program.threads, I32) if threads is None else threads

    def arrive(batch: WarpBatch, r: Registers) -> None:
        warps, groups = batch.whole_warps("a barrier").tolist(), defaultdict(list)
        numbers, counts = (
            batch.per_warp(r[number], "a barrier's number"),
            batch.per_warp(r[threads], "a barrier's count"),
        )
        for warp, *key in zip(warps, numbers, counts):
            groups[tuple(key)].append(warp)
        for (which, expected), members in groups.items():
            batch.block.barriers.arrive(which, expected, members, wait=wait)

    def await_others(batch: WarpBatch, r: Registers) -> Outcome:
        barriers = batch.block.barriers
        held = {warp: barriers.waiting[warp] for warp in batch.warps.tolist() if warp in barriers.waiting}
        if held:
            return Blocked({warp: barriers.describe(which) for warp, which in held.items()})
        if len(batch.block.cluster.blocks) == 1:
            batch.block.shared.forget_ordered_reads()
        return None

    b.emit(arrive)
    if wait:
        b.emit(await_others)


def sync_warp(b: Builder, mask: Slot) -> None:
    def step(batch: WarpBatch, r: Registers) -> None:
        check_members(batch, r[mask], "bar.warp.sync")
        batch.block.clocks.sync_lanes(batch.active_warps())

    b.emit(step)


def cluster_arrive(b: Builder, *, relaxed: bool) -> None:
    b.emit(lambda batch, r: batch.block.cluster.barrier.arrive(batch.whole_warps("a cluster barrier"), relaxed=relaxed))


def cluster_wait(b: Builder) -> None:
    def step(batch: WarpBatch, r: Registers) -> Outcome:
        cluster, warps = batch.block.cluster, batch.whole_warps("a cluster barrier")
        held = [warp for warp in warps.tolist() if not cluster.barrier.has_passed(warp)]
        if held:
            absent = cluster.name_warp(min(cluster.barrier.missing))
            return Blocked(dict.fromkeys(held, f"the cluster barrier, which {absent} has not reached"))
        cluster.barrier.leave(warps)
        batch.block.shared.forget_ordered_reads()
        return None

    b.emit(step)


def fence_proxy(b: Builder, space: int) -> None:
    """`fence.proxy.async` on one state space, or on all of them for `GENERIC`."""

    def step(batch: WarpBatch, r: Registers) -> None:
        clocks, warps = batch.block.clocks, batch.active_warps()
        if space != GLOBAL:
            # `shared::cta` does not reach a peer's memory, which is what the peer's warps have used.
            clocks.fence_proxy(warps, FENCED, batch.block.agents if space == SHARED else slice(None))
        if space in (GENERIC, GLOBAL):
            clocks.fence_proxy(warps, FENCED_GLOBAL)

    b.emit(step)


def fence_programs(batch: WarpBatch, r: Registers) -> None:
    """The step of a fence. Global memory is sequentially consistent here, so only the search for races heeds it."""
    if order := batch.block.order:
        order.fence(batch.location())


def mbarrier_init(b: Builder, address: Slot, count: Slot) -> None:
    def step(batch: WarpBatch, r: Registers) -> None:
        block, lanes = batch.block, batch.select()
        addresses = batch.spread(r[address])[lanes]
        block.shared.write(addresses, np.zeros(len(addresses), np.uint64), batch.access(lanes))
        for warp, place, arrivals in batch.requests(r[address], r[count]):
            stamp = block.shared.last_write(place)
            block.mbarriers[place] = Mbarrier(block.clocks, place - block.shared.start, arrivals, warp, stamp)

    b.emit(step)


def mbarrier_invalidate(b: Builder, address: Slot) -> None:
    def step(batch: WarpBatch, r: Registers) -> None:
        for _, place in batch.requests(r[address]):
            batch.block.mbarriers.pop(place, None)

    b.emit(step)


def mbarrier_update(
    b: Builder, space: int, address: Slot, arrivals: Slot | None, expected_bytes: Slot | None, *, relaxed: bool = False
) -> Slot:
    """Arrives, or announces bytes, or both. Returns the state: here, the number of the phase that it arrived in."""
    state, zero = b.register(I64), b.integer(0, I32)
    operands = (address, zero if arrivals is None else arrivals, zero if expected_bytes is None else expected_bytes)

    def step(batch: WarpBatch, r: Registers) -> None:
        block, phases = batch.block, np.zeros(batch.size, np.int64)
        for (warp, place, count, size), lanes in batch.requests(*(r[slot] for slot in operands)).items():
            owner = block if space == SHARED else block.cluster.owner(place)
            if owner is not block:
                owner.visit(int(agent(warp, PLAIN)), warp, batch.pc)
            mbarrier = owner.mbarrier(place, warp)
            phases[(batch.lane_warps == warp) & (r[address] == place)] = mbarrier.phase
            message = block.clocks.release(np.array([warp]), relaxed=relaxed) if count else None
            mbarrier.update(arrivals=count * lanes, expected_bytes=size * lanes, message=message)
        r[state] = phases

    b.emit(step)
    return state


def mbarrier_wait(b: Builder, address: Slot, phase: Slot) -> Slot:
    """Waits for the end of the phase with this parity or state. Returns a predicate, which is always true."""

    def step(batch: WarpBatch, r: Registers) -> Outcome:
        block = batch.block
        waits = [(warp, block.mbarrier(place, warp), p) for warp, place, p in batch.requests(r[address], r[phase])]
        held = {warp: str(mbarrier) for warp, mbarrier, parity in waits if not mbarrier.has_ended(parity)}
        if held:
            return Blocked(held)
        for warp, mbarrier, _ in waits:
            block.clocks.acquire(warp, mbarrier.message)
        return None

    b.emit(step)
    return b.true


def mbarrier_test(b: Builder, address: Slot, phase: Slot) -> Slot:
    result = b.register(I1)

    def step(batch: WarpBatch, r: Registers) -> Outcome:
        ended = np.zeros(batch.size, bool)
        for warp, place, parity in batch.requests(r[address], r[phase]):
            mbarrier = batch.block.mbarrier(place, warp)
            if mbarrier.has_ended(parity):
                batch.block.clocks.acquire(warp, mbarrier.message)
                ended |= (batch.lane_warps == warp) & (r[address] == place) & (r[phase] == parity)
        r[result] = ended
        return None if ended[batch.select()].all() else Pause.SPIN

    b.emit(step)
    return result


def set_register_limit(b: Builder, limit: int) -> None:
    """`setmaxnreg`: a warp that asks for more waits until the block's other warps have given enough back."""
    if limit % 8 or not 24 <= limit <= 256:
        raise Unsupported(f"setmaxnreg {limit}: the limit must be a multiple of 8 from 24 to 256")
    pool = b.program.registers_per_thread * b.program.threads

    def step(batch: WarpBatch, r: Registers) -> Outcome:
        limits, held = batch.block.register_limits, {}
        if len(limits) % 4:
            raise Fault("setmaxnreg needs a block of whole warpgroups")
        for warp in batch.whole_warps("setmaxnreg").tolist():
            wanted = 32 * (sum(limits.values()) - limits[warp] + limit)
            if wanted <= pool:
                limits[warp] = limit
            else:
                held[warp] = f"{limit} registers a thread, which would overdraw the block's pool ({wanted} of {pool})"
        return Blocked(held) if held else None

    b.emit(step)


def mbarrier_address(b: Builder, op: Op) -> Slot:
    return change_space(b, op.slots[0], op.operand_type(0).space, SHARED)


def _barrier(b: Builder, op: Op) -> None:
    number, threads, reduced = op.segments()
    if reduced:
        raise Unsupported("a barrier with a reduction")
    barrier(b, next(iter(number), None), next(iter(threads), None))


def _barrier_arrive(b: Builder, op: Op) -> None:
    *number, threads = op.slots
    barrier(b, next(iter(number), None), threads, wait=False)


def _mbarrier_init(b: Builder, op: Op) -> None:
    _, count, *predicate = op.slots
    with guarded(b, next(iter(predicate), None)):
        mbarrier_init(b, mbarrier_address(b, op), count)


def _mbarrier_update(*, arrives: bool, expects: bool) -> Rule:
    def rule(b: Builder, op: Op) -> Value:
        one = b.integer(1, I32)
        _, operand, predicate = (*op.slots, None, None)[:3]
        arrivals = None if not arrives else one if expects or operand is None else operand
        space = SHARED if op.operand_type(0).space == SHARED else CLUSTER_SHARED
        address, relaxed = mbarrier_address(b, op), op.get("relaxed", False)
        with guarded(b, predicate):
            return (mbarrier_update(b, space, address, arrivals, operand if expects else None, relaxed=relaxed),)

    return rule


def _fence_proxy(b: Builder, op: Op) -> None:
    shared = CLUSTER_SHARED if op.keyword("space", "cta") == "cluster" else SHARED
    spaces = {"async": GENERIC, "async.global": GLOBAL, "async.shared": shared}
    if op.keyword("kind") in spaces:
        fence_proxy(b, spaces[op.keyword("kind")])


RULES: dict[str, Rule] = {
    "nvvm.barrier0": lambda b, op: barrier(b),
    "nvvm.barrier": _barrier,
    "nvvm.barrier.arrive": _barrier_arrive,
    "nvvm.bar.warp.sync": lambda b, op: sync_warp(b, *op.slots),
    "nvvm.cluster.arrive": lambda b, op: cluster_arrive(b, relaxed=False),
    "nvvm.cluster.arrive.relaxed": lambda b, op: cluster_arrive(b, relaxed=True),
    "nvvm.cluster.wait": lambda b, op: cluster_wait(b),
    "nvvm.mbarrier.init": _mbarrier_init,
    "nvvm.mbarrier.inval": lambda b, op: mbarrier_invalidate(b, mbarrier_address(b, op)),
    "nvvm.mbarrier.arrive": _mbarrier_update(arrives=True, expects=False),
    "nvvm.mbarrier.arrive.expect_tx": _mbarrier_update(arrives=True, expects=True),
    "nvvm.mbarrier.expect_tx": _mbarrier_update(arrives=False, expects=True),
    "nvvm.mbarrier.try_wait.parity": lambda b, op: (mbarrier_wait(b, mbarrier_address(b, op), op.slots[1]),),
    "nvvm.mbarrier.try_wait": lambda b, op: (mbarrier_wait(b, mbarrier_address(b, op), op.slots[1]),),
    "nvvm.mbarrier.test.wait": lambda b, op: (mbarrier_test(b, mbarrier_address(b, op), op.slots[1]),),
    "nvvm.setmaxregister": lambda b, op: set_register_limit(b, op.get("regCount")),
    "nvvm.fence.proxy": _fence_proxy,
    "llvm.fence": lambda b, op: None if op.get("syncscope") == "block" else b.emit(fence_programs),
    "nvvm.memory.barrier": lambda b, op: None if op.keyword("scope") == "cta" else b.emit(fence_programs),
    # Global memory is sequentially consistent here, and a launch starts after the one before it has ended.
    "nvvm.fence.sc.cluster": ignore,
    "nvvm.fence.mbarrier.init": ignore,
    "nvvm.griddepcontrol": ignore,
    "nvvm.nanosleep": ignore,
}

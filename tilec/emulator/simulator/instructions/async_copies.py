"""cp.async, TMA and `st.async`.

A copy touches shared memory when it is issued, under a stamp that stays open until the right wait, so any access in
between is a race. Its global side, and its signal to an mbarrier, come as late as the program allows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import ml_dtypes
import numpy as np

from tilec.emulator.memory import BadAccess, GlobalMemory
from tilec.emulator.races import Ordering
from tilec.emulator.simulator.block import Block, Completion, Transfer
from tilec.emulator.simulator.builder import Builder
from tilec.emulator.simulator.hardware.addresses import GLOBAL, RANK_SHIFT, SHARED
from tilec.emulator.simulator.hardware.clocks import BULK_STORE, COPY, EXECUTED, VISIBLE, agent
from tilec.emulator.simulator.hardware.shared_memory import Access, make_stamps
from tilec.emulator.simulator.hardware.tensor_maps import TileCopier
from tilec.emulator.simulator.instructions import address_spaces
from tilec.emulator.simulator.instructions.control_flow import guarded
from tilec.emulator.simulator.instructions.loads_and_stores import gather_rows
from tilec.emulator.simulator.instructions.synchronisation import mbarrier_address
from tilec.emulator.simulator.op import Op, Rule, ignore
from tilec.emulator.simulator.program import Registers
from tilec.emulator.simulator.values import I32, RAW, Array, Fault, Slot, Unsupported, Value
from tilec.emulator.simulator.warp_batch import WarpBatch

_SUMMED = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def _fetch_padded(memory: GlobalMemory, addresses: Array, lengths: Array, size: int) -> Array:
    """The first `lengths` bytes at each address, with zeros up to `size`."""
    values, whole = np.zeros(len(addresses), RAW[size]), lengths == size
    rows = whole.nonzero()[0]
    try:
        values[rows] = memory.read(addresses[rows], RAW[size])
        if len(rows) < np.count_nonzero(lengths):
            rows, columns = ((np.arange(size) < lengths[:, None]) & ~whole[:, None]).nonzero()
            memory.check(addresses[rows], 1, alignment=size)
            values.view(np.uint8).reshape(-1, size)[rows, columns] = memory.read(addresses[rows] + columns, np.uint8)
    except BadAccess as bad:
        raise BadAccess(str(bad), int(rows[bad.position])) from None
    return values


def _check_read(batch: WarpBatch, addresses: Array, size: int) -> None:
    """For races with other programs."""
    try:
        if order := batch.block.order:
            order.read(batch.location(), addresses, size)
    except BadAccess as race:
        raise Fault(str(race)) from None


def copy_async(b: Builder, destination: Slot, source: Slot, size: int, source_size: Slot | None) -> None:
    length = b.integer(size, I32) if source_size is None else source_size
    b.note_global_access(source, "read")

    def step(batch: WarpBatch, r: Registers) -> None:
        block, lanes = batch.block, batch.select()
        targets, sources, lengths = (batch.spread(r[slot])[lanes] for slot in (destination, source, length))
        if lengths.min() < 0 or lengths.max() > size:
            raise Fault(f"the source size of a cp.async of {size} bytes must be 0 to {size}")
        if block.launch.profile:
            address_spaces.count_traffic(batch, SHARED, lanes, targets, size)
            reading = np.arange(batch.size)[lanes][lengths > 0]
            address_spaces.count_traffic(batch, GLOBAL, reading, sources[lengths > 0], size)
        fetch = partial(_fetch_padded, block.launch.memory, sources, lengths, size)
        with address_spaces.blame_lane(batch, lanes):
            values = fetch()
            block.shared.write(targets, values, batch.access(lanes, COPY))
        batch.strand.saw(values)
        if block.order:
            rows, columns = (np.arange(size) < lengths[:, None]).nonzero()
            is_whole = len(rows) == size * np.count_nonzero(lengths)
            _check_read(batch, *((sources[lengths > 0], size) if is_whole else (sources[rows] + columns, 1)))
        if block.launch.order_matters:
            agents = agent(batch.active_warps(), COPY)
            late = Transfer(agents, block.clocks.current[agents], lambda: block.shared.overwrite(targets, fetch()))
            block.transfers.append(late)

    b.emit(step)


def commit_group(b: Builder, kind: int) -> None:
    b.emit(lambda batch, r: batch.block.clocks.commit(batch.active_warps(), kind))


def wait_for_copies(b: Builder, pending: int) -> None:
    def step(batch: WarpBatch, r: Registers) -> None:
        batch.block.clocks.wait(batch.active_warps(), COPY, pending)
        batch.block.finish_transfers(COPY)

    b.emit(step)


def arrive_after_copies(b: Builder, address: Slot, *, counted: bool) -> None:
    """`cp.async.mbarrier.arrive`. Unless `counted` (`.noinc`), it adds the arrival that it later makes."""

    def step(batch: WarpBatch, r: Registers) -> None:
        block, clocks = batch.block, batch.block.clocks
        for (warp, place), lanes in batch.requests(r[address]).items():
            mbarrier, copier, message = block.mbarrier(place, warp), agent(warp, COPY), clocks.blank()
            message[VISIBLE::EXECUTED, copier] = clocks.current[copier]
            clocks.current[copier] += 1
            block.transfers = [transfer for transfer in block.transfers if copier not in transfer.agents]
            if not counted:
                mbarrier.update(arrivals=-lanes)
            complete = partial(mbarrier.update, arrivals=lanes, message=message)
            block.cluster.in_flight.append(Completion(batch.pc, warp, complete))

    b.emit(step)


def _single_thread(batch: WarpBatch, warp: int, actor: int, *, async_proxy: bool = True) -> Access:
    """An asynchronous access, started by the first active lane of a warp."""
    lane = batch.lane_ids[(batch.lane_warps == warp) & batch.active][:1]
    stamps = make_stamps(actor, batch.block.clocks.current[actor], lane, batch.pc)
    return Access(stamps, np.array([warp]), lane, async_proxy=async_proxy)


def _deliver(
    batch: WarpBatch,
    warp: int,
    owner: Block,
    addresses: Array,
    fetch: Callable[[], Array],
    signal: int,
    *,
    async_proxy: bool,
) -> None:
    """Writes into a block's shared memory, and later reports the bytes to that block's mbarrier at `signal`."""
    clocks, actor = owner.clocks, owner.copy_agent(signal)
    owner.visit(actor, warp, batch.pc)
    mbarrier, values, message = owner.mbarrier(signal, warp), fetch(), clocks.blank()
    owner.shared.write(addresses, values, _single_thread(batch, warp, actor, async_proxy=async_proxy))
    message[:, actor] = clocks.current[actor]
    clocks.current[actor] += 1

    def complete() -> None:
        if owner.launch.order_matters:
            owner.shared.overwrite(addresses, fetch())
        mbarrier.update(expected_bytes=-values.nbytes, message=message)

    owner.cluster.in_flight.append(Completion(batch.pc, warp, complete))


def _copier(batch: WarpBatch, address: int) -> TileCopier:
    if address not in batch.block.launch.tensor_maps:
        raise Fault("a TMA descriptor must be a tensor map that is passed to the kernel by value")
    return batch.block.launch.tensor_maps[address]


def _fetch_box(memory: GlobalMemory, copier: TileCopier, coordinates: Sequence[int]) -> Array:
    inside, addresses = copier.global_side(coordinates)
    box = np.zeros(len(inside), RAW[copier.map.element_bytes])
    if not inside.all() and not memory.touches(copier.map.address):
        raise Fault("TMA load: a box that leaves its map reads the map's first byte, which is in no argument")
    try:
        box[inside] = memory.read(addresses, box.dtype)
    except BadAccess as bad:
        raise Fault(f"TMA load: {bad}") from None
    return box.view(RAW[16])


def tensor_load(
    b: Builder, destination: Slot, tensor_map: Slot, coordinates: Sequence[Slot], signal: Slot, multicast: Slot | None
) -> None:
    operands = (destination, tensor_map, signal, b.integer(0) if multicast is None else multicast, *coordinates)
    b.note_global_access(tensor_map, "read")

    def step(batch: WarpBatch, r: Registers) -> None:
        cluster = batch.block.cluster
        for warp, target, descriptor, mbarrier, mask, *origin in batch.requests(*(r[s] for s in operands)).elements():
            copier = _copier(batch, descriptor)
            fetch = partial(_fetch_box, cluster.launch.memory, copier, origin)
            if batch.strand.loops or batch.block.order:
                batch.strand.saw(fetch())
                _check_read(batch, copier.global_side(origin)[1], copier.map.element_bytes)
            ranks = [target >> RANK_SHIFT] if multicast is None else [rank for rank in range(16) if mask >> rank & 1]
            if multicast is None and mbarrier >> RANK_SHIFT != ranks[0]:
                raise Fault("a TMA load's mbarrier must be in the same block as its destination", warp)
            for rank in ranks:
                there, there_signal = (x % (1 << RANK_SHIFT) + (rank << RANK_SHIFT) for x in (target, mbarrier))
                _deliver(
                    batch, warp, cluster.owner(there), copier.shared_side(there), fetch, there_signal, async_proxy=True
                )
            if writes := cluster.launch.global_writes:
                writes.require_fence(cluster, warp, copier.global_side(origin)[1], copier.map.element_bytes, "TMA load")

    b.emit(step)


def _checking_races(
    batch: WarpBatch, warp: int, addresses: Array, size: int, move: Callable[[], None], ordering: Ordering | None
) -> Callable[[], None]:
    """A TMA store counts from when its data moves, so a release before its wait does not cover it."""
    if not (order := batch.block.order):
        return move
    pc, where = batch.pc, batch.location()

    def checked() -> None:
        try:
            with order.writing(where, addresses, size, ordering):
                move()
        except BadAccess as race:
            raise Fault(str(race), warp, pc) from None

    return checked


def tensor_store(b: Builder, tensor_map: Slot, source: Slot, coordinates: Sequence[Slot], adds: bool = False) -> None:
    operands = (tensor_map, source, *coordinates)
    b.note_global_access(tensor_map, "atomic" if adds else "write")

    def step(batch: WarpBatch, r: Registers) -> None:
        block, memory = batch.block, batch.block.launch.memory
        for warp, descriptor, address, *origin in batch.requests(*(r[slot] for slot in operands)):
            if min(origin) < 0:
                raise Fault(f"a TMA store cannot start at the negative coordinates {tuple(origin)}", warp)
            copier, actor = _copier(batch, descriptor), agent(np.array([warp]), BULK_STORE)
            box = block.shared.read(copier.shared_side(address), 16, _single_thread(batch, warp, int(actor[0])))
            block.visit(int(actor[0]), warp, batch.pc)
            inside, addresses = copier.global_side(origin)
            try:
                memory.check(addresses, copier.map.element_bytes, write=True)
            except BadAccess as bad:
                raise Fault(f"TMA store: {bad}", warp) from None
            values = box.view(RAW[copier.map.element_bytes])[inside]
            if writes := block.launch.global_writes:
                changed = addresses[(memory.read(addresses, values.dtype) != values) | adds]
                writes.require_fence(block.cluster, warp, changed, values.itemsize, "TMA store")
            move = partial(memory.write, addresses, values)
            if adds:
                move = partial(memory.add, addresses, values.view(_SUMMED[copier.map.summed]))
            checked = _checking_races(batch, warp, addresses, values.itemsize, move, Ordering() if adds else None)
            block.transfers.append(Transfer(actor, block.clocks.current[actor], checked))

    b.emit(step)


def wait_for_stores(b: Builder, pending: int, *, reads_only: bool) -> None:
    def step(batch: WarpBatch, r: Registers) -> None:
        clocks, warps = batch.block.clocks, batch.active_warps()
        clocks.wait(warps, BULK_STORE, pending)
        clocks.known[warps, :, agent(warps, BULK_STORE)] = clocks.finished[agent(warps, BULK_STORE), None]
        if not reads_only:
            batch.block.finish_transfers(BULK_STORE)

    b.emit(step)


def store_async(b: Builder, address: Slot, value: Value, signal: Slot) -> None:
    """`st.async`: a store to any block of the cluster, which reports its bytes to an mbarrier there."""
    dtype = b.dtypes[value[0]]

    def step(batch: WarpBatch, r: Registers) -> None:
        values = gather_rows(batch, r, value, dtype).view(RAW[dtype.itemsize * len(value)])[:, 0]
        for warp, mbarrier in batch.requests(r[signal]):
            lanes = (batch.lane_warps == warp) & (r[signal] == mbarrier) & batch.active
            owner = batch.block.cluster.owner(mbarrier)
            _deliver(
                batch, warp, owner, batch.spread(r[address])[lanes], values[lanes].copy, mbarrier, async_proxy=False
            )

    b.emit(step)


def _copy_async(b: Builder, op: Op) -> None:
    destination, source, *source_size = op.slots
    copy_async(b, destination, source, op.get("size"), next(iter(source_size), None))


def _require_tile_mode(op: Op) -> None:
    if op.keyword("mode", "tile") != "tile":
        raise Unsupported(f"TMA in {op.keyword('mode')} mode")


def _tensor_load(b: Builder, op: Op) -> None:
    _require_tile_mode(op)
    (destination,), (tensor_map,), coordinates, (signal,), _, multicast, _, predicate = op.segments()
    with guarded(b, next(iter(predicate), None)):
        tensor_load(b, destination, tensor_map, coordinates, signal, next(iter(multicast), None))


def _tensor_store(b: Builder, op: Op) -> None:
    _require_tile_mode(op)
    (tensor_map,), (source,), coordinates, _, predicate = op.segments()
    with guarded(b, next(iter(predicate), None)):
        tensor_store(b, tensor_map, source, coordinates)


def _tensor_reduce(b: Builder, op: Op) -> None:
    _require_tile_mode(op)
    if op.keyword("redKind") != "add":
        raise Unsupported(f"a TMA reduction by {op.keyword('redKind')}")
    (tensor_map,), (source,), coordinates, _ = op.segments()
    tensor_store(b, tensor_map, source, coordinates, adds=True)


RULES: dict[str, Rule] = {
    "nvvm.cp.async.shared.global": _copy_async,
    "nvvm.cp.async.commit.group": lambda b, op: commit_group(b, COPY),
    "nvvm.cp.async.wait.group": lambda b, op: wait_for_copies(b, op.get("n")),
    "nvvm.cp.async.mbarrier.arrive": lambda b, op: arrive_after_copies(
        b, mbarrier_address(b, op), counted=op.get("noinc", False)
    ),
    "nvvm.cp.async.bulk.tensor.shared.cluster.global": _tensor_load,
    "nvvm.cp.async.bulk.tensor.global.shared.cta": _tensor_store,
    "nvvm.cp.async.bulk.tensor.reduce": _tensor_reduce,
    "nvvm.cp.async.bulk.commit.group": lambda b, op: commit_group(b, BULK_STORE),
    "nvvm.cp.async.bulk.wait_group": lambda b, op: wait_for_stores(b, op.get("group"), reads_only=op.has("read")),
    "nvvm.cp.async.bulk.tensor.prefetch": ignore,
    "nvvm.prefetch": ignore,
}
